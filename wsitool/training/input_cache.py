"""Computing and caching each slide's network input (features or pixels) under one recipe."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.artifacts.records import compute_digest, to_json
from wsitool.artifacts.tensors import write_features
from wsitool.cohort.labels import SlideRecord
from wsitool.errors import InputError, SetupError, format_error
from wsitool.inference.composition import build_selector, load_network_inputs
from wsitool.inference.covariates import CovariateModel
from wsitool.inference.model import Model
from wsitool.inference.selector import TileSelector
from wsitool.pipeline.inputs import SlideFiles, get_content_hash
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.runner import update_artifacts
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.source import SourceArtifact
from wsitool.pipeline.step import Step
from wsitool.pipeline.tile_features import get_feature_provenance
from wsitool.slides.identity import ContentHash
from wsitool.utils.files import remove_orphaned_temp_files

log = logging.getLogger(__name__)

MAX_SAMPLED_ARTIFACTS = 100  # the most inputs that are opened to find the most common recipe

TrainingArtifacts = Mapping[str, SourceArtifact]  # the file to train on, by slide id


def get_slide_directory(directory: Path, files: SlideFiles) -> Path:
    """Return a subdirectory per content hash: cohorts in one `work/` may have equal slide ids."""
    return directory / get_content_hash(files.primary_path, with_checksum=False).fingerprint[:12]


@dataclass
class _CacheFeaturesStep(Step):
    """Writes a slide's network input to the work directory, so that no epoch recomputes it."""

    name, kind = "embed", Kind.FEATURES

    info: ModelInfo
    selector: TileSelector | None

    def get_output_path(self, files: SlideFiles) -> Path:
        return self.kind.get_path(get_slide_directory(self.output_directory, files), files.id)

    def should_use_gpu(self, files: SlideFiles) -> bool:
        return self.kind is Kind.FEATURES or self.info.screen is not None

    def write_artifact(self, slide: SlideData, header: Header, path: Path) -> None:
        inputs = load_network_inputs(self.pipeline, self.info, slide, self.selector)
        if self.kind is Kind.FEATURES:
            header = replace(header, provenance=get_feature_provenance(self.pipeline, slide))
        remove_orphaned_temp_files(path.parent)
        write_features(path, header, inputs)


class _CachePixelsStep(_CacheFeaturesStep):
    name, kind = "decode", Kind.PIXELS


def find_representative_input(
    slides: Sequence[SlideFiles], pipeline: Pipeline
) -> SourceArtifact | None:
    """Return an input artifact that has the most common recipe, or None if there is none.

    Only the inputs of the artifact kind that comes latest in the pipeline are considered.
    """
    latest_kind = max(max(files.paths) for files in slides)
    candidates = [files for files in slides if max(files.paths) == latest_kind > Kind.SLIDE]
    sources, errors = [], []
    for files in candidates[:: len(candidates) // MAX_SAMPLED_ARTIFACTS + 1]:
        try:
            sources.append(pipeline.open_slide(files).source._replace(loaded_features=()))
        except (InputError, OSError) as error:
            errors.append(f"{files.id}: {format_error(error)}")
    if not sources and len(candidates) == len(slides):  # else `gather_artifacts` logs the errors
        raise SetupError(errors[0])
    recipe_counts = Counter(source.inherited_recipe for source in sources)
    return max(sources, key=lambda source: recipe_counts[source.inherited_recipe], default=None)


def gather_artifacts(
    slides: Sequence[SlideFiles],
    pipeline: Pipeline,
    info: ModelInfo,
    screen: Model | None,
    kind: Kind,
    work_dir: Path,
) -> TrainingArtifacts:
    """Return each slide's artifact of `kind`: its input file, or one computed under `work_dir`."""
    artifacts, pending_slides = {}, []
    for files in slides:
        try:
            source = pipeline.open_slide(files).source if Kind.FEATURES in files.paths else None
        except (InputError, OSError) as error:
            log.error("%s: %s", files.id, format_error(error))
            continue
        if source and source.kind is kind:
            artifacts[files.id] = source._replace(loaded_features=())
        else:
            pending_slides.append(files)
    if not pending_slides:
        return artifacts
    # Each recipe has its own directory, so that one experiment never replaces another's features.
    cache_key = info.recipe, info.scales, info.features, pipeline.cache_key
    directory = work_dir / f"{kind}-{compute_digest(to_json(cache_key), 8)}"
    selection = info.recipe.selection if info.recipe.has_selection else None
    selector = build_selector(selection, screen, pipeline) if selection else None
    step_class = _CacheFeaturesStep if kind is Kind.FEATURES else _CachePixelsStep
    step = step_class(pipeline, directory, False, info, selector)
    for slide_id, path in update_artifacts(step, pending_slides).artifacts.items():
        artifacts[slide_id] = SourceArtifact.from_path(kind, path, read_header(path))
    return artifacts


def add_feature_paths(
    inputs: Mapping[str, SlideFiles], artifacts: TrainingArtifacts
) -> dict[str, SlideFiles]:
    """Return `inputs` with the feature files of `artifacts`, so that they are not recomputed."""
    return dict(inputs) | {
        slide: replace(inputs[slide], paths=inputs[slide].paths | {source.kind: list(source.paths)})
        for slide, source in artifacts.items()
        if source.kind is Kind.FEATURES
    }


def check_duplicate_scans(cohort: Iterable[SlideRecord], artifacts: TrainingArtifacts) -> None:
    """Raise `SetupError` if two patients have the same scan, which could leak between splits."""
    scans_by_fingerprint: dict[str, list[tuple[ContentHash, SlideRecord]]] = {}
    for row in cohort:
        content_hash = artifacts[row.slide].header.input_hash
        similar_scans = scans_by_fingerprint.setdefault(content_hash.fingerprint, [])
        for other_hash, other_row in similar_scans:
            if other_row.sampling_unit != row.sampling_unit and content_hash.matches(other_hash):
                raise SetupError(
                    f"{other_row.slide} and {row.slide} are the same scan, but not listed as the "
                    "same patient; remove one from the labels"
                )
        similar_scans.append((content_hash, row))


def compute_cohort_hash(
    info: ModelInfo, cohort: Sequence[SlideRecord], artifacts: TrainingArtifacts
) -> str:
    """Hash the slide contents, labels, splits and covariates that a network is trained on."""
    covariate_names, entries = CovariateModel.get_names(info), []
    for row in cohort:
        header = artifacts[row.slide].header
        slide_key = header.input_hash, header.slide.mpp, header.slide.regions_sha256
        # Patient ids are case-insensitive, and a slide without one is its own patient.
        patient_key = row.patient if row.patient == row.slide else row.patient.upper()
        patient = patient_key if info.per == "patient" else None
        covariates = [row.values[name] for name in covariate_names]
        region_key = [str(header.slide.region)] if header.slide.region else []
        entries.append((slide_key, row.y_true, row.split, covariates, patient, *region_key))
    return compute_digest(entries, 64)
