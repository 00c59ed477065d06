"""The tables and the page of `wsitool explore`."""

import base64
import io
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy
from PIL import Image
from playwright.sync_api import expect
from scipy.spatial.distance import cdist

import wsitool
from tests.bags import make_features, run_train, write_bag, write_cohort, write_labels
from tests.documents import DESKTOP_WIDTH, HTML_INJECTION, PHONE_WIDTH, check_layouts
from tests.documents import browser as browser
from tests.documents import page as page
from tests.slide_files import write_slide
from wsitool.exploration import geometry, vectors


def read_slide_table():
    return pl.read_parquet("explore/slides.parquet")


def test_slide_table_matches_reference_computation(cli):
    write_bag(f"{write_cohort()}/outlier.npy", make_features(0, shift=-4))
    assert "explore/index.html" in cli("explore", "features").stdout.split()
    table = read_slide_table()
    slide_ids = table["slide_id"].to_numpy()
    means = np.stack([np.load(f"features/{slide_id}.npy").mean(0) for slide_id in slide_ids])
    np.testing.assert_allclose(table["vector"].to_numpy(), means, atol=1e-6)
    distances = cdist(means, means, "seuclidean", V=means.var(0) + means.var(0).mean() / 100)
    neighbor_indices = distances.argsort(1)[:, 1:11]
    assert table["nearest"].to_list() == slide_ids[neighbor_indices].tolist()
    mean_distances = np.take_along_axis(distances, neighbor_indices, 1).mean(1)
    expected_scores = mean_distances / np.median(mean_distances)
    np.testing.assert_allclose(table["outlier_score"], expected_scores, 1e-4)
    assert table.sort("outlier_score")["slide_id"][-1] == "outlier"


def test_cluster_fractions_count_tiles_outside_sample(monkeypatch):
    monkeypatch.setattr(vectors, "TILE_SAMPLE_SIZE", 40)
    for index in range(5):
        clusters = make_features(index, 20, 10 * index), make_features(index, 0, 100 - 10 * index)
        write_bag(f"features/s{index}.npy", np.concatenate(clusters))
    fractions = wsitool.explore("features", clusters=2).table["cluster_shares"].to_numpy()
    np.testing.assert_allclose(fractions[:, 1], [0, 0.1, 0.2, 0.3, 0.4])


@pytest.mark.slow
def test_peak_memory_is_below_half_of_feature_size(monkeypatch):
    monkeypatch.setattr(vectors, "TILE_SAMPLE_SIZE", 200)
    wsitool.explore(write_cohort("warm-up", 3))
    write_cohort(count=40, tiles=20_000)
    feature_bytes = 40 * 20_000 * 8 * 4
    tracemalloc.start()
    wsitool.explore("features", workers=1, clusters=2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < feature_bytes / 2


@pytest.mark.parametrize("landmark_count", [60, 45])
def test_tsne_keeps_groups_separate(monkeypatch, landmark_count):
    monkeypatch.setattr(geometry, "MAX_LANDMARK_COUNT", landmark_count)
    points = np.concatenate([make_features(group, 6 * group, 20) for group in range(3)])
    method, coordinates = geometry.project_to_2d(points, 0)
    assert method == "t-SNE"
    assert len(np.unique(coordinates, axis=0)) == 60
    nearest_indices = cdist(coordinates, coordinates).argsort(1)[:, 1]
    assert (nearest_indices // 20 == np.arange(60) // 20).all()


@pytest.mark.slow
def test_probes_detect_signal_without_patient_leakage(cli):
    """A patient's four slides are nearly equal, so folds split by slide would leak labels.

    The probe would then appear to predict the random column `noise`.
    """
    rng = np.random.default_rng(0)
    patient_means, random_labels = rng.normal(size=(30, 40)), rng.permutation(30) % 2
    patient_means[:, :10] += 3 * (np.arange(30) % 2)[:, None]
    for index in range(120):
        features = patient_means[index // 4] + rng.normal(0, 0.01, (2, 40))
        write_bag(f"features/s{index}.npy", features)
    columns = {
        "site": lambda index: "AB"[index // 4 % 2],
        "noise": lambda index: random_labels[index // 4],
        "dose": lambda index: patient_means[index // 4, :10].sum(),
        "rare": lambda index: f"r{index // 8}",
    }
    write_labels(count=120, patient_id=lambda index: index // 4, **columns)
    cli("explore", "features", "--labels", "labels.csv", *(f"--by={name}" for name in columns))
    site, noise, dose, rare = pl.read_parquet("explore/columns.parquet").to_dicts()
    assert site["low"] > 0.7 > site["chance"] == 0.5
    assert noise["verdict"] == "not clearly above chance"
    assert (dose["metric"], dose["value"] > 0.8) == ("R²", True)
    assert (rare["value"], rare["left_out"]) == (None, 120)


def test_page_describes_slide_level_features_without_tiles():
    for index in range(4):
        write_bag(f"features/s{index}.npy", make_features(index)[0])
    wsitool.explore("features", clusters=2)
    text = Path("explore/index.html").read_text()
    assert "4 slides of 4 patients." in text
    assert "Clusters of slides" in text
    assert not any(words in text for words in (">Tiles<", '"tiles"', "tile cluster", "(100%)"))


def test_like_prints_neighbors_instead_of_writing_files(cli):
    write_bag(f"{write_cohort()}/query.npy", np.load("features/s3.npy") + 0.01)
    options = "--labels", write_labels(), "--neighbours=3", "--format=json"
    rows = json.loads(cli("explore", "features", "--like", "features/query.npy", *options).stdout)
    assert rows[0]["slide_id"] == "s3"
    assert [row["label"] for row in rows] == ["tumour"] * 3
    assert not Path("explore").exists()


def test_invalid_slides_are_excluded_with_their_cause(cli):
    write_bag(f"{write_cohort()}/wide.npy", np.ones((4, 9), np.float32))
    Path("features/truncated.npy").write_bytes(b"\x93NUMPY")
    stderr = cli("explore", "features", status=1).stderr
    assert "features is 9, not 8" in stderr
    assert "truncated.npy is damaged" in stderr
    assert len(read_slide_table()) == 24
    assert "left out: 2" in Path("explore/index.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "site"}, "give --labels too"),
        ({"labels": "labels.csv", "by": "site"}, "has no column 'site'"),
        ({"like": "unknown"}, "names none of the slides"),
        ({"labels": "labels.csv", "where": "slide_id=s1,s2"}, "at least 3 usable slides"),
        ({"clusters": 0}, "--clusters must be"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    write_cohort(count=4)
    write_labels(count=4)
    with pytest.raises(wsitool.WsitoolError, match=message):
        wsitool.explore("features", **options)
    assert not Path("explore").exists()


@pytest.mark.slow
def test_model_vector_is_input_of_classification_head(cli, disable_cohort_repetition):
    write_cohort()
    write_labels()
    run_train(cli)
    cli("explore", "features", "--model", "model")
    weights = safetensors.numpy.load_file("model/model.safetensors")
    z_scores = (np.load("features/s0.npy") - weights["feature_mean"]) / weights["feature_std"]
    activations = np.maximum(z_scores @ weights["embed.0.weight"].T + weights["embed.0.bias"], 0)
    np.testing.assert_allclose(read_slide_table()["vector"][0], activations.mean(0), atol=1e-5)


@pytest.mark.slow
def test_slide_without_features_is_embedded_with_cohort_recipe(cohort, encoder):
    features_path, *other_paths = sorted((cohort / "features").glob("*.safetensors"))[:4]
    (slide_path,) = (cohort / "slides").glob(features_path.name.split(".")[0] + ".*")
    result = wsitool.explore(
        [slide_path, *other_paths], encoder_weights=encoder, scale=2, clusters=2
    )
    expected = safetensors.numpy.load_file(features_path)["features@2"].mean(0)
    np.testing.assert_allclose(result.table["vector"][0], expected, atol=1e-3)


def check_neighbors_are_in_view(page, table):
    index = table["x"].arg_max()
    x, y = page.evaluate(f"points[{index}]")
    scale = page.locator("#map").evaluate("canvas => canvas.clientWidth / canvas.width")
    page.click("#map", position={"x": x * scale, "y": y * scale})
    expect(page.locator("#selection h3").first).to_have_text(
        f"Nearest to {table['slide_id'][index]}"
    )
    buttons = page.locator("#selection button")
    assert buttons.all_inner_texts() == table["nearest"][index].to_list()
    for element in (page.locator("#map"), buttons.first, buttons.last):
        expect(element).to_be_in_viewport(ratio=0.95)


def check_keyboard_selects_search_match(page, table):
    query = table["slide_id"].max()[:-1]
    first_id, second_id, *_ = table["slide_id"].filter(table["slide_id"].str.contains(query))
    heading = page.locator("#selection h3").first
    page.fill("#search", query)
    page.keyboard.press("Enter")
    expect(heading).to_have_text(f"Nearest to {first_id}")
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(heading).to_have_text(f"Nearest to {second_id}")
    page.locator("#selection button").first.press("Enter")
    expect(page.locator("#selection")).to_be_focused()
    page.fill("#search", "")


@pytest.mark.slow
def test_page_is_interactive(cohort, page):
    labels = pl.read_csv(cohort / "labels.csv")
    labels = labels.with_columns(pl.lit(HTML_INJECTION).alias(HTML_INJECTION))
    columns = ["label", HTML_INJECTION]
    table = wsitool.explore(cohort / "features", labels=labels, by=columns, clusters=3).table
    page.goto(Path("explore/index.html").absolute().as_uri())
    assert page.locator(".cluster img").count() == 3 * 8
    page.locator("#legend button").first.click()
    expect(page.locator("#count")).to_have_text("5 of 15 slides")
    page.select_option("#by", label=HTML_INJECTION)
    expect(page.locator("#legend")).to_have_text(f"{HTML_INJECTION} (15)")
    for width, height in ((DESKTOP_WIDTH, 700), (PHONE_WIDTH, 667)):
        page.set_viewport_size({"width": width, "height": height})
        check_neighbors_are_in_view(page, table)
        check_keyboard_selects_search_match(page, table)
    check_layouts(page)


def test_external_features_get_example_tiles_from_input_slides():
    pixels = np.zeros((1024, 1024, 3), np.uint8)
    pixels[:, :256, 0] = pixels[:, 256:, 2] = 200  # the first four tiles are red, the others blue
    write_slide(Path("slides/s0.tif"), pixels)
    for index in range(3):
        clusters = make_features(index, 20, 4), make_features(index, 0, 8)
        write_bag(f"h5/s{index}.h5", np.concatenate(clusters))
    wsitool.explore(["h5", "slides"], clusters=2)
    images = re.findall(r'base64,(.*?)" alt="A tile of s0', Path("explore/index.html").read_text())
    tiles = [np.asarray(Image.open(io.BytesIO(base64.b64decode(image)))) for image in images]
    assert [tile.mean((0, 1)).argmax() for tile in tiles] == [2] * 8 + [0] * 4
