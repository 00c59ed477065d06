"""Resolution of `--map`, `--class` and `--target` to a column of an attention table."""

from wsitool.artifacts.names import normalize_key
from wsitool.artifacts.prediction import Prediction
from wsitool.artifacts.tables import (
    CLASS_ATTENTION_PREFIX,
    EFFECT_COLUMN,
    MAP_COLUMNS,
    TILE_PROBABILITY_PREFIX,
)
from wsitool.errors import InputError
from wsitool.options.groups import MapChoice


def is_effect_column(column: str) -> bool:
    """Return whether `column` is an effect map, which is named `effect` or `TARGET.effect`.

    An effect map gives each tile's signed contribution to the prediction.
    """
    return column.rpartition(".")[2] == EFFECT_COLUMN


def list_network_columns(columns: list[str]) -> list[str]:
    """Return `columns` without the tile classifier's probability columns.

    Their names contain class names, and so could be mistaken for attention or effect columns.
    """
    return [name for name in columns if not name.startswith(TILE_PROBABILITY_PREFIX)]


def resolve_map_column(columns: list[str], prediction: Prediction | None, choice: MapChoice) -> str:
    """Return the element of `columns` that `choice` specifies, or raise InputError."""
    if choice.map == EFFECT_COLUMN or choice.target:
        return _resolve_effect_column(columns, prediction, choice.target)
    if choice.of_class is not None:
        return _resolve_class_column(columns, choice.of_class)
    maps = {name: column for name, column in MAP_COLUMNS.items() if column in columns}
    maps |= {name: name for name in columns if "attention" in name and name not in maps.values()}
    if choice.map not in maps:
        raise InputError(f"the model has no --map {choice.map}, only {', '.join(maps)}")
    return maps[choice.map]


def _resolve_effect_column(
    columns: list[str], prediction: Prediction | None, target: str | None
) -> str:
    targets = [result.target for result in prediction.target_predictions] if prediction else []
    effect_columns = filter(is_effect_column, columns)
    column_by_target = dict(zip(map(normalize_key, targets), effect_columns, strict=False))
    if not column_by_target:
        raise InputError(
            "the attention table has no effect map; run `wsitool predict --effects`, which needs "
            "a model that reads features"
        )
    if (column := column_by_target.get(normalize_key(target or targets[0]))) is None:
        raise InputError(f"the model has no --target {target}, only {', '.join(targets)}")
    return column


def _resolve_class_column(columns: list[str], class_name: str) -> str:
    prefix = CLASS_ATTENTION_PREFIX
    classes = [column.removeprefix(prefix) for column in columns if column.startswith(prefix)]
    if not classes:
        raise InputError("the model has one map for all its classes; remove --class")
    for name in classes:
        if name.casefold() == class_name.strip().casefold():
            return prefix + name
    raise InputError(f"the model has no --class {class_name}, only {', '.join(classes)}")
