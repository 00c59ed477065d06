"""Throughput and accuracy of `embed`."""

import time

import numpy as np
import openslide
import safetensors.numpy
import timm
import torch

from tests.benchmarks.speed.bench import MPP, TILE_SIZE, TILING_OPTIONS, format_comparison
from tests.benchmarks.speed.reading import read_tile_with_openslide
from tests.benchmarks.speed.slides import MARGIN
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import load_encoder
from wsitool.encoders.network import load_network
from wsitool.slides.identity import Box
from wsitool.slides.slide import Slide

RESNET, VIT = "resnet50.a1_in1k", "vit_small_patch16_224"
LARGE_GRID = 50, 40  # columns and rows of tiles


def measure_embed_rate(bench, slides, *options):
    """Return tiles per second for the whole process, after a run that fills the encoder cache."""
    output_name = f"features{time.time_ns()}"
    bench.run_wsitool(
        "embed", bench.create_slide(2, 1), *TILING_OPTIONS, "-o", output_name, *options
    )
    paths, seconds = bench.run_wsitool(
        "embed", *slides, *TILING_OPTIONS, "-o", output_name, *options
    )
    tensors = [safetensors.numpy.load_file(bench.directory / path) for path in paths]
    return sum(len(file[f"coords@{MPP}"]) for file in tensors) / seconds


def _compare_with_lazyslide(bench, name, rate, *encoder):
    (version, tile_count), seconds = bench.run_peer(
        "run_lazyslide", bench.create_slide(*LARGE_GRID), *encoder
    )
    title = f"`embed`, {name}, {np.prod(LARGE_GRID):,} tiles"
    return format_comparison(
        title, rate, f"LazySlide {version}, {tile_count:,} tiles", tile_count / seconds, "tiles/s"
    )


def benchmark_resnet(bench):
    rate = measure_embed_rate(bench, [bench.create_slide(*LARGE_GRID)], "--encoder", RESNET)
    yield _compare_with_lazyslide(bench, "ResNet-50", rate, RESNET)
    biopsies = [bench.create_slide(10, 2, seed=seed) for seed in range(100)]
    biopsy_rate = measure_embed_rate(bench, biopsies, "--encoder", RESNET)
    yield format_comparison(
        "`embed`, 100 biopsies of 20 tiles", biopsy_rate, "the large slide", rate, "tiles/s"
    )


def benchmark_vit(bench):
    rate = measure_embed_rate(
        bench, [bench.create_slide(*LARGE_GRID)], *bench.create_random_encoder(VIT)
    )
    yield _compare_with_lazyslide(bench, "ViT-S/16", rate, VIT, "random")


def benchmark_ctranspath(bench):
    rate = measure_embed_rate(
        bench, [bench.create_slide(*LARGE_GRID)], *bench.create_random_encoder("ctranspath")
    )
    yield _compare_with_lazyslide(
        bench, "CTransPath", rate, "swin_tiny_patch4_window7_224", "random"
    )


def benchmark_cosine(bench):
    """Measure the cosine similarity of `embed`'s features to an OpenSlide and fp32 reference.

    The slide is large enough to contain the whole tissue texture.
    """
    slide, resnet = (
        bench.create_slide(6, 6),
        timm.create_model(RESNET, pretrained=True, num_classes=0),
    )
    clam_resnet = timm.create_model("resnet50.tv_in1k", True, features_only=True, out_indices=[3])
    resnet.eval(), clam_resnet.eval()
    cases = [
        (RESNET, ("--encoder", RESNET), resnet),
        ("resnet50-clam", ("--encoder", "resnet50-clam"), lambda x: clam_resnet(x)[0].mean((2, 3))),
    ]
    for name in (VIT, "ctranspath"):
        _, encoder, _, weights = options = bench.create_random_encoder(name)
        cases.append((name, options, load_network(resolve_checkpoint(str(encoder), weights))))
    for name, options, network in cases:
        (path,), _ = bench.run_wsitool(
            "embed", slide, *TILING_OPTIONS, "-o", f"cosine-{name}", *options
        )
        cosines = _compute_cosines(
            slide, safetensors.numpy.load_file(bench.directory / path), network
        )
        title = f"Lowest cosine of {len(cosines)} features, {name}"
        yield title, f"{cosines.min():.5f}", "OpenSlide, Pillow and fp32", ""


@torch.inference_mode()
def _compute_cosines(slide, tensors, network):
    reader = openslide.OpenSlide(slide)
    tiles = [
        read_tile_with_openslide(reader, xy, 2 * TILE_SIZE, 224)
        for xy in tensors[f"coords@{MPP}"].tolist()
    ]
    pixels = (np.stack(tiles) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    expected = network(torch.tensor(pixels).float().permute(0, 3, 1, 2))
    return torch.cosine_similarity(expected, torch.tensor(tensors[f"features@{MPP}"]))


def measure_steady_rates(path, grid, encoder, weights=None):
    """Return two encoding rates in tiles/s: for tiles read from the slide, and tiles in memory.

    The time to load the encoder is excluded.
    """
    tile_encoder = load_encoder(resolve_checkpoint(str(encoder), weights))
    (column_count, row_count), footprint, tile = (
        grid,
        2 * TILE_SIZE,
        np.zeros((224, 224, 3), np.uint8),
    )
    tile_encoder.encode_tiles(lambda _: tile, min(column_count * row_count, 512), id)
    with Slide(path) as slide:

        def read_tile(index):
            y, x = (MARGIN + footprint * position for position in divmod(index, column_count))
            return slide.read_region(Box(x, y, footprint, footprint), 0, (224, 224))

        times = [time.perf_counter()]
        for source in (read_tile, lambda _: tile):
            tile_encoder.encode_tiles(source, column_count * row_count, id)
            times.append(time.perf_counter())
    return column_count * row_count / np.diff(times)


def benchmark_steady(bench):
    rate, encoder_rate = measure_steady_rates(bench.create_slide(25, 12), (25, 12), RESNET)
    yield format_comparison(
        "`embed`, ResNet-50, steady", rate, "the bare encoder", encoder_rate, "tiles/s"
    )
