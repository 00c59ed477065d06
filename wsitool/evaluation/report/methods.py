"""The Methods section, written only from the metadata of a model and its run."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from wsitool.artifacts.model import ModelInfo
from wsitool.evaluation.prediction_sets import PredictionSet
from wsitool.evaluation.report.formatting import (
    ReportTable,
    format_architecture_name,
    format_cell,
    format_count,
    format_list,
)
from wsitool.evaluation.report.sentences import format_sentence
from wsitool.models.registry import ARCHITECTURES
from wsitool.recipes import Recipe, format_value
from wsitool.targets.classes import ClassTarget
from wsitool.targets.registry import Targets


def describe_model(source: PredictionSet, info: ModelInfo) -> str:
    """Write the paragraph on the features, the network and its training."""
    sentences = [*_describe_features(info), *_describe_network(info), *_describe_schedule(info)]
    if source.run_config.get("samples_tiles"):
        sentences += _describe_sampling(info)
    return " ".join([*sentences, *_describe_class_loss(source, info), *_describe_search(info)])


def tabulate_settings(name: str, info: ModelInfo) -> ReportTable:
    """List every setting, with all of its values if it differs between ensemble members."""
    rows = [["model", info.id], ["seed", str(info.seed)]]
    for heading, keys in (("Architecture", info.settings), ("Training", info.training)):
        values = ([key, " or ".join(map(format_cell, _count_values(info, key)))] for key in keys)
        rows += [[heading], *values]
    return ReportTable(format_sentence("settings", name=name), ["Setting", "Value"], rows)


def _count_values(info: ModelInfo, key: str) -> Counter[Any]:
    """Count the ensemble members with each value of the setting `key`.

    The members can have different values if the model was trained with `--search`.
    """
    settings = (member.settings | member.training for member in info.members or [info])
    values = (member_settings[key] for member_settings in settings if key in member_settings)
    return Counter(format_value(value) if isinstance(value, list) else value for value in values)


def _format_values(info: ModelInfo, key: str) -> str:
    return " or ".join(map(format_value, sorted(_count_values(info, key))))


def _describe_features(info: ModelInfo) -> Iterator[str]:
    recipe = info.recipe
    if import_recipe := recipe.imported:
        key = "imported-vector" if import_recipe.is_slide_level else "imported"
        yield format_sentence(key, count=import_recipe.features)
        if import_recipe.encoder:
            yield format_sentence("imported-encoder", name=import_recipe.encoder)
    if recipe.mask:
        yield format_sentence(f"mask-{recipe.mask.method}", mpp=recipe.mask.mpp)
    if info.regions:
        yield format_sentence("regions")
    if recipe.mask and recipe.mask.split_regions:
        yield format_sentence("split-regions")
    yield from _describe_tiles(recipe, info.scales)
    if info.screen:
        name = format_architecture_name(info.screen.architecture)
        yield format_sentence("screen", architecture=name)
        if (folds := info.screen_folds) and (screen_encoder := info.screen.recipe.encoder):
            name, mpp = screen_encoder.name, info.screen.scales[0]
            yield format_sentence("screen-encoder", name=name, mpp=mpp, folds=folds)
    if recipe.stain and recipe.stain.method != "none":
        yield format_sentence("stain", method=recipe.stain.method.capitalize())
    for encoder in recipe.encoder.encoders if recipe.encoder else ():
        yield format_sentence("encoder", name=encoder.name, sha256=encoder.weights_sha256)
    if recipe.is_concatenated:
        yield format_sentence("concatenated")


def _describe_tiles(recipe: Recipe, scales: list[float]) -> Iterator[str]:
    """Describe the tiling at the model's `scales`, omitting any finer scale of `recipe.tiling`."""
    if tiling := recipe.tiling:
        names = format_list([f"{scale:g}" for scale in scales or tiling.scales])
        yield format_sentence("tiles", size=tiling.size, scales=names, min_tissue=tiling.min_tissue)
        if tiling.overlap:
            yield format_sentence("overlap", overlap=tiling.overlap)
        if tiling.skip_blurred:
            yield format_sentence("skip-blurred")
    if recipe.has_selection and (selection := recipe.selection):
        yield format_sentence("selection", method=selection.method, budget=selection.budget)


def _describe_network(info: ModelInfo) -> Iterator[str]:
    imported = info.recipe.imported
    key = "vector-network" if imported and imported.is_slide_level else "network"
    yield format_sentence(key, per=info.per, name=format_architecture_name(info.architecture))
    yield from _describe_paper(info)
    if info.backbone:
        yield format_sentence("backbone", name=info.backbone["name"])
    if info.pretraining:
        yield format_sentence("pretraining", images=info.pretraining["images"])
    if info.init:
        yield format_sentence("init", model=info.init)


def _describe_paper(info: ModelInfo) -> Iterator[str]:
    if not info.paper:
        return
    papers = (member.paper for member in info.members or [info] if member.paper)
    names = dict.fromkeys(name for paper in papers for name in paper["changed"])
    changes = [f"{name} = {_format_values(info, name)}" for name in names]
    if changes:
        yield format_sentence("paper-changed", changes=format_list(changes), **info.paper)
    else:
        yield format_sentence("paper", **info.paper)


def _describe_schedule(info: ModelInfo) -> Iterator[str]:
    values = {key: _format_values(info, key) for key in info.training}
    if info.backbone:
        spec = ARCHITECTURES.get(info.architecture)
        key = "grade_frozen_epochs" if spec and spec.screen_architecture else "screen_frozen_epochs"
        yield format_sentence("pixel-schedule", frozen_epochs=values[key], **values)
    elif "schedule" in values:  # model format 1 stores neither the schedule nor the batch size
        names = {"batched": "AdamW", "paper": "Adam"}
        optimizer = " or ".join(names[name] for name in _count_values(info, "schedule"))
        yield format_sentence("feature-schedule", optimizer=optimizer, **values)
    yield format_sentence("best-epoch")
    if info.training.get("averaging") and all(_count_values(info, "averaging")):
        yield format_sentence("weight-averaging")


def _describe_sampling(info: ModelInfo) -> Iterator[str]:
    """Describe the tile sampling of `training.loop`.

    `opening_share` is the fraction of tiles sampled in the first epochs. Those are at most half of
    all epochs, so the setting has no effect in a one-epoch run.
    """
    schedules = [member.training for member in info.members or [info]]
    tile_fraction = min(schedule["tile_share"] for schedule in schedules)
    opening_fraction = min(
        schedule["opening_share"]
        if schedule["schedule"] == "batched" and schedule["epochs"] > 1
        else 1
        for schedule in schedules
    )
    if (min_fraction := min(tile_fraction, opening_fraction)) < 1:
        key = "tile-sampling" if tile_fraction < 1 else "opening-sampling"
        yield format_sentence(key, percent=f"{100 * min_fraction:g}")


def _describe_class_loss(source: PredictionSet, info: ModelInfo) -> Iterator[str]:
    if not any(isinstance(target, ClassTarget) for target in source.targets):
        return
    weights = [
        target.class_weights.max()
        for member in info.members or [info]
        for target in Targets.from_json(member.targets)
        if isinstance(target, ClassTarget) and target.class_fractions  # empty in format 1 models
    ]
    if weights:
        yield format_sentence("class-weights" if max(weights) > 1 else "no-class-weights")
    if any(_count_values(info, "label_smoothing")):
        yield format_sentence("label-smoothing", smoothing=_format_values(info, "label_smoothing"))


def _describe_search(info: ModelInfo) -> Iterator[str]:
    for key, values in info.search["values"].items() if info.search else ():
        candidates = format_list(list(map(format_value, values)))
        counts = [
            f"{format_value(value)} ({format_count(count, 'networks')})"
            for value, count in _count_values(info, key).most_common()
        ]
        yield format_sentence(
            "search", key=key, candidates=candidates, selected=format_list(counts)
        )
