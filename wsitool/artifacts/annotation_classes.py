"""Class names of annotations: parsing them from options, and recognizing exclusion classes."""

import re

from wsitool.artifacts.names import normalize_key
from wsitool.errors import format_truncated_list
from wsitool.options.groups import StringOrSequence

# The CAMELYON16 data set uses the classes `exclusion` and `_2` for normal tissue inside a tumor.
EXCLUSION_CLASSES = {"exclusion", "_2", "exclude", "excluded", "ignore"}
QUPATH_IGNORED_SUFFIX = "*"
# A pixel (red, 0, 0) with `red` below this value encodes the class number `red`, as in the masks of
# the PANDA data set.
MIN_COLOR_INTENSITY = 64


def is_exclusion_class(name: str) -> bool:
    """Return whether annotations of class `name` are subtracted by default."""
    key = normalize_key(name)
    return key in EXCLUSION_CLASSES or key.endswith(QUPATH_IGNORED_SUFFIX)


def format_color_class(red: int, green: int, blue: int) -> str:
    """Return the class name of an 8-bit color in a mask image: a number, or `#rrggbb`."""
    if red == green == blue or (green == blue == 0 and red < MIN_COLOR_INTENSITY):
        return str(red)
    return f"#{red:02x}{green:02x}{blue:02x}"


def format_classes(classes: set[str]) -> str:
    return format_truncated_list(map(repr, classes), 20)


def parse_class_keys(names: StringOrSequence) -> list[str]:
    """Return the sorted, normalized class names in an option's values."""
    values = [names] if isinstance(names, str) else names
    return sorted({key for value in values for key in _split_class_list(normalize_key(str(value)))})


def _split_class_list(key: str) -> list[str]:
    """Split a `key` such as `3,4,5` into mask values. Any other text is a single class name.

    Three numbers are parsed as one RGB color if they include a 0 or a duplicate, and the largest is
    between `MIN_COLOR_INTENSITY` and 255.
    """
    if not re.fullmatch(r"\d+( ?, ?\d+)+", key):
        return [key]
    values = list(map(int, key.split(",")))
    is_color = len(values) == 3 and MIN_COLOR_INTENSITY <= max(values) <= 255
    if is_color and len(set(values) - {0}) < 3:
        return [format_color_class(*values)]
    return list(map(str, values))
