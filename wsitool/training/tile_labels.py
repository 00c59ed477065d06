"""The three sources of `--tile-labels`: annotations, tile images, and the slide labels."""

import logging
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from wsitool.artifacts.annotation_classes import format_classes
from wsitool.artifacts.class_annotations import OTHER_CLASS, ClassAnnotations
from wsitool.artifacts.model import ModelInfo, TileClassifierInfo
from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.records import compute_digest
from wsitool.artifacts.tensors import Features
from wsitool.artifacts.training_set import TRAINING_SPLITS
from wsitool.cohort.labels import SlideRecord
from wsitool.cohort.splits import Cohort, assign_splits
from wsitool.errors import InputError, UsageError, check_option, format_truncated_list
from wsitool.inference.tile_classifier import TileVectorizer
from wsitool.slides.identity import SlideInfo
from wsitool.targets.class_names import find_benign_class
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets
from wsitool.tissue.grid import TileGrid, compute_coverage
from wsitool.training.plan import TrainingRun
from wsitool.training.tile_fitting import MixtureLoss, TileLoss, TileSample
from wsitool.training.tile_images import TileImages
from wsitool.utils.cache import hash_files

log = logging.getLogger(__name__)

LESION_CLASS = "tumor"  # the positive class's name if the slide labels have several lesion classes
MAX_TILE_COUNT, MIN_TILES_PER_SLIDE = 100_000, 32  # limits on a classifier's training sample
VAL_FRACTION = 0.2  # of the images, or of the annotated patients if a split has no annotated slide


@dataclass
class TileLabelSource(ABC):
    """The labeled tiles of one run."""

    run: TrainingRun
    # By slide or image. Features are the same for every member, so they are read only once.
    _cache: dict[str, Any] = field(default_factory=dict, init=False)

    loss_class: ClassVar[type[TileLoss]] = TileLoss

    @abstractmethod
    def describe_classifier(self) -> TileClassifierInfo:
        """Return the classes and a digest of the labels. Raise if `run` cannot use the labels."""

    @abstractmethod
    def select_rows(self, cohort: Cohort) -> Cohort:
        """Return the slides or images that a member with `cohort` trains and validates on."""

    @abstractmethod
    def load_samples(
        self, rows: Cohort, vectorizer: TileVectorizer, classes: list[str]
    ) -> list[TileSample]:
        """Return a sample for each of `rows`."""


class _SlideSource(TileLabelSource):
    @abstractmethod
    def label_tiles(self, row: SlideRecord, grid: TileGrid, classes: list[str]) -> NDArray[Any]:
        """Return the fraction [tiles, classes] of each tile's tissue in each class."""

    def load_samples(
        self, rows: Cohort, vectorizer: TileVectorizer, classes: list[str]
    ) -> list[TileSample]:
        if vectorizer.reads_pixels:
            self._cache.clear()
        info, pipeline = vectorizer.model.info, vectorizer.pipeline
        max_count = max(MIN_TILES_PER_SLIDE, MAX_TILE_COUNT // len(rows))
        with pipeline.progress.task("tile labels", len(rows), "slides") as advance:
            for row in rows:
                if row.slide not in self._cache:
                    if vectorizer.reads_pixels:
                        with pipeline.open_slide(self.run.inputs[row.slide]) as slide:
                            tiles = vectorizer.vectorize_slide(slide, max_count)
                    else:
                        tiles = self.run.artifacts[row.slide].load_features(info.scales)[0]
                    labels = self.label_tiles(row, tiles.grid, classes)
                    self._cache[row.slide] = sample_tiles(tiles, labels, max_count)
                advance(1)
        return [self._cache[row.slide] for row in rows]


def sample_tiles(tiles: Features, labels: NDArray[Any], max_count: int) -> TileSample:
    """Sample about `max_count` of `tiles`, with the same maximum count for each class.

    The returned weights restore the original class proportions. A tile's weight is also
    proportional to its tissue fraction, as is the tile's contribution to a class's area.
    """
    generator, strata = np.random.default_rng(0), labels.argmax(1)
    stratum_sizes = np.bincount(strata)
    class_limit = (
        math.ceil(max_count / np.count_nonzero(stratum_sizes))
        if len(strata) > max_count
        else max_count
    )
    groups = (np.flatnonzero(strata == stratum) for stratum in range(len(stratum_sizes)))
    indices = np.concatenate([generator.permutation(group)[:class_limit] for group in groups])
    weights = np.maximum(1, stratum_sizes / class_limit)[strata] * _get_tissue_fractions(tiles.grid)
    return TileSample(
        tiles.values[indices], labels[indices], weights[indices] / weights[indices].sum()
    )


def _get_tissue_fractions(grid: TileGrid) -> NDArray[Any]:
    return np.nan_to_num(grid.tissue_fractions, nan=1).clip(0.01)


class SlideLabelSource(_SlideSource):
    """Gives each tile its slide's label, which `MixtureLoss` treats as a label of the bag."""

    loss_class = MixtureLoss

    def describe_classifier(self) -> TileClassifierInfo:
        target, _ = find_lesion_target(self.run.first_member.info)
        names = [name for name in target.classes if name != target.benign]
        is_named = len(names) == 1 and normalize_key(names[0]) != OTHER_CLASS
        classes = [OTHER_CLASS, names[0] if is_named else LESION_CLASS]
        return TileClassifierInfo("slide", classes, OTHER_CLASS)

    def select_rows(self, cohort: Cohort) -> Cohort:
        rows = [
            row
            for row in cohort
            if row.split in TRAINING_SPLITS and self._has_lesion(row) is not None
        ]
        for split in TRAINING_SPLITS:
            if len({self._has_lesion(row) for row in rows if row.split == split}) < 2:
                raise InputError(
                    f"--tile-labels slide needs both benign and other slides in the {split} split; "
                    "add patients, or change --val-fraction"
                )
        return rows

    def label_tiles(self, row: SlideRecord, grid: TileGrid, classes: list[str]) -> NDArray[Any]:
        return np.tile(np.eye(2)[1 if self._has_lesion(row) else 0], (len(grid.coordinates), 1))

    def _has_lesion(self, row: SlideRecord) -> bool | None:
        target, column = find_lesion_target(self.run.first_member.info)
        label = row.y_true[column]
        return None if math.isnan(label) else target.classes[int(label)] != target.benign


def find_lesion_target(info: ModelInfo) -> tuple[ClassTarget, int]:
    """Return the first target that has a benign class, and its index in a row's `y_true`."""
    for target, _, columns in Targets.from_json(info.targets).iter_slices():
        if isinstance(target, ClassTarget) and target.benign:
            return target, columns.start
    raise UsageError(
        "--tile-labels slide learns from slides without a lesion, so it needs a --label-column "
        "with a benign class; name that class with --benign"
    )


@dataclass
class AnnotationSource(_SlideSource):
    """Labels tiles from annotation files, and skips the slides that have no annotation file.

    Tissue outside a slide's annotations has the class `other`.
    """

    annotations: ClassAnnotations

    def describe_classifier(self) -> TileClassifierInfo:
        run, annotations = self.run, self.annotations
        cohorts = (plan.cohort for plan in run.members.values())
        slide_ids = sorted(
            {row.slide for rows in cohorts for row in rows if row.split in TRAINING_SPLITS}
        )
        paths = {slide_id: path for slide_id in slide_ids if (path := self._find_file(slide_id))}
        names = {
            name
            for slide_id, path in paths.items()
            for name in annotations.read_classes(path, self._get_slide(slide_id))
        }
        new_names = sorted(filter(None, map(annotations.rename_class, names)))
        classes = {normalize_key(name): name for name in [*reversed(new_names), OTHER_CLASS]}
        if len(classes) < 2:
            raise InputError(
                f"--tile-labels {annotations.files.path} has no annotation of a training slide; "
                "name the files after the slides, or for tile images give --tile-mpp"
            )
        if absent_keys := annotations.new_names.keys() - set(map(normalize_key, names)):
            raise UsageError(
                f"--tile-class renames {format_classes(absent_keys)}, but the annotations have "
                f"only {format_classes(names)}"
            )
        if unlabeled_ids := [slide_id for slide_id in slide_ids if slide_id not in paths]:
            log.warning(
                "the tile classifier leaves out the slides that have no file in --tile-labels "
                "(%d): %s; a file without annotations states that all of a slide is `other`",
                len(unlabeled_ids), format_truncated_list(unlabeled_ids),
            )  # fmt: skip
        hashes = sorted(
            (run.artifacts[slide_id].header.input_hash, hash_files([path], "sha256"))
            for slide_id, path in paths.items()
        )
        digest = compute_digest([hashes, annotations.new_names], 64)
        del classes[OTHER_CLASS]
        return TileClassifierInfo(
            "annotations", [OTHER_CLASS, *sorted(classes.values())], OTHER_CLASS, digest
        )

    def select_rows(self, cohort: Cohort) -> Cohort:
        rows = [
            row for row in cohort if row.split in TRAINING_SPLITS and self._find_file(row.slide)
        ]
        if len({row.split for row in rows}) == 2:
            return rows
        if len(units := sorted({row.sampling_unit for row in rows})) < 2:
            raise InputError(
                "--tile-labels needs annotation files for at least two training patients in each "
                f"fold that share no slide, got {len(units)}"
            )
        val_units = set(units[:: round(1 / VAL_FRACTION)])
        return [
            row._replace(split="val" if row.sampling_unit in val_units else "train") for row in rows
        ]

    def _find_file(self, slide_id: str) -> Path | None:
        return self.annotations.files.find_file(self.run.inputs[slide_id].whole_slide_id)

    def label_tiles(self, row: SlideRecord, grid: TileGrid, classes: list[str]) -> NDArray[Any]:
        slide, path = self._get_slide(row.slide), self._find_file(row.slide)
        assert path is not None
        raster, names = self.annotations.read_raster(path, slide)
        (xs, columns), (ys, rows) = map(np.unique_inverse, grid.coordinates.T)
        keys, labels = list(map(normalize_key, classes)), np.zeros((len(rows), len(classes)))
        for index, name in enumerate(names[1:], 1):
            coverage = compute_coverage(raster == index, xs, ys, grid.size, slide)
            labels[:, keys.index(normalize_key(name))] = coverage[rows, columns]
        # An annotation may include background, so its area can exceed the tile's tissue area.
        labels /= np.maximum(labels.sum(1), _get_tissue_fractions(grid))[:, None]
        labels[:, 0] = (1 - labels.sum(1)).clip(0)
        return labels

    def _get_slide(self, slide_id: str) -> SlideInfo:
        header = self.run.artifacts[slide_id].header
        imported = header.recipe.imported
        check_option(
            header.has_slide and (imported is None or imported.has_coordinates),
            f"--tile-labels needs the slide {slide_id} and its tiles' coordinates to read its "
            "annotations; give the slides as inputs, with features in .h5 files",
        )
        return header.slide


@dataclass
class ImageSource(TileLabelSource):
    images: TileImages

    def describe_classifier(self) -> TileClassifierInfo:
        images, info = self.images, self.run.first_member.info
        assert info.recipe.tiling is not None
        images.list_views(info.recipe.tiling.size * info.scales[0])  # raises for a small image
        background = find_benign_class(images.classes)
        background = next(
            (name for name in images.classes if normalize_key(name) == OTHER_CLASS), background
        )
        classes = sorted(images.classes, key=lambda name: name != background)
        return TileClassifierInfo(
            "images", classes, background, compute_digest(images.metadata, 64)
        )

    def select_rows(self, cohort: Cohort) -> Cohort:
        return assign_splits(
            self.images.image_rows, VAL_FRACTION, 0, self.run.first_member.info.seed
        )

    def load_samples(
        self, rows: Cohort, vectorizer: TileVectorizer, classes: list[str]
    ) -> list[TileSample]:
        if vectorizer.reads_pixels or not self._cache:
            names = (row.slide for row in self.images.image_rows)
            self._cache = dict(zip(names, self.images.compute_vectors(vectorizer), strict=True))
        samples = []
        for row in rows:
            count = len(vectors := self._cache[row.slide])
            labels = np.eye(len(classes))[[classes.index(row.stratum)] * count]
            samples.append(TileSample(vectors, labels, np.full(count, 1 / count)))
        return samples
