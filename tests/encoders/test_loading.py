"""Resolving an encoder's name, fetching its files, and loading its weights."""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import openslide
import pytest
import safetensors.numpy
import safetensors.torch
import timm
import torch
import transformers
from huggingface_hub import constants, errors
from PIL import Image

import wsitool
from tests.slide_files import write_slide
from wsitool.encoders import hub
from wsitool.encoders.checkpoint import resolve_checkpoint, resolve_recipe_checkpoint
from wsitool.encoders.network import load_network
from wsitool.errors import SetupError, UsageError
from wsitool.utils import cache

IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_timm_reference(name):
    return timm.create_model(name, pretrained=True, num_classes=0).eval()


def load_transformers_reference(name):
    network = transformers.AutoModel.from_pretrained(name).eval()
    return lambda images: network(images).last_hidden_state[:, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "load_reference", "mean", "std"),
    [
        ("resnet18", load_timm_reference, *IMAGENET_MEAN_STD),
        pytest.param(
            "facebook/dinov2-small",
            load_transformers_reference,
            *IMAGENET_MEAN_STD,
            marks=pytest.mark.benchmark,
        ),
    ],
)
def test_real_slide_features_match_openslide_and_fp32_reference(
    real_data, name, load_reference, mean, std
):
    slide = real_data / "slides/CMU-1-Small-Region.svs"
    tiling = wsitool.TilingRecipe((0.5,), size=400, min_tissue=0.9)
    run = wsitool.embed(slide, request=wsitool.Request(tiling=tiling, encoder=name))
    stored_tensors = safetensors.numpy.load_file(*run.artifacts.values())

    reader = openslide.OpenSlide(slide)
    tiles = [
        reader.read_region(xy, 0, (400, 400)).convert("RGB").resize((224, 224), Image.BICUBIC)
        for xy in stored_tensors["coords@0.5"].tolist()
    ]
    with torch.no_grad():
        images = torch.tensor((np.stack(tiles) / 255 - mean) / std).float().permute(0, 3, 1, 2)
        expected = load_reference(name)(images)
    assert len(tiles) > 4
    assert (
        torch.cosine_similarity(torch.tensor(stored_tensors["features@0.5"]), expected).min()
        > 0.995
    )


@pytest.mark.slow
def test_timm_name_and_hub_id_resolve_to_same_recipe():
    expected = resolve_checkpoint("resnet18").recipe
    assert resolve_checkpoint("hf-hub:timm/resnet18.a1_in1k").recipe == expected


@pytest.mark.parametrize(("resample", "interpolation"), [(2, "bilinear"), (3, "bicubic")])
def test_preprocessing_is_read_from_configuration(tmp_path, resample, interpolation):
    # As in google/vit-base-patch16-224: no center crop, and not ImageNet's normalization.
    preprocessing = {
        "do_normalize": True,
        "size": 224,
        "resample": resample,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    (tmp_path / "model.safetensors").touch()
    recipe = resolve_checkpoint(str(tmp_path)).recipe
    assert (recipe.resize, recipe.crop, recipe.mean, recipe.std) == (224, 224, *[(0.5,) * 3] * 2)
    assert recipe.interpolation == interpolation


@pytest.mark.slow
def test_embed_logs_encoder_license(cli):
    result = cli("embed", write_slide(Path("a.tif")), "--encoder", "resnet18")
    assert "licence: apache-2.0" in result.stderr


@pytest.mark.slow
def test_cached_model_resolves_offline_at_its_revision(monkeypatch):
    recipe = resolve_checkpoint("resnet18").recipe
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert len(recipe.revision) == 40
    assert resolve_checkpoint("resnet18.a1_in1k").recipe == recipe
    assert resolve_recipe_checkpoint(recipe).recipe == recipe


@pytest.mark.slow
def test_local_copy_has_same_recipe_as_hub_model(tmp_path):
    original = resolve_checkpoint("resnet18")
    directory = shutil.copytree(original.weights[0].parent, tmp_path / "copy")
    assert resolve_checkpoint(str(directory)).recipe == original.recipe
    assert resolve_recipe_checkpoint(original.recipe, directory).recipe == original.recipe


def test_offline_error_suggests_encoder_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(SetupError, match=r"CTransPath is not cached.*--encoder-weights"):
        wsitool.embed(write_slide(tmp_path / "s.tif"))


@pytest.mark.parametrize(
    ("error_type", "hint"),
    [
        (errors.GatedRepoError, "gated: ask for access"),
        (errors.RepositoryNotFoundError, "no model"),
    ],
)
def test_hub_access_errors_suggest_login(monkeypatch, error_type, hint):
    def mock_download(*_, local_files_only, **__):
        if local_files_only:
            raise errors.LocalEntryNotFoundError("not cached")
        raise error_type("refused", response=Mock(headers={}))

    monkeypatch.setattr(hub, "snapshot_download", mock_download)
    with pytest.raises(SetupError, match=f"{hint}.*hf auth login"):
        resolve_checkpoint("uni")


@pytest.mark.parametrize(
    ("name", "hint"), [("ctranpath", "did you mean ctranspath"), ("/no/such/directory", "neither")]
)
def test_unknown_name_is_usage_error(name, hint):
    with pytest.raises(UsageError, match=hint):
        resolve_checkpoint(name)


@pytest.fixture
def tiny_transformer(tmp_path):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.ViTConfig(num_hidden_layers=2, image_size=32, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    preprocessing = {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(preprocessing))
    return tmp_path / "vit"


@pytest.mark.parametrize("library", ["timm", "transformers"])
@pytest.mark.parametrize("fault", ["missing", "unexpected"])
def test_weights_load_strictly(encoder, tiny_transformer, library, fault):
    directory = shutil.copytree(encoder if library == "timm" else tiny_transformer, "faulty")
    weights = safetensors.torch.load_file(f"{directory}/model.safetensors")
    key = "conv1.0.weight" if library == "timm" else "layernorm.weight"
    weights[f"{key}2"] = weights.pop(key) if fault == "missing" else weights[key].clone()
    safetensors.torch.save_file(weights, f"{directory}/model.safetensors", {"format": "pt"})
    with pytest.raises(SetupError, match=f"1 {fault}, such as {key}"):
        load_network(resolve_checkpoint(directory))


def test_missing_preprocessor_config_is_rejected(tiny_transformer):
    (tiny_transformer / "preprocessor_config.json").unlink()
    with pytest.raises(SetupError, match=r"preprocessor_config\.json"):
        resolve_checkpoint(str(tiny_transformer))


@pytest.fixture
def cached_snapshot(tiny_transformer, monkeypatch):
    """Mock the hub. Return lab/vit's cached snapshot directory and the list of its downloads."""
    snapshot, downloads = shutil.copytree(tiny_transformer, Path("0" * 40)), []

    def mock_download(*_, local_files_only, **__):
        if not local_files_only:
            downloads.append(shutil.copytree(tiny_transformer, snapshot, dirs_exist_ok=True))
        return str(snapshot)

    monkeypatch.setattr(hub, "snapshot_download", mock_download)
    return snapshot, downloads


@pytest.mark.parametrize("missing_file", ["preprocessor_config.json", "config.json"])
def test_incomplete_snapshot_is_downloaded_once(cached_snapshot, missing_file):
    snapshot, downloads = cached_snapshot
    (snapshot / missing_file).unlink()
    load_network(resolve_checkpoint("lab/vit"))
    assert resolve_checkpoint("lab/vit").recipe.resize == 32
    assert len(downloads) == 1


def test_snapshot_with_missing_shard_is_downloaded(tiny_transformer, cached_snapshot):
    snapshot, downloads = cached_snapshot
    model = transformers.ViTModel.from_pretrained(tiny_transformer)
    for directory in (tiny_transformer, snapshot):
        (directory / "model.safetensors").unlink()
        model.save_pretrained(directory, max_shard_size="20KB")
    expected = resolve_checkpoint("lab/vit").recipe
    max(snapshot.glob("*.safetensors")).unlink()
    assert resolve_checkpoint("lab/vit").recipe == expected
    assert len(downloads) == 1


def test_registered_encoder_needs_no_preprocessor_config(cached_snapshot):
    snapshot, downloads = cached_snapshot
    (snapshot / "preprocessor_config.json").unlink()
    assert resolve_checkpoint("phikon").recipe.resize == 224
    assert not downloads


def test_only_the_registered_weights_file_is_downloaded(monkeypatch):
    (snapshot := Path("0" * 40)).mkdir()
    (snapshot / "GPFM.pth").touch()
    monkeypatch.setattr(hub, "snapshot_download", download := Mock(return_value=str(snapshot)))
    assert resolve_checkpoint("gpfm").weights == [snapshot / "GPFM.pth"]
    assert download.call_args.kwargs["allow_patterns"] == ["GPFM.pth"]


def test_transformers_position_embedding_is_interpolated_to_input_size(tiny_transformer):
    images = torch.randn(1, 3, 48, 48)
    reference = transformers.ViTModel.from_pretrained(tiny_transformer)
    expected = reference(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    actual = load_network(resolve_checkpoint(str(tiny_transformer)))(images)
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_timm_lookups_are_cached(monkeypatch):
    checkpoint = resolve_checkpoint("resnet18")
    expected = checkpoint.recipe, checkpoint.license
    monkeypatch.setitem(sys.modules, "timm", None)
    checkpoint = resolve_checkpoint("resnet18")
    assert (checkpoint.recipe, checkpoint.license) == expected


def test_weights_are_hashed_again_only_when_changed(encoder, make_encoder, monkeypatch):
    monkeypatch.setattr(cache, "MIN_FILE_AGE_SECONDS", 0)
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(cache, "compute_hash", hash_mock := Mock(wraps=cache.compute_hash))
    weights_path = shutil.copytree(encoder, Path("copy")) / "model.safetensors"
    recipe, stat = resolve_checkpoint("copy").recipe, weights_path.stat()
    assert resolve_checkpoint("copy").recipe == recipe
    assert hash_mock.call_count == 1
    weights_path.write_bytes((make_encoder(1) / weights_path.name).read_bytes())
    os.utime(weights_path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert resolve_checkpoint("copy").recipe != recipe


def test_loading_skips_random_initialization(encoder):
    rng_state = torch.get_rng_state()
    load_network(resolve_checkpoint(str(encoder)))
    assert torch.equal(torch.get_rng_state(), rng_state)
