"""`--slide-mpp`: one resolution for every slide, or a table with one per slide."""

from collections.abc import Collection
from pathlib import Path

from wsitool.artifacts.names import SlideIdIndex, normalize_key, parse_slide_ids
from wsitool.cohort.table import SLIDE_COLUMNS, TextTable
from wsitool.errors import InputError, SetupError, UsageError, format_truncated_list
from wsitool.options.spec import InMemoryTable
from wsitool.recipes import PLAUSIBLE_MPP_RANGE, is_plausible_mpp

MPP_COLUMNS = ("mpp", "slide_mpp", "microns_per_pixel")
MPP_RANGE_TEXT = "between {:g} and {:g}".format(*PLAUSIBLE_MPP_RANGE)


class MppOverrides:
    """Resolutions in µm per pixel that replace the slides' metadata."""

    def __init__(self, option: object) -> None:
        self._option, self._mpp_by_slide = option, {}
        self._default = None if option is None else _parse_mpp(str(option))
        if self._default is not None and not is_plausible_mpp(self._default):
            raise UsageError(f"--slide-mpp must be {MPP_RANGE_TEXT}, got {option}")
        if option is not None and self._default is None:
            table = option if isinstance(option, InMemoryTable) else Path(str(option))
            if isinstance(table, Path) and not table.is_file():
                raise UsageError(f"--slide-mpp takes a number or a table, not {option}")
            try:
                self._mpp_by_slide = _read_mpp_table(TextTable.read(table, MPP_COLUMNS))
            except InputError as error:  # every slide would fail, so stop the run
                raise SetupError(str(error)) from error
        self._index = SlideIdIndex(self._mpp_by_slide)
        self._slide_by_key = {normalize_key(name): name for name in self._mpp_by_slide}

    def get_mpp(self, slide: str) -> float | None:
        """Return the override for the id `slide`, or None to use the slide's metadata."""
        names = self._index.find_matches(slide)
        if not names and (similar_id := self._slide_by_key.get(normalize_key(slide))):
            raise InputError(
                f"--slide-mpp lists {similar_id} and not {slide}; write the id exactly as in the "
                "slide's file name"
            )
        mpps = {self._mpp_by_slide[name] for name in names} - {None}
        if len(mpps) > 1:
            raise InputError("the --slide-mpp table gives this slide several resolutions; keep one")
        return next(iter(mpps), self._default)

    def check_any_match(self, slides: Collection[str]) -> None:
        """Raise SetupError if there is a table and it lists none of `slides`."""
        if self._mpp_by_slide and not any(map(self._index.find_matches, slides)):
            raise SetupError(
                f"--slide-mpp {self._option} lists none of the slides: the table has "
                f"{format_truncated_list(self._mpp_by_slide, 3)}, "
                f"and the slides are {format_truncated_list(slides, 3)}"
            )


def _parse_mpp(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))  # no resolution has a thousands separator
    except ValueError:
        return None


def _read_mpp_table(table: TextTable) -> dict[str, float | None]:
    hint = "give the column that name"
    columns = (table.require_column(names, hint) for names in (SLIDE_COLUMNS, MPP_COLUMNS))
    rows = [(number, name, text) for number, (name, text) in table.iter_rows(*columns) if name]
    ids, mpp_by_slide = parse_slide_ids(name for _, name, _ in rows), dict[str, float | None]()
    for number, name, text in rows:
        mpp = _parse_mpp(text) if text else None
        if text and (mpp is None or not is_plausible_mpp(mpp)):
            expected = f"a resolution {MPP_RANGE_TEXT} µm per pixel"
            raise InputError(f"{table.path}, row {number}: {text!r} is not {expected}")
        if mpp and mpp_by_slide.get(ids[name]) not in (None, mpp):
            raise InputError(f"{table.path}, row {number} lists {name} again with a different mpp")
        mpp_by_slide[ids[name]] = mpp or mpp_by_slide.get(ids[name])
    if not any(mpp_by_slide.values()):
        raise InputError(f"{table.path} gives no slide a resolution")
    return mpp_by_slide
