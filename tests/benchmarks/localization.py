"""Measure how well attention tables localize the tumor annotations of the synthetic biopsies.

For the annotated slides, it prints the fractions of selected tiles and of all tiles that overlap
the tumor, and the mean AUC of the attention for tiles that are at least half tumor.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import polars as pl
import shapely
from sklearn.metrics import roc_auc_score


def read_tumor_fractions(run_directory, annotation_directory):
    """Yield the finest tiles of each annotated slide, with a `tumor_fraction` column."""
    for path in sorted(run_directory.glob("*.attention.parquet")):
        annotation_path = annotation_directory / path.name.replace("attention.parquet", "geojson")
        if json.loads(geojson := annotation_path.read_text())["features"]:
            tiles = pl.read_parquet(path).filter(pl.col("mpp") == pl.col("mpp").min())
            x, y, size = tiles["x", "y", "size"].to_numpy().T
            boxes = shapely.box(x, y, x + size, y + size)
            overlaps = shapely.intersection(boxes, shapely.from_geojson(geojson))
            yield tiles.with_columns(tumor_fraction=shapely.area(overlaps) / size**2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="a directory of ID.geojson")
    parser.add_argument("runs", type=Path, nargs="+", help="directories of ID.attention.parquet")
    args = parser.parse_args()
    for run_directory in args.runs:
        tables = list(read_tumor_fractions(run_directory, args.annotations))
        tiles = pl.concat(tables)
        selected_tiles = tiles.filter("selected") if "selected" in tiles.columns else tiles
        aucs = [
            roc_auc_score(is_tumor, table["attention"])
            for table in tables
            if (is_tumor := table["tumor_fraction"] >= 0.5).n_unique() == 2
        ]
        precision, prevalence = (
            (table["tumor_fraction"] > 0).mean() for table in (selected_tiles, tiles)
        )
        print(
            f"{run_directory}: {len(tables)} slides; overlapping the tumor: {precision:.1%} of "
            f"selected and {prevalence:.1%} of listed tiles; AUC {np.mean(aucs):.3f}"
        )


if __name__ == "__main__":
    main()
