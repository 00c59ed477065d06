"""Small cohorts of external features, which train in under a second."""

from pathlib import Path

import h5py
import numpy as np
import polars as pl

QUICK_TRAINING_OPTIONS = "--arch", "mean", "--set", "epochs=2", "--set", "width=8"


def make_features(seed, shift=0.0, tiles=12):
    return np.random.default_rng(seed).normal(shift, 1, (tiles, 8)).astype(np.float32)


def write_bag(path, values, **attributes):
    """Write `values` as .npy, or as .h5 with coordinates on a 256 px grid."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
        return path
    with h5py.File(path, "w") as file:
        file.create_dataset("features", data=values).attrs.update(attributes)
        file["coords"] = 256 * np.stack(np.divmod(np.arange(len(values)), 4), axis=1)
    return path


def write_cohort(directory="features", count=24, suffix=".npy", seed=0, tiles=12, **attributes):
    """Write slides s0, s1, …; features have mean 1 in odd-indexed slides, and 0 in the others."""
    for index in range(count):
        write_bag(
            f"{directory}/s{index}{suffix}",
            make_features([seed, index], index % 2, tiles),
            **attributes,
        )
    return directory


def write_labels(path="labels.csv", count=24, **columns):
    """Write a label table with `count` rows.

    Each value of `columns` is a list to repeat, a function of the row index, or None to omit the
    column.
    """
    defaults = {"slide_id": "s{}".format, "patient_id": "p{}".format, "label": ["normal", "tumour"]}

    def get_value(column, index):
        return str(column(index) if callable(column) else column[index % len(column)])

    table = {
        name: [get_value(column, index) for index in range(count)]
        for name, column in (defaults | columns).items()
        if column is not None
    }
    pl.DataFrame(table).write_csv(path)
    return path


def run_train(
    cli,
    *options,
    inputs=("features",),
    labels="labels.csv",
    settings=QUICK_TRAINING_OPTIONS,
    **cli_keywords,
):
    return cli("train", *inputs, "--labels", labels, *settings, *options, **cli_keywords)


def run_train_to_convergence(cli, *options, arch="mean", **cli_keywords):
    """Train for enough epochs to learn the class difference of `write_cohort`."""
    settings = "--arch", arch, "--set=epochs=6", "--set=learning_rate=0.02"
    return run_train(cli, *options, settings=settings, **cli_keywords)


def read_prediction_table(directory="predictions"):
    return pl.read_parquet(f"{directory}/predictions.parquet")
