"""The Jinja environment for every package's `templates/` directory. HTML is autoescaped."""

import re
from pathlib import Path

import jinja2

from wsitool.recipes import format_value


def _escape_markdown(text: object) -> str:
    return re.sub(r"[^\w .,+/-]", lambda match: f"&#{ord(match[0])};", str(text))


def _format_setting(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {_format_setting(item)}" for name, item in value.items())
    if isinstance(value, tuple | list):
        return ", ".join(map(_format_setting, value))
    return format_value(value)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(sorted(Path(__file__).parents[1].glob("**/templates"))),
    autoescape=jinja2.select_autoescape(["html"]),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters |= {"markdown": _escape_markdown, "format_setting": _format_setting}
_ENVIRONMENT.policies["json.dumps_kwargs"] = {}  # no sort_keys, so that classes keep their order
get_template = _ENVIRONMENT.get_template


def render_page(name: str, /, **values: object) -> bytes:
    """Render the template `name` as UTF-8, replacing undecodable characters of file names."""
    return get_template(name).render(values).encode(errors="replace")
