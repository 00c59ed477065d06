"""Building an encoder's network and loading its weights, rejecting missing or unexpected keys."""

import pkgutil
import re
from contextlib import suppress
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from wsitool.encoders import state_dicts
from wsitool.encoders.checkpoint import EncoderCheckpoint
from wsitool.encoders.hub import find_weight_files
from wsitool.errors import SetupError, WsitoolError, make_missing_extra_error
from wsitool.recipes import EncoderRecipe, Pooling

UNSAFE_ARGUMENT_PATTERN = re.compile("^pretrained($|_cfg|_backbone)|(_path|_dir|file|url)$")


class TimmNetwork(nn.Module):
    """A pooled timm model: normalized images [b, 3, h, w] → features [b, d]."""

    def __init__(self, backbone: Any, pooling: Pooling) -> None:
        super().__init__()
        self.backbone, self.pooling = backbone, pooling

    def forward(self, images: Tensor) -> Any:
        if self.pooling == "model":
            return self._pool_output(self.backbone(images))
        if self.pooling == "stage3-mean":
            (feature_map,) = self.backbone.forward_intermediates(
                images, indices=[3], stop_early=True, intermediates_only=True
            )
            return feature_map.mean((2, 3))
        tokens = self.backbone.forward_features(images)
        return _pool_tokens(tokens, self.pooling, self.backbone.num_prefix_tokens)

    def _pool_output(self, output: Tensor) -> Tensor:
        """Reduce the tokens or maps of a model with `global_pool=""` to [b, d]."""
        if output.ndim == 4:
            is_channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"
            return output.mean((1, 2) if is_channels_last else (2, 3))
        if output.ndim == 2:
            return output
        if getattr(self.backbone, "cls_token", None) is not None:
            return output[:, 0]
        return output[:, getattr(self.backbone, "num_prefix_tokens", 0) :].mean(1)


class TransformersNetwork(nn.Module):
    """A pooled transformers model. Its default pooling is the class token, if it has one."""

    def __init__(self, backbone: Any, pooling: Pooling) -> None:
        super().__init__()
        self.backbone, self.pooling = backbone, pooling
        self.has_class_token = hasattr(getattr(backbone, "embeddings", None), "cls_token")
        self.can_interpolate = "interpolate_pos_encoding" in signature(backbone.forward).parameters

    def forward(self, images: Tensor) -> Any:
        options: dict[str, bool] = {}
        input_size = getattr(self.backbone.config, "image_size", None)
        if self.can_interpolate and images.shape[-1] != input_size:
            options["interpolate_pos_encoding"] = True
        output = self.backbone(pixel_values=images, **options)
        if not self.has_class_token:
            return output.pooler_output.flatten(1)
        register_count = getattr(self.backbone.config, "num_register_tokens", 0)
        return _pool_tokens(output.last_hidden_state, self.pooling, 1 + register_count)


class PixelEncoder(nn.Module):
    """Center crop, normalization and a network: uint8 [b, resize, resize, 3] → [b, d]."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, recipe: EncoderRecipe) -> None:
        super().__init__()
        start = (recipe.resize - recipe.crop) // 2
        self.network, self.crop_slice = network, slice(start, start + recipe.crop)
        self.register_buffer("mean", 255 * torch.tensor(recipe.mean, dtype=torch.float32))
        self.register_buffer("std", 255 * torch.tensor(recipe.std, dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Any:
        images = (pixels[:, self.crop_slice, self.crop_slice].float() - self.mean) / self.std
        return self.network(images.permute(0, 3, 1, 2))  # in channels-last memory format


def _pool_tokens(tokens: Tensor, pooling: Pooling, prefix_count: int) -> Tensor:
    if pooling == "cls+mean":
        return torch.cat([tokens[:, 0], tokens[:, prefix_count:].mean(1)], dim=1)
    return tokens[:, 0]


def load_network(checkpoint: EncoderCheckpoint) -> nn.Module:
    try:
        return (_load_timm if checkpoint.is_timm else _load_transformers)(checkpoint).eval()
    except WsitoolError:
        raise
    except Exception as error:
        path, name = checkpoint.weights[0], checkpoint.spec.name
        raise SetupError(f"cannot load {path} as {name}: {error}") from error


def build_timm_model(config: dict[str, Any], arguments: dict[str, Any]) -> Any:
    """Build a timm model with no classifier and no pretrained weights."""
    import timm

    # `config` is untrusted, so reject arguments that make timm read other files or the hub.
    model_args = config.get("model_args", {})
    unsafe_keys = list(filter(UNSAFE_ARGUMENT_PATTERN.search, model_args))
    if unsafe_keys or not re.fullmatch(r"[\w.]+", config["architecture"]):
        raise SetupError(
            "a model's configuration may name a timm architecture and its sizes, but not "
            f"{unsafe_keys[0] if unsafe_keys else config['architecture']}"
        )
    resolved_arguments = {
        name: pkgutil.resolve_name(value) if isinstance(value, str) else value
        for name, value in arguments.items()
    }
    model_args = model_args | resolved_arguments | {"num_classes": 0}
    overlay = {k: v for k, v in config.get("pretrained_cfg", {}).items() if k == "input_size"}
    return timm.create_model(config["architecture"], pretrained_cfg_overlay=overlay, **model_args)


def _build_uninitialized_model(checkpoint: EncoderCheckpoint) -> Any:
    """Build the model on the meta device, which skips the slow random initialization.

    Fall back to normal construction if the model has tensors that are not in its state dict.
    """
    arguments = checkpoint.spec.arguments
    if "img_size" in checkpoint.config.get("model_args", {}):  # may differ from `input_size`
        arguments = arguments | {"img_size": checkpoint.recipe.crop}
    with suppress(RuntimeError), torch.device("meta"):  # some constructors read tensor values
        model = build_timm_model(checkpoint.config, arguments)
        # Some tensors, such as Swin's masks, are computed at construction and never saved.
        unsaved_buffers = dict(model.named_buffers()).keys() - model.state_dict().keys()
        attributes = (value for module in model.modules() for value in vars(module).values())
        if not unsaved_buffers and not any(isinstance(value, Tensor) for value in attributes):
            return model
    return build_timm_model(checkpoint.config, arguments)


def _load_timm(checkpoint: EncoderCheckpoint) -> nn.Module:
    # Load manually: with `pretrained=True` and no classifier, timm ignores mismatched keys.
    backbone = _build_uninitialized_model(checkpoint)
    backbone.load_state_dict(state_dicts.read_timm_weights(checkpoint, backbone), assign=True)
    return TimmNetwork(backbone.float(), checkpoint.recipe.pooling)


def _load_transformers(checkpoint: EncoderCheckpoint) -> nn.Module:
    try:
        import transformers
    except ImportError as error:
        raise make_missing_extra_error(f"encoder {checkpoint.spec.name}", "transformers") from error

    directory = checkpoint.weights[0].parent
    if find_weight_files(directory) != checkpoint.weights:
        raise SetupError("for a transformers model, --encoder-weights takes its directory")
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model, loading_info = transformers.AutoModel.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    network = TransformersNetwork(getattr(model, "vision_model", model), checkpoint.recipe.pooling)
    unused_prefixes = ("pooler.",) if network.has_class_token else ()
    # Unexpected weights of a task head are allowed, but not those within the model's modules.
    module_prefixes = tuple(f"{name}." for name, _ in model.named_children())
    prefix = f"{model.base_model_prefix}."
    missing_keys = [
        key for key in loading_info["missing_keys"] if not key.startswith(unused_prefixes)
    ]
    unexpected_keys = [
        key
        for key in loading_info["unexpected_keys"]
        if key.removeprefix(prefix).startswith(module_prefixes)
    ]
    state_dicts.check_keys(checkpoint, {"missing": missing_keys, "unexpected": unexpected_keys})
    return network
