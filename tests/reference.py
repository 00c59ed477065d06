"""Generate the command reference from the CLI: python -m tests.reference > docs/reference.md"""

import re
from collections import defaultdict

import typer

from wsitool.cli.app import app

INTRODUCTION = """# Command reference

<!-- Generated: python -m tests.reference > docs/reference.md -->

[Commands](commands.md) has the rules that they share. Each also takes `--help`. An option is
also a keyword in [Python](python.md), and a key in a [config file](commands.md#config-files)."""


def format_row(option, context):
    usage, help_text = option.get_help_record(context)
    default = re.search(r"\[(?:default: )?\(?(.*?)\)?\]$", help_text.removeprefix(option.help))
    values = f"`{usage.strip()}`", option.help, default[1] if default else ""
    return "| " + " | ".join(value.replace("|", r"\|") for value in values) + " |"


def format_table(options, context):
    rows = (format_row(option, context) for option in options)
    return "\n".join(["| Option | Meaning | Default |", "|---|---|---|", *rows])


def format_reference():
    """Return a section per command, followed by a section per help panel of shared options."""
    parts, options_by_panel = [INTRODUCTION], defaultdict(dict)
    commands_by_option = defaultdict(list)
    for name, command in typer.main.get_command(app).commands.items():
        context = command.make_context(name, [], resilient_parsing=True)
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        options = [param for param in command.params if param not in arguments]
        command_options = [option for option in options if not option.rich_help_panel]
        panel_options = [option for option in options if option.rich_help_panel]
        for option in panel_options:
            options_by_panel[option.rich_help_panel][option.name] = option
            commands_by_option[option.name].append(name)
        panels = dict.fromkeys(option.rich_help_panel for option in panel_options)
        links = ", ".join(f"[{panel}](#{panel.lower()}-options)" for panel in panels)
        argument_texts = (f"`{argument.name.upper()}`: {argument.help}" for argument in arguments)
        parts += [
            f"## {name}",
            " ".join([command.help, *argument_texts]),
            f"```sh\n{command.epilog.removeprefix('Example: ')}\n```",
            command_options and format_table(command_options, context),
            links and f"And the options of: {links}.",
        ]
    for panel, options in options_by_panel.items():
        parts.append(f"## {panel} options")
        options_by_commands = defaultdict(list)
        for name, option in options.items():
            command_names = ", ".join(f"`{command}`" for command in commands_by_option[name])
            options_by_commands[command_names].append(option)
        for command_names, group in options_by_commands.items():
            parts += f"For {command_names}:", format_table(group, context)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(format_reference(), end="")
