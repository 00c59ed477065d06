"""Measure accuracy against `--budget`, and the loss when the screen cannot see a lesion.

    python -m tests.benchmarks.screening LABELS LESIONS SCREEN_FEATURES FINAL_FEATURES

The feature directories have every tile of the same slides, so nothing is encoded. LESIONS has a
GeoJSON file for each slide. The test slides are scored, or the validation slides if LABELS has no
test rows. For the "blind" columns, the screen's features of each slide are replaced by those of a
benign slide, which must have the same tiles.
"""

import argparse
import json
import tempfile
from pathlib import Path

import polars as pl
import shapely

import wsitool
from wsitool.artifacts.header import read_header
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tensors import read_features, write_features
from wsitool.options.groups import DEFAULT_SCREEN_MPP


def write_blind_features(rows, source_directory, directory, screen_mpp):
    """Write each slide's feature file with the screen's features of a benign slide of `rows`."""
    benign_ids = rows.filter(label="benign")["slide_id"]
    for index, slide_id in enumerate(rows["slide_id"]):
        path, benign_path = (
            Kind.FEATURES.get_path(source_directory, name)
            for name in (slide_id, benign_ids[index % len(benign_ids)])
        )
        header = read_header(path)
        scales = [mpp for mpp in header.recipe.tiling.scales if mpp != screen_mpp]
        features = read_features(path, header, scales)
        features += read_features(benign_path, read_header(benign_path), [screen_mpp])
        write_features(directory / path.name, header, features)


def score_predictions(directory, rows, lesion_directory):
    """Return the accuracy, the sensitivity for cancer, and the fraction of lesions missed.

    A lesion is missed if it contains the center of no selected tile.
    """
    table = pl.read_parquet(directory / "predictions.parquet").select("slide_id", "prediction")
    table = rows.join(table, "slide_id")
    cancers, missed_count = table.filter(pl.col("label") != "benign"), 0
    for slide_id in cancers["slide_id"]:
        tiles = pl.read_parquet(Kind.ATTENTION.get_path(directory, slide_id))
        tiles = tiles.filter(pl.col("mpp") == pl.col("mpp").min())
        tiles = tiles.filter("selected") if "selected" in tiles.columns else tiles
        annotations = json.loads((lesion_directory / f"{slide_id}.geojson").read_text())
        lesion = shapely.union_all(
            [shapely.geometry.shape(f["geometry"]) for f in annotations["features"]]
        )
        centers = tiles["x", "y"].to_numpy() + tiles["size"][0] / 2
        missed_count += not shapely.contains_xy(lesion, centers).any()
    return {
        "accuracy": (table["prediction"] == table["label"]).mean(),
        "sensitivity": (cancers["prediction"] != "benign").mean(),
        "missed": missed_count / len(cancers),
    }


def measure_budget(args, rows, directory, budget, seed):
    """Train one model, and return its scores on `rows`. A `budget` of "all" uses no screen."""
    model = directory / f"model-{budget}-{seed}"
    options = {
        "arch": "abmil",
        "seed": seed,
        "work_dir": args.work_dir or directory / "work",
        "quiet": True,
    }
    final_paths = [Kind.FEATURES.get_path(args.final_features, name) for name in rows["slide_id"]]
    if budget == "all":
        wsitool.train(args.final_features, args.labels, model, **options)
        return score_predictions(model / "run", rows, args.lesions)
    screen_path = args.screen_features / final_paths[0].name
    for option, path in ("screen_encoder", screen_path), ("encoder", final_paths[0]):
        options[option] = read_header(path).recipe.encoder.name
    options |= {"budget": budget, "screen_mpp": args.screen_mpp}
    wsitool.train([args.screen_features, args.final_features], args.labels, model, **options)
    scores = score_predictions(model / "run", rows, args.lesions)
    screen = pl.read_parquet(model / "run/predictions.screen.parquet")
    scores["screen accuracy"] = (screen["prediction"] == screen["label"]).mean()
    wsitool.predict([directory / "blind", *final_paths], model / "blind", model=model, quiet=True)
    blind_scores = score_predictions(model / "blind", rows, args.lesions)
    return scores | {f"blind {name}": value for name, value in blind_scores.items()}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("labels", "lesions", "screen_features", "final_features"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--budgets", default="all,50%,25%,8")
    parser.add_argument("--work-dir", type=Path, help="keeps the screens between runs")
    parser.add_argument("--screen-mpp", type=float, default=DEFAULT_SCREEN_MPP)
    parser.add_argument("--seeds", type=int, default=3)
    args, results = parser.parse_args(), []
    labels = pl.read_csv(args.labels)
    rows = labels.filter(split="test" if "test" in labels["split"] else "val")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_blind_features(rows, args.screen_features, directory / "blind", args.screen_mpp)
        for budget in args.budgets.split(","):
            for seed in range(args.seeds):
                scores = measure_budget(args, rows, directory, budget, seed)
                results.append({"budget": budget} | scores)
                print(seed, results[-1], flush=True)
    with pl.Config(tbl_cols=-1, float_precision=3, tbl_formatting="MARKDOWN"):
        print(pl.DataFrame(results).group_by("budget", maintain_order=True).mean())


if __name__ == "__main__":
    main()
