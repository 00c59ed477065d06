"""Recognition of a model's training patients by `evaluate` and `train --init`."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest

import wsitool
from tests.bags import run_train, write_cohort, write_labels
from tests.conftest import create_once
from wsitool.artifacts.prediction_table import PredictionTableMetadata
from wsitool.artifacts.records import compute_digest, from_versioned_json
from wsitool.artifacts.training_set import TrainingOverlap
from wsitool.cohort.labels import SlideRecord
from wsitool.evaluation.leakage import find_leakage
from wsitool.evaluation.prediction_sets import find_prediction_sets

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition", "skip_figures")

SLIDE_COUNT, TEST_SLIDE_COUNT = 16, 4
SPLITS = ["train"] * 8 + ["val"] * 4 + ["test"] * TEST_SLIDE_COUNT
format_mrn = "70000{:02}".format  # a medical record number


@pytest.fixture
def trained_model(disable_cohort_repetition, shared_directory):
    """Copy `features/`, `labels.csv` and `model/`, which was trained on s0 to s11.

    `reextracted/` has features with the same slide ids but different contents.
    """

    def create_model(directory):
        features = write_cohort(directory / "features", SLIDE_COUNT)
        write_cohort(directory / "reextracted", SLIDE_COUNT, seed=1)
        labels = write_labels(directory / "labels.csv", SLIDE_COUNT, split=SPLITS)
        settings = {"epochs": 2, "width": 8}
        wsitool.train(features, labels, directory / "model", arch="mean", set=settings)

    source = create_once(shared_directory / "leakage", create_model)
    shutil.copytree(source, ".", dirs_exist_ok=True)


def count_scored_slides(cli, labels, *options):
    result = cli("evaluate", "predictions", "--labels", labels, "--format=json", *options)
    return next(row["count"] for row in json.loads(result.stdout) if row["metric"] == "auc")


def predict_renamed_slides(cli, directory, **columns):
    """Rename slides s0, s1, … of `directory` to x0, x1, …, predict them, and write their labels."""
    for path in list(Path(directory).glob("s*.npy")):
        path.rename(path.with_name(f"x{path.name[1:]}"))
    cli("predict", directory)
    return write_labels("new.csv", SLIDE_COUNT, slide_id="x{}".format, **columns)


@pytest.mark.usefixtures("trained_model")
class TestTrainedModel:
    def test_contents_identify_renamed_slides_after_model_moved(self, cli):
        labels = predict_renamed_slides(cli, "features", patient_id="q{}".format)
        shutil.move("model", "moved")
        assert count_scored_slides(cli, labels) == TEST_SLIDE_COUNT

    def test_ids_identify_slides_with_changed_contents(self, cli):
        cli("predict", "reextracted")
        result = cli("evaluate", "predictions", "--labels", "labels.csv")
        assert set(pl.read_parquet("evaluation/metrics.parquet")["count"]) == {TEST_SLIDE_COUNT}
        assert "--patient-ids other" in " ".join(result.stderr.split())
        assert count_scored_slides(cli, "labels.csv", "--patient-ids=other") == SLIDE_COUNT

    def test_matching_patient_ids_alone_require_patient_ids_option(self, cli):
        labels = predict_renamed_slides(cli, "reextracted")
        result = cli("evaluate", "predictions", "--labels", labels, status=1)
        assert "--patient-ids other" in result.stderr
        assert count_scored_slides(cli, labels, "--patient-ids=other") == SLIDE_COUNT
        assert count_scored_slides(cli, labels, "--patient-ids=same") == TEST_SLIDE_COUNT

    def test_init_applies_same_rule_as_evaluate(self, cli):
        def run_fine_tuning(*options, status, **columns):
            labels = write_labels("new.csv", SLIDE_COUNT, split=SPLITS[::-1], **columns)
            arguments = {"inputs": ["reextracted"], "labels": labels, "status": status}
            result = run_train(cli, "--init", "model", "-o", "tuned", *options, **arguments)
            return " ".join(result.stderr.split())

        assert "held-out slides: s0, s1, s2" in run_fine_tuning(patient_id=None, status=1)
        stderr = run_fine_tuning(patient_id=lambda index: f"p{index + 1}", status=1)
        assert "--patient-ids same" in stderr
        run_fine_tuning("--patient-ids", "other", status=0)

    def test_patients_are_matched_with_hash_key_or_run_directory(self, cli, monkeypatch):
        def can_match_patients():
            return find_prediction_sets("predictions")[0].overlap.has_current_key

        Path("reextracted/s0.npy").rename("features/second.npy")
        cli("predict", "features")
        with Path("labels.csv").open("a") as file:
            file.write("second,P0,normal,train\n")
        shutil.move("model", "moved")
        assert count_scored_slides(cli, "labels.csv") == TEST_SLIDE_COUNT
        monkeypatch.setenv("WSITOOL_CACHE", str(Path("cache_of_another_user").absolute()))
        assert not can_match_patients()
        monkeypatch.setenv("WSITOOL_MODEL", "moved")
        assert can_match_patients()
        assert count_scored_slides(cli, "labels.csv") == TEST_SLIDE_COUNT


def test_evaluate_uses_patient_column_of_model(cli):
    columns = {"patient_id": None, "person_code": "H70000{:02}".format}
    write_cohort(count=SLIDE_COUNT), write_cohort("new", SLIDE_COUNT, seed=1)
    write_labels(count=SLIDE_COUNT, split=SPLITS, case_id="A{}".format, **columns)
    run_train(cli, "--patient-column=person_code")
    labels = predict_renamed_slides(cli, "new", case_id="B{}".format, **columns)
    assert count_scored_slides(cli, labels) == TEST_SLIDE_COUNT


def test_second_id_column_identifies_training_patients(cli):
    write_cohort(count=SLIDE_COUNT), write_cohort("new", SLIDE_COUNT, seed=1)
    run_train(cli, labels=write_labels(count=SLIDE_COUNT, split=SPLITS, mrn=format_mrn))
    labels = predict_renamed_slides(cli, "new", patient_id="q{}".format, MRN=format_mrn)
    assert count_scored_slides(cli, labels) == TEST_SLIDE_COUNT


@pytest.mark.parametrize(
    ("training_ids", "scored_ids", "patient_ids", "expected"),
    [
        (("a", "P1"), ("a", "p1"), None, "leak"),
        (("a", "YILDIZ"), ("A", "Yıldız"), None, "leak"),
        (("a", "p1"), ("a", "a"), None, "leak"),
        (("a", "a"), ("a", "p1"), None, "leak"),
        (("a", "p1"), ("a", "p1"), "other", "none"),
        (("a", "p1"), ("a", "p2"), None, "none"),
        (("a", "p1"), ("b", "p1"), None, "ambiguous"),
        (("a", "p1"), ("b", "p1"), "same", "leak"),
        (("a", "MRN1234567"), ("b", "mrn1234567"), None, "leak"),
    ],
)
def test_ids_decide_when_contents_differ(training_ids, scored_ids, patient_ids, expected):
    """`training_ids` and `scored_ids` are each a (slide id, patient id) pair."""
    columns = ["slide_id", "patient_id", "identifiers"]
    training_set = pl.DataFrame([(*training_ids, None)], columns, orient="row")
    id_collisions = [scored_ids[0]] if scored_ids[0].lower() == training_ids[0] else []
    overlap = TrainingOverlap([], id_collisions, [], [], "").with_digests(training_set)
    leakage = find_leakage([SlideRecord(*scored_ids, None, {})], overlap, patient_ids)
    actual = "leak" if leakage.slide_ids else "ambiguous" if leakage.ambiguous_records else "none"
    assert actual == expected


def test_format_2_digests_identify_training_patients():
    digests = {"pairs": [compute_digest(["a", "p1"])], "patients": [compute_digest(["p1"])]}
    content = {"format_version": 2, "model": "m", "model_folder": "..", "targets": []}
    content["overlap"] = digests | {"slides": [], "namesakes": []}
    overlap = from_versioned_json(content, PredictionTableMetadata, Path()).overlap
    records = [SlideRecord(*ids, None, {}) for ids in (("a", "P1"), ("b", "P1"), ("c", "P2"))]
    assert find_leakage(records, overlap, None).slide_ids == {"a", "b"}
