import numpy as np
import pytest
import torch
from PIL import Image

from tests.networks import TWO_CLASSES
from tests.reference_prostate import build_stage
from wsitool.errors import InputError, UsageError
from wsitool.recipes import StainRecipe
from wsitool.training.loop import fit_network
from wsitool.training.pretraining import TileClassifier, TileImageDataset
from wsitool.training.stage_schedule import PixelTrainingSettings
from wsitool.utils.hardware import Hardware


@pytest.fixture
def image_directory(tmp_path):
    """Ten 200×100 px images for each of two classes, and a hidden file that is not an image."""
    rng = np.random.default_rng(0)
    for name, color in {"benign": (220, 150, 190), "tumor": (130, 80, 160)}.items():
        (tmp_path / name).mkdir()
        for index in range(10):
            pixels = (color + rng.integers(-30, 30, (100, 200, 3))).astype(np.uint8)
            suffix = "PNG" if index % 2 else "jpg"
            Image.fromarray(pixels).save(tmp_path / name / f"{index}.{suffix}")
        (tmp_path / name / "._0.jpg").write_text("macOS resource fork")
    return tmp_path


def build_examples(directory, image_mpp=0.5, model_mpp=1.0):
    return TileImageDataset(directory, image_mpp).build_examples(128, model_mpp, StainRecipe(), 0)


def test_images_are_cropped_at_model_resolution(image_directory):
    train, val = build_examples(image_directory)
    assert (len(train), len(val)) == (32, 8)  # two crops per image, both in the same split
    assert train[0].load_bags()[0].features.shape == (1, 50, 50, 3)


@pytest.mark.slow
def test_pretraining_updates_first_backbone_layer(image_directory):
    train, val = build_examples(image_directory)
    torch.manual_seed(0)
    network = TileClassifier(build_stage("test_resnet", 32).backbone, 2)
    initial_weight = next(network.parameters()).clone()
    settings = PixelTrainingSettings(pretrain_epochs=6, pretrain_batch=7, learning_rate=1e-2)
    schedule, hardware = network.build_schedule(settings), Hardware.from_options("cpu", "fp32")
    history = fit_network(network, train, val, TWO_CLASSES, schedule, hardware)
    assert history[-1].val_accuracy == 1
    assert not torch.equal(initial_weight, next(network.parameters()))


def test_directory_without_class_subdirectories_is_rejected(image_directory):
    with pytest.raises(UsageError, match="for each class"):
        TileImageDataset(image_directory / "benign", 0.5)


def test_image_below_minimum_size_is_rejected(image_directory):
    with pytest.raises(InputError, match="is 12 px wide at 2 mpp"):
        build_examples(image_directory, image_mpp=0.25, model_mpp=2.0)


def test_unreadable_image_is_named_in_error(image_directory):
    (image_directory / "tumor/corrupt.png").write_bytes(b"junk")
    with pytest.raises(InputError, match=r"cannot read .*corrupt\.png"):
        build_examples(image_directory)
