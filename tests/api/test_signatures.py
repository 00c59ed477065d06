"""The signatures of the Python functions, at run time and as type checkers see them."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import wsitool
from tests.signatures import STUB_PATH, format_signatures
from wsitool.cli.app import app

REPOSITORY_ROOT = Path(__file__).parents[2]
CLI_COMMANDS = typer.main.get_command(app).commands
VALID_CALLS = """
wsitool.tile("a.svs", min_tissue=0.5, force=True, mpp=[0.5, 2], config="study.toml")
wsitool.train("features", "labels.csv", "model", folds=5, where="project=COAD,READ", positive=1)
wsitool.train(config="model/run/train.config.toml", stages=wsitool.Stages(), init=trained)
wsitool.heatmap([predicted, "a.svs"], as_=["png", "html"], class_="high", no_summary=True)
wsitool.embed("slides", request=wsitool.Request(tiling="prostate", encoder="resnet18"))
wsitool.mask("slides", execution=wsitool.Execution(workers=2), progress=wsitool.Progress())
wsitool.evaluate(trained, wsitool.LabelTable("labels.csv", label_column="grade")).metrics
wsitool.explore("features/", labels="clinical.csv", by=["site"]).columns
wsitool.view("predictions/", no_browser=True).close()
"""
INVALID_CALLS = {
    'wsitool.train("features", "labels.csv", fold=5)': 'argument "fold" for "train"',
    'wsitool.mask("a.svs", device="cpu")': 'argument "device" for "mask"',
    'wsitool.tile("a.svs", size="big")': 'Argument "size" to "tile" has incompatible type',
    'wsitool.tile("a.svs", mask_method="otsu")': 'Argument "mask_method" to "tile" has incompat',
    'wsitool.trian("features")': 'no attribute "trian"',
}


@pytest.mark.parametrize("name", sorted(CLI_COMMANDS.keys() - {"doctor", "encoders"}))
def test_each_flag_has_keyword_of_same_name(name):
    options = [option for option in CLI_COMMANDS[name].params if option.name != "format"]
    flags = {option.opts[0].removeprefix("--").replace("-", "_") for option in options}
    keywords = inspect.signature(function := getattr(wsitool, name)).parameters
    assert {keyword.removesuffix("_") for keyword in keywords} == flags
    assert all(f"{keyword}: " in function.__doc__ for keyword in keywords)
    assert name in dir(wsitool)


@pytest.mark.slow
def test_stub_matches_option_declarations():
    assert STUB_PATH.read_text() == format_signatures(), "run python -m tests.signatures"


@pytest.mark.slow
def test_mypy_rejects_only_invalid_calls():
    example, *_ = re.findall(
        r"```python\n(.*?)```", (REPOSITORY_ROOT / "docs/python.md").read_text(), re.S
    )
    lines = [*(example + VALID_CALLS).splitlines(), *INVALID_CALLS]
    Path("script.py").write_text("\n".join(lines))
    # Analyzing torch and the other libraries would take a minute, so their types are `Any`.
    flags = "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"
    command = sys.executable, "-m", "mypy", "--config-file=", *flags, "script.py"
    environment = os.environ | {"MYPYPATH": str(REPOSITORY_ROOT), "PYTHONPATH": ""}
    stdout = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    matches = re.findall(r"^script.py:(\d+): error: (.*)", stdout, re.M)
    errors = {lines[int(line_number) - 1]: message for line_number, message in matches}
    assert errors.keys() == INVALID_CALLS.keys(), stdout
    assert all(message in errors[call] for call, message in INVALID_CALLS.items()), stdout
