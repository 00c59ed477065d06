"""The accuracy of `--tile-labels`, on constructed biopsies, Gleason patches and a PANDA biopsy.

    python -m tests.benchmarks.tissue_classes DATA BIOPSIES FEATURES OUTPUT [PART]...

DATA is the directory of real test data, BIOPSIES the output of its `tools/make_biopsies.py`, and
FEATURES the output of `wsitool embed` for those slides. The parts are `fractions`, `patches` and
`panda`, which needs the model that `patches` trains.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl

import wsitool
from wsitool.inference.model import Model
from wsitool.inference.tile_classifier import LinearClassifier, TileVectorizer
from wsitool.pipeline.pipeline import Pipeline
from wsitool.training import tile_images

PATCH_MPP = 0.23
TRAINING_PATCH_COUNT = 36  # per class; `make_biopsies.py` reserves the other patches for testing
PANDA_ID = "panda-biopsy-gleason-4+3"
PANDA_CLASSES = "1,2=Benign", "3=Gleason3", "4=Gleason4", "5=Gleason5"


def train_model(biopsies: Path, features: Path, directory: Path, **options: object) -> Path:
    """Train the cheapest network, because the tile classifier does not depend on it."""
    options |= {"arch": "mean", "set": {"epochs": 1}, "work_dir": directory.parent / "work"}
    return wsitool.train(features, biopsies / "labels.csv", directory, **options).path


def score_fractions(biopsies: Path, features: Path, output: Path) -> None:
    for name, source in ("annotations", biopsies / "tumour"), ("slide", "slide"):
        model = train_model(biopsies, features, output / name, tile_labels=source)
        options = {"annotations": biopsies / "tumour", "map": "class"}
        result = wsitool.evaluate(
            model, biopsies / "labels.csv", output / f"{name}-report", **options
        )
        print(
            name,
            result.metrics.filter(unit="class maps")["metric", "count", "value", "low", "high"],
        )
        print(
            result.areas.group_by(has_tumor=pl.col("true_area_fraction") > 0).agg(
                pl.mean("area_error", "area_fraction", "true_area_fraction")
            )
        )


def score_patches(data: Path, biopsies: Path, features: Path, output: Path) -> None:
    for directory in filter(Path.is_dir, (data / "gleason-patches").iterdir()):
        paths = sorted(directory.glob("im*.jpg"), key=lambda path: int(path.stem[2:]))
        for index, path in enumerate(paths):
            split = "train" if index < TRAINING_PATCH_COUNT else "test"
            (destination := output / f"patches-{split}" / directory.name).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copyfile(path, destination / path.name)
    options = {"tile_labels": output / "patches-train", "tile_mpp": PATCH_MPP}
    model = Model.open(train_model(biopsies, features, output / "patterns", **options))
    pipeline = Pipeline(wsitool.Request(), wsitool.Execution(), wsitool.Progress())
    tile_images.MIN_TILE_COUNT = 1  # disables rotated copies, which a slide's tiles do not have
    images = tile_images.TileImages(output / "patches-test", PATCH_MPP)
    vectors = images.compute_vectors(TileVectorizer(model, pipeline.with_recipe(model.info.recipe)))
    linear_classifier = LinearClassifier.from_weights(model.load_weights(model.info))
    classes, confusion = model.info.tile_classifier.classes, np.zeros((4, 4), int)
    for row, image_vectors in zip(images.image_rows, vectors, strict=True):
        predicted_index = linear_classifier.compute_probabilities(image_vectors).mean(0).argmax()
        confusion[classes.index(row.stratum), predicted_index] += 1
    print("true class by predicted class", classes, confusion, sep="\n")


def score_panda(data: Path, output: Path) -> None:
    predictions = output / "panda"
    print(
        wsitool.predict(
            data / f"slides/{PANDA_ID}.tiff", predictions, model=output / "patterns"
        ).table.to_dicts()
    )
    labels = pl.DataFrame({"slide_id": [PANDA_ID], "label": ["high"]})
    options = {"annotations": data / f"annotations/{PANDA_ID}-labels.tiff", "map": "class"}
    options |= {"tile_class": PANDA_CLASSES, "lesion": "3,4,5"}
    areas = wsitool.evaluate(predictions, labels, output / "panda-report", **options).areas
    print(areas.drop("predictions", "slide_id", "patient_id"))


def main() -> None:
    data, biopsies, features, output = map(Path, sys.argv[1:5])
    parts = sys.argv[5:] or ["fractions", "patches", "panda"]
    if "fractions" in parts:
        score_fractions(biopsies, features, output)
    if "patches" in parts:
        score_patches(data, biopsies, features, output)
    if "panda" in parts:
        score_panda(data, output)


if __name__ == "__main__":
    main()
