"""`predict` with a screen and 64 tiles of a ViT-L, beside LazySlide's embedding of every tile."""

import polars as pl

from tests.benchmarks.speed.bench import MPP, TILING_OPTIONS, format_comparison

ENCODER, SCREEN_ENCODER, BUDGET = "vit_large_patch16_224", "resnet18", 64
GRID = 100, 100  # columns and rows of tiles
PEER_GRID = 4, 4
TRAINING_SLIDE_COUNT = 6  # the fewest for two classes; the weights do not affect the time


def benchmark_screening(bench):
    encoder_options = bench.create_random_encoder(ENCODER)
    slides = [
        bench.create_slide(1 + seed % 2, 1, seed=seed) for seed in range(TRAINING_SLIDE_COUNT)
    ]
    labels = {"slide_id": [path.stem for path in slides], "label": ["a", "b"] * (len(slides) // 2)}
    pl.DataFrame(labels).write_csv(bench.directory / "screening.csv")
    bench.run_wsitool(
        *("train", *slides, "--labels", "screening.csv", "-o", "screened", "--arch", "abmil"),
        *("--screen-encoder", SCREEN_ENCODER, "--budget", BUDGET, "--test-fraction", 0),
        *("--set", "epochs=1", *TILING_OPTIONS, *encoder_options),
    )
    slide = bench.create_slide(*GRID)
    options = "--model", "screened", "-o", "screened-predictions", *encoder_options[2:]
    _, seconds = bench.run_wsitool("predict", slide, *options)
    table = pl.read_parquet(
        bench.directory / f"screened-predictions/{slide.stem}.attention.parquet"
    )
    tiles = table.filter(mpp=MPP)
    assert tiles["selected"].sum() == BUDGET

    peer_slides = bench.create_slide(2, 2), bench.create_slide(*PEER_GRID)
    clock = "process_time" if bench.should_measure_cpu_time else "perf_counter"
    (version, tile_count, peer_seconds), _ = bench.run_peer(
        "time_lazyslide_embedding", ENCODER, clock, *peer_slides
    )
    yield format_comparison(
        f"`predict`, ViT-L/16 on {BUDGET} of {len(tiles):,} tiles, ResNet-18 screen",
        seconds,
        f"LazySlide {version} on every tile, extrapolated from {tile_count} tiles",
        peer_seconds / tile_count * len(tiles),
        "s",
        higher_is_better=False,
    )
