"""Deriving slide ids from paths, and matching the names in users' tables to them."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile

from wsitool.slides.identity import parse_slide_id

TCGA_UUID = re.compile(r"(?<=^tcga-\w\w-\w{4}-\w{3}-\w\w-\w{3})\.[0-9a-f-]{36}$")
FEATURE_SUFFIX = re.compile(r"\.(h5|pt|npy)$", re.IGNORECASE)
DIRECTORY_SEPARATOR = "__"  # between the directory names and the file name in a slide id
PATH_SEPARATORS = re.compile(r"[/\\]+")
INTEGER_PATTERN = re.compile(r"\+?0*(\d+)(?:[.,]0+)?")


def decode_text(content: bytes) -> str:
    """Decode UTF-8, or one of the encodings that Windows programs write."""
    from ftfy import guess_bytes

    return guess_bytes(content)[0].removeprefix("\ufeff")


def decode_file_name(file_name: str) -> str:
    """Return valid Unicode for a file name that may be in a legacy encoding."""
    return file_name if file_name.isprintable() else decode_text(os.fsencode(file_name))


def disambiguate_ids(slide_id: str, directories: Sequence[Sequence[str]]) -> list[str]:
    """Return a unique id for each of several slides that have the same `slide_id`.

    `directories` has the path components of each slide's directory. The components after their
    common prefix are prepended to `slide_id`, as in `carcinoma__2` and `luteal__2`.
    """
    levels = zip(*directories, strict=False)
    common_count = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    prefixes = (map(decode_file_name, parts[common_count:]) for parts in directories)
    return [DIRECTORY_SEPARATOR.join([*prefix, slide_id]) for prefix in prefixes]


def parse_slide_ids(names: Iterable[str]) -> dict[str, str]:
    """Map each name in a table, which may have directories and a suffix, to its slide id."""
    groups: dict[str, dict[str, list[str]]] = {}  # slide id → name → directory components
    for name in names:
        *parts, file_name = PATH_SEPARATORS.split(name)
        groups.setdefault(parse_slide_id(FEATURE_SUFFIX.sub("", file_name)), {})[name] = parts
    ids: dict[str, str] = {}
    for slide_id, group in groups.items():
        if all(group.values()):
            ids |= zip(group, disambiguate_ids(slide_id, list(group.values())), strict=True)
        else:
            ids |= dict.fromkeys(group, slide_id)
    return ids


def normalize_key(text: str) -> str:
    """Normalize letter case, Unicode form, whitespace and the notation of an integer."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".\0").split())
    return number[1] if (number := INTEGER_PATTERN.fullmatch(key)) else key


class SlideIdIndex:
    """Finds the slide ids that match a name.

    An exact match has priority. Otherwise, letter case, Unicode form and the UUID that follows a
    TCGA barcode are ignored.
    """

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids = set(ids)
        self._ids_by_barcode: dict[str, list[str]] = {}
        for name in sorted(self._ids):
            self._ids_by_barcode.setdefault(TCGA_UUID.sub("", _fold_case(name)), []).append(name)

    def find_matches(self, name: str) -> list[str]:
        if name in self._ids:
            return [name]
        folded_name = re.sub(r"^(\d+)\.0$", r"\1", _fold_case(name))  # pandas writes 7 as 7.0
        barcode = TCGA_UUID.sub("", folded_name)
        matches = self._ids_by_barcode.get(barcode, [])
        if folded_name == barcode:
            return list(matches)
        # `name` has a UUID, so exclude the ids with another UUID: they are different scans.
        return [match for match in matches if _fold_case(match) in (folded_name, barcode)]


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
