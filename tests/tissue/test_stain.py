from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import wsitool
from tests.markers import mark_benchmarks
from tests.slide_files import write_slide
from wsitool.artifacts.kinds import Kind
from wsitool.errors import InputError
from wsitool.pipeline.inputs import find_slides
from wsitool.pipeline.pipeline import Pipeline
from wsitool.recipes import StainRecipe
from wsitool.tissue.stain import (
    REFERENCE_STATISTICS,
    build_stain_transform,
    compute_stain_statistics,
)

HEMATOXYLIN, EOSIN = np.array([0.65, 0.70, 0.29]), np.array([0.2, 0.9, 0.39])


def make_stained_image(first_stain=HEMATOXYLIN, second_stain=EOSIN, strength=1.0, size=96):
    """Mix two stains by the Beer-Lambert law, so that each is nearly pure in some pixels."""
    rng = np.random.default_rng(0)
    fraction = rng.beta(0.4, 0.4, (size // 8, size // 8, 1)).repeat(8, 0).repeat(8, 1)
    concentration = strength * rng.uniform(1, 1.8, (size, size, 1))
    return (
        256 * np.exp(-concentration * (fraction * first_stain + (1 - fraction) * second_stain))
        - 0.5
    ).astype(np.uint8)


def convert_to_lab(pixels):
    """Convert RGB to lαβ by the equations of Reinhard et al."""
    red, green, blue = np.moveaxis(pixels + 1.0, -1, 0)
    long = np.log10(0.3811 * red + 0.5783 * green + 0.0402 * blue)
    medium = np.log10(0.1967 * red + 0.7244 * green + 0.0782 * blue)
    short = np.log10(0.0241 * red + 0.1288 * green + 0.8444 * blue)
    channels = long + medium + short, long + medium - 2 * short, long - medium
    return np.stack(channels, -1).reshape(-1, 3) / np.sqrt([3, 6, 2])


def normalize_stain(method, pixels, reference):
    recipe = StainRecipe(method, compute_stain_statistics(method, reference))
    return build_stain_transform(compute_stain_statistics(method, pixels), recipe)(pixels)


def test_reinhard_matches_channel_means_and_stds():
    source, reference = (
        make_stained_image(second_stain=np.array([0.1, 0.8, 0.2]), strength=0.7),
        make_stained_image(),
    )
    source_lab, reference_lab = convert_to_lab(source), convert_to_lab(reference)
    expected = (source_lab - source_lab.mean(0)) / source_lab.std(0) * reference_lab.std(
        0
    ) + reference_lab.mean(0)
    np.testing.assert_allclose(
        convert_to_lab(normalize_stain("reinhard", source, reference)), expected, atol=0.01
    )


def test_macenko_recovers_stain_vectors():
    stain_vectors = np.reshape(
        compute_stain_statistics("macenko", make_stained_image())[:6], (2, 3)
    )
    for actual, expected in zip(stain_vectors, (HEMATOXYLIN, EOSIN), strict=True):
        assert actual @ expected / np.linalg.norm(expected) > 0.999


def test_macenko_maps_stains_to_reference():
    source = make_stained_image(
        np.array([0.55, 0.76, 0.35]), np.array([0.27, 0.85, 0.45]), strength=0.8
    )
    assert (
        np.abs(
            normalize_stain("macenko", source, make_stained_image())
            - make_stained_image().astype(int)
        ).mean()
        < 1.5
    )


@pytest.mark.parametrize("method", ["reinhard", "macenko"])
def test_normalizing_image_to_itself_is_identity(method):
    tissue = make_stained_image()
    assert np.abs(normalize_stain(method, tissue, tissue) - tissue.astype(int)).max() <= 1


@pytest.mark.parametrize("method", ["reinhard", "macenko"])
def test_statistics_ignore_background(method):
    tissue = make_stained_image()
    with_background = np.concatenate([tissue, np.full_like(tissue, 238), np.zeros_like(tissue)])
    assert compute_stain_statistics(method, with_background) == compute_stain_statistics(
        method, tissue
    )
    with pytest.raises(InputError, match="too little tissue is stained"):
        compute_stain_statistics(method, np.full_like(tissue, 238))


def test_macenko_rejects_single_stain():
    with pytest.raises(InputError, match="one stain"):
        compute_stain_statistics("macenko", make_stained_image(second_stain=HEMATOXYLIN))


@pytest.mark.slow
@pytest.mark.parametrize("method", mark_benchmarks(["reinhard", "macenko"], ["macenko"]))
def test_normalization_reduces_feature_distance_between_stainings(cli, encoder, method):
    for name, strength in (("dark", 1.2), ("pale", 0.8)):
        pixels = make_stained_image(strength=strength, size=384)
        pixels = np.pad(pixels, [(32, 32)] * 2 + [(0, 0)], "maximum")[32:, 32:]
        write_slide(Path(f"slides/{name}.tiff"), pixels)
    Image.fromarray(make_stained_image()).save("reference.png")

    def measure_feature_distance(*options):
        arguments = "--encoder", encoder, "--mpp", 0.5, "--size", 64, "--force", *options
        paths = cli("embed", "slides", "--mask-method", "none", *arguments).stdout.split()
        dark_features, pale_features = (
            safetensors.numpy.load_file(path)["features@0.5"] for path in paths
        )
        return np.median(np.linalg.norm(dark_features - pale_features, axis=1))

    baseline = measure_feature_distance()
    assert measure_feature_distance("--stain", method) < baseline / 3
    assert (
        measure_feature_distance("--stain", method, "--stain-reference", "reference.png")
        < baseline / 3
    )
    recipe = wsitool.info("features/dark.features.safetensors")["recipe"]["stain"]
    assert recipe == {
        "method": method,
        "reference": compute_stain_statistics(method, make_stained_image()),
        "icc_profiles": "ignored",
    }
    options = "--encoder", encoder, "--mpp", 0.5, "--size", 64, "--mask-method", "none"
    result = cli("embed", "slides", *options, status=1)
    assert f"stain is {method}, not none" in result.stderr


@pytest.mark.parametrize("method", ["reinhard", "macenko"])
def test_builtin_reference_matches_its_source_slide(real_data, method):
    (source,) = find_slides(real_data / "slides/CMU-1-Small-Region.svs", Kind.MASK)
    slide = Pipeline(wsitool.Request(), wsitool.Execution(), wsitool.Progress()).open_slide(source)
    assert slide.compute_stain_statistics(method, 1) == pytest.approx(
        REFERENCE_STATISTICS[method], abs=0.02
    )
