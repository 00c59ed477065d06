"""Reading a checkpoint's tensors under the names and shapes that its network has."""

import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch

from wsitool.encoders.checkpoint import EncoderCheckpoint
from wsitool.encoders.registry import ENCODER_SPECS
from wsitool.errors import SetupError

StateDict = dict[str, Any]

PATCH_PROJECTION_KEY = "patch_embed.proj.weight"


def read_timm_weights(checkpoint: EncoderCheckpoint, model: Any) -> StateDict:
    """Return the state dict for the timm `model`. Raise `SetupError` if the weights do not fit."""
    from timm.models._helpers import load_state_dict

    weights: StateDict = {}
    for path in checkpoint.weights:
        weights |= load_state_dict(str(path))
    if any(_find_mismatches(_drop_classifier(weights, model), model).values()):
        weights = _convert_weights(_normalize_dinov2_keys(weights), model)
    weights = _drop_classifier(weights, model)
    check_keys(checkpoint, _find_mismatches(weights, model))
    return weights


def check_keys(checkpoint: EncoderCheckpoint, mismatches: Mapping[str, Collection[str]]) -> None:
    """Raise `SetupError` if `mismatches`, which maps a description to tensor names, has a name."""
    problems = [
        f"{len(keys)} {problem}, such as {min(keys)}"
        for problem, keys in mismatches.items()
        if keys
    ]
    if not problems:
        return
    hint, architecture = (
        "check --encoder and --encoder-weights",
        checkpoint.config.get("architecture"),
    )
    names = [spec.name for spec in ENCODER_SPECS.values() if spec.architecture == architecture]
    if names and checkpoint.spec.hub_id is None:
        hint = (
            f"if this is a copy of {' or '.join(names)}, give that name as --encoder and the "
            "directory as --encoder-weights"
        )
    raise SetupError(
        f"the weights in {checkpoint.weights[0]} do not fit {checkpoint.spec.name} "
        f"({'; '.join(problems)}); {hint}"
    )


def _find_mismatches(weights: StateDict, model: Any) -> dict[str, Collection[str]]:
    expected = model.state_dict()
    shared_keys = weights.keys() & expected.keys()
    return {
        "missing": expected.keys() - weights.keys(),
        "unexpected": weights.keys() - expected.keys(),
        "of another shape": [
            key for key in shared_keys if weights[key].shape != expected[key].shape
        ],
    }


def _drop_classifier(weights: StateDict, model: Any) -> StateDict:
    names = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
    return {key: value for key, value in weights.items() if not key.startswith(prefixes)}


def _normalize_dinov2_keys(weights: StateDict) -> StateDict:
    """Convert a checkpoint of DINOv2's training code to the layout of its released backbones."""
    weights = weights.get("teacher", weights)
    if "backbone.cls_token" in weights:  # the other tensors belong to the DINO and iBOT heads
        weights = {
            key.removeprefix("backbone."): value
            for key, value in weights.items()
            if key.startswith("backbone.")
        }
    if "cls_token" not in weights:
        return weights
    # With `block_chunks`, a key has the index of the chunk before the index of the block.
    weights = {re.sub(r"^blocks\.\d+(?=\.\d)", "blocks", key): weights[key] for key in weights}
    if weights.keys() & {"register_tokens", "blocks.0.mlp.w12.weight"}:
        weights.setdefault("mask_token", torch.empty(0))  # timm detects the layout by this key
    return weights


def _convert_weights(weights: StateDict, model: Any) -> StateDict:
    """Apply timm's converter, which renames tensors and resamples the position embedding."""
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    actual, expected = (
        tensors.get(PATCH_PROJECTION_KEY) for tensors in (weights, model.state_dict())
    )
    # timm would also resample to another patch size, and so accept the weights of another model.
    is_other_model = actual is not None and expected is not None and actual.shape != expected.shape
    return weights if convert is None or is_other_model else dict(convert(weights, model))
