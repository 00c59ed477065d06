"""`--set key=value`: parse overrides and apply them to settings dataclasses."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

from wsitool.errors import UsageError

BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number"}


def apply_overrides(overrides: Mapping[str, object], *defaults: Any) -> list[Any]:
    """Return a copy of each dataclass in `defaults`, with the overrides that name its fields.

    Setting `schedule` loads that schedule's defaults before the other overrides are applied.
    """
    valid_names = [field.name for settings in defaults for field in dataclasses.fields(settings)]
    for name in overrides:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, 1)
            hint = f" (did you mean {matches[0]}?)" if matches else ""
            raise UsageError(f"unknown setting {name!r}{hint}; there are: {', '.join(valid_names)}")
    results = []
    for settings in defaults:
        field_types = get_type_hints(type(settings))
        changes = {
            name: _parse_setting(name, str(value), field_types[name])
            for name, value in overrides.items()
            if name in field_types
        }
        if "schedule" in changes:
            settings = settings.with_schedule_defaults(changes["schedule"])
        results.append(dataclasses.replace(settings, **changes))
    return results


def _parse_setting(name: str, text: str, value_type: Any) -> object:
    literals = get_args(value_type)
    choices = BOOLEANS if value_type is bool else {literal: literal for literal in literals}
    try:
        return choices[text.strip().lower()] if choices else value_type(text)
    except KeyError, ValueError:
        expected = " or ".join(literals) or TYPE_DESCRIPTIONS[value_type]
        raise UsageError(f"setting {name} takes {expected}, not {text!r}") from None
