"""`embed FEATURES --export h5`, which needs neither the slide nor the encoder."""

import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

from tests.bags import write_cohort
from wsitool.artifacts.header import read_header
from wsitool.artifacts.tensors import Features, read_features, write_features

NAME = "sample-001.features.safetensors"
EXPORT_OPTION = "--export=h5"


@pytest.fixture(autouse=True)
def _write_features_of_missing_slide(cohort):
    """Write features/, and doubled/ with other values and another encoder."""
    header = read_header(cohort / "features" / NAME)
    scales = read_features(cohort / "features" / NAME, header, [0.5, 2])
    header = replace(header, slide=replace(header.slide, path=Path("deleted.tiff").absolute()))
    write_features(Path("features", NAME), header, scales)
    encoder = replace(header.recipe.encoder, name="doubled", weights_sha256="0")
    header = replace(header, recipe=replace(header.recipe, encoder=encoder))
    write_features(Path("doubled", NAME), header, [Features(grid, 2 * x) for grid, x in scales])


@pytest.mark.parametrize(("source", "directory"), [("features", "features"), ("-", "exported")])
def test_export_equals_stored_features(cli, source, directory):
    command = "embed", source, EXPORT_OPTION, "-o", directory
    paths = cli(*command, stdin=f"features/{NAME}").stdout.split()
    assert paths == [f"{directory}/h5/{mpp}mpp/sample-001.h5" for mpp in (0.5, 2)]
    tensors = safetensors.numpy.load_file(f"features/{NAME}")
    for path, mpp in zip(paths, (0.5, 2), strict=True):
        with h5py.File(path) as file:
            np.testing.assert_array_equal(file["features"], tensors[f"features@{mpp}"])
            np.testing.assert_array_equal(file["coords"], tensors[f"coords@{mpp}"])
    assert "1 up to date" in cli(*command, stdin=f"features/{NAME}").stderr


def test_export_of_other_features_is_replaced_only_with_force(cli):
    options = EXPORT_OPTION, "-o", "exported"
    path = cli("embed", "features", *options).stdout.split()[0]
    assert "has other features" in cli("embed", "doubled", *options, status=1).stderr
    cli("embed", "doubled", *options, "--force")
    with h5py.File(path) as file:
        assert file["features"].attrs["encoder"] == "doubled"


def test_export_into_directory_of_other_features_is_rejected(cli):
    assert "choose another -o" in cli("embed", "doubled", EXPORT_OPTION, "--force", status=1).stderr
    assert not Path("features/h5").exists()


def test_users_h5_file_is_not_replaced(cli):
    (path := Path("features/h5/2mpp/sample-001.h5")).parent.mkdir(parents=True)
    shutil.copy(__file__, path)
    cli("embed", "features", EXPORT_OPTION, "--force", status=1)
    assert path.read_bytes() == Path(__file__).read_bytes()


def test_external_features_are_rejected(cli):
    result = cli("embed", write_cohort("external", count=1), EXPORT_OPTION, status=1)
    assert "already in another tool's format" in result.stderr
