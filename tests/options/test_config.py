"""Reading `--config` files, and the config file that each run saves."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from tests.bags import run_train, write_cohort, write_labels
from tests.slide_files import write_slide

pytestmark = pytest.mark.usefixtures("disable_cohort_repetition")

STUDY_CONFIG = """
labels = "labels.csv"
slide-column = "slide_id"
seed = 3
format = "json"

[train]
inputs = ["features"]
arch = "mean"
seed = 4
val_fraction = 0.3
set = { epochs = 2, width = 8 }

[predict]
out = "new"
"""


def read_saved_options(path):
    (options,) = tomllib.loads(Path(path).read_text()).values()
    return options


def test_command_line_overrides_section_which_overrides_top_level(cli):
    write_cohort(count=12), write_labels(count=12), Path("study.toml").write_text(STUDY_CONFIG)
    cli("train", "--config", "study.toml", "--set", "epochs=1", "--ensemble", 1)
    model = json.loads(Path("model/model.json").read_text())
    assert (model["seed"], model["training"]["epochs"], model["settings"]["width"]) == (4, 1, 8)
    assert len(json.loads(cli("predict", "features", "--config", "study.toml").stdout)) == 12
    assert Path("new/predictions.parquet").exists()
    assert json.loads(cli("encoders", "--config", "study.toml").stdout)


def test_saved_config_trains_identical_model(cli):
    write_cohort("secret/features", 12), write_labels("secret/labels.csv", 12, site=list("xxxy"))
    options = "--where", "site=x", "--seed", 5, "--force"
    run_train(cli, *options, inputs=["secret/features"], labels="secret/labels.csv")
    config_path = "model/run/train.config.toml"
    assert "force" not in read_saved_options(config_path)
    cli("train", "--config", config_path, "-o", "again")
    assert Path("again/model.json").read_bytes() == Path("model/model.json").read_bytes()


def test_only_run_directory_contains_input_paths(cli):
    write_cohort("secret/features", 12), write_labels("secret/labels.csv", 12)
    run_train(cli, inputs=["secret/features"], labels="secret/labels.csv")
    assert "secret" in Path("model/run/train.config.toml").read_text()
    shutil.rmtree("model/run")
    assert not any(b"secret" in path.read_bytes() for path in Path("model").iterdir())


def test_saved_config_records_piped_paths_of_last_accepted_run(cli):
    paths = [str(write_slide(Path(f"{name}.tif"))) for name in ('a "b"', "é")]
    first_stdout = cli("tile", "-", "--mag", 20, "--keep-ink", stdin="\n".join(paths)).stdout
    cli("tile", "absent.tif", "--size", 64, status=2)
    second_run = cli("tile", "--config", config_path := "tiles/tile.config.toml")
    assert read_saved_options(config_path)["inputs"] == paths
    assert "2 up to date" in second_run.stderr
    assert sorted(second_run.stdout.split("\n")) == sorted(first_stdout.split("\n"))
    cli("tile", "--config", config_path, "--mpp", 1)
    assert (read_saved_options(config_path)["mpp"], "mag" in read_saved_options(config_path)) == (
        [1],
        False,
    )
    assert "ignoring" not in cli("info", "tiles", *Path("tiles").iterdir()).stderr


def test_heatmap_config_omits_paths(cli):
    write_cohort("secret", 12, ".h5"), write_labels(count=12)
    run_train(cli, "-o", "secret-model", inputs=["secret"])
    options = "--as", "geojson", "--cmap", "magma", "--map", "attention"
    cli("heatmap", "secret/s1.h5", "--model", "secret-model", "-o", "secret-maps", *options)
    text = (config_path := Path("secret-maps/heatmap.config.toml")).read_text()
    assert "secret" not in text
    assert "give them again: INPUTS, --out, --model" in text
    assert (
        read_saved_options(config_path).items()
        >= {"as": ["geojson"], "cmap": "magma", "map": "attention"}.items()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("size: 256", "not valid TOML"),
        ("sise = 256", "no option or command 'sise'; did you mean size?"),
        ("[tiles]\nsize = 256", "did you mean tile?"),
        ("[tile]\nencoder = 'uni'", "tile has no option 'encoder'"),
        ("size = '256'", "size takes a whole number, not '256'"),
        ("config = 'study.toml'", "cannot name another"),
    ],
)
def test_invalid_config_error_names_file_and_cause(cli, content, message):
    if content:
        Path("study.toml").write_text(content)
    stderr = cli("tile", "a.tif", "--config", "study.toml", status=2).stderr
    assert stderr.startswith("error: study.toml: ")
    assert message in stderr
