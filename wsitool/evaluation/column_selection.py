"""Select the columns of the label table that `evaluate` reads in addition to the targets."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from wsitool.artifacts.names import normalize_key
from wsitool.cohort.labels import open_table
from wsitool.cohort.table import is_same_header
from wsitool.errors import check_option
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.subgroups import Grouping
from wsitool.options.commands import Evaluate

DEFAULT_DESCRIBED_COLUMNS = "age", "sex", "gender", "race", "stage", "grade"


class ColumnSelection(NamedTuple):
    site: str | None
    groupings: list[Grouping]
    grouped: dict[str, str]  # maps the site and `--by` columns to the option that names each
    described: dict[str, str]  # maps the patient characteristics table's columns to "--describe"


def select_columns(options: Evaluate, sets: Sequence[PredictionSet]) -> ColumnSelection:
    """Resolve `--site-column`, `--by` and `--describe`, with defaults from the training runs."""
    target_columns = [name for source in sets for name in source.targets.columns]
    header = open_table(options.labels, target_columns).header
    training_sites = (source.run_config.get("site_column") for source in sets)
    site = options.labels.site_column or next(iter(_find_headers(header, training_sites)), None)
    groupings = [Grouping.from_option(text, header) for text in dict.fromkeys(options.by)]
    grouping_columns = [grouping.column for grouping in groupings]
    check_option(
        len(set(map(normalize_key, grouping_columns))) == len(grouping_columns),
        "--by names the same column twice",
    )
    grouped = dict.fromkeys(grouping_columns, "--by") | ({site: "--site-column"} if site else {})
    model_covariates = filter(None, (source.model.covariates for source in sets if source.model))
    covariates = [name for description in model_covariates for name in description["names"]]
    default_columns = _find_headers(header, [*covariates, *DEFAULT_DESCRIBED_COLUMNS, *grouped])
    described = dict.fromkeys(options.describe or default_columns, "--describe")
    return ColumnSelection(site, groupings, grouped, described)


def _find_headers(header: Sequence[str], names: Iterable[str | None]) -> list[str]:
    """Return the item of `header` that matches each of `names`. Skip absent or ambiguous names."""
    matches = ([text for text in header if is_same_header(text, name)] for name in names if name)
    return list(dict.fromkeys(match[0] for match in matches if len(match) == 1))
