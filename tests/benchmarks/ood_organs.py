"""How often a kidney model flags held-out kidney slides and other organs as `unfamiliar`.

    WSITOOL_TEST_DATA=DIRECTORY python -m tests.benchmarks.ood_organs

The model is trained on the TCGA test data. The script fails if either rate is outside its limit.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import polars as pl

import wsitool

KIDNEY_PROJECTS, OTHER_PROJECTS = ["KICH", "KIRC", "KIRP"], ["CHOL", "DLBC", "UVM"]
MAX_HELD_OUT_RATE = 0.06
MIN_OTHER_RATE = 0.65  # the rate is about 0.7, and varies by a few points with the split


def read_flag_rate(directory):
    flags = pl.read_parquet(f"{directory}/predictions.parquet")["flags"]
    return flags.str.contains("unfamiliar").mean()


def measure_flag_rates(data_directory):
    """Return the rates for the held-out kidney slides and for the other organs."""
    unpack_script = data_directory / "tools/unpack_tcga.py"
    subprocess.run([sys.executable, unpack_script, "kidney", *KIDNEY_PROJECTS], check=True)
    subprocess.run([sys.executable, unpack_script, "other", *OTHER_PROJECTS], check=True)
    table = pl.read_csv(data_directory / "cohorts/tcga/clinical.csv", infer_schema=False)
    table.filter(pl.col("project").is_in(KIDNEY_PROJECTS)).write_csv("kidney.csv")
    settings = {"epochs": 2, "width": 8}
    wsitool.train("kidney", "kidney.csv", label_column="project", arch="mean", set=settings)
    wsitool.predict("other")
    return read_flag_rate("model/run"), read_flag_rate("predictions")


def main():
    data_directory = Path(os.environ["WSITOOL_TEST_DATA"]).resolve()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        held_out_rate, other_rate = measure_flag_rates(data_directory)
    print(f"flagged: {held_out_rate:.1%} of held-out kidney slides, {other_rate:.1%} of others")
    assert held_out_rate <= MAX_HELD_OUT_RATE
    assert other_rate >= MIN_OTHER_RATE


if __name__ == "__main__":
    main()
