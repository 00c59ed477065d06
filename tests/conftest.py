import gc
import json
import os
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import timm
import torch
import typer.main
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

import wsitool
from tests.figures import skip_figures as skip_figures
from tests.figures import skip_report as skip_report
from tests.figures import small_figures as small_figures
from tests.tissue_classes import SEPARABLE_SLIDES
from wsitool.cli.app import app
from wsitool.utils.files import lock_directory

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_itemcollected(item):
    if {"model", "tissue_model"} & {*item.fixturenames} or item.get_closest_marker("benchmark"):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # otherwise each garbage collection scans all of torch again


def pytest_unconfigure():
    gc.unfreeze()  # triton would report frozen objects as leaks


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return one directory for all xdist workers, so that slow fixtures are created once."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


def create_once(directory, create):
    """Call `create(directory)` unless another xdist worker already has, and return `directory`."""
    directory.mkdir(exist_ok=True)
    with lock_directory(directory):
        if not (marker_path := directory.with_suffix(".done")).exists():
            create(directory)
            marker_path.touch()
    return directory


@pytest.fixture
def disable_cohort_repetition(monkeypatch):
    """Stop training from repeating a tiny cohort in each epoch, for tests that ignore accuracy."""
    monkeypatch.setattr("wsitool.training.feature_trainer.MIN_STEPS_PER_EPOCH", 1)


@pytest.fixture(scope="session", autouse=True)
def _use_test_cache(shared_directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WSITOOL_CACHE", str(shared_directory / "cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def _disable_fsync():
    """Avoid waiting for the disk after each of the many small files that the tests write."""
    with mock.patch("os.fsync"):
        yield


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WSITOOL_MODEL", raising=False)


@pytest.fixture(scope="session")
def real_data(pytestconfig):
    if not os.environ.get("WSITOOL_TEST_DATA"):
        pytest.skip("WSITOOL_TEST_DATA does not name the directory of real slides")
    return (pytestconfig.invocation_params.dir / os.environ["WSITOOL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def cli():
    """Return a function that runs `wsitool ARGUMENTS` in this process and checks its status."""
    command = typer.main.get_command(app)  # the runner would build it again for every call

    def run_cli(*arguments, status=0, stdin=None):
        with mock.patch("typer.testing._get_command", return_value=command):
            result = CliRunner().invoke(
                app, list(map(str, arguments)), stdin, catch_exceptions=False
            )
        assert result.exit_code == status, result.output
        return result

    return run_cli


@pytest.fixture(scope="session")
def make_encoder(tmp_path_factory):
    """Return a function that writes a directory with a tiny timm network of random weights."""

    def create_encoder(seed, architecture="test_resnet"):
        directory = tmp_path_factory.mktemp("encoders") / "tiny"
        directory.mkdir()
        torch.manual_seed(seed)
        network = timm.create_model(architecture)
        safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
        preprocessing = {
            "input_size": [3, 64, 64],
            "mean": [0.7, 0.5, 0.7],
            "std": [0.2, 0.25, 0.2],
        }
        config = {"architecture": architecture, "pretrained_cfg": preprocessing}
        (directory / "config.json").write_text(json.dumps(config))
        return directory

    return create_encoder


@pytest.fixture(scope="session")
def encoder(make_encoder):
    return make_encoder(0)


@pytest.fixture(scope="session")
def cohort(shared_directory, encoder) -> Path:
    """Return a sample cohort, with `features/` beside its slides. Tests only read it."""

    def create_cohort(directory):
        wsitool.sample(directory, slides=15)
        wsitool.embed(directory / "slides", directory / "features", encoder=encoder)

    return create_once(shared_directory / "cohort", create_cohort)


@pytest.fixture(scope="session")
def small_megt_settings():
    """Return MEGT settings small enough that sample bags use Nyström attention and pruning."""
    sizes = {"width": 32, "heads": 4, "graph_width": 16, "landmarks": 4, "exact_ratio": 1, "k": 8}
    return sizes | {"epochs": 12, "learning_rate": 1e-3}


@pytest.fixture(scope="session")
def model(shared_directory, cohort, small_megt_settings) -> Path:
    def train_model(directory):
        inputs = cohort / "features", cohort / "labels.csv"
        wsitool.train(
            *inputs, directory / "model", set=small_megt_settings, work_dir=directory / "work"
        )

    return create_once(shared_directory / "trained", train_model) / "model"


@pytest.fixture(scope="session")
def tissue_model(shared_directory, cohort) -> Path:
    """Return a model with a tile classifier, for which the sample's lesions are `Gleason4`."""

    def train_model(directory):
        inputs = cohort / "features", cohort / "labels.csv", directory / "model"
        options = {"tile_labels": cohort / "lesions", "tile_class": "tumor=Gleason4"}
        options |= {"arch": "mean", "set": {"epochs": 1, "width": 8}, "where": SEPARABLE_SLIDES}
        wsitool.train(*inputs, **options, work_dir=directory / "work")

    return create_once(shared_directory / "tissue", train_model) / "model"
