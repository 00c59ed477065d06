"""Local checkpoints in the layouts that users have: copies, unpooled models and DINOv2's."""

import json
import re
from pathlib import Path

import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file

from wsitool.encoders.checkpoint import resolve_checkpoint
from wsitool.encoders.network import load_network
from wsitool.errors import SetupError

TINY_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2}
IMAGES = torch.randn(2, 3, 56, 56, generator=torch.Generator().manual_seed(0))
# The replacements that convert the tensor names of transformers' DINOv2 to the authors' names.
DINOV2_NAMES = {
    r"embeddings.patch_embeddings.projection": "patch_embed.proj",
    r"embeddings.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"encoder.layer": "blocks",
    r"attention.output.dense": "attn.proj",
    r"layer_scale(\d).lambda1": r"ls\1.gamma",
    r"weights_in": "w12",
    r"weights_out": "w3",
    r"^layernorm": "norm",
}


def write_model(directory, architecture, model_args, weights, input_size=56):
    (directory := Path(directory)).mkdir(parents=True)
    preprocessing = {"input_size": [3, input_size, input_size], "mean": [0] * 3, "std": [1] * 3}
    config = {"architecture": architecture, "model_args": model_args}
    (directory / "config.json").write_text(json.dumps(config | {"pretrained_cfg": preprocessing}))
    torch.save(weights, directory / "pytorch_model.bin")
    return str(directory)


def load_model(*arguments):
    return load_network(resolve_checkpoint(write_model("local", *arguments)))


@pytest.mark.parametrize(
    ("directory", "architecture", "expected"),
    [
        ("models/UNI", "vit_large_patch16_224", "uni"),
        ("models/hoptimus_1", "vit_giant_patch14_reg4_dinov2", "h-optimus-1"),
        ("models--paige-ai--Virchow2/snapshots/0123", "vit_huge_patch14_224", "virchow2"),
        ("models/midnight", "resnet18", None),
        ("models/uni-finetuned", "vit_large_patch16_224", None),
        ("models/resnet50.tv_in1k", "resnet50", None),
    ],
)
def test_copy_is_identified_by_directory_name_and_architecture(directory, architecture, expected):
    spec = resolve_checkpoint(write_model(directory, architecture, {}, {})).spec
    assert (spec.name if spec.hub_id else None) == expected


def test_renamed_copy_error_suggests_named_encoder():
    architecture = "vit_large_patch16_224"
    weights = timm.create_model(architecture, init_values=1e-5, **TINY_VIT).state_dict()
    with pytest.raises(SetupError, match=r"ls1.gamma.*copy of uni, give that name as --encoder"):
        load_model(architecture, TINY_VIT, weights)


@pytest.mark.parametrize(
    ("architecture", "arguments", "pooling"),
    [
        ("vit_small_patch14_reg4_dinov2", TINY_VIT | {"img_size": 56}, "token"),
        (
            "test_vit",
            {"patch_size": 8, "class_token": False, "fc_norm": False, "img_size": 56},
            "avg",
        ),
        ("test_resnet", {}, "avg"),
        ("swin_tiny_patch4_window7_224", {"depths": [1], "num_heads": [1], "img_size": 56}, "avg"),
    ],
)
def test_unpooled_model_matches_pooled_model(architecture, arguments, pooling):
    model = timm.create_model(architecture, num_classes=0, global_pool=pooling, **arguments).eval()
    network = load_model(architecture, arguments | {"global_pool": ""}, model.state_dict())
    torch.testing.assert_close(network(IMAGES), model(IMAGES))


@pytest.mark.parametrize("size_argument", [{}, {"img_size": 98}])
def test_position_embedding_is_resampled_to_input_size(size_argument):
    architecture = "vit_small_patch14_dinov2"
    model = timm.create_model(architecture, img_size=98, dynamic_img_size=True, **TINY_VIT).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # the initial value of 1e-5 would hide the patch tokens
            torch.nn.init.ones_(parameter)
    network = load_model(architecture, TINY_VIT | size_argument, model.state_dict())
    torch.testing.assert_close(network(IMAGES), model(IMAGES))


def test_other_patch_size_is_rejected():
    architecture = "vit_small_patch14_dinov2"
    weights = timm.create_model(architecture, patch_size=8, img_size=32, **TINY_VIT).state_dict()
    with pytest.raises(SetupError, match=r"1 of another shape, such as patch_embed.proj.weight"):
        load_model(architecture, TINY_VIT, weights)


def convert_to_dinov2_keys(directory):
    """Return the weights of the transformers model in `directory`, under the authors' names."""
    weights = {}
    for key, value in load_file(directory / "model.safetensors").items():
        for pattern, replacement in DINOV2_NAMES.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = value
    for key in [key for key in weights if ".query." in key]:
        parts = [weights.pop(key.replace("query", name)) for name in ("query", "key", "value")]
        weights[key.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    return weights


@pytest.mark.parametrize("layout", ["released", "without mask token", "training"])
def test_dinov2_checkpoint_matches_transformers_implementation(tmp_path, layout):
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 56}
    config = transformers.Dinov2WithRegistersConfig(patch_size=14, use_swiglu_ffn=True, **sizes)
    torch.manual_seed(0)
    reference = transformers.Dinov2WithRegistersModel(config).eval()
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    reference.save_pretrained(tmp_path / "reference")
    weights = convert_to_dinov2_keys(tmp_path / "reference")
    if layout == "without mask token":
        del weights["mask_token"]
    if layout == "training":
        teacher = {
            "backbone." + re.sub(r"blocks.(\d)", r"blocks.0.\1", key): value
            for key, value in weights.items()
        }
        weights = {"teacher": teacher | {"dino_head.mlp.0.weight": torch.zeros(1)}}
    network = load_model("vit_giant_patch14_reg4_dinov2", TINY_VIT, weights)
    torch.testing.assert_close(network(IMAGES), reference(IMAGES).pooler_output)
