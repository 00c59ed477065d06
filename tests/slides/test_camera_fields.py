"""Photographs through a microscope, which are small enough for padded tiles to matter."""

import re
import shlex
import shutil
from pathlib import Path

import polars as pl
import pytest
from PIL import Image

from tests.slide_files import make_tissue_image

FIELD_OPTIONS = "--slide-mpp", 0.5, "--mask-method", "none"


@pytest.mark.parametrize(
    ("options", "tile_count", "warning"),
    [
        ((), 15, "(3 of 15 at 0.5 mpp, 1 of 2 at 2 mpp)"),  # 84 of the last column's 299 pixels
        (("--min-tissue", 0.5), 12, None),
        (("--size", 320), 12, None),
    ],
)
def test_mostly_padded_tiles_are_reported_unless_dropped(cli, options, tile_count, warning):
    Image.fromarray(make_tissue_image(1280, 960)).save("a.jpg")
    stderr = cli("tile", "a.jpg", *FIELD_OPTIONS, *options).stderr
    assert len(pl.read_parquet("tiles/a.tiles.parquet").filter(mpp=0.5)) == tile_count
    assert warning in stderr if warning else "padding" not in stderr


@pytest.mark.slow
@pytest.mark.usefixtures("disable_cohort_repetition")
def test_example_in_the_manual_runs_on_real_fields(cli, real_data, encoder):
    page = (Path(__file__).parents[2] / "docs/slides.md").read_text()
    example = re.search(r"## Camera fields.*?```sh\n(.*?)```", page, re.S)[1]
    shutil.copytree(real_data / "fields", "fields")
    shutil.copy("fields/luteal/1.JPG", "new.jpg")
    embed, train, predict = map(shlex.split, example.replace("resnet18", str(encoder)).splitlines())
    assert "padding" not in cli(*embed[1:]).stderr
    cli(*train[1:], "--set", "epochs=1")
    cli(*predict[1:], "--encoder-weights", encoder)
    assert {"p_carcinoma", "p_luteal"} < {
        *pl.read_parquet("predictions/predictions.parquet").columns
    }
    assert len(pl.read_parquet("predictions/new.attention.parquet")) == 12
