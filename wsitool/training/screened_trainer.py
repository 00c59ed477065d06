"""The trainer of `--screen-encoder`, for a network on the features of the selected tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import polars as pl

from wsitool.artifacts.model import ModelInfo
from wsitool.cohort.splits import Cohort
from wsitool.pipeline.inputs import SlideFiles
from wsitool.training.feature_trainer import FeatureTrainer
from wsitool.training.fit_result import FitResult
from wsitool.training.input_cache import TrainingArtifacts
from wsitool.training.screening_cache import gather_screen_features
from wsitool.training.trainer import SlideInputs


class MemberScreening(NamedTuple):
    """The trained screen of one ensemble member, and the tiles that the member is trained on."""

    screen: FitResult
    selected_features: TrainingArtifacts


@dataclass
class ScreenedTrainer(FeatureTrainer):
    """`training/screening.py` trains the screens and sets `screenings`, before `fit_member`."""

    screenings: Mapping[str, MemberScreening] = field(default_factory=dict)  # by the screen's id

    def complete_model_info(self, info: ModelInfo, train_slides: Sequence[SlideFiles]) -> ModelInfo:
        assert info.screen is not None
        return replace(info, screen=replace(info.screen, seed=info.seed))

    def gather_artifacts(self, info: ModelInfo, slides: Sequence[SlideFiles]) -> TrainingArtifacts:
        return gather_screen_features(slides, self.pipeline, info, self.work_dir)

    def fit_member(
        self, info: ModelInfo, cohort: Cohort, artifacts: TrainingArtifacts, inputs: SlideInputs
    ) -> FitResult:
        assert info.screen is not None
        screen, selected_features = self.screenings[info.screen.id]
        trainer = FeatureTrainer(self.pipeline, self.work_dir, self.stages, screen.model, self.init)
        result = trainer.fit_member(info, cohort, {**artifacts, **selected_features}, inputs)
        screen_history = screen.history.with_columns(part=pl.lit("screen"))
        return result._replace(history=pl.concat([screen_history, result.history]))
