"""The metadata and caveats for a training run's report, which `model.json` does not store."""

from dataclasses import replace
from pathlib import Path

import polars as pl

from wsitool.artifacts.records import Json, to_json
from wsitool.artifacts.training_set import read_training_set
from wsitool.cohort.stored_splits import StoredSplits
from wsitool.evaluation import caveats as caveat_rules
from wsitool.evaluation.held_out import HeldOutReport
from wsitool.inference.model import Model
from wsitool.inference.network import build_network
from wsitool.models.base import BagClassifier
from wsitool.options.groups import to_list
from wsitool.training.plan import TrainingRun
from wsitool.training.study import Study


def describe_run(model: Model, study: Study, name: str | None) -> Json:
    """Return the `design` object of `metrics.json`, from which the Methods section is built."""
    network = build_network(model.members[0].info, "meta")
    splits_from = study.split_config.splits_from
    stored_config = StoredSplits(Path(splits_from)).read_split_config() if splits_from else {}
    return study.split_config._asdict() | {
        "test_where": to_list(study.table.test_where or stored_config.get("test_where")),
        "site_column": study.table.site_column,
        "name": name,
        "labels": to_json(replace(study.table, path="", slide_table=None)),
        "patients_known": _are_patients_known(study),
        "samples_tiles": isinstance(network, BagClassifier) and network.supports_sampling,
    }


def add_caveats(
    report: HeldOutReport, table: pl.DataFrame, model: Model, run: TrainingRun, study: Study
) -> HeldOutReport:
    """Log the caveats of the held-out predictions in `table`, and return `report` with them."""
    caveats = []
    if any(map(_has_unknown_training_set, run.trainer.parent_models)):
        caveats.append(caveat_rules.make_caveat(caveat_rules.UNKNOWN_PARENT_TRAINING_SET))
    if not _are_patients_known(study):
        caveats.append(caveat_rules.make_caveat(caveat_rules.UNKNOWN_PATIENTS))
    caveats += caveat_rules.find_prediction_caveats(model.info, table)
    caveat_rules.log_caveats(caveats, run.model_directory)
    targets = {name: replace(target, caveats=caveats) for name, target in report.targets.items()}
    return replace(report, caveats=caveats, targets=targets)


def _are_patients_known(study: Study) -> bool:
    return all(row.is_patient_known for row in study.first_cohort)


def _has_unknown_training_set(parent: Model) -> bool:
    is_unrecorded = read_training_set(parent.directory) is None
    return is_unrecorded or caveat_rules.has_unknown_inherited_set(parent.directory, parent.info)
