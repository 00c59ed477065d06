"""Each tutorial shows the commands of a script in examples/, and states their results."""

import json
import re
import shlex
import subprocess
from itertools import groupby
from pathlib import Path

import polars as pl
import pytest
from PIL import Image

from tests.slide_files import copy_slides

PROJECT_ROOT = Path(__file__).parents[1]
SCRIPT_BY_TUTORIAL = {
    "classifier": "quickstart.sh",
    "prostate": "prostate.sh",
    "survival": "study.sh",
}
# By tutorial and command: options that shrink the network or the tiles in the default tests.
QUICK_OPTIONS = {
    ("classifier", "train"): ["--set=width=16", "--set=graph_width=16"],
    ("prostate", "tile"): ["--mpp=4", "--size=64", "--overlap=0"],
}


def parse_commands(script):
    """Return the words of each command, ignoring line continuations and comments."""
    lines = script.replace("\\\n", " ").replace("|\n", "| ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def read_tutorial_commands(tutorial):
    page = (PROJECT_ROOT / f"docs/tutorial-{tutorial}.md").read_text()
    return parse_commands("".join(re.findall(r"```sh\n(.*?)```", page, re.S)))


def get_script_path(tutorial):
    return PROJECT_ROOT / "examples" / SCRIPT_BY_TUTORIAL[tutorial]


@pytest.mark.parametrize(
    "page", sorted(PROJECT_ROOT.glob("docs/tutorial-*.md")), ids=lambda page: page.stem
)
def test_tutorial_commands_match_script(page):
    tutorial = page.stem.removeprefix("tutorial-")
    script = get_script_path(tutorial).read_text().replace('"${@:2}"', "")  # the caller's options
    subprocess.run(["bash", "-n", get_script_path(tutorial)], check=True)
    script_commands = parse_commands(script)
    assert read_tutorial_commands(tutorial) == [
        words for words in script_commands if words[0] == "wsitool"
    ]


@pytest.fixture
def run_tutorial(cli, cohort):
    """Return a function that runs a tutorial in this process, reusing the sample's slides."""

    def run_commands(tutorial, slide_count=15, adapt_arguments=list):
        copy_slides(cohort, Path(), slide_count)
        for command in read_tutorial_commands(tutorial):
            stdout = None
            for _, *arguments in split_words(command, "|"):
                stdout = cli(*adapt_arguments(arguments), stdin=stdout).stdout

    return run_commands


def split_words(words, separator):
    return [
        list(part) for is_separator, part in groupby(words, separator.__eq__) if not is_separator
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("disable_cohort_repetition", "small_figures", "skip_figures")
@pytest.mark.parametrize("tutorial", SCRIPT_BY_TUTORIAL)
def test_tutorial_writes_documented_files_with_tiny_encoder(run_tutorial, encoder, tutorial):
    def adapt_arguments(arguments):
        arguments = [*arguments, *QUICK_OPTIONS.get((tutorial, arguments[0]), ())]
        if arguments[0] == "predict" and Path("features").exists():
            return [*arguments, "--encoder-weights", encoder]
        return [encoder if argument == "resnet18" else argument for argument in arguments]

    run_tutorial(tutorial, 12 if tutorial == "classifier" else 15, adapt_arguments)
    page = (PROJECT_ROOT / f"docs/tutorial-{tutorial}.md").read_text()
    documented_paths = re.findall(r"`(\w+/[\w.-]+\.(?:html|png|parquet|geojson))`", page)
    assert documented_paths
    assert [path for path in documented_paths if not Path(path).exists()] == []


@pytest.mark.benchmark
def test_classifier_tutorial_predicts_unseen_slide(run_tutorial):
    run_tutorial("classifier", slide_count=12)
    predictions = pl.read_parquet("predictions/predictions.parquet")
    assert predictions["prediction"].to_list() == ["low"]
    assert "synthetic-model" in predictions["flags"][0]
    assert min(Image.open("heatmaps/sample-001.heatmap.png").size) > 1000
    assert "sample-001" in Path("heatmaps/index.html").read_text()


@pytest.mark.benchmark
def test_prostate_tutorial_grades_unseen_slide(run_tutorial):
    run_tutorial("prostate")
    (row,) = pl.read_parquet("predictions/predictions.parquet").to_dicts()
    assert row["prediction"] == "high"
    assert row["cancer_probability"] > 0.5
    assert 0.2 < row["area_fraction_Gleason4"] < 0.6
    assert 0 < row["tumor_length_mm"] < float(row["core_lengths_mm"])
    assert Path("classes/sample-002.heatmap.geojson").exists()
    assert len(pl.read_parquet("selected/sample-002.tiles.parquet")) == 4
    assert Path("selected/sample-002.tiles.png").exists()
    assert Path("heatmaps/sample-002.heatmap.png").exists()


@pytest.mark.benchmark
def test_survival_tutorial_attributes_risk_to_image(run_tutorial):
    run_tutorial("survival")
    metrics = json.loads(Path("model/run/metrics.json").read_text())
    assert metrics["c_index"] > 0.65
    covariate_check = metrics["checks"]["covariates"]["figures"]
    assert covariate_check["image alone"]["value"] > max(
        0.5, covariate_check["covariates alone"]["value"]
    )
    assert "site alone does not predict" in metrics["checks"]["site"]["verdict"]

    benign, _, high_grade = pl.read_parquet("predictions/predictions.parquet").to_dicts()
    assert (benign["risk_group"], high_grade["risk_group"]) == ("low", "high")
    assert 1 > high_grade["survival_12"] > high_grade["survival_36"] > high_grade["survival_60"] > 0
    assert Path("heatmaps/sample-002.heatmap.png").exists()
