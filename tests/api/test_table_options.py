"""CLI errors for ambiguous label tables. Each test reruns with the option that the error names."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import pytest

import wsitool
from tests.bags import (
    make_features,
    read_prediction_table,
    run_train,
    write_bag,
    write_cohort,
    write_labels,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("disable_cohort_repetition")]

MONTHS = [3 + 4 * index for index in range(24)]
EVENTS = [1, 1, 0]
AGES = [999 if index % 8 == 0 else 40 + 2 * index for index in range(24)]
SURVIVAL_OPTIONS = "--time-column", "os_months", "--event-column", "event"


@pytest.fixture(autouse=True)
def _write_features(_use_temporary_directory, skip_report):
    write_cohort()


def parse_suggested_option(result, flag, index=0):
    """Return occurrence `index` of `flag` in the error message, with its shell-split value."""
    text = " ".join(result.stderr.partition("error:")[2].split())
    values = re.findall(rf"{flag} ('[^']*'|[^\s,;]+)", text)
    return flag, *shlex.split(values[index])


def read_splits():
    return pl.read_parquet("model/run/splits.parquet")


def read_patients():
    return pl.read_parquet("evaluation/patients.parquet")


def run_evaluate(cli, *options, source="model", labels="labels.csv", status=0):
    return cli("evaluate", source, "--labels", labels, *options, status=status)


def assert_events_are_scored(events):
    patients = read_patients()
    assert patients["event"].n_unique() == 2
    indices = [int(patient[1:]) for patient in patients["patient_id"]]
    assert patients["event"].to_list() == [bool(events[index % len(events)]) for index in indices]
    np.testing.assert_allclose(patients["time"], [MONTHS[index] for index in indices])


@pytest.mark.parametrize("options", [(), ("--patient-column", "patient_id")])
def test_case_control_column_does_not_merge_patients(cli, options):
    run_train(cli, *options, labels=write_labels(case=["case", "control"]))
    assert set(read_splits()["patient_id"]) == {f"p{index}" for index in range(24)}


def test_suggested_patient_pattern_is_stored_in_model(cli):
    slides = [f"patient_{index // 2:03}_node_{index % 2}" for index in range(24)]
    for index, slide in enumerate(slides):
        write_bag(f"nodes/{slide}.npy", make_features(index))
    write_labels(slide_id=None, patient_id=None, patient=slides, label=[*"aabb"])
    options = "--slide-column", "patient"
    suggestion = parse_suggested_option(
        run_train(cli, *options, inputs=["nodes"], status=1), "--patient-pattern"
    )
    result = cli("explore", "nodes", "--labels", "labels.csv", *options, status=1)
    assert parse_suggested_option(result, "--patient-pattern") == suggestion
    run_train(cli, *options, *suggestion, "--per", "patient", inputs=["nodes"])
    assert read_splits()["patient_id", "split"].n_unique() == 12
    run_evaluate(cli, *options)
    assert set(read_patients()["patient_id"]) <= {slide[:11] for slide in slides}
    cli("predict", "nodes")
    assert len(read_prediction_table()) == 12


def test_class_directories_with_shared_stems_need_a_pattern(cli):
    for index in range(24):
        name = f"{'ab'[index // 12]}/SOB_B_A-14-{22000 + index // 3}AB-40-{index % 3:03}.npy"
        write_bag(f"classes/{name}", make_features(index))
    result = run_train(cli, inputs=["classes"], labels="classes", status=1)
    assert "24 slides into 8 patients" in " ".join(result.stderr.split())
    run_train(
        cli,
        *parse_suggested_option(result, "--patient-pattern", 1),
        inputs=["classes"],
        labels="classes",
    )
    assert read_splits()["patient_id"].n_unique() == 24
    run_evaluate(cli, labels="classes")


def test_recurrence_free_is_censored(cli):
    write_labels(os_months=MONTHS, event=["Recurrence", "Recurrence", "Recurrence-free"])
    assert "Recurrence is an event (16 rows)" in run_train(cli, *SURVIVAL_OPTIONS).stderr
    run_evaluate(cli)
    assert_events_are_scored(EVENTS)


def test_suggested_event_value_is_stored_in_model(cli):
    write_labels(
        os_months=MONTHS, event=["deceased tumor specific", "deceased otherwise", "living"]
    )
    suggestion = parse_suggested_option(
        run_train(cli, *SURVIVAL_OPTIONS, status=1), "--event-value", 1
    )
    run_train(cli, *SURVIVAL_OPTIONS, *suggestion)
    run_evaluate(cli)
    assert_events_are_scored([1, 0, 0])
    write_labels(os_months=MONTHS, event=["deceased tumor specific", "lost", "living"])
    run_evaluate(cli, *parse_suggested_option(run_evaluate(cli, status=1), "--event-value"))
    assert_events_are_scored([1, 0, 0])


def test_suggested_censored_column_is_stored_in_model(cli):
    write_labels(os_months=MONTHS, censorship=[0, 0, 1], event=EVENTS)
    result = run_train(cli, *SURVIVAL_OPTIONS[:3], "censorship", status=2)
    run_train(cli, *SURVIVAL_OPTIONS[:2], *parse_suggested_option(result, "--censored-column"))
    for options in ((), ("--event-column", "event")):
        run_evaluate(cli, *options)
        assert_events_are_scored(EVENTS)
    run_evaluate(
        cli, "--event-column", "censorship", *parse_suggested_option(result, "--event-value")
    )
    assert_events_are_scored([0, 0, 1])


def test_suggested_missing_value_equals_empty_cells(cli):
    options = "--covariate", "age"
    write_labels("empty.csv", age=["" if age == 999 else age for age in AGES])
    write_labels(age=AGES)
    run_train(
        cli,
        *options,
        *parse_suggested_option(run_train(cli, *options, status=1), "--missing-value"),
    )
    run_train(cli, *options, "-o", "control", labels="empty.csv")
    cli("predict", "features", "--clinical", "labels.csv")
    cli("predict", "features", "--clinical", "empty.csv", "--model", "control", "-o", "expected")
    actual, expected = read_prediction_table(), read_prediction_table("expected")
    assert actual.drop("model").equals(expected.drop("model"))
    result = cli("explore", "features", "--labels", "labels.csv", "--by", "age", status=1)
    assert parse_suggested_option(result, "--missing-value") == ("--missing-value", "age=999")


def test_missing_value_without_column_does_not_silently_remove_times(cli):
    write_labels(age=AGES, days=[999, *range(100, 2400, 100)], event=EVENTS)
    options = (
        "--time-column",
        "days",
        *SURVIVAL_OPTIONS[2:],
        "--covariate",
        "age",
        "--missing-value",
        999,
    )
    run_train(
        cli,
        *options,
        *parse_suggested_option(run_train(cli, *options, status=1), "--missing-value", 1),
    )
    assert len(read_splits()) == 24


def test_top_coded_age_is_logged(cli):
    write_labels(age=[50, 60, ">89"])
    assert ">89 is read as 90" in run_train(cli, "--covariate", "age").stderr
    covariate_model = json.loads(Path("model/model.json").read_text())["covariates"]["model"]
    (covariate,) = covariate_model["covariates"]
    assert covariate["levels"] is None


def test_times_are_converted_to_model_unit(cli):
    run_train(cli, *SURVIVAL_OPTIONS, labels=write_labels(os_months=MONTHS, event=EVENTS))
    days = [month * 365.25 / 12 for month in MONTHS]
    write_labels(os_days=days, time=days, died=EVENTS)
    result = run_evaluate(cli, "--time-column", "os_days", "--event-column", "died", status=2)
    suggested_event_option = parse_suggested_option(result, "--event-column", 1)
    run_evaluate(cli, *parse_suggested_option(result, "--time-column", 1), *suggested_event_option)
    assert_events_are_scored(EVENTS)
    write_labels(time=days, event=EVENTS)
    options = "--time-column", "os_months=time"
    run_evaluate(
        cli, *options, *parse_suggested_option(run_evaluate(cli, *options, status=1), "--time-unit")
    )
    assert_events_are_scored(EVENTS)


def write_workbook(endpoint_by_sheet):
    workbook = openpyxl.Workbook()
    workbook.active.append([None, "OS is death from any cause"])
    for title, endpoint in endpoint_by_sheet.items():
        sheet = workbook.create_sheet(title)
        sheet.append([None, "bcr_patient_barcode", endpoint, f"{endpoint}.time"])
        for index, month in enumerate(MONTHS):
            sheet.append([index, f"p{index}", EVENTS[index % 3], month])
    workbook.save("clinical.xlsx")
    return "clinical.xlsx"


def test_sheet_is_selected_by_its_columns(cli):
    path = write_workbook({"Extra": "PFS", "CDR": "OS"})
    slide_table = "--slide-table", write_labels("slides.csv", label=None)
    run_train(cli, "--time-column", "OS.time", "--event-column", "OS", *slide_table, labels=path)
    write_workbook({"First cohort": "OS", "Second cohort": "OS"})
    suggestion = parse_suggested_option(
        run_evaluate(cli, *slide_table, labels=path, status=1), "--sheet"
    )
    run_evaluate(cli, *slide_table, *suggestion, labels=path)
    assert_events_are_scored(EVENTS)


def test_negated_where_excludes_rows(cli):
    run_train(cli, "--where", "site!=a", labels=write_labels(site=["a", "b", ""]))
    assert set(read_splits()["slide_id"]) == {f"s{index}" for index in range(24) if index % 3}


def test_allow_missing_ignores_class_of_missing_slides(cli):
    patients = [*(f"p{index}" for index in range(27)), ""]
    write_labels(count=28, label=[*"ab" * 12, *"cccc"], patient_id=patients)
    run_train(cli, "--allow-missing")
    assert json.loads(Path("model/model.json").read_text())["classes"] == ["a", "b"]
    run_evaluate(cli, "--allow-missing")


def test_compressed_parquet_over_the_limit_is_rejected(cli):
    notes = pl.repeat("x" * 10_000, 21_000)
    pl.select(slide_id=pl.lit("s0"), label=pl.lit("a"), notes=notes).write_parquet("labels.parquet")
    assert "200 MB" in run_train(cli, labels="labels.parquet", status=1).stderr


def test_config_file_and_python_accept_table_options(cli):
    write_labels(time=MONTHS, status=[2, 2, 1], age=AGES, patient_id=None)
    options = {
        "time_column": "time",
        "event_column": "status",
        "event_value": 2,
        "time_unit": "months",
        "missing_value": [999],
        "covariate": "age",
        "patient_pattern": r"(\d+)",
    }
    wsitool.train("features", "labels.csv", arch="mean", set={"epochs": 1}, **options)
    cli("train", "--config", "model/run/train.config.toml", "-o", "repeated")
    original_model, repeated_model = (
        json.loads(Path(name, "model.json").read_text()) for name in ("model", "repeated")
    )
    assert original_model["targets"] == repeated_model["targets"]
    (target,) = original_model["targets"]
    assert (target["declared_unit"], target["event_values"]) == ("months", ["2"])
