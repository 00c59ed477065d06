"""`predict` and its libraries open no connection, and write only to the outputs and the cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.write_archive import extract_archive
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import load_encoder

pytestmark = pytest.mark.slow

# The audit hook blocks every connection, so that an attempt by a library would reach no host.
AUDITED_PROGRAM = """
import atexit, json, os, sys

events = {"network": [], "written": []}

def record_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        events["network"].append(event)
        raise OSError("no network in this test")
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (is_write or event == "os.mkdir") and not isinstance(arguments[0], int):
        events["written"].append(os.path.abspath(arguments[0]))

sys.addaudithook(record_event)
atexit.register(lambda: print(json.dumps(events | {"modules": list(sys.modules)})))

from wsitool.cli.app import main
main()
"""


@pytest.fixture
def hub_model(tmp_path):
    """A released model, whose encoder has a hub id and is in the hub cache under `hub/`."""
    for prefix in ("encoder/", "slides/", "models/megt/"):
        extract_archive(3, prefix)
    commit = "1" * 40
    shutil.copytree("encoder", tmp_path / "hub/models--lab--tiny/snapshots" / commit)
    info = json.loads((path := Path("models/megt/model.json")).read_text())
    info["recipe"]["encoder"] |= {"hub_id": "lab/tiny", "revision": commit}
    path.write_text(json.dumps(info))
    return path.parent


def test_predict_with_cached_encoder_has_no_side_effects(hub_model, tmp_path):
    load_encoder(resolve_checkpoint("encoder"), "cpu")
    (home := tmp_path / "home").mkdir()
    # Inherit no variables: $CI, for example, disables OpenVINO's telemetry and would hide it.
    environment = {
        "HOME": str(home),
        "TMPDIR": str(home),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "WSITOOL_CACHE": os.environ["WSITOOL_CACHE"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    existing_paths = set(tmp_path.rglob("*"))
    arguments = "predict", "slides/s2.tiff", "--model", hub_model, "--device", "cpu"
    command = sys.executable, "-B", "-c", AUDITED_PROGRAM, *arguments
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    events = json.loads(process.stdout.splitlines()[-1])
    assert "with openvino" in process.stderr
    assert events["network"] == []
    # Comparing directory listings adds the writes of native code, which the audit hook misses.
    written_paths = {*map(Path, events["written"]), *(set(tmp_path.rglob("*")) - existing_paths)}
    allowed_paths = tmp_path / "predictions", environment["WSITOOL_CACHE"], os.devnull
    assert [
        path for path in written_paths if not any(map(path.is_relative_to, allowed_paths))
    ] == []
    assert not {"timm", "transformers"} & set(events["modules"])
