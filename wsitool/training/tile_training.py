"""Add a tile classifier to each trained network of a run, for `--tile-labels`."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsitool.artifacts.class_annotations import ClassAnnotations
from wsitool.artifacts.model import TileClassifierInfo
from wsitool.errors import InputError, check_option, format_truncated_list
from wsitool.inference.tile_classifier import TileVectorizer
from wsitool.options.commands import Train
from wsitool.tissue.class_map import MAX_CLASS_COUNT
from wsitool.training.compatibility import make_model_exists_error
from wsitool.training.fit_result import FitResults
from wsitool.training.plan import TrainingRun
from wsitool.training.tile_fitting import fit_tile_classifier
from wsitool.training.tile_images import TileImages
from wsitool.training.tile_labels import (
    AnnotationSource,
    ImageSource,
    SlideLabelSource,
    TileLabelSource,
    find_lesion_target,
)

log = logging.getLogger(__name__)

SLIDE_LABELS = "slide"  # `--tile-labels slide` uses the slide labels instead of a directory


class TileTrainer:
    """Validates the options before the networks are trained, and then fits the classifiers."""

    def __init__(self, options: Train) -> None:
        location, mpp, renames = options.tile_labels, options.tile_mpp, options.tile_class
        is_directory = location not in (None, SLIDE_LABELS)
        check_option(is_directory or mpp is None, "--tile-mpp needs --tile-labels DIR")
        has_annotations = is_directory and mpp is None
        check_option(
            has_annotations or not renames,
            "--tile-class renames the annotations of --tile-labels DIR",
        )
        path = Path(location or "").expanduser()
        check_option(
            not is_directory or bool(location and path.is_dir()),
            f"--tile-labels takes a directory or `{SLIDE_LABELS}`, not {location!r}",
        )
        self._is_requested = location is not None
        self._annotations = (
            ClassAnnotations(path, "--tile-labels", renames) if has_annotations else None
        )
        self._images = None if mpp is None else TileImages(path, mpp)
        self._classifiers: dict[Path, TileClassifierInfo] = {}  # by model directory

    def check_plan(self, run: TrainingRun) -> None:
        """Raise `UsageError` if the planned model cannot have this kind of tile classifier."""
        if not self._is_requested:
            return
        info = run.first_member.info
        check_option(
            info.backbone is not None or not info.recipe.has_selection,
            "--tile-labels needs the features of every tile, so with an architecture that reads "
            "features it cannot be combined with tile selection",
        )
        check_option(
            not (self._images and info.recipe.imported),
            "--tile-labels cannot encode tile images as another tool encoded these features; use "
            "annotations, or `--tile-labels slide`",
        )
        if not (self._images or self._annotations):
            find_lesion_target(info)

    def check_inputs(self, run: TrainingRun) -> None:
        """Read and validate the tile classes of `run`, whose artifacts must already be gathered.

        Raise `SetupError` if the model directory holds a model with different tile labels.
        """
        classifier = None
        if self._is_requested:
            source = self._create_source(run)
            classifier = self._classifiers[run.model_directory] = source.describe_classifier()
            check_option(
                len(classifier.classes) <= MAX_CLASS_COUNT,
                f"--tile-labels has {len(classifier.classes)} classes, over the limit of "
                f"{MAX_CLASS_COUNT}: {format_truncated_list(classifier.classes)}; merge some",
            )
            for plan in run.members.values():
                source.select_rows(plan.cohort)
        if run.existing_info and (stored := run.existing_info.tile_classifier) != classifier:
            difference = "without" if stored is None else "with other" if classifier else "with"
            raise make_model_exists_error(run.model_directory, f"{difference} --tile-labels")

    def add_classifiers(self, run: TrainingRun, fit_results: FitResults) -> FitResults:
        """For each member, fit a tile classifier on its training rows and add it to its weights."""
        if (classifier := self._classifiers.get(run.model_directory)) is None:
            return fit_results
        source, results = self._create_source(run), {}
        for member, result in fit_results.items():
            model, rows = result.model, source.select_rows(run.members[member].cohort)
            vectorizer = TileVectorizer(model, run.trainer.pipeline.with_recipe(model.info.recipe))
            row_sample_pairs = list(
                zip(rows, source.load_samples(rows, vectorizer, classifier.classes), strict=True)
            )
            train, val = (
                [sample for row, sample in row_sample_pairs if row.split == split]
                for split in ("train", "val")
            )
            if not (train and val):
                raise InputError("--tile-labels has too few images to validate on; add more")
            is_absent = np.sum([sample.labels.sum(0) for sample in train], axis=0) == 0
            if missing_classes := np.compress(is_absent, classifier.classes).tolist():
                message = "%s: no training tile is of the class %s, so its area is underestimated"
                log.warning(
                    message,
                    str(member) or run.model_directory,
                    format_truncated_list(missing_classes),
                )
            linear_classifier = fit_tile_classifier(train, val, source.loss_class)
            weights = linear_classifier.add_to_weights(model.load_weights(model.info))
            digest = hashlib.sha256(weights).hexdigest()
            info = replace(model.info, tile_classifier=classifier, weights_sha256=digest).with_id()
            sources = {**model.weight_sources, digest: weights}
            results[member] = result._replace(
                model=replace(model, info=info, weight_sources=sources)
            )
        return results

    def _create_source(self, run: TrainingRun) -> TileLabelSource:
        if self._annotations:
            return AnnotationSource(run, self._annotations)
        return ImageSource(run, self._images) if self._images else SlideLabelSource(run)
