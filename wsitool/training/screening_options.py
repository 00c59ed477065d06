"""Validate `--screen-encoder` and its related options, and plan the screen that they describe."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.model import ModelInfo
from wsitool.encoders.checkpoint import find_model_directory
from wsitool.errors import UsageError, check_option
from wsitool.inference.screen_pipeline import use_screen_flags
from wsitool.models.registry import ArchitectureSpec, get_architecture
from wsitool.options.groups import DEFAULT_SCREEN_MPP
from wsitool.pipeline.earlier_results import read_headers
from wsitool.pipeline.inputs import SlideFiles
from wsitool.pipeline.lazy_encoder import LazyEncoder
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.recipe_resolution import resolve_selection
from wsitool.recipes import ALL_TILES, EncoderRecipe, Recipe, SelectionRecipe, normalize_scales
from wsitool.training.feature_trainer import FeatureTrainingSettings
from wsitool.training.input_cache import MAX_SAMPLED_ARTIFACTS, find_representative_input
from wsitool.training.study import Study

log = logging.getLogger(__name__)

SCREEN_ARCHITECTURE = "abmil"
SCREEN_TRAINING = FeatureTrainingSettings()  # --set and --search apply only to the final model
INNER_FOLD_COUNT = 5


@dataclass(frozen=True)
class ScreeningOptions:
    encoder: EncoderRecipe
    weights_path: Path | None  # a local copy of `encoder`
    mpp: float
    selection: SelectionRecipe
    feature_recipes: Sequence[Recipe]  # of the inputs, the most common first

    @classmethod
    def from_study(cls, study: Study, spec: ArchitectureSpec) -> Self | None:
        """Return None without --screen-encoder. Raise `UsageError` for a conflicting option."""
        stages, request = study.stages, study.request
        if not (name := stages.screen_encoder):
            return None
        selection = resolve_selection(request, SelectionRecipe())
        conflicts = {
            "an architecture that reads pixels": spec.input_type == "pixels",
            "--screen-model": stages.screen_model,
            "--concatenate": request.concatenate,
            "--per patient": study.per == "patient",
            f"--method {selection.method}": not selection.needs_model,
            "another tool's features": any(files.external_paths for files in study.inputs.values()),
        }
        for option, is_conflict in conflicts.items():
            check_option(not is_conflict, f"--screen-encoder cannot be combined with {option}")
        recipes = _read_feature_recipes(study.inputs.values())
        encoder = LazyEncoder(name, request.screen_weights, None, study.execution)
        with use_screen_flags():
            encoder_recipe = encoder.match_earlier_recipes(recipes).checkpoint.recipe
        weights_path = request.screen_weights or find_model_directory(str(name))
        mpp = DEFAULT_SCREEN_MPP if stages.screen_mpp is None else stages.screen_mpp
        return cls(encoder_recipe, weights_path, normalize_scales([mpp])[0], selection, recipes)

    def find_input_recipe(self, slides: Sequence[SlideFiles], pipeline: Pipeline) -> Recipe:
        """Return the recipe that the final model inherits from the inputs.

        The inputs may have features of both encoders. Those of the screen's encoder decide only the
        mask, tiling and stain, and only if there are no others.
        """
        recipes = self.feature_recipes
        final_recipes = [recipe for recipe in recipes if recipe.encoder != self.encoder]
        if pipeline.encoder.name:
            encoder = pipeline.encoder.checkpoint.recipe
            final_recipes = [recipe for recipe in recipes if recipe.encoder == encoder]
        check_option(
            len({recipe.encoder for recipe in final_recipes}) <= 1,
            "the inputs have features of several encoders besides --screen-encoder; choose one "
            "with --encoder",
        )
        if recipes:
            recipe = final_recipes[0] if final_recipes else replace(recipes[0], encoder=None)
        else:
            source = find_representative_input(slides, pipeline)
            recipe = source.inherited_recipe if source else Recipe()
        check_option(
            not recipe.has_selection,
            "--screen-encoder selects from all tiles, but the inputs are already a selection; give "
            "the slides",
        )
        return recipe

    def add_screen(self, info: ModelInfo) -> ModelInfo:
        """Return `info` with an untrained screen, and with tiles at the screen's scale too."""
        tiling, final_mpp = info.recipe.tiling, info.scales[0]
        assert tiling is not None
        problem = f"--screen-mpp must be a whole multiple of the model's scale, {final_mpp:g} mpp"
        check_option(self.mpp >= final_mpp, f"{problem}, got {self.mpp:g}")
        try:
            replace(tiling, scales=(final_mpp, self.mpp))
        except UsageError as error:
            raise UsageError(f"{problem}, got {self.mpp:g}") from error
        recipe = replace(info.recipe, tiling=replace(tiling, scales=(*tiling.scales, self.mpp)))
        spec = get_architecture(SCREEN_ARCHITECTURE)
        screen = ModelInfo(
            architecture=SCREEN_ARCHITECTURE,
            settings=asdict(spec.settings_class()),
            targets=info.targets,
            scales=[self.mpp],
            recipe=replace(recipe, selection=ALL_TILES, encoder=self.encoder),
            training=asdict(SCREEN_TRAINING),
            seed=info.seed,
            derived=[],
        )
        recipe = replace(recipe, selection=replace(self.selection, mpp=final_mpp))
        self._warn_about_unusable_features(recipe)
        return replace(info, recipe=recipe, screen=screen, screen_folds=INNER_FOLD_COUNT)

    def _warn_about_unusable_features(self, final_recipe: Recipe) -> None:
        assert final_recipe.tiling is not None
        tiling = final_recipe.tiling.restrict_scales([])
        for recipe in self.feature_recipes:
            encoder = self.encoder if recipe.encoder == self.encoder else final_recipe.encoder
            expected = replace(final_recipe, tiling=tiling, selection=None, encoder=encoder)
            if differences := "; ".join(recipe.find_incompatibilities(expected)):
                log.warning("features with other settings are not used (%s)", differences)


def _read_feature_recipes(slides: Iterable[SlideFiles]) -> list[Recipe]:
    """Return the recipes of all feature files of a sample of `slides`, the most common first."""
    paths_by_slide = list(filter(None, (files.paths.get(Kind.FEATURES) for files in slides)))
    paths = chain(*paths_by_slide[:: len(paths_by_slide) // MAX_SAMPLED_ARTIFACTS + 1])
    counts = Counter(header.recipe for header in read_headers(paths))
    return [recipe for recipe, _ in counts.most_common()]
