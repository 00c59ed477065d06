"""Each registry entry, built from a copy of its configuration and loaded with random weights."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.markers import mark_benchmarks
from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.loading import choose_hardware, load_encoder
from wsitool.encoders.network import build_timm_model, load_network
from wsitool.encoders.registry import ENCODER_SPECS
from wsitool.encoders.torch_backend import TorchEncoder
from wsitool.utils.hardware import Hardware

VIRCHOW_ARGUMENTS = {"img_size": 224, "init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""}
# The architecture and arguments in each repository's config.json. For an entry with a
# `weights_file`, they are those of the equivalent timm model.
TIMM_CONFIGS = {
    "ctranspath": ("swin_tiny_patch4_window7_224", {}),
    "uni": ("vit_large_patch16_224", {}),
    "uni2-h": ("vit_giant_patch14_224", {}),
    "virchow": ("vit_huge_patch14_224", VIRCHOW_ARGUMENTS),
    "virchow2": ("vit_huge_patch14_224", VIRCHOW_ARGUMENTS | {"reg_tokens": 4}),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {}),
    "h-optimus-1": ("vit_giant_patch14_reg4_dinov2", {}),
    "gigapath-flash": ("vit_small_patch16_224", {}),
    "gpfm": ("vit_large_patch14_dinov2", {}),
    "openmidnight": ("vit_giant_patch14_reg4_dinov2", {}),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", {"mlp_ratio": 5.33334}),
    "gigapath": ("vit_giant_patch14_dinov2", {"img_size": 224, "patch_size": 16}),
    "resnet50-clam": ("resnet50", {}),
}
VIT_LARGE_CONFIG = {"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24}
VIT_GIANT_CONFIG = {"hidden_size": 1536, "num_attention_heads": 24, "num_hidden_layers": 40}
TRANSFORMERS_CONFIGS = {
    "phikon": ("vit", {}),
    "phikon-v2": ("dinov2", VIT_LARGE_CONFIG | {"patch_size": 16}),
    "midnight": ("dinov2", VIT_GIANT_CONFIG | {"use_swiglu_ffn": True, "image_size": 518}),
}
# The parameter counts of the released checkpoints, without a classifier. The authors publish
# rounded counts, so these are from other projects that loaded the weights, except where noted. They
# are independent of the registry, and detect a wrong argument that changes a tensor's shape.
PARAMETER_COUNTS = {
    "ctranspath": 27_520_038,
    "phikon": 85_798_656,  # of ViT-B/16
    "phikon-v2": 303_351_808,
    "uni": 303_350_784,
    "uni2-h": 681_394_176,
    "virchow": 631_229_184,
    "virchow2": 631_239_424,
    "h-optimus-0": 1_134_774_272,
    "h-optimus-1": 1_134_774_272,  # of h-optimus-0, whose architecture it has
    "h0-mini": pytest.approx(85.7e6, abs=0.05e6),  # LazySlide's rounded count
    "gigapath-flash": pytest.approx(21.7e6, abs=0.05e6),  # LazySlide's rounded count
    # DINOv2's ViT-L/14, without its mask token, and with 257 positions instead of 1,370.
    "gpfm": 304_368_640 - 1024 - (1370 - 257) * 1024,
    # timm drops the mask token, and adds the class token's position embedding to that token.
    "openmidnight": 1_134_777_344 - 2 * 1536,
    "gigapath": 1_134_953_984,
    "midnight": 1_136_480_768,  # of DINOv2's ViT-g/14
    "resnet50-clam": 23_508_032,
}
# Conversion takes seconds, so only these are converted: Swin, SwiGLU with registers, center crop.
OPENVINO_ENCODERS = {"ctranspath", "virchow2", "gigapath"}
# The mean and standard deviation in each model card. Unlisted encoders use ImageNet's.
IMAGENET_MEAN_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BIOPTIMUS_MEAN_STD = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
MEAN_STD_BY_ENCODER = {
    "h-optimus-0": BIOPTIMUS_MEAN_STD,
    "h-optimus-1": BIOPTIMUS_MEAN_STD,
    "h0-mini": BIOPTIMUS_MEAN_STD,
    "midnight": (0.5, 0.5),
}
PREFIX_TOKEN_COUNTS = {"virchow": 1, "virchow2": 5, "midnight": 1}


def build_network(name, **overrides):
    """Build encoder `name` with random weights. Only `transformers` configs use `overrides`."""
    if name in TRANSFORMERS_CONFIGS:
        model_type, arguments = TRANSFORMERS_CONFIGS[name]
        config = transformers.AutoConfig.for_model(model_type, **arguments | overrides)
        options = {"add_pooling_layer": False} if model_type == "vit" else {}
        return transformers.AutoModel.from_config(config, **options).eval()
    return build_timm_model(get_timm_config(name), ENCODER_SPECS[name].arguments).eval()


def get_timm_config(name):
    architecture, arguments = TIMM_CONFIGS[name]
    return {"architecture": architecture, "model_args": arguments}


def reduce_depth(name, monkeypatch):
    """Make the registry entry of a timm transformer build only a few blocks."""
    spec = ENCODER_SPECS[name]
    arguments = {"depths": (2, 1, 1, 1)} if name == "ctranspath" else {"depth": 1}
    monkeypatch.setitem(ENCODER_SPECS, name, replace(spec, arguments=spec.arguments | arguments))


def write_random_weights(name, directory):
    """Write a checkpoint, and return the function from images to its unpooled output."""
    torch.manual_seed(0)
    network = build_network(name, num_hidden_layers=1)
    if name in TRANSFORMERS_CONFIGS:
        network.save_pretrained(directory)
        return lambda images: network(images).last_hidden_state
    (directory / "config.json").write_text(json.dumps(get_timm_config(name)))
    if weights_file := ENCODER_SPECS[name].weights_file:
        (directory / "config.json").write_text('{"architecture": "unknown_to_timm"}')
        torch.save(network.state_dict(), directory / weights_file)
    else:
        safetensors.torch.save_file(network.state_dict(), directory / "model.safetensors")
    if name == "resnet50-clam":
        network.layer4 = torch.nn.Identity()
    return network.forward_features


@pytest.mark.parametrize("name", ENCODER_SPECS)
def test_parameter_count_matches_published_checkpoint(name):
    with torch.device("meta"):
        network = build_network(name)
    assert sum(parameter.numel() for parameter in network.parameters()) == PARAMETER_COUNTS[name]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", mark_benchmarks(ENCODER_SPECS, ["ctranspath", "virchow", "phikon", "gigapath-flash"])
)
def test_encoder_computes_documented_features(name, tmp_path, monkeypatch):
    if name in TIMM_CONFIGS and name != "resnet50-clam":
        reduce_depth(name, monkeypatch)
    repository_name = ENCODER_SPECS[name].hub_id.partition("/")[2]
    (directory := tmp_path / (name if name == "resnet50-clam" else repository_name)).mkdir()
    forward_unpooled = write_random_weights(name, directory)
    checkpoint = resolve_checkpoint(name, directory)
    assert resolve_checkpoint(str(directory)) == checkpoint
    if name in OPENVINO_ENCODERS:
        encoder = load_encoder(checkpoint, "cpu", "fp32")
        assert encoder.provenance["backend"] == "openvino"
    else:
        hardware = Hardware.from_options("cpu", "fp32")
        encoder = TorchEncoder(load_network(checkpoint), checkpoint.recipe, hardware)
    tile_size = 256 if name.startswith("gigapath") else 224
    tile = np.random.default_rng(0).integers(0, 256, (tile_size, tile_size, 3), np.uint8)
    actual = encoder.encode_tiles(lambda _: tile, 1, id)

    cropped_tile = tile[16:-16, 16:-16] if tile_size == 256 else tile
    mean, std = MEAN_STD_BY_ENCODER.get(name, IMAGENET_MEAN_STD)
    normalized = (cropped_tile / 255 - mean) / std
    with torch.no_grad():
        output = forward_unpooled(torch.tensor(normalized).float().permute(2, 0, 1)[None])
    if name in PREFIX_TOKEN_COUNTS:
        expected = torch.cat([output[:, 0], output[:, PREFIX_TOKEN_COUNTS[name] :].mean(1)], 1)
    else:
        spatial_axes = {"ctranspath": (1, 2), "resnet50-clam": (2, 3)}
        expected = output.mean(spatial_axes[name]) if name in spatial_axes else output[:, 0]
    assert actual.shape == (1, checkpoint.spec.features)
    np.testing.assert_allclose(actual, expected, atol=2e-4 * expected.abs().max().item())


@pytest.mark.parametrize(
    ("name", "device", "device_default", "requested", "expected"),
    [
        ("virchow2", "cuda", "bf16", "auto", "fp16"),
        ("phikon", "cuda", "bf16", "auto", "fp32"),
        ("uni2-h", "cuda", "bf16", "auto", "bf16"),
        ("uni2-h", "cuda", "fp16", "auto", "fp16"),  # a card without bf16
        ("phikon", "cuda", "bf16", "bf16", "bf16"),
        ("virchow2", "mps", "fp32", "auto", "fp32"),
    ],
)
def test_automatic_cuda_precision_comes_from_registry(
    monkeypatch, name, device, device_default, requested, expected
):
    monkeypatch.setattr("wsitool.utils.hardware._choose_device", torch.device)
    monkeypatch.setattr("wsitool.utils.hardware._prepare_gpu", id)
    monkeypatch.setattr("wsitool.utils.hardware._choose_precision", lambda _: device_default)
    assert choose_hardware(ENCODER_SPECS[name], device, requested).precision == expected


@pytest.mark.slow
def test_ctranspath_loads_original_checkpoint_layout(tmp_path, monkeypatch):
    reduce_depth("ctranspath", monkeypatch)
    network = build_network("ctranspath")
    weights = {"layers.0.blocks.1.attn_mask": torch.zeros(1)}
    for key, value in network.state_dict().items():
        # The original Swin downsamples at the end of a stage, and timm at the start of the next.
        if "downsample" in key:
            key = f"layers.{int(key[7]) - 1}{key[8:]}"
        weights[key] = value
    torch.save({"model": weights}, tmp_path / "ctranspath.pth")
    loaded_network = load_network(resolve_checkpoint("ctranspath", tmp_path / "ctranspath.pth"))
    images = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        torch.testing.assert_close(loaded_network(images), network(images))
