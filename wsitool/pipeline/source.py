"""Choose a slide's source: the valid input that comes from the latest step of the pipeline."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from wsitool.artifacts.external_features import read_external_features
from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tensors import Features
from wsitool.artifacts.versions import find_outdated_steps
from wsitool.errors import InputError, UsageError
from wsitool.pipeline import concatenation
from wsitool.pipeline.concatenation import FeaturePart
from wsitool.pipeline.external import check_made_from_features
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.staleness import check_copies_agree, get_input_stale_reason
from wsitool.recipes import Recipe, is_plausible_mpp
from wsitool.slides.identity import SlideInfo, compute_checksum
from wsitool.slides.slide import SCALE_TOLERANCE, Slide

log = logging.getLogger(__name__)

USE_SLIDE_HINT = "; give the slide itself as the input"


class SourceArtifact(NamedTuple):
    """The slide file or artifact from which a slide's outputs are computed."""

    kind: Kind
    paths: Sequence[Path]  # several if concatenated, or if external features have a file per scale
    header: Header
    inherited_recipe: Recipe  # the recipe that the options override; `header.recipe` of an artifact
    loaded_features: Sequence[Features] = ()  # external features, read to build `header`
    parts: Sequence[FeaturePart] = ()  # each encoder's files, if the features are concatenated

    @classmethod
    def from_path(cls, kind: Kind, path: Path, header: Header) -> SourceArtifact:
        return cls(kind, [path], header, header.recipe)

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def is_selection(self) -> bool:
        return self.header.recipe.has_selection

    def load_features(self, scales: Sequence[float]) -> list[Features]:
        """Return the features at each of `scales` (mpp), or the pixels if a file caches tiles."""
        if self.loaded_features:
            return list(self.loaded_features)
        parts = self.parts or [FeaturePart(self.paths, self.header)]
        return concatenation.join_feature_parts([part.load_features(scales) for part in parts])


@dataclass(frozen=True)
class SourceResolver:
    """Validates one slide's inputs against the slide file and the run's recipe."""

    files: SlideFiles
    slide_overrides: Mapping[str, Any]  # the SlideInfo fields that the options set
    find_incompatibilities: Callable[[Recipe], list[str]]  # lists conflicts with the run's recipe
    external_scale_count: int
    is_concatenating: bool = False  # join the feature files of different encoders

    def resolve_source(self, existing: Header | None) -> SourceArtifact:
        """Return the valid input from the latest step, or raise InputError if there is none.

        `existing` is the header of an earlier output. If that header matches the slide file, its
        slide metadata is reused and the slide is not opened.
        """
        files, errors, inherited_recipe = self.files, [], Recipe()
        for kind in sorted(files.paths.keys() - {Kind.SLIDE}, reverse=True):
            if kind is Kind.FEATURES and files.external_paths:
                return self._import_features()
            if kind is Kind.FEATURES and self.is_concatenating:
                try:
                    return self._concatenate_artifacts()
                except InputError as error:
                    errors.append(error)
                    continue
            valid_headers = {}
            for path in files.paths[kind]:
                try:
                    header = read_header(path)
                    if inherited_recipe == Recipe():
                        inherited_recipe = Recipe(header.recipe.mask, header.recipe.tiling)
                    if kind is Kind.MASK:  # a slide's regions share its mask file
                        header = replace(header, slide=replace(header.slide, region=files.region))
                    valid_headers[path] = self.validate_artifact(path, header)
                except InputError as error:
                    errors.append(error)
            if valid_headers:
                check_copies_agree(valid_headers)
                path, header = next(iter(valid_headers.items()))
                return _replace_if_outdated(SourceArtifact.from_path(kind, path, header))
        if files.slide_path is None:
            raise errors[0]
        if self.find_incompatibilities(Recipe()):
            raise InputError(
                "the model was trained on another tool's features; give it those features instead "
                "of the slide"
            )
        if errors:
            log.info("%s: starting from the slide, because %s", files.id, errors[0])
        header = Header(self.read_slide_info(files.slide_path, existing), Recipe())
        return SourceArtifact(Kind.SLIDE, [files.slide_path], header, inherited_recipe)

    def read_slide_info(self, path: Path, existing: Header | None = None) -> SlideInfo:
        """Return the metadata of the slide at `path`, from `existing` if that is up to date."""
        mpp = self.slide_overrides.get("mpp")
        if existing and existing.has_slide:
            info = replace(existing.slide, id=self.files.id, path=path.absolute())
            has_same_mpp = mpp == (info.mpp if info.mpp_given else None)
            if has_same_mpp and not get_input_stale_reason(existing, info, is_slide_input=True):
                return replace(info.drop_regions(), **self.slide_overrides)
        with Slide(path, mpp) as slide:
            info, file_mpp = slide.info, (slide.pyramid.mpp or [0])[0]
        is_overridden = not math.isclose(file_mpp, info.mpp, rel_tol=SCALE_TOLERANCE)
        if is_overridden and is_plausible_mpp(file_mpp):
            log.warning("%s: --slide-mpp %g replaces the stated %g", info.id, info.mpp, file_mpp)
        checksum = compute_checksum(path)
        return replace(info, id=self.files.id, checksum=checksum, **self.slide_overrides)

    def _import_features(self) -> SourceArtifact:
        files, paths = self.files, self.files.external_paths
        if "regions" in self.slide_overrides:
            raise UsageError("--regions cannot be applied to another tool's features")
        slide = self.read_slide_info(files.slide_path) if files.slide_path else None
        arguments, parts = (files.id, paths, slide, self.external_scale_count), list[FeaturePart]()
        if not self.is_concatenating:
            header, features = read_external_features(*arguments)
        elif paths == files.paths[Kind.FEATURES]:
            header, parts, features = concatenation.join_external_features(*arguments)
        else:
            raise InputError(
                f"{paths[0]} is from another tool, and cannot be concatenated with wsitool's "
                "features; convert those with `wsitool embed --export h5`"
            )
        self._check_recipe(paths[0], header.recipe)
        return SourceArtifact(Kind.FEATURES, paths, header, header.recipe, features, parts)

    def _concatenate_artifacts(self) -> SourceArtifact:
        # The run's recipe applies to the concatenation, and not to each encoder's file.
        resolver = replace(self, find_incompatibilities=lambda _: [])
        paths = self.files.paths[Kind.FEATURES]
        headers = {path: resolver.validate_artifact(path, read_header(path)) for path in paths}
        header, parts = concatenation.join_artifacts(headers)
        paths = [path for part in parts for path in part.paths]
        self._check_recipe(paths[0], header.recipe, USE_SLIDE_HINT)
        return SourceArtifact(Kind.FEATURES, paths, header, header.recipe, parts=parts)

    def validate_artifact(self, path: Path, header: Header) -> Header:
        """Return `header` with the slide's current id and path.

        Raise InputError if the artifact at `path` is stale or conflicts with the run's recipe.
        """
        files = self.files
        check_made_from_features(path, header, files.external_paths)
        slide = replace(header.slide, id=files.id)
        if header.has_slide:
            slide_path = (files.slide_path or slide.path).absolute()
            slide = replace(slide, path=slide_path, **self.slide_overrides)
            if reason := get_input_stale_reason(header, slide, files.slide_path is not None):
                raise InputError(f"{path} is stale for {slide_path} ({reason}){USE_SLIDE_HINT}")
            self._check_recipe(path, header.recipe, USE_SLIDE_HINT)
        return replace(header, slide=slide)

    def _check_recipe(self, path: Path, recipe: Recipe, hint: str = "") -> None:
        if conflicts := "; ".join(self.find_incompatibilities(recipe)):
            if self.is_concatenating and self.files.missing_directories:
                names = " and ".join(map(str, self.files.missing_directories))
                raise InputError(f"it has no features in {names} to concatenate with {path}")
            raise InputError(f"{path} was made with different settings ({conflicts}){hint}")


def _replace_if_outdated(source: SourceArtifact) -> SourceArtifact:
    """Return the slide file as the source if `source` is an outdated mask or tile table.

    An outdated artifact was made by an earlier algorithm version. It is kept, with a warning, if it
    is a tile selection or if the slide file or its regions file is missing.
    """
    slide, steps = source.header.slide, ", ".join(find_outdated_steps(source.header.algorithms))
    if not steps or source.kind > Kind.TILES:
        return source
    required_paths = slide.path, Path(slide.regions or slide.path)
    if source.is_selection or not all(map(Path.exists, required_paths)):
        warning = f"was made by an earlier version of {steps} and may be wrong"
        log.warning("%s %s; make it again from the slide", source.path, warning)
        return source
    log.info("%s: starting from the slide, because its %s file is outdated", slide.id, source.kind)
    with Slide(slide.path, slide.mpp if slide.mpp_given else None) as image:
        names = "width", "height", "bounds", "orientation"
        geometry = {name: getattr(image.info, name) for name in names}
    header = Header(replace(slide, **geometry, checksum=compute_checksum(slide.path)), Recipe())
    return SourceArtifact(Kind.SLIDE, [slide.path], header, source.inherited_recipe)
