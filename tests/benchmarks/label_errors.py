"""Flip 10% of the TCGA kidney labels, and measure whether errors.parquet ranks them first.

WSITOOL_TEST_DATA=DIR python -m tests.benchmarks.label_errors --arch mean
"""

import argparse
import os
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl

import wsitool

FLIPPED_FRACTION, REVIEWED_FRACTION = 0.1, 0.15


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--arch", default="mean")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    cohort = Path(os.environ["WSITOOL_TEST_DATA"]).resolve() / "cohorts/tcga-kidney"
    table, rng = pl.read_csv(cohort / "labels.csv"), np.random.default_rng(args.seed)
    classes, labels = np.unique(table["label"].to_list(), return_inverse=True)
    flipped_indices = rng.choice(len(table), round(FLIPPED_FRACTION * len(table)), replace=False)
    labels[flipped_indices] = (
        labels[flipped_indices] + rng.integers(1, len(classes), len(flipped_indices))
    ) % len(classes)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        table.with_columns(label=classes[labels]).write_csv("labels.csv")
        wsitool.train(cohort / "features", "labels.csv", arch=args.arch, folds="fold")
        errors = wsitool.evaluate("model", "labels.csv").errors
    top_rows = errors.filter(pl.col("rank") <= REVIEWED_FRACTION * len(errors))
    hit_count = len(set(top_rows["slide_id"]) & set(table["slide_id"][flipped_indices]))
    print(
        f"{hit_count} of {len(flipped_indices)} flipped slides are in the top {len(top_rows)} rows"
    )


if __name__ == "__main__":
    main()
