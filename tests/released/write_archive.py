"""Write the archive of a format version that is not yet released.

python -m tests.released.write_archive
"""

import json
import shutil
import tempfile
import zipfile
from contextlib import chdir
from pathlib import Path

import polars as pl

import wsitool
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.records import FORMAT_VERSION

ARCHIVE_DIRECTORY = Path(__file__).resolve().parent
MEGT_SETTINGS = {"heads": 2, "landmarks": 4, "mlp_ratio": 1, "k": 8, "graph_width": 4}
GRADER_SETTINGS = {"reduced_channels": 2, "screen_frozen_epochs": 1, "grade_frozen_epochs": 1}
STUDY_OPTIONS = {
    "label_column": "label",
    "merge": "low=high",
    "value_column": "score",
    "time_column": "months",
    "event_column": "dead",
    "covariate": "age",
    "per": "patient",
}
EMBED_OPTIONS = {"encoder": "encoder", "mpp": [2], "size": 64}
SCREEN_OPTIONS = EMBED_OPTIONS | {
    "arch": "mean",
    "screen_encoder": "encoder",
    "screen_mpp": 4,
    "budget": 4,
}
PREDICT_OPTIONS = {
    "study": {"clinical": "labels.csv"},
    "screened": {"encoder_weights": "encoder", "screen_weights": "encoder"},
}


def extract_archive(format_version, prefix=""):
    """Extract the files whose names start with `prefix` into the working directory."""
    with zipfile.ZipFile(ARCHIVE_DIRECTORY / f"format-{format_version}.zip") as archive:
        archive.extractall(members=[name for name in archive.namelist() if name.startswith(prefix)])


def write_cohort():
    extract_archive(1, "encoder/")
    for n in range(12):
        image = make_tissue_image(400, 300, (50, 50, 300, 204), seed=n)
        write_slide(Path(f"slides/s{n}.tiff"), image, mpp=2, downsamples=(1,))
    rows = [
        (f"s{n}", ("benign", "low", "high")[n % 3], 50 - 3 * n, int(n % 3 < 2), n % 5 / 2, 50 + n)
        for n in range(12)
    ]
    columns = ["slide_id", "label", "months", "dead", "score", "age"]
    pl.DataFrame(rows, columns, orient="row").write_csv("labels.csv")
    wsitool.mask("slides")
    wsitool.tile("masks", mpp=[2, 4], size=64)
    wsitool.embed("tiles", encoder="encoder", precision="fp32")


def write_model(name, inputs, settings, **options):
    """Train a model, and return its id and its prediction for the slide `s2`."""
    settings = {"width": 4, "epochs": 2, "learning_rate": 0.02} | settings
    wsitool.train(inputs, "labels.csv", model := f"models/{name}", set=settings, **options)
    directory = "predictions" if name == "megt" else f"work/{name}"
    (slide,) = Path(inputs).glob("s2.*")
    result = wsitool.predict(
        slide, directory, model=model, precision="fp32", **PREDICT_OPTIONS.get(name, {})
    )
    values = result.table.row(0, named=True)
    return {"id": values.pop("model"), "values": values}


def main():
    write_cohort()
    pixel_options = {"backbone": "encoder", "mpp": [2], "size": 64, "overlap": 0}
    settings = {"attention_width": 4}
    expected = {
        "megt": write_model("megt", "features", MEGT_SETTINGS),
        "ensemble": write_model("ensemble", "features", {}, arch="mean", ensemble=2, folds=2),
        "study": write_model("study", "features", settings, arch="abmil", **STUDY_OPTIONS),
        "two-stage": write_model(
            "two-stage", "slides", GRADER_SETTINGS | settings, arch="two-stage", **pixel_options
        ),
        "ordered": write_model(
            "ordered", "features", settings, arch="clam-mb", ordered="benign,high,low"
        ),
        "tissue-classes": write_model(
            "tissue-classes", "features", {}, arch="mean", merge="low=high", tile_labels="slide"
        ),
        "screened": write_model("screened", "slides", {}, **SCREEN_OPTIONS),
    }
    Path("expected.json").write_text(json.dumps(expected))
    wsitool.select("slides/s2.tiff", model="models/two-stage")
    wsitool.embed("slides/s2.tiff", "regions", split_regions=True, **EMBED_OPTIONS)
    shutil.rmtree("work")
    for name in expected.keys() - {"ensemble"}:
        shutil.rmtree(f"models/{name}/run")
    archive_path = ARCHIVE_DIRECTORY / f"format-{FORMAT_VERSION}.zip"
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in sorted(Path().rglob("*.*")):
            is_per_slide = path.parts[0] in ("slides", "masks", "tiles", "features")
            if path.suffix not in (".png", ".toml") and (not is_per_slide or "s2." in path.name):
                archive.write(path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        main()
