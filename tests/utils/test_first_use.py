"""Races between threads on the first use of a library."""

import importlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import load_encoder
from wsitool.utils.parallel import map_with_prefetch

# A barrier makes the encoding threads access their input tensors at once, while a spinning thread
# turns every release of the GIL into a thread switch. Each forked child starts with OpenVINO's
# bindings uninitialized, so one script tests the first use several times.
OPENVINO_RACE_SCRIPT = """
import os, signal, sys, threading
import numpy as np
from wsitool.encoders import openvino_backend
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import load_encoder

def spin():
    while True:
        pass

def read_tile(index):
    barrier.wait()
    return np.zeros((64, 64, 3), np.uint8)

checkpoint = resolve_checkpoint(sys.argv[1])
openvino_backend.count_usable_cores = lambda: 4
for _ in range(6):
    if os.fork() == 0:
        signal.alarm(60)
        encoder = load_encoder(checkpoint, "cpu", "fp32", workers=4)
        barrier = threading.Barrier(4)
        threading.Thread(target=spin, daemon=True).start()
        os._exit(len(encoder.encode_tiles(read_tile, 4, id)) != 4)
    assert os.wait()[1] == 0, "the encoder's threads deadlocked"
"""


@pytest.mark.slow
def test_first_openvino_inference_on_several_threads_terminates(encoder):
    load_encoder(resolve_checkpoint(str(encoder)), "cpu", "fp32")  # fills the conversion cache
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run(
        [sys.executable, "-c", OPENVINO_RACE_SCRIPT, encoder], env=environment, check=True
    )


@pytest.fixture
def cyclic_modules(tmp_path, monkeypatch):
    """Write a package and a submodule that import each other, and yield their names.

    Both sleep during import, so that a second thread can start importing before the first finishes.
    """
    (tmp_path / "racing").mkdir()
    (tmp_path / "racing/__init__.py").write_text(
        "import time\ntime.sleep(0.2)\nBASE = 1\nfrom racing.first import VALUE\n"
    )
    (tmp_path / "racing/first.py").write_text(
        "import time\ntime.sleep(0.02)\nfrom racing import BASE\nVALUE = BASE + 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield "racing", "racing.first"
    for name in ("racing", "racing.first"):
        sys.modules.pop(name, None)


def test_threads_import_one_package_at_different_modules(cyclic_modules):
    barrier = threading.Barrier(2)

    def import_value(name):
        barrier.wait(timeout=60)
        time.sleep(0.05 * (name == "racing.first"))
        return importlib.import_module(name).VALUE

    assert list(map_with_prefetch(import_value, cyclic_modules, workers=2)) == [2, 2]


def test_import_that_began_before_the_thread_pool_terminates(cyclic_modules):
    thread = threading.Thread(target=importlib.import_module, args=["racing"], daemon=True)
    thread.start()
    while "racing" not in sys.modules:
        thread.join(timeout=0.001)
    (package,) = map_with_prefetch(importlib.import_module, ["racing"], workers=1)
    assert package.VALUE == 2
