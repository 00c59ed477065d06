"""Whole commands: startup time, reruns, and scaling with input size."""

import sys
from dataclasses import replace

import wsitool
from tests.benchmarks.speed.bench import MPP, TILING_OPTIONS
from tests.benchmarks.speed.embedding import RESNET
from wsitool.artifacts.header import read_header
from wsitool.artifacts.tensors import read_features, write_features
from wsitool.slides.slide import Slide

SMALL_ENCODER = "resnet18.a1_in1k"


def benchmark_startup(bench):
    yield "`--help`", f"{min(bench.run_wsitool('--help')[1] for _ in range(5)):.2f} s", "", ""

    # Embed one slide, and copy its features to the others, which have the same pixels.
    slides = [bench.create_slide(2, 1, 20, seed=seed) for seed in range(1000)]
    options = *TILING_OPTIONS, "--encoder", RESNET, "-o", "finished"
    features_path = bench.directory / bench.run_wsitool("embed", slides[0], *options)[0][0]
    header = read_header(features_path)
    features = read_features(features_path, header, [MPP])
    for path in slides:
        with Slide(path) as slide:
            output_path = features_path.with_name(f"{path.stem}.features.safetensors")
            write_features(output_path, replace(header, slide=slide.info), features)
    seconds = min(bench.run_wsitool("embed", *slides, *options)[1] for _ in range(2))
    yield "`embed` again over 1,000 finished slides", f"{seconds:.2f} s", "", ""


def benchmark_growth(bench):
    """Time each command in a new process, on two slides whose tissue areas differ tenfold."""
    cohort = bench.directory / "cohort"
    wsitool.sample(cohort, slides=9)
    train_arguments = (
        "train",
        cohort / "slides",
        "--labels",
        cohort / "labels.csv",
        "--set",
        "epochs=1",
    )
    bench.run_wsitool(*train_arguments, "--encoder", SMALL_ENCODER, "-o", "megt")
    bench.run_wsitool(
        *train_arguments, "--arch", "two-stage", "--backbone", SMALL_ENCODER, "-o", "grader"
    )
    predict_program = "import sys, wsitool; wsitool.predict(sys.argv[1], 'api', model='grader')"
    command_by_title = {
        "`predict`, MEGT on ResNet-18": lambda path: bench.run_wsitool(
            "predict", path, "--model", "megt"
        ),
        "`heatmap` of the MEGT prediction": lambda path: bench.run_wsitool(
            "heatmap", f"predictions/{path.stem}.attention.parquet"
        ),
        "`select` by clusters": lambda path: bench.run_wsitool(
            "select", path, "--model", "grader", "--method", "cluster"
        ),
        "`select` by blue ratio": lambda path: bench.run_wsitool(
            "select", path, "--method", "blue-ratio", "-o", "blue"
        ),
        "`wsitool.predict`, two-stage": lambda path: bench.time_command(
            sys.executable, "-c", predict_program, path
        ),
    }
    for title, run_command in command_by_title.items():
        small_seconds, large_seconds = (
            run_command(bench.create_slide(*grid_shape))[1] for grid_shape in ((20, 6), (40, 30))
        )
        yield (
            title,
            f"{small_seconds:.1f} s for 2 mm²",
            f"{large_seconds:.1f} s for 20 mm²",
            f"{large_seconds / small_seconds:.1f}",
        )
