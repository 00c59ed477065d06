"""Conversion of stored records from earlier format versions.

The number that ends a function's name is the format version that it converts from.
"""

import polars as pl

from wsitool.artifacts.records import Json, anonymize_encoder_name, compute_digest
from wsitool.utils.cache import compute_keyed_digest, get_key_id

_CLASS_TARGET_1 = {"kind": "classes", "name": "label"}  # format 1 had only this target


def _migrate_recipe_1(recipe: Json) -> Json:
    if imported := recipe["imported"]:
        imported["scales"] = [scale or None for scale in imported["scales"]]
        imported["encoder"] = anonymize_encoder_name(imported["encoder"])
    return recipe


def migrate_header_1(header: Json) -> Json:
    if prediction := header["prediction"]:
        probabilities = {f"p_{name}": value for name, value in prediction["probabilities"].items()}
        values = {"prediction": prediction["label"], **probabilities}
        prediction["answers"] = [prediction | {"target": "label", "values": values}]
    return header | {"recipe": _migrate_recipe_1(header["recipe"])}


def migrate_model_1(model: Json) -> Json:
    hashed_fields = {key: model[key] for key in model.keys() - {"format_version", "wsitool"}}
    target = {key: model[key] for key in ("classes", "benign", "ranks", "temperature")}
    return model | {
        # The id must be computed before `_migrate_recipe_1` modifies the recipe in place.
        "id": f"{model['architecture']}-{compute_digest(hashed_fields)}",
        "targets": [_CLASS_TARGET_1 | target],
        "scales": [] if model["recipe"]["imported"] else model["scales"],
        "recipe": _migrate_recipe_1(model["recipe"]),
        "screen": model["screen"] and migrate_model_1(model["screen"]),
        "members": list(map(migrate_model_1, model["members"])),
    }


def migrate_table_metadata_1(metadata: Json) -> Json:
    return metadata | {"targets": [_CLASS_TARGET_1 | {"classes": [], "ranks": metadata["ranks"]}]}


def migrate_table_metadata_2(metadata: Json) -> Json:
    """Rehash format 2's unkeyed digests with the user's secret key, to match `hash_ids`."""
    if overlap := metadata.get("overlap"):
        for name in ("pairs", "patients"):
            overlap[name] = list(map(compute_keyed_digest, overlap[name]))
        overlap["key_id"] = get_key_id()
    return metadata


def migrate_failure(failure: Json) -> Json:
    """Add `code` to a failure record that lacks it, inferring it from the `cause` message."""
    has_worker_died = failure.get("cause", "").startswith(
        "it ended the process that was working on it"
    )
    return {"code": "worker_died" if has_worker_died else "error"} | failure


def migrate_attention_table(rows: pl.DataFrame) -> pl.DataFrame:
    """Replace format 1's placeholders with nulls: `mpp` of -2 or -1, and `size` of 0."""
    mpp, has_coordinates = pl.col("mpp"), pl.col("size") > 0
    if rows.select((mpp < 0).any()).item():
        rows = rows.with_columns(scale=(mpp + 2).cast(pl.Int64), mpp=pl.lit(None, pl.Float64))
    return rows.with_columns(pl.when(has_coordinates).then(pl.col("x", "y", "size")).name.keep())
