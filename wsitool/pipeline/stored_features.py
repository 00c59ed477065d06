"""Open a slide for a screened model, with its feature files attached instead of as its source.

Such a model has two encoders, and each of its networks reads other tiles, so no single feature file
can be its source.
"""

import logging
from dataclasses import replace

from wsitool.artifacts.header import Header, read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tensors import read_feature_grids, read_tensor_shapes
from wsitool.errors import InputError
from wsitool.pipeline.slide_data import SlideData
from wsitool.pipeline.source import SourceArtifact, SourceResolver
from wsitool.pipeline.staleness import get_stale_reason
from wsitool.recipes import Recipe

log = logging.getLogger(__name__)


def open_with_stored_features(
    resolver: SourceResolver, recipe: Recipe, existing: Header | None
) -> SlideData:
    """Return the slide of `resolver.files`, with `stored_features` set to its valid feature files.

    If one of those files lists all the tiles of `recipe`, the slide's grids are read from that
    file. The slide file is then opened only to encode tiles whose features no file has.
    """
    files = resolver.files
    if files.external_paths:
        raise InputError("tiles cannot be selected from another tool's features; give the slide")
    earlier_paths = {kind: paths for kind, paths in files.paths.items() if kind < Kind.FEATURES}
    any_recipe_resolver = replace(resolver, find_incompatibilities=lambda _: [])
    stored, errors = list[SourceArtifact](), []
    for path in files.paths[Kind.FEATURES]:
        try:
            header = any_recipe_resolver.validate_artifact(path, read_header(path))
            stored.append(SourceArtifact.from_path(Kind.FEATURES, path, header))
        except InputError as error:
            log.info("%s: ignoring a feature file, because %s", files.id, error)
            errors.append(error)
    grid_source = next((source for source in stored if _lists_all_tiles(source, recipe)), None)
    if grid_source:
        header = grid_source.header
        slide = _open_slide_file(replace(header, recipe=Recipe(), provenance={}), recipe)
        vars(slide)["grids"] = read_feature_grids(grid_source.path, header, slide.tiling.scales)
    elif earlier_paths:
        earlier_resolver = replace(resolver, files=replace(files, paths=earlier_paths))
        slide = SlideData(earlier_resolver.resolve_source(existing), recipe)
    elif stored:
        slide = _open_slide_file(Header(stored[0].header.slide, Recipe()), recipe)
    else:
        raise errors[0]
    slide.stored_features = [
        source
        for source in stored
        if not get_stale_reason(source.header, replace(source.header, slide=slide.info))
    ]
    return slide


def _open_slide_file(header: Header, recipe: Recipe) -> SlideData:
    return SlideData(SourceArtifact(Kind.SLIDE, [header.slide.path], header, recipe), recipe)


def _lists_all_tiles(source: SourceArtifact, recipe: Recipe) -> bool:
    """Return whether `source` has the coordinates of every tile of `recipe`, at every scale."""
    stored_recipe = source.header.recipe
    if source.is_selection or stored_recipe.find_incompatibilities(
        Recipe(recipe.mask, recipe.tiling)
    ):
        return False
    assert recipe.tiling is not None
    names = read_tensor_shapes(source.path)
    return all(f"coords@{mpp:g}" in names for mpp in recipe.tiling.scales)
