"""The input and output paths of a command that are known before it starts.

Per-slide outputs are checked in `pipeline/step.py`, and model files in `training/outputs.py`.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.prediction_table import PART_DESCRIPTIONS, PREDICTIONS_FILE, get_part_path
from wsitool.options import commands
from wsitool.options.base import Command
from wsitool.options.groups import CONFIG_SUFFIX
from wsitool.options.parsing import collect_options
from wsitool.quality.record import QUALITY_TABLE_NAME

EVALUATION_TABLES = "metrics.parquet", "patients.parquet", "classes.parquet", "errors.parquet"
ANNOTATION_TABLES = "maps.parquet", "areas.parquet"
SLIDES_TABLE, COLUMNS_TABLE = "slides.parquet", "columns.parquet"


def list_summary_outputs(options: Command) -> list[Path]:
    """Return the paths of the outputs that cover all slides, such as tables and `index.html`."""
    names: list[str]
    match options:
        case commands.Qc(summary=True):
            names = [QUALITY_TABLE_NAME, INDEX_FILE]
        case commands.Predict(summary=True):
            part_names = (get_part_path(Path(), part).name for part in PART_DESCRIPTIONS)
            names = [PREDICTIONS_FILE, *part_names]
        case commands.Evaluate():
            names = [
                *EVALUATION_TABLES,
                INDEX_FILE,
                *(ANNOTATION_TABLES if options.annotations else ()),
            ]
        case commands.Explore(like=None):
            names = [SLIDES_TABLE, COLUMNS_TABLE, INDEX_FILE]
        case _:
            return []
    return [options.out / name for name in names]


def iterate_input_paths(options: Command) -> Iterator[Path]:
    """Yield each option value that may be an input file, except `COMMAND.config.toml` files."""
    for option in collect_options(type(options)).values():
        if Path in option.types or option.is_argument:
            value = option.get_value(options)
            values = value if isinstance(value, list | tuple) else [value]
            paths = (Path(item) for item in values if isinstance(item, str | os.PathLike))
            yield from (path for path in paths if not path.name.endswith(CONFIG_SUFFIX))
