"""The runner's overhead, with a step that writes only a header, over many tiny slides."""

import json
import sys
import time
from pathlib import Path

import polars as pl

import wsitool
from tests.benchmarks.speed.peers import get_peak_memory_bytes
from tests.slide_files import make_tissue_image, write_slide
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.tables import write_table
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.pipeline import Pipeline
from wsitool.pipeline.runner import run_step
from wsitool.pipeline.step import Step


class EmptyStep(Step):
    name, kind = "no-op", Kind.TILES

    def write_artifact(self, slide, header, path):
        write_table(path, pl.DataFrame({"x": [0]}), header)


def measure_runner(slides, output_directory, scheduler=None):
    """Print the milliseconds per slide and the peak memory in MB.

    The time includes finding, opening and fingerprinting the slides, and the atomic writes.
    """
    start_time = time.perf_counter()
    execution = wsitool.Execution(scheduler=scheduler)
    pipeline = Pipeline(wsitool.Request(), execution, wsitool.Progress())
    step = EmptyStep(pipeline, Path(output_directory), False)
    run = run_step(step, find_slides(slides, Kind.MASK)).check_failures(False)
    milliseconds_per_slide = 1e3 * (time.perf_counter() - start_time) / len(run.artifacts)
    print(json.dumps([milliseconds_per_slide, get_peak_memory_bytes() / 1e6]))


def benchmark_runner(bench):
    from tests.cluster import start_local_cluster

    source_path = write_slide(
        bench.directory / "tiny.tif", make_tissue_image(64, 64, (0, 0, 48, 48)), downsamples=(1,)
    )
    for index in range(10_000):
        copy_path = bench.directory / f"tiny/{index // 1000}/{index}.tif"
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        copy_path.write_bytes(source_path.read_bytes())

    def measure_in_subprocess(*arguments):
        program = f"import sys, {__name__} as module; module.measure_runner(*sys.argv[1:])"
        return json.loads(bench.time_command(sys.executable, "-c", program, *arguments)[0][-1])

    def measure_table_row(title, output_directory, *arguments):
        small_result, large_result = (
            measure_in_subprocess("tiny/0", f"{output_directory}-few", *arguments),
            measure_in_subprocess("tiny", output_directory, *arguments),
        )
        return (
            title,
            *(
                "{:.1f} ms a slide, {:.0f} MB".format(*result)
                for result in (large_result, small_result)
            ),
            "",
        )

    yield measure_table_row("Runner, 10,000 and 1,000 tiny slides", "local")
    yield measure_table_row("Runner, all outputs up to date", "local")
    with start_local_cluster(bench.directory) as client:
        yield measure_table_row("Runner, two Dask workers", "dask", client.scheduler.address)
