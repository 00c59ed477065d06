"""`train --screen-encoder`, and prediction with the model that it saves."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import wsitool
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import read_model_info
from wsitool.cohort.splits import MemberId
from wsitool.errors import InputError, SetupError, UsageError
from wsitool.inference.composition import build_selector
from wsitool.inference.model import Model
from wsitool.inference.slide_predictor import PredictStep
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.lazy_encoder import LazyEncoder
from wsitool.pipeline.pipeline import Pipeline
from wsitool.training import screening, screening_options
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.plan import MemberPlan, TrainingRun
from wsitool.training.screened_trainer import ScreenedTrainer
from wsitool.training.trainer import Trainer

pytestmark = pytest.mark.slow

BUDGET = 5
SETTINGS = {"epochs": 1, "width": 8}
SCREEN_WEIGHTS_SEED = 1


@contextmanager
def record_work():
    """Record the tiles that are encoded and the networks that are trained, and train few epochs."""
    record = SimpleNamespace(tiles=Counter(), networks=[], screen_weights={})
    encode_tiles, train_network = LazyEncoder.encode_tiles, Trainer._train_network

    def record_tiles(encoder, reader, advance):
        key = encoder.checkpoint.recipe.weights_sha256, reader.slide.info.id, reader.grid.mpp
        record.tiles.update((*key, x, y) for x, y in reader.grid.coordinates.tolist())
        return encode_tiles(encoder, reader, advance)

    def record_network(trainer, info, cohort, artifacts):
        result = train_network(trainer, info, cohort, artifacts)
        record.networks.append(
            SimpleNamespace(info=result.model.info, cohort=cohort, artifacts=artifacts)
        )
        return result

    def record_selector(recipe, screen, pipeline):
        record.screen_weights[screen.info.id] = screen.info.weights_sha256
        return build_selector(recipe, screen, pipeline)

    with (
        mock.patch.object(LazyEncoder, "encode_tiles", record_tiles),
        mock.patch.object(Trainer, "_train_network", record_network),
        mock.patch("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 1),
        mock.patch.object(screening_options, "INNER_FOLD_COUNT", 2),
        mock.patch.object(screening_options, "SCREEN_TRAINING", FeatureTrainingSettings(epochs=1)),
        mock.patch.object(screening, "build_selector", record_selector),
    ):
        yield record


@pytest.fixture(scope="module")
def study(tmp_path_factory, cohort, encoder, make_encoder):
    """Cross-validate from the slides. `cohort/features` is the reference for the final encoder."""
    directory, screen_encoder = (
        tmp_path_factory.mktemp("screening"),
        make_encoder(SCREEN_WEIGHTS_SEED),
    )
    labels = pl.read_csv(cohort / "labels.csv").select("slide_id")
    labels = labels.with_columns(
        patient_id="slide_id",
        label=pl.when(pl.int_range(pl.len()) < 7).then(pl.lit("benign")).otherwise(pl.lit("tumor")),
        score=pl.int_range(pl.len()) / 10,
        time=pl.int_range(pl.len()) + 1,
        event=1,
        age=50 + pl.int_range(pl.len()) % 7,
    )
    labels.write_csv(directory / "labels.csv")
    defaults = {"arch": "abmil", "encoder": encoder, "screen_encoder": screen_encoder}
    defaults["workers"] = 1  # `record_work` cannot observe other processes
    defaults |= {"budget": BUDGET, "set": SETTINGS, "work_dir": directory / "work"}

    def train(out, inputs=cohort / "slides", **options):
        return wsitool.train(inputs, directory / "labels.csv", out, **defaults | options)

    with record_work() as record:
        result = train(directory / "model", folds=2)
    weights = {"encoder_weights": encoder, "screen_weights": screen_encoder}
    slide = sorted((cohort / "slides").iterdir())[0]
    return SimpleNamespace(**vars(record), result=result, train=train, weights=weights, slide=slide)


def read_tiles(path, mpp):
    """Return the features in the file at `path`, by (x, y)."""
    tensors = safetensors.numpy.load_file(path)
    return dict(
        zip(map(tuple, tensors[f"coords@{mpp}"].tolist()), tensors[f"features@{mpp}"], strict=True)
    )


def copy_screen_cache(study):
    """Copy the screen's features and networks, but no selected features, to `work`."""
    source = study.result.path.parent / "work"
    shutil.copytree(source, "work", ignore=shutil.ignore_patterns("selected-*"))


def list_final_networks(study):
    return [network for network in study.networks if network.info.screen]


def count_tiles_by_scale(record):
    return Counter(mpp for _, _, mpp, _, _ in record.tiles.elements())


def test_each_fold_has_separate_screen(study):
    members = read_model_info(study.result.path).members
    assert len({member.screen.weights_sha256 for member in members}) == 2
    assert all(member.recipe.selection.model == member.screen.id for member in members)


def test_training_encodes_exactly_the_selected_tiles_once(study):
    expected = {
        (slide_id, *xy)
        for network in list_final_networks(study)
        for slide_id, artifact in network.artifacts.items()
        for xy in read_tiles(artifact.path, 0.5)
    }
    assert {(slide_id, x, y) for _, slide_id, mpp, x, y in study.tiles if mpp == 0.5} == expected
    assert set(study.tiles.values()) == {1}


def test_selected_features_equal_rows_of_embed(study, cohort):
    for slide_id, artifact in list_final_networks(study)[1].artifacts.items():
        expected = read_tiles(cohort / f"features/{slide_id}.features.safetensors", 0.5)
        actual = read_tiles(artifact.path, 0.5)
        assert len(actual) == BUDGET
        np.testing.assert_allclose(
            list(actual.values()), [expected[xy] for xy in actual], atol=1e-4
        )


def test_no_slide_is_selected_by_screen_that_was_trained_on_it(study):
    cohorts = {n.info.weights_sha256: n.cohort for n in study.networks if not n.info.screen}
    for network in list_final_networks(study):
        held_out_ids = {row.slide for row in network.cohort if row.split == "oof"}
        for slide_id, artifact in network.artifacts.items():
            screen_cohort = cohorts[study.screen_weights[artifact.header.recipe.selection.model]]
            assert slide_id not in {row.slide for row in screen_cohort if row.split == "train"}
            assert held_out_ids == {row.slide for row in screen_cohort if row.split == "oof"}


def test_linked_patients_are_held_out_of_their_screen_together(study):
    """Patients whose regions share a slide have the same `linked_patient`."""
    network = list_final_networks(study)[0]
    rows = [row._replace(linked_patient=f"array-{row.slide}") for row in network.cohort]
    rows += [row._replace(slide=f"{row.slide}-2", patient=f"{row.patient}-2") for row in rows]
    plan = MemberPlan(network.info.screen, rows)
    folds = screening._assign_inner_folds(network.info, rows)
    held_out_rows = [
        row
        for fold in range(network.info.screen_folds)
        for row in screening._hold_out_inner_fold(plan, folds, fold).cohort
        if row.split == "unused"
    ]
    expected = [row.slide for row in rows if row.split == "train"]
    assert sorted(row.slide for row in held_out_rows) == sorted(expected)


def test_model_records_inner_fold_count_that_was_used(study):
    """A plan of 5 inner folds has only 2 if there are 2 training patients."""
    network, member = list_final_networks(study)[0], MemberId("")
    plan = MemberPlan(replace(network.info, screen_folds=5), network.cohort)
    run = TrainingRun(Path(), ScreenedTrainer(*[None] * 5), {member: plan}, {}, None)
    screen = SimpleNamespace(model=SimpleNamespace(info=network.info.screen))
    run = screening._attach_screens(run, {member: dict.fromkeys([None, 0, 1], screen)}, {})
    assert run.first_member.info.screen_folds == 2


def test_report_scores_screen_alone(study):
    run_directory = study.result.path / "run"
    table = pl.read_parquet(run_directory / "predictions.screen.parquet")
    check = json.loads((run_directory / "metrics.json").read_text())["checks"]["screen"]
    assert len(table) == 15
    assert (
        table["p_benign"].to_list()
        != pl.read_parquet(run_directory / "predictions.parquet")["p_benign"].to_list()
    )
    assert check["figures"]["both"]["value"] == pytest.approx(
        getattr(study.result.report.metrics, check["metric"])
    )
    card = (study.result.path / "README.md").read_text()
    assert f"{check['figures']['screen alone']['value']:.3f}" in card
    assert "`--screen-weights`" in card


def test_rerun_does_no_work(study):
    with record_work() as record:
        study.train(study.result.path, folds=2)
    assert not record.tiles
    assert not record.networks


def test_larger_budget_reuses_screens_and_encoded_tiles(study):
    with record_work() as record:
        study.train("model", folds=2, budget=BUDGET + 1)
    assert record.tiles
    assert not record.tiles.keys() & study.tiles.keys()
    assert all(network.info.screen for network in record.networks)


def test_allow_missing_drops_slide_with_unreadable_selection_from_both_stages(study, cohort):
    encode_tiles, slide_id = Pipeline.encode_tiles, study.slide.stem

    def fail_at_final_scale(pipeline, slide, grids):
        if slide.info.id == slide_id and grids[0].mpp == 0.5:
            raise InputError("the tiles cannot be decoded")
        return encode_tiles(pipeline, slide, grids)

    copy_screen_cache(study)
    inputs = [
        path for path in (cohort / "features").glob("*.safetensors") if slide_id not in path.name
    ]
    options = {"inputs": [cohort / "slides", *inputs], "work_dir": "work", "folds": 2}
    with record_work() as record, mock.patch.object(Pipeline, "encode_tiles", fail_at_final_scale):
        with pytest.raises(SetupError, match=f"cannot be encoded: {slide_id}.*--allow-missing"):
            study.train("model", **options)
        study.train("model", allow_missing=True, **options)
    assert pl.read_parquet("model/run/left_out.parquet").rows() == [(slide_id, "failed")]
    cohorts = {network.info.weights_sha256: network.cohort for network in record.networks}
    for network in read_model_info(Path("model")).networks.values():
        assert slide_id not in {row.slide for row in cohorts[network.weights_sha256]}
    with record_work() as record:
        study.train("model", allow_missing=True, **options)
    assert not record.networks


def test_feature_file_is_no_short_task_for_screened_model(study, cohort):
    """Worker processes have one thread each, and too little memory for a large encoder."""
    files = SlideFiles("a", {Kind.FEATURES: [next((cohort / "features").glob("*.safetensors"))]})
    screened_model = Model.open(study.result.path)
    steps = [
        PredictStep(None, Path(), False, SimpleNamespace(model=model))
        for model in (screened_model.members[0].to_screen(), screened_model)
    ]
    with mock.patch("wsitool.inference.slide_predictor.is_torch_imported", return_value=False):
        assert [step.is_short_task(files) for step in steps] == [True, False]


def test_predict_encodes_only_selected_tiles(study):
    with record_work() as record:
        (path,) = wsitool.predict(study.slide, model=study.result.path, **study.weights)
    table = pl.read_parquet(path)
    selected = table.filter("selected", mpp=0.5)
    assert BUDGET <= len(selected) <= 2 * BUDGET
    assert count_tiles_by_scale(record) == {0.5: len(selected), 2: len(table.filter(mpp=2))}
    assert table["attention"].null_count() == 0
    assert table.drop_nulls("final_attention").equals(selected)
    assert all(map(Path.exists, wsitool.heatmap(path, as_=["png"], map="final_attention")))


def test_loaded_model_matches_predict(study):
    (expected,) = wsitool.predict(study.slide, model=study.result, **study.weights).table["p_tumor"]
    model = wsitool.load_model(study.result)
    output = model(model.preprocess(study.slide, **study.weights))
    assert output.prediction["p_tumor"] == pytest.approx(expected, abs=1e-5)


def test_stored_features_replace_encoding_for_any_target(study, cohort):
    """The model has two scales, three targets and a covariate."""
    (screen_path,) = wsitool.embed(study.slide, "screen", encoder=study.weights["screen_weights"])
    targets = {"value_column": "score", "time_column": "time", "event_column": "event"}
    options = {"arch": "ms-abmil", "label_column": "label", "covariate": "age", **targets}
    copy_screen_cache(study)
    with record_work() as record:
        result = study.train("model", cohort / "features", work_dir="work", clusters=2, **options)
        predict_options = {"model": "model", "clinical": study.result.path.parent / "labels.csv"}
        features_path = cohort / "features" / screen_path.name
        (stored,) = wsitool.predict([screen_path, features_path], "stored", **predict_options)
    assert not record.tiles
    assert all("screen" in report.checks for report in result.report.targets.values())
    (encoded,) = wsitool.predict(study.slide, "encoded", **predict_options, **study.weights)
    actual, expected = (read_header(path).prediction.first_target for path in (stored, encoded))
    assert actual.probabilities == pytest.approx(expected.probabilities, abs=1e-4)


def test_missing_local_screen_encoder_names_its_option(study):
    weights = study.weights["encoder_weights"]
    with pytest.raises(SetupError, match="give it with --screen-weights"):
        wsitool.predict(study.slide, model=study.result.path, encoder_weights=weights)


def test_info_describes_both_stages(study):
    description = wsitool.info(study.result.path)
    assert description["recipe"]["selection"]["budget"] == str(BUDGET)
    assert (description["screen"]["scales"], description["scales"]) == ([2], [0.5])


def test_select_counts_budget_in_final_tiles(study):
    options = {"model": study.result.path, "screen_weights": study.weights["screen_weights"]}
    (path,) = wsitool.select(study.slide, budget=3, **options)
    assert len(pl.read_parquet(path).filter(mpp=0.5)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arch": "abmil,two-stage"}, "reads pixels"),
        ({"screen_model": "other"}, "--screen-model"),
        ({"concatenate": True, "encoder": None}, "--concatenate"),
        ({"per": "patient"}, "--per patient"),
        ({"method": "blue-ratio"}, "--method blue-ratio"),
        ({"tile_labels": "slide"}, "--tile-labels"),
        ({"screen_mpp": 0.25}, "whole multiple"),
        ({"screen_mpp": 1.2}, "whole multiple"),
        ({"screen_mpp": 2, "screen_encoder": None}, "needs --screen-encoder"),
    ],
)
def test_unsupported_options_are_refused_before_encoding(study, options, message):
    with record_work() as record, pytest.raises(UsageError, match=message):
        study.train("model", **options)
    assert not record.tiles


def test_class_with_one_training_patient_is_refused(study):
    with record_work(), pytest.raises(InputError, match="holds out each training patient"):
        study.train("model", val_fraction=0.9)
