"""Faulty tasks for the executor tests, in a module that worker processes can import."""

import json
import os
import signal
import time

from wsitool.pipeline.steps.mask import MaskStep


class FaultyStep(MaskStep):
    """Logs each slide's GPU and process id, and kills its process on the slide `crash`."""

    def should_use_gpu(self, files):
        return True

    def write_artifact(self, slide, header, path):
        if slide.info.id == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES")
        with (path.parent / "calls.jsonl").open("a") as log:
            print(json.dumps({"slide": slide.info.id, "gpu": gpu, "pid": os.getpid()}), file=log)
        super().write_artifact(slide, header, path)


class MemoryGrowthTask:
    def prepare(self, item):
        return item

    def write(self, item):
        if item == 1:
            MemoryGrowthTask.weights = b"x" * 400_000_000
            time.sleep(1.1)  # loky checks the worker's memory once a second
        return os.getpid()


class HangingTask:
    def prepare(self, item):
        return item

    def write(self, item):
        print("working", flush=True)
        time.sleep(100)
