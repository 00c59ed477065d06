"""Flatten a command's fields into options, and build a command from keyword values."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import MISSING, Field, fields, replace
from inspect import get_annotations
from keyword import iskeyword
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from wsitool.errors import UsageError, check_option
from wsitool.options.base import Command
from wsitool.options.spec import OptionGroup, OptionSpec
from wsitool.options.values import convert_value

# The key under which `validate_keywords` stores a group object, such as `Execution(...)`. The
# object is kept in addition to its field values, because some fields may not be options of the
# command.
OBJECT_KEY = "{} object"


class Option(NamedTuple):
    """One option of a command, which is a field of the command or of one of its groups."""

    field: str
    group: str | None  # the name of the command's field that holds the group
    types: tuple[Any, ...]  # the members of the declared union, without None
    default: Any  # MISSING if the option is required
    spec: OptionSpec

    @property
    def flag(self) -> str:
        name = self.group if self.group and self.field == "path" else self.field
        prefix = "--no-" if self.default is True else "--"
        return self.spec.flag or prefix + name.replace("_", "-")

    @property
    def keyword(self) -> str:
        return flag_to_keyword(self.flag)

    @property
    def keyword_default(self) -> Any:
        """The keyword's default. A field that defaults to True has a negated `no_` keyword."""
        return False if self.default is True else self.default

    @property
    def is_argument(self) -> bool:
        """Whether the option is positional on the command line."""
        return self.default is MISSING and self.group is None

    @property
    def display_name(self) -> str:
        return self.keyword.upper() if self.is_argument else self.flag

    def get_value(self, command: Command) -> Any:
        """Return the value of this option's keyword in `command`."""
        container = getattr(command, self.group) if self.group else command
        value = self.default if container is None else getattr(container, self.field)
        return not value if self.default is True else value


def flag_to_keyword(flag: str) -> str:
    """Convert `--min-tissue` to `min_tissue`, and a reserved word such as `--class` to `class_`."""
    name = flag.removeprefix("--").replace("-", "_")
    return f"{name}_" if iskeyword(name) else name


def collect_options(command: type[Command]) -> dict[str, Option]:
    """Return the options of `command` by keyword, with the inherited options last."""
    names = [name for base in command.__mro__ for name in get_annotations(base)]
    ordered_fields = sorted(fields(command), key=lambda field: names.index(field.name))
    return {option.keyword: option for field in ordered_fields for option in _expand_field(field)}


def collect_object_types(command: type[Command]) -> dict[str, type]:
    """Return the class of each keyword that takes an object: a group, `request` or `progress`."""
    annotations = ((field.name, *_parse_annotation(field)) for field in fields(command))
    return {name: types[0] for name, types, spec in annotations if not isinstance(spec, OptionSpec)}


def _expand_field(field: Field[Any]) -> Iterator[Option]:
    types, spec = _parse_annotation(field)
    default = field.default if field.default_factory is MISSING else field.default_factory()
    if isinstance(spec, OptionSpec):
        yield Option(field.name, None, types, default, spec)
    elif isinstance(spec, OptionGroup):
        for member in fields(types[0]):
            member_types, member_spec = _parse_annotation(member)
            if member.name == "path" and spec.path:
                yield Option("path", field.name, member_types, default, spec.path)
            elif member.name in (spec.include or [member.name]) and member.name not in spec.exclude:
                yield Option(member.name, field.name, member_types, member.default, member_spec)


def _parse_annotation(field: Field[Any]) -> tuple[tuple[Any, ...], Any]:
    """Return the field's types other than None, and its `OptionSpec`, `OptionGroup` or None."""
    hint, spec = get_args(field.type) if get_origin(field.type) is Annotated else (field.type, None)
    types = get_args(hint) if isinstance(hint, UnionType) else (hint,)
    return tuple(member for member in types if member is not NoneType), spec


def validate_keywords(command: type[Command], values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each value to the declared type of its option, and drop the values that are None.

    A group object, as in `execution=Execution(workers=2)`, supplies the values of its members.
    An individual keyword overrides the member of the same name.
    """
    options, object_types = collect_options(command), collect_object_types(command)
    validated_values: dict[str, Any] = {}
    for name, value in values.items():
        if name not in options and name not in object_types:
            raise make_unknown_name_error(name, options, f"{command.get_name()} has no option")
        if isinstance(value, object_types.get(name, ())):
            validated_values[OBJECT_KEY.format(name)] = value
            for keyword, option in options.items():
                if option.group == name and getattr(value, option.field) is not option.default:
                    validated_values.setdefault(keyword, getattr(value, option.field))
        elif value is not None:
            if name not in options:
                raise UsageError(f"{name} takes a {object_types[name].__name__}, not {value!r}")
            validated_values[name] = value
    return {
        name: convert_value(name, value, options[name].types) if name in options else value
        for name, value in validated_values.items()
    }


def make_unknown_name_error(name: str, valid_names: Collection[str], prefix: str) -> UsageError:
    matches = difflib.get_close_matches(name, valid_names, 1)
    return UsageError(f"{prefix} {name!r}" + (f"; did you mean {matches[0]}?" if matches else ""))


def instantiate_command[C: Command](command: type[C], values: Mapping[str, Any]) -> C:
    """Build `command` from `values` that `validate_keywords` has returned."""
    options = collect_options(command)
    arguments: dict[str, Any] = {}
    members_by_group: dict[str, dict[str, Any]] = {}
    for keyword, option in options.items():
        if keyword in values:
            is_path_missing = is_group_path_missing(option, options, values)
            check_option(not is_path_missing, f"{option.flag} needs --{option.group}")
            target = members_by_group.setdefault(option.group, {}) if option.group else arguments
            value = values[keyword]
            target[option.field] = not value if option.default is True else value
        elif option.default is MISSING:
            missing_option = f"{option.display_name}. {option.spec.help}"
            raise UsageError(f"{command.get_name()} needs {missing_option}")
    for name, object_type in collect_object_types(command).items():
        instance = values.get(OBJECT_KEY.format(name))
        if members := members_by_group.get(name):
            instance = replace(instance, **members) if instance else object_type(**members)
        if instance is not None:
            arguments[name] = instance
    return command(**arguments)


def is_group_path_missing(
    option: Option, options: Collection[str], set_keywords: Collection[str]
) -> bool:
    """Return whether `option` belongs to a group whose path option is not in `set_keywords`.

    For example, `--lesion` belongs to the group whose path option is `--annotations`.
    """
    return option.group in options and option.group not in set_keywords
