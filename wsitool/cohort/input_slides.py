"""Matching a table's ids to inputs that are regions of slides, or whose ids lack a directory."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from wsitool.artifacts.names import (
    DIRECTORY_SEPARATOR,
    PATH_SEPARATORS,
    SlideIdIndex,
    decode_file_name,
)
from wsitool.cohort.patients import group_slides
from wsitool.errors import InputError, format_truncated_list
from wsitool.slides.identity import REGION_SEPARATOR, Region, parse_slide_id

log = logging.getLogger(__name__)

# A core's row and column, or a fragment's number.
POSITION_PATTERN = re.compile(r"([A-Z]{0,2})0*(\d+)")
MIXED_LAYOUTS_MESSAGE = (
    "the regions of {} come from runs that split it differently, so they may overlap; compute them "
    "again from the slide, with --force"
)


@dataclass(frozen=True)
class InputSlides:
    """The slides and regions that a table is matched to."""

    ids: Collection[str] = ()
    regions: Mapping[str, Region] = field(default_factory=dict)  # for the `ids` that are regions
    find_slide_path: Callable[[str], Path | None] = lambda _: None  # takes one of `ids`

    @cached_property
    def region_ids_by_slide(self) -> dict[str, list[str]]:
        """The ids of each split slide's regions. Raise InputError if they may overlap."""
        region_ids: dict[str, list[str]] = {}
        for region_id in sorted(self.regions):
            region_ids.setdefault(self.get_whole_slide_id(region_id), []).append(region_id)
        for slide_id, ids in region_ids.items():
            if len({self.regions[region_id].layout_digest for region_id in ids}) > 1:
                raise InputError(MIXED_LAYOUTS_MESSAGE.format(slide_id))
        return region_ids

    @cached_property
    def _index(self) -> SlideIdIndex:
        return SlideIdIndex([*self.ids, *self.region_ids_by_slide])

    def get_whole_slide_id(self, input_id: str) -> str:
        region = self.regions.get(input_id)
        return region.parse_slide_id(input_id) if region else input_id

    def is_microarray_core(self, input_id: str) -> bool:
        region = self.regions.get(input_id)
        return bool(region and region.last_position and not region.last_position.isdecimal())

    def find_whole_slide_id(self, table_id: str) -> str:
        """Return the id of the slide that has the region `table_id`; otherwise `table_id`."""
        return next(map(self.get_whole_slide_id, self._index.find_matches(table_id)), table_id)

    def normalize_region_id(self, table_id: str) -> str:
        """Return `tma__A1` for `tma.tif__A01`, if `tma` is a split slide; otherwise `table_id`."""
        prefix, _, name = table_id.rpartition(REGION_SEPARATOR)
        region = self._find_any_region(slide_id := parse_slide_id(prefix))
        if not region or self._index.find_matches(table_id):
            return table_id
        if region.last_position and (position := POSITION_PATTERN.fullmatch(name.upper())):
            name = position[1] + position[2]
        return f"{slide_id}{REGION_SEPARATOR}{name}"

    def _find_any_region(self, slide_id: str) -> Region | None:
        ids = self.region_ids_by_slide.get(self.find_whole_slide_id(slide_id))
        return self.regions[ids[0]] if ids else None

    def find_shortened_ids(self, table_ids: Collection[str]) -> dict[str, str]:
        """Map each of `table_ids` such as `x__1` to the input `1`, if that is the file `x/1`.

        An input's id includes its directory only while another input has the same file name.
        """
        input_ids = {}
        for table_id in table_ids:
            parts = table_id.split(DIRECTORY_SEPARATOR)
            if len(parts) == 1 or self._index.find_matches(table_id):
                continue
            for start in range(1, len(parts)):
                input_id = DIRECTORY_SEPARATOR.join(parts[start:])
                if input_id not in table_ids and self._is_in_directory(input_id, parts[:start]):
                    input_ids[table_id] = input_id
        return input_ids

    def find_lengthened_id(self, table_name: str, table_id: str) -> str:
        """Return `x__1` for the name `x/1.svs` with the id `1`, if `x__1` is an input slide.

        A slide keeps the directory in its id, even if the table has no other file of that name.
        """
        *directories, _ = PATH_SEPARATORS.split(table_name)
        for start in range(len(directories)):
            slide_id = DIRECTORY_SEPARATOR.join([*directories[start:], table_id])
            if slide_id not in self.regions and self._index.find_matches(slide_id):
                return slide_id
        return table_id

    def _is_in_directory(self, input_id: str, names: list[str]) -> bool:
        """Return whether `names` are the directories that would extend `input_id` to the left."""
        member_id = self.region_ids_by_slide.get(input_id, [input_id])[0]
        if member_id not in self.ids or not (path := self.find_slide_path(member_id)):
            return False
        directories = map(decode_file_name, Path(os.path.abspath(path)).parent.parts)  # noqa: PTH100
        slide_parts = self.get_whole_slide_id(input_id).split(DIRECTORY_SEPARATOR)
        expected = DIRECTORY_SEPARATOR.join(["", *names, *slide_parts[:-1]])
        return DIRECTORY_SEPARATOR.join(directories).endswith(expected)

    def expand_slides(self, table_ids: Collection[str]) -> dict[str, list[str]]:
        """Map each of `table_ids` that is a split slide to its regions that have no row."""
        if not self.regions:
            return {}
        matches = {table_id: self._index.find_matches(table_id) for table_id in table_ids}
        listed_ids = set[str]().union(*matches.values())
        region_ids: dict[str, list[str]] = {}
        for table_id, slide_ids in matches.items():
            for slide_id in filter(self.region_ids_by_slide.__contains__, slide_ids):
                if slide_id in self.ids:
                    raise InputError(
                        f"the inputs have both the whole slide {slide_id} and its regions; keep "
                        "the outputs of --split-regions in a separate directory"
                    )
                ids = self.region_ids_by_slide[slide_id]
                region_ids.setdefault(table_id, []).extend(sorted(set(ids) - listed_ids))
        unmatched_ids = [key for key, slide_ids in matches.items() if not slide_ids]
        self._check_spelling(unmatched_ids, set[str]().union(*region_ids.values()))
        return region_ids

    def _check_spelling(self, unmatched_ids: Iterable[str], inheriting_ids: Set[str]) -> None:
        """Raise InputError if one of `unmatched_ids` is misspelled, and may mean an inheriting id.

        `inheriting_ids` are the regions that get their slide's row. Log a warning for an id that
        may instead be a lost region.
        """
        id_by_tokens = {_tokenize_id(key): key for key in sorted(inheriting_ids)}
        slide_ids, ambiguous_ids = set(map(self.get_whole_slide_id, inheriting_ids)), []
        for table_id in unmatched_ids:
            prefix, _, name = table_id.rpartition(REGION_SEPARATOR)
            suggestion = id_by_tokens.get(_tokenize_id(table_id))
            if not suggestion and (slide_id := self.find_whole_slide_id(prefix)) in slide_ids:
                if self._may_be_lost(slide_id, name):
                    ambiguous_ids.append(table_id)
                    continue
                candidate_ids = inheriting_ids & set(self.region_ids_by_slide[slide_id])
                suggestion = f"one of {format_truncated_list(sorted(candidate_ids))}"
            if suggestion:
                raise InputError(
                    f"the table lists {table_id}, which matches no region, so the region that it "
                    f"means would get its slide's row. Write {suggestion}, or remove the row"
                )
        if names := format_truncated_list(ambiguous_ids):
            log.warning(
                "these rows match no region: %s. If one is misspelled, the region that it means "
                "gets its slide's row instead",
                names,
            )

    def _may_be_lost(self, slide_id: str, name: str) -> bool:
        """Return whether `name` may be an empty position of `slide_id`, or an absent region."""
        ids = self.region_ids_by_slide[slide_id]
        region = self.regions[ids[0]]
        is_position = bool(region.last_position and POSITION_PATTERN.fullmatch(name))
        return is_position or len(ids) < region.count

    def link_patients(self, patient_by_id: Mapping[str, str]) -> dict[str, str]:
        """Map each id to one of the patients that shared slides connect to its patient."""
        if not self.regions:
            return dict(patient_by_id)
        return group_slides(
            {
                key: [("patient", patient), ("slide", self.find_whole_slide_id(key))]
                for key, patient in patient_by_id.items()
            }
        )

    def check_complete(
        self, table_ids: Iterable[str], excluded_ids: Iterable[str], allow_missing: bool
    ) -> None:
        """Raise InputError if one of `table_ids` is a split slide that lacks some of its regions.

        A region in `excluded_ids` is not expected. With `allow_missing`, log a warning instead.
        """
        slide_ids = {match for name in table_ids for match in self._index.find_matches(name)}
        absent_ids = (key for key in excluded_ids if not self._index.find_matches(key))
        excluded_counts = Counter(key.rpartition(REGION_SEPARATOR)[0] for key in absent_ids)
        descriptions = [
            f"{slide_id} ({len(ids)} of {count})"
            for slide_id, ids in self.region_ids_by_slide.items()
            if slide_id in slide_ids
            and len(ids) < (count := self.regions[ids[0]].count - excluded_counts[slide_id])
        ]
        if descriptions:
            message = f"labelled slides lack some regions: {format_truncated_list(descriptions)}"
            if not allow_missing:
                raise InputError(f"{message}; to go on without them, give --allow-missing")
            log.warning("%s", message)

    def check_positions(self, table_ids: Iterable[str]) -> None:
        """Raise InputError if one of `table_ids` lies beyond its slide's last row or column.

        A lost first row, column or fragment has then possibly shifted the names of all the others.
        """
        for table_id in table_ids:
            prefix, _, name = table_id.rpartition(REGION_SEPARATOR)
            region = self._find_any_region(prefix)
            last_position = region.last_position if region else None
            if last_position and _is_beyond(name.upper(), last_position):
                raise InputError(
                    f"the table lists {table_id}, but the regions of {prefix} end at "
                    f"{last_position}. If tissue is lost at the top or the left, or the slide is "
                    "rotated, every label would go to the wrong region. Compare the table with "
                    f"{prefix}.regions.png, and correct its ids or remove the lost regions' rows"
                )


NO_INPUTS = InputSlides()


def _tokenize_id(table_id: str) -> tuple[str, ...]:
    """Return the words and numbers of `table_id`, without case, separators or leading zeros."""
    return tuple(token.lstrip("0") for token in re.findall(r"\d+|[^\W\d_]+", table_id.casefold()))


def _is_beyond(name: str, last_position: str) -> bool:
    actual, last = map(POSITION_PATTERN.fullmatch, (name, last_position))
    if not (actual and last) or bool(actual[1]) != bool(last[1]):
        return False
    return int(actual[2]) > int(last[2]) or actual[1].rjust(2) > last[1].rjust(2)
