"""The handlers of the commands that print a result, and not only the paths that they write.

Each handler imports its implementation when called, so that `--help` loads no heavy library.
"""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from typer import Exit

import wsitool
from wsitool.cli.printing import print_rows, print_table
from wsitool.encoders.registry import ENCODER_SPECS
from wsitool.options import commands
from wsitool.options.groups import DEFAULT_ENCODER
from wsitool.recipes import TilingRecipe, format_value

if TYPE_CHECKING:
    from polars import DataFrame

log = logging.getLogger(__name__)


def run_doctor(_: commands.Doctor) -> None:
    from wsitool import diagnostics

    devices = diagnostics.describe_devices()
    libraries, readers = diagnostics.get_library_versions(), diagnostics.get_reader_versions()
    for title, descriptions in ("library", libraries), ("reader", readers), ("device", devices):
        print_table([title, ""], ((name, str(text)) for name, text in descriptions.items()))
        print(flush=True)
    usable_devices = [name for name, status in devices.items() if isinstance(status, str)]
    checks = [check for name in usable_devices for check in diagnostics.run_device_checks(name)]
    print_rows([check._asdict() for check in checks], diagnostics.DeviceCheck._fields, "table")
    if len(usable_devices) < len(devices) or any(check.problem for check in checks):
        raise Exit(1)


def run_encoders(options: commands.Encoders) -> None:
    columns = "name", "features", "licence", "gated", "hub_id", "size"
    values = (
        (
            spec.name,
            spec.features,
            spec.license,
            spec.gated,
            spec.hub_id,
            spec.tile_size or TilingRecipe.size,
        )
        for spec in ENCODER_SPECS.values()
    )
    print_rows([dict(zip(columns, row, strict=True)) for row in values], columns, options.format)
    log.info(
        f"The default is {DEFAULT_ENCODER}. --encoder also takes a timm name such as resnet18, "
        "the Hugging Face id of a timm or transformers model, or a model's directory."
    )


def run_explore(options: commands.Explore) -> None:
    from wsitool.api.explore import explore

    slides_error = None
    try:
        result = explore(options)
    except wsitool.SlidesFailedError as error:
        result, slides_error = error.run, error
    if options.like is not None:
        print_rows(result.table.to_dicts(), result.table.columns, options.format)
    if len(result.columns) and not options.quiet:
        columns = "column", "metric", "value", "low", "high", "chance", "classes", "patients"
        headings = [{"low": "95% from", "high": "to"}.get(name, name) for name in columns]
        print_table(headings, result.columns[columns].rows(), stderr=True)
    for path in result.files:
        print(path)
    if slides_error:
        raise slides_error


def run_info(options: commands.Info) -> None:
    from wsitool.api.info import describe_inputs

    descriptions = describe_inputs(options)
    rows = [{key: format_value(row[key]) for key in row} for row in descriptions.to_rows()]
    if options.format == "table":
        for row in rows:
            print_table([row.pop("kind"), row.pop("path")], row.items())
            print()
    else:
        columns = list(dict.fromkeys(column for row in rows for column in row))
        print_rows(descriptions if options.format == "json" else rows, columns, options.format)
    if descriptions.failures:
        raise Exit(1)


def run_predict(options: commands.Predict) -> None:
    from wsitool.api.predict import predict
    from wsitool.artifacts.prediction_table import SLIDE_IDS_COLUMN

    slides_error = None
    try:
        table = predict(options).table
    except wsitool.SlidesFailedError as error:
        table, slides_error = error.run.table, error
    if options.format != "json":  # CSV and tables omit the list; `slide_id` has the same ids
        table = table.drop(SLIDE_IDS_COLUMN, strict=False)
    if options.format == "table":
        table = table.drop("model")
        if "patient_id" in table.columns:
            log.info("each row is a patient's prediction, from all of the slides listed in it")
        _print_prediction_tables(table)
    else:
        print_rows(table.to_dicts(), table.columns, options.format)
    if slides_error:
        raise slides_error


def _print_prediction_tables(table: DataFrame) -> None:
    """Print the predictions, then the tissue class areas and core lengths as separate tables.

    One table with all columns would be too wide for a terminal.
    """
    from wsitool.artifacts.tissue_areas import split_area_columns

    tables = filter(None, split_area_columns(table.to_dicts()))
    for index, rows in enumerate(tables):
        print(end="\n" if index else "")
        print_rows(rows, list(rows[0]), "table")


def run_view(options: commands.View) -> None:
    from wsitool.api.view import view

    with view(options) as viewer, suppress(KeyboardInterrupt):
        print(viewer.url, flush=True)
        log.info("the viewer runs until you press Ctrl-C")
        viewer.wait()
