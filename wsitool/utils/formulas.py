"""Escaping of table values that a spreadsheet would evaluate as formulas."""

import re

# Leading apostrophes are part of the match, so that escaping is reversible.
FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)
NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+([.,]\d+)?([eE][+-]?\d+)?")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to `text` if it starts like a formula and is not a negative number."""
    is_formula = FORMULA_PATTERN.match(text) and not NEGATIVE_NUMBER_PATTERN.fullmatch(text)
    return f"'{text}" if is_formula else text


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that `escape_formula` adds."""
    return text[1:] if text.startswith("'") and FORMULA_PATTERN.match(text) else text
