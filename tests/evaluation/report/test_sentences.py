"""Check each report sentence in a synthetic study that must show it, and in one that must not."""

import ast
import html
import re
from copy import replace
from dataclasses import asdict, dataclass
from pathlib import Path
from string import Formatter

import polars as pl
import pytest

import wsitool
from tests.evaluation.report import studies
from tests.evaluation.report.studies import BINARY_TARGET, make_model, write_run, write_study_labels
from wsitool.artifacts.prediction_table import read_table_metadata
from wsitool.artifacts.tables import write_table
from wsitool.evaluation.caveats import MESSAGES
from wsitool.evaluation.report import plotting
from wsitool.evaluation.report.plotting import SavedFigure
from wsitool.evaluation.report.sentences import SENTENCES
from wsitool.recipes import (
    EncoderRecipe,
    ImportRecipe,
    MaskRecipe,
    Recipe,
    SelectionRecipe,
    StainRecipe,
    TilingRecipe,
)
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import TARGET_KINDS
from wsitool.targets.survival import SurvivalTarget
from wsitool.targets.value import ValueTarget
from wsitool.training.stage_schedule import PixelTrainingSettings

CATALOG = SENTENCES | {f"caveat:{code}": message for code, message in MESSAGES.items()}
REPORT_DIRECTORY = Path(plotting.__file__).parent
# `plotting.py` has no report text, and the dots in its file names would look like sentences.
REPORT_MODULES = sorted(set(REPORT_DIRECTORY.glob("*.py")) - {Path(plotting.__file__)})
ENCODER_RECIPE = EncoderRecipe(
    name="uni",
    hub_id=None,
    revision=None,
    weights_sha256="0123456789abcdef",
    resize=224,
    crop=224,
    interpolation="bicubic",
    mean=(0.5,) * 3,
    std=(0.5,) * 3,
    pooling="cls",
)
SURVIVAL_TARGET = SurvivalTarget("time", "event", times=[30.0, 50.0], hazards=[0.3, 0.9])
GLEASON_SCORES = ["0+0", "3+3", "4+4"]


@dataclass(frozen=True)
class CountTarget(ValueTarget):
    kind = "count"


def evaluate_single_split(_):
    """Evaluate a single split whose test sites also occur in training.

    The model has a rare class and a format 2 calibration, and the run uses every label option.
    """
    target = replace(BINARY_TARGET, class_fractions=[0.9, 0.1], temperature=2.0, positive="tumour")
    recipe = Recipe(imported=ImportRecipe("ctranspath", 8, (None,), has_coordinates=False))
    options = {
        "where": ["project=COAD,READ"],
        "merge": ["MSI-L=MSS"],
        "missing_value": ["999"],
        "sheet": "TCGA-CDR",
        "patient_pattern": "(.*)-",
        "event_value": ["Dead"],
        "censored_column": ["censorship"],
    }
    design = {"labels": options, "samples_tiles": True, "test_where": ["year=2020"], "repeat": 2}
    model = make_model((target,), recipe=recipe, synthetic=True)
    inputs = write_run(model, design=design, wrong_indices=[36, 37, 39])
    losses = {"epoch": [1], "train_loss": [0.5], "val_loss": [0.6]}
    history = pl.DataFrame(losses | {"part": ["model"], "fold": ["0"], "member": [0]})
    write_table(Path("model/run/history.parquet"), history)
    wsitool.evaluate(inputs, write_study_labels(site=["a", "a", "b", "b"]), site_column="site")


def evaluate_folds(_):
    """Evaluate two folds that share one of their three sites, and a test set from two new sites."""
    target = replace(BINARY_TARGET, offsets=[0.0, 0.0], sensitivity=0.9)
    tiling = TilingRecipe((0.5, 2.0), 256, overlap=0.125, skip_blurred=True)
    recipe = Recipe(
        MaskRecipe(split_regions=True), tiling, stain=StainRecipe("macenko"), encoder=ENCODER_RECIPE
    )
    fields = {"recipe": recipe, "scales": [2.0], "regions": True, "init": "mean-0123"}
    fields |= {"covariates": {"names": ["age"]}, "calibration_split": "oof"}
    fields |= {"paper": {"citation": "Ding et al. (2023)", "changed": ["learning_rate"]}}
    fields |= {"search": {"values": {"learning_rate": [0.001, 0.01]}}}
    members = [
        make_model((target,), {"tile_share": 1.0, "learning_rate": rate}, **fields)
        for rate in (0.01, 0.001, 0.01, 0.01)
    ]
    design = {
        "name": "baseline",
        "samples_tiles": True,
        "folds": 2,
        "group_column": "scanner",
        "ensemble": 2,
        "train_fraction": 0.5,
        "splits_from": "/home/someone/earlier",
    }
    inputs = write_run(
        replace(members[0], members=members),
        studies.TWO_FOLDS,
        design=design,
        wrong_indices=range(0, 48, 5),
        columns={"threshold_tumour": pl.when(fold="0").then(0.6).otherwise(0.7)},
        caveats=[{"code": "unknown-inherited-training-set"}],
    )
    sites = ["a"] * 12 + ["b"] * 12 + ["c"] * 12 + ["d"] * 6 + ["e"] * 6
    labels = write_study_labels(site=sites, sex=["f", "f", "m", "m"])
    wsitool.evaluate(inputs, labels, site_column="site", by=["sex"])


def evaluate_without_patient_ids(_):
    """Evaluate flagged but correct predictions of a `gtp` model, which never samples tiles."""
    recipe = Recipe(MaskRecipe("hue", 16), TilingRecipe((0.5,)), encoder=ENCODER_RECIPE)
    training = {"schedule": "paper", "label_smoothing": 0, "averaging": 0}
    paper = {"citation": "Ding et al. (2023)", "changed": []}
    model = make_model(training=training, architecture="gtp", recipe=recipe, paper=paper)
    flags = pl.Series(["uncertain", "uncertain;damaged", "uncertain"] + [""] * 9)
    design = {"patients_known": False, "samples_tiles": False}
    inputs = write_run(model, design=design, columns={"flags": flags})
    labels = write_study_labels(patient_id=None, site=[""] + ["a"] * 35 + ["b"] * 12)
    wsitool.evaluate(inputs, labels, site_column="site")


def evaluate_leaking_folds(_, **options):
    """Evaluate a format 2 run that was trained without patient ids.

    The label table assigns slides 0, 1 and 36 to patients who also have a slide in fold 1.
    """
    design = {"patients_known": False, "folds": "batch", "labels": {"patient_pattern": "none"}}
    inputs = write_run(make_model(covariates={"names": ["age"]}), studies.TWO_FOLDS, design=design)
    shared_patients = {0: 18, 1: 19, 36: 20}
    labels = write_study_labels(patient_id=lambda index: f"p{shared_patients.get(index, index)}")
    overlap = replace(studies.read_training_overlap(), slides=[f"s{index}" for index in range(36)])
    table = pl.read_parquet(path := Path("model/run/predictions.parquet"))
    metadata = replace(read_table_metadata(path), overlap=overlap)
    write_table(path, table, metadata)
    wsitool.evaluate(inputs, labels, **options)


def evaluate_leaking_test_set(monkeypatch):
    evaluate_leaking_folds(monkeypatch, allow_trained=True)


def evaluate_external_tables(_):
    """Evaluate five prediction tables from other programs, with eight slides per patient.

    The tables have four classes, of which three occur in the labels.
    """
    target = ClassTarget("label", list("abcd"))
    inputs = [
        studies.write_external_predictions(f"tool{index}", target, range(48 - index), wrong_indices)
        for index, wrong_indices in enumerate(
            [range(48), *(range(0, 48, step) for step in (3, 4, 5, 7))]
        )
    ]
    labels = write_study_labels(label=list("abca"), patient_id=lambda index: f"p{index // 8}")
    wsitool.evaluate(inputs, labels, allow_missing=True)


def evaluate_grader(monkeypatch):
    """Evaluate a two-stage grader on its validation set, with heatmaps and annotations."""
    classes, fractions = ["benign", "low", "high"], [0.8, 0.1, 0.1]
    target = ClassTarget(
        "label", classes, "benign", [0, 1, 2], class_fractions=fractions, offsets=[0.0] * 3
    )
    recipe = Recipe(MaskRecipe("none"), TilingRecipe((1.0,)), SelectionRecipe("cluster", "32"))
    model = make_model(
        (target,),
        architecture="two-stage",
        recipe=recipe,
        backbone={"name": "vgg11"},
        pretraining={"images": 1200},
        screen=make_model(architecture="one-stage"),
    )
    inputs = write_run(
        replace(model, training=asdict(PixelTrainingSettings())),
        studies.NO_TEST_SET,
        wrong_indices=[26],
    )
    maps = pl.DataFrame({"slide_id": ["s24", "s25"], "patient_id": ["p24", "p25"]})
    maps = maps.with_columns(dice=pl.Series([0.2, 0.4]))
    Path("annotations").mkdir()
    Path("annotations/unused.geojson").touch()
    monkeypatch.setattr("wsitool.evaluation.localization.score_maps", lambda *_: maps)
    monkeypatch.setattr(
        "wsitool.evaluation.report.heatmap_links._matches_prediction", lambda *_: True
    )
    labels = write_study_labels(label=GLEASON_SCORES)
    wsitool.evaluate(inputs, labels, annotations="annotations", allow_trained=True)


def evaluate_survival_and_value(_):
    """Evaluate three kinds of target, with one missing label and no patient id column."""
    targets = SURVIVAL_TARGET, ValueTarget("score"), CountTarget("mitoses")
    inputs = write_run(make_model(targets, calibration_split="val"), wrong_indices=[40])
    scores = [""] + [index % 2 + index / 100 for index in range(1, 47)]
    # Slide 36 has the longest follow-up, and is censored.
    events = [int(index % 3 < 2 and index != 36) for index in range(48)]
    labels = write_study_labels(patient_id=None, score=scores, mitoses=[1, 5, 9], event=events)
    wsitool.evaluate(inputs, labels, allow_missing=True)


def evaluate_copied_model(_):
    """Evaluate a format 2 survival ensemble without `run/`. All events occur at the same time."""
    member = make_model((replace(SURVIVAL_TARGET, declared_unit="months"),))
    inputs = studies.write_new_predictions(replace(member, members=[member] * 3), None)
    wsitool.evaluate(inputs, write_study_labels(event=[1], time=[55]), time_unit="months")


def evaluate_other_user_predictions(_):
    """Evaluate four slides of one patient, with seven classes and slide-level features.

    The digests of the training set were computed with another user's key.
    """
    classes = list("abcdefg")
    overlap = studies.TrainingOverlap([], [], [], [], "another user's key")
    imported = ImportRecipe("", 8, (None,), has_coordinates=False, is_slide_level=True)
    model = make_model((ClassTarget("label", classes),), recipe=Recipe(imported=imported))
    inputs = studies.write_new_predictions(model, overlap, range(4))
    wsitool.evaluate(
        inputs, write_study_labels(label=classes, patient_id=["p"]), allow_missing=True
    )


def evaluate_ordinal_targets(_):
    """Evaluate a model with two encoders and two ordinal targets, of which one has rare classes.

    Every prediction is wrong.
    """
    grade = ClassTarget(
        "label", list("abc"), ranks=[0, 1, 2], is_ordinal=True, has_ordinal_loss=True
    )
    stage = replace(grade, name="stage", class_fractions=[0.8, 0.1, 0.1], offsets=[0.0] * 3)
    splits = {None: ["train"] * 9 + ["val"] * 3 + ["test"] * 36}
    recipe = Recipe(
        encoder=replace(ENCODER_RECIPE, concatenated=(replace(ENCODER_RECIPE, name="conch"),))
    )
    inputs = write_run(make_model((grade, stage), recipe=recipe), splits, wrong_indices=range(48))
    wsitool.evaluate(inputs, write_study_labels(label=list("abc"), stage=list("abc")))


def evaluate_screened_model(_):
    screen = make_model(recipe=Recipe(encoder=ENCODER_RECIPE), scales=[2.0])
    wsitool.evaluate(write_run(make_model(screen=screen, screen_folds=5)), write_study_labels())


ORDINAL, SCREENED = evaluate_ordinal_targets, evaluate_screened_model
SINGLE_SPLIT, FOLDS, NO_IDS = evaluate_single_split, evaluate_folds, evaluate_without_patient_ids
LEAK, ALLOWED_LEAK = evaluate_leaking_folds, evaluate_leaking_test_set
EXTERNAL, GRADER, MULTI_TARGET = (
    evaluate_external_tables,
    evaluate_grader,
    evaluate_survival_and_value,
)
COPIED_MODEL, OTHER_USER = evaluate_copied_model, evaluate_other_user_predictions
MEAN_NAME, TEST_SET = "Mean pooling", "The test set"  # placeholder values
EVERY_REPORT = None  # as the study that must not show a sentence: every report shows the sentence

# For each key: (study that must show the sentence, study that must not, *placeholder values).
SENTENCE_CASES = {
    "research-only": (SINGLE_SPLIT, EVERY_REPORT),
    "inclusion": (SINGLE_SPLIT, EVERY_REPORT),
    "characteristics": (SINGLE_SPLIT, EVERY_REPORT),
    "metrics": (SINGLE_SPLIT, EVERY_REPORT),
    "chance": (SINGLE_SPLIT, EVERY_REPORT, "AUC", 0.5),
    "version": (SINGLE_SPLIT, EVERY_REPORT, wsitool.__version__, 0),
    "names-cases": (SINGLE_SPLIT, NO_IDS),
    "brackets": (SINGLE_SPLIT, EVERY_REPORT),
    "no-interval": (OTHER_USER, EXTERNAL),
    "site-not-checked": (GRADER, SINGLE_SPLIT),
    "new-sites": (FOLDS, SINGLE_SPLIT, TEST_SET, "2 sites", "site"),
    "some-new-sites": (FOLDS, SINGLE_SPLIT, "The cross-validation", 1, "3 sites", "site"),
    "no-new-sites": (SINGLE_SPLIT, FOLDS, TEST_SET, "site"),
    "sites-unknown": (NO_IDS, SINGLE_SPLIT, TEST_SET, "site"),
    "sites-inherited": (FOLDS, SINGLE_SPLIT),
    "counted-per-value": (EXTERNAL, SINGLE_SPLIT),
    "scored-on": (SINGLE_SPLIT, EXTERNAL, "12 slides (test set)"),
    "first-scored-on": (EXTERNAL, SINGLE_SPLIT, "model 1", "48 slides"),
    "outcome-missing": (MULTI_TARGET, SINGLE_SPLIT, "1 slide"),
    "macro-averages": (EXTERNAL, SINGLE_SPLIT, 3),
    "absent-classes": (EXTERNAL, GRADER, 4),
    "positive-class": (SINGLE_SPLIT, GRADER, "tumour", "6 slides"),
    "positive-recall": (SINGLE_SPLIT, FOLDS),
    "macro-recall": (FOLDS, SINGLE_SPLIT),
    "quadratic-kappa": (GRADER, EXTERNAL),
    "interval-coverage": (MULTI_TARGET, SINGLE_SPLIT, 0.9),
    "follow-up": (MULTI_TARGET, COPIED_MODEL, "7 events", "47.3"),
    "follow-up-not-reached": (COPIED_MODEL, MULTI_TARGET, "48 events"),
    "time-unit": (COPIED_MODEL, SINGLE_SPLIT, "months"),
    "time-column": (MULTI_TARGET, COPIED_MODEL, "time"),
    "survival-times": (MULTI_TARGET, SINGLE_SPLIT, "30 and 50", "50"),
    "covariates-question": (FOLDS, SINGLE_SPLIT),
    "covariate-names": (FOLDS, SINGLE_SPLIT, "age"),
    "site-estimates": (
        *(SINGLE_SPLIT, GRADER, "AUC"),
        "0.694 (0.328 to 0.914) overall, 0.722 (0.341 to 0.929) within sites and "
        "0.500 (0.105 to 0.895) from the site alone",
    ),
    "screen-question": (SCREENED, FOLDS),
    "screen-encoder": (SCREENED, GRADER, "uni", 2, 5),
    "site-question": (SINGLE_SPLIT, GRADER),
    "continued": (EXTERNAL, SINGLE_SPLIT),
    "by-patient": (EXTERNAL, SINGLE_SPLIT),
    "differences": (EXTERNAL, FOLDS, "model 1"),
    "difference-tests": (EXTERNAL, FOLDS, "model 1"),
    "adjusted-differences": (EXTERNAL, FOLDS),
    "folds": (FOLDS, SINGLE_SPLIT, "AUC"),
    "subgroups": (FOLDS, SINGLE_SPLIT, "sex", "baseline"),
    "subgroup-tests": (FOLDS, SINGLE_SPLIT, "AUC", "baseline"),
    "check": (SINGLE_SPLIT, GRADER, "AUC"),
    "classes": (GRADER, SINGLE_SPLIT, "Two-stage grader"),
    "all-mistakes": (SINGLE_SPLIT, NO_IDS, MEAN_NAME, 3),
    "some-mistakes": (EXTERNAL, SINGLE_SPLIT, "model 1", 30, 36),
    "largest-differences": (MULTI_TARGET, SINGLE_SPLIT, MEAN_NAME, 10),
    "most-discordant": (MULTI_TARGET, COPIED_MODEL, MEAN_NAME, 5),
    "ranking": (SINGLE_SPLIT, NO_IDS),
    "cutoffs": (GRADER, EXTERNAL, "Two-stage grader"),
    "distant-mistakes": (ORDINAL, EXTERNAL, MEAN_NAME, 30, 36),
    "heatmap-links": (GRADER, SINGLE_SPLIT),
    "no-heatmaps": (SINGLE_SPLIT, GRADER),
    "maps": (GRADER, SINGLE_SPLIT),
    "settings": (SINGLE_SPLIT, EXTERNAL, MEAN_NAME),
    "roc": (SINGLE_SPLIT, GRADER),
    "roc-fold-thresholds": (FOLDS, SINGLE_SPLIT),
    "roc-classes": (EXTERNAL, GRADER),
    "roc-cutoffs": (GRADER, EXTERNAL),
    "roc-mean": (OTHER_USER, GRADER, MEAN_NAME),
    "roc-bands": (SINGLE_SPLIT, EXTERNAL),
    "confusion": (SINGLE_SPLIT, MULTI_TARGET),
    "reliability-positive": (SINGLE_SPLIT, GRADER),
    "reliability-top": (GRADER, SINGLE_SPLIT),
    "reliability-intervals": (FOLDS, OTHER_USER),
    "reliability-small-bins": (OTHER_USER, MULTI_TARGET, 5),
    "reliability-sizes": (FOLDS, EXTERNAL),
    "agreement": (MULTI_TARGET, SINGLE_SPLIT),
    "comparison": (FOLDS, GRADER, "AUC"),
    "comparison-intervals": (FOLDS, GRADER),
    "training": (SINGLE_SPLIT, FOLDS),
    "kaplan-meier": (MULTI_TARGET, SINGLE_SPLIT),
    "kaplan-meier-bands": (MULTI_TARGET, COPIED_MODEL),
    "kaplan-meier-ticks": (MULTI_TARGET, COPIED_MODEL),
    "survival-calibration": (MULTI_TARGET, SINGLE_SPLIT, 4),
    "survival-calibration-intervals": (MULTI_TARGET, COPIED_MODEL),
    "survival-calibration-omitted": (MULTI_TARGET, COPIED_MODEL),
    "no-model": (EXTERNAL, SINGLE_SPLIT),
    "imported": (SINGLE_SPLIT, FOLDS, 8),
    "imported-vector": (OTHER_USER, SINGLE_SPLIT, 8),
    "vector-network": (OTHER_USER, SINGLE_SPLIT, "slide", MEAN_NAME),
    "imported-encoder": (SINGLE_SPLIT, MULTI_TARGET, "ctranspath"),
    "regions": (FOLDS, NO_IDS),
    "split-regions": (FOLDS, NO_IDS),
    "mask-glass": (FOLDS, NO_IDS, 8),
    "mask-hue": (NO_IDS, FOLDS, 16),
    "mask-none": (GRADER, FOLDS),
    "tiles": (FOLDS, SINGLE_SPLIT, 256, "2", 0.25),
    "overlap": (FOLDS, NO_IDS, 0.125),
    "skip-blurred": (FOLDS, NO_IDS),
    "selection": (GRADER, FOLDS, "cluster", "32"),
    "screen": (GRADER, FOLDS, "One-stage grader"),
    "stain": (FOLDS, NO_IDS, "Macenko"),
    "encoder": (FOLDS, GRADER, "uni", "0123456789ab"),
    "network": (NO_IDS, EXTERNAL, "slide", "GTP"),
    "paper": (NO_IDS, FOLDS, "Ding et al. (2023)"),
    "paper-changed": (FOLDS, NO_IDS, "learning_rate = 0.001 or 0.01", "Ding et al. (2023)"),
    "concatenated": (ORDINAL, FOLDS),
    "backbone": (GRADER, FOLDS, "vgg11"),
    "pretraining": (GRADER, FOLDS, 1200),
    "init": (FOLDS, SINGLE_SPLIT, "mean-0123"),
    "feature-schedule": (FOLDS, GRADER, "AdamW", 30, 32, "0.001 or 0.01", 0.05),
    "pixel-schedule": (GRADER, FOLDS, 5, 90, 0.0003),
    "best-epoch": (SINGLE_SPLIT, EXTERNAL),
    "weight-averaging": (SINGLE_SPLIT, NO_IDS),
    "tile-sampling": (SINGLE_SPLIT, NO_IDS, 25),
    "opening-sampling": (FOLDS, SINGLE_SPLIT, 25),
    "class-weights": (SINGLE_SPLIT, FOLDS),
    "no-class-weights": (FOLDS, SINGLE_SPLIT),
    "label-smoothing": (SINGLE_SPLIT, MULTI_TARGET, 0.1),
    "search": (
        *(FOLDS, SINGLE_SPLIT, "learning_rate", "0.001 and 0.01"),
        "0.01 (3 networks) and 0.001 (1 network)",
    ),
    "where": (SINGLE_SPLIT, FOLDS, "training", "project=COAD,READ"),
    "merge": (SINGLE_SPLIT, FOLDS, "training", "MSI-L=MSS"),
    "missing-value": (SINGLE_SPLIT, FOLDS, "training", "999"),
    "sheet": (SINGLE_SPLIT, FOLDS, "training", "TCGA-CDR"),
    "patient-pattern": (SINGLE_SPLIT, LEAK, "training", "(.*)-"),
    "one-slide-patients": (LEAK, SINGLE_SPLIT, "training"),
    "event-value": (SINGLE_SPLIT, MULTI_TARGET, "training", "Dead"),
    "censored-column": (SINGLE_SPLIT, MULTI_TARGET, "training", "censorship"),
    "other-target": (MULTI_TARGET, SINGLE_SPLIT, "mitoses", "count"),
    "class-target": (GRADER, MULTI_TARGET, "label", 3),
    "class-names": (GRADER, OTHER_USER, "benign, low and high"),
    "value-target": (MULTI_TARGET, COPIED_MODEL, "score"),
    "survival-target": (MULTI_TARGET, SINGLE_SPLIT, "time", "event"),
    "covariates": (FOLDS, SINGLE_SPLIT, "age"),
    "image-weight-prior": (FOLDS, LEAK),
    "temperature": (SINGLE_SPLIT, FOLDS),
    "temperature-offsets": (FOLDS, SINGLE_SPLIT),
    "balanced-threshold": (SINGLE_SPLIT, FOLDS, "label"),
    "sensitivity-threshold": (FOLDS, SINGLE_SPLIT, "label", 0.9, "tumour"),
    "class-thresholds": (GRADER, ORDINAL, "label"),
    "ordinal-loss": (ORDINAL, GRADER),
    "class-median": (ORDINAL, GRADER, "label"),
    "class-median-thresholds": (ORDINAL, GRADER, "stage"),
    "conformal": (MULTI_TARGET, COPIED_MODEL, 0.9),
    "risk-groups": (MULTI_TARGET, COPIED_MODEL),
    "training-median": (COPIED_MODEL, MULTI_TARGET),
    "calibrated-on-validation": (SINGLE_SPLIT, FOLDS),
    "calibrated-out-of-fold": (FOLDS, LEAK),
    "fold-calibration": (FOLDS, LEAK),
    "ensemble-prediction": (COPIED_MODEL, OTHER_USER, 3),
    "splits-from": (FOLDS, SINGLE_SPLIT),
    "cross-validation": (LEAK, SINGLE_SPLIT, "slides", 2),
    "grouped-folds": (FOLDS, LEAK, "scanner"),
    "given-folds": (LEAK, FOLDS, "batch"),
    "repeats": (SINGLE_SPLIT, FOLDS, 3),
    "test-where": (SINGLE_SPLIT, FOLDS, "year=2020"),
    "test-patients": (SINGLE_SPLIT, NO_IDS),
    "test-shared": (ALLOWED_LEAK, SINGLE_SPLIT, "1 patient"),
    "test-excluded": (LEAK, ALLOWED_LEAK, "1 slide"),
    "test-slides": (NO_IDS, MULTI_TARGET),
    "test-ensemble": (FOLDS, SINGLE_SPLIT),
    "ensemble": (FOLDS, LEAK, 2),
    "train-fraction": (FOLDS, SINGLE_SPLIT, 50, "patients"),
    "validation": (SINGLE_SPLIT, COPIED_MODEL, "patients", 4 / 36),
    "caveat:synthetic-model": (SINGLE_SPLIT, FOLDS),
    "caveat:scored-on-validation": (GRADER, SINGLE_SPLIT),
    "caveat:training-patients-scored": (ALLOWED_LEAK, FOLDS, 5, 48),
    "caveat:unknown-training-set": (COPIED_MODEL, OTHER_USER),
    "caveat:unknown-training-patients": (OTHER_USER, COPIED_MODEL),
    "caveat:unknown-inherited-training-set": (FOLDS, SINGLE_SPLIT),
    "caveat:unknown-patients": (NO_IDS, MULTI_TARGET),
    "caveat:unclustered-intervals": (MULTI_TARGET, NO_IDS),
    "caveat:flagged-predictions": (
        *(NO_IDS, SINGLE_SPLIT, 3, 12, "uncertain"),
        "confidence is low, or the model's parts disagree.",
    ),
}


def fill_template(template, values):
    """Put `values` into the placeholders of `template`, in order."""
    names = [name for _, name, _, _ in Formatter().parse(template) if name]
    return template.format(**dict(zip(names, values, strict=True)))


def build_pattern(template):
    """Build a regular expression for `template` with any values."""
    parts = Formatter().parse(template)
    return "".join(re.escape(text) + ("[^\n]+?" if name else "") for text, name, _, _ in parts)


def read_report_text():
    page = re.sub(r"(?s)<style>.*?</style>", "", Path("evaluation/index.html").read_text())
    return html.unescape(re.sub(r"<[^>]*>", "\n", page))


@pytest.mark.slow
@pytest.mark.parametrize("study", dict.fromkeys(case[0] for case in SENTENCE_CASES.values()))
def test_report_shows_exactly_the_applicable_sentences(study, monkeypatch):
    def make_placeholder(figure, *_):
        return SavedFigure(figure.name, "", 1, figure.caption)

    monkeypatch.setattr("wsitool.evaluation.report.plotting.save_figure", make_placeholder)
    monkeypatch.setattr("wsitool.evaluation.resampling.RESAMPLE_COUNT", 20)
    monkeypatch.setitem(TARGET_KINDS, "count", CountTarget)
    study(monkeypatch)
    text, missing, unexpected = read_report_text(), [], []
    for key, (positive_study, negative_study, *values) in SENTENCE_CASES.items():
        match = re.search(build_pattern(CATALOG[key]).removeprefix("[^\n]+?"), text)
        if study is positive_study and fill_template(CATALOG[key], values) not in text:
            missing.append((key, match and match[0]))
        if negative_study is EVERY_REPORT and not match:
            missing.append((key, None))
        if study is negative_study and match:
            unexpected.append((key, match[0]))
    assert not missing + unexpected, f"missing: {missing}; unexpected: {unexpected}"


def test_every_sentence_has_positive_and_negative_study():
    assert SENTENCE_CASES.keys() == CATALOG.keys()
    tested_studies = {case[0] for case in SENTENCE_CASES.values()}
    for key, (positive_study, negative_study, *_) in SENTENCE_CASES.items():
        assert negative_study in (tested_studies - {positive_study}) | {EVERY_REPORT}, key


@pytest.mark.parametrize("path", REPORT_MODULES, ids=lambda path: path.name)
def test_report_modules_contain_no_sentence_outside_catalog(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = [
        node.value
        for node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
    ]
    sentences = [text for text in texts if re.search(r"(^|[\w)])[.?](\s|$)", text)]
    assert bool(sentences) == (path.name == "sentences.py"), sentences


def test_report_template_contains_no_sentence():
    template = (REPORT_DIRECTORY / "templates/report.html").read_text()
    assert not re.findall(r"\w[.?](?:\s|$)", re.sub(r"{[{%].*?[%}]}|<.*?>", " ", template))
