"""Load a trained network and run it on bags of tile features."""

import math
from collections.abc import Sequence

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from wsitool.artifacts.model import TILE_TENSOR_PREFIX, ModelInfo
from wsitool.artifacts.tensors import Features, concatenate_features
from wsitool.errors import SetupError
from wsitool.inference.network_output import NetworkOutput
from wsitool.inference.ood import OOD_TENSOR_PREFIX, OodDetector
from wsitool.models.base import Bag, ModelOutput, ModelShape, Network, run_inference
from wsitool.models.registry import get_architecture
from wsitool.targets.base import Floats
from wsitool.targets.registry import Targets

SLIDE_OFFSET_PX = 10**7  # added per slide of a bag, so tiles of different slides are not neighbors
MAX_GRADIENT_TILES = 16_000  # per backward pass in `compute_effects`; limits activation memory


def to_bags(*slides: Sequence[Features]) -> list[Bag]:
    """Concatenate the tiles of `slides` into one bag per scale. Centers are in level-0 pixels."""
    bags = []
    for scale in zip(*slides, strict=True):
        values = concatenate_features(scale)
        centers = [
            grid.coordinates + grid.size / 2 + index * SLIDE_OFFSET_PX
            for index, (grid, _) in enumerate(scale)
        ]
        bags.append(Bag(torch.from_numpy(values), torch.from_numpy(np.concatenate(centers))))
    return bags


def build_network(info: ModelInfo, device: str = "cpu") -> Network:
    """Return the untrained network that `info` describes."""
    architecture = get_architecture(info.architecture)
    output_count = Targets.from_json(info.targets).output_count
    shape = ModelShape(info.features, output_count, info.scale_count, info.backbone)
    # This imports the architecture's module, which must not happen under `torch.device`.
    settings = architecture.settings_class(**info.settings)
    with torch.device(device):
        return architecture.build_network(shape, settings)


def compute_ood_embedding(bag: Bag, output: ModelOutput | None) -> NDArray[np.float32]:
    """Return the slide embedding [d] for out-of-distribution (OOD) detection.

    It is the mean of the tile features in `bag` or, for a network on pixels, of the backbone's
    features. Later layers are not used: they keep only class-discriminative information, in which a
    skin slide can resemble a prostate slide.
    """
    embedding = None if output is None else output.slide_embedding
    return (bag.features.mean(0) if embedding is None else embedding).cpu().numpy()


def deserialize_weights(weights: bytes) -> tuple[dict[str, torch.Tensor], OodDetector]:
    """Return the state dict, with float16 cast to float32, and the OOD detector in `weights`."""
    tensors = safetensors.torch.load(weights)
    state_dict = {
        name: tensor.float() if tensor.dtype == torch.half else tensor
        for name, tensor in tensors.items()
        if not name.startswith((OOD_TENSOR_PREFIX, TILE_TENSOR_PREFIX))
    }
    return state_dict, OodDetector.from_tensors(tensors)


class LoadedNetwork:
    """A network in evaluation mode on `device`."""

    def __init__(self, info: ModelInfo, weights: bytes, device: torch.device) -> None:
        module = build_network(info, "meta")  # skips the random initialization
        state_dict, self._ood_detector = deserialize_weights(weights)
        module.load_state_dict(state_dict, assign=True)
        self.module, self.device = module.to(device).eval().requires_grad_(False), device

    def predict_slides(self, slides: Sequence[Sequence[Features]]) -> NetworkOutput:
        """Return the output for one bag of all `slides`, each of which has every scale."""
        output = run_inference(self.module, bags := to_bags(*slides))
        return NetworkOutput(
            output.logits.cpu().double().numpy(),
            [{name: maps[name].cpu().numpy() for name in maps} for maps in output.maps],
            None if output.tile_embeddings is None else output.tile_embeddings.cpu().numpy(),
            self._ood_detector.is_outlier(compute_ood_embedding(bags[0], output)),
        )

    def compute_slide_embedding(self, bags: Sequence[Bag]) -> NDArray[np.float32]:
        """Return the input [d] of the network's `head`, averaged if the head runs on each tile."""
        if not isinstance(head := getattr(self.module, "head", None), torch.nn.Module):
            raise SetupError("this architecture has no head whose input describes a slide")
        head_inputs: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0])):
            run_inference(self.module, bags)
        return head_inputs[0].reshape(-1, head_inputs[0].shape[-1]).mean(0).cpu().numpy()

    def compute_effects(
        self, slides: Sequence[Sequence[Features]], directions: Floats
    ) -> list[NDArray[np.float32]]:
        """Return each tile's effect (its signed contribution), as [targets, tiles] for each scale.

        `directions` [targets, output_count] weights the logits to give one score per target. The
        effect is the dot product of that score's gradient and (tile features - training mean).
        """
        bags = to_bags(*slides)
        chunk_count = math.ceil(len(bags[0].features) / MAX_GRADIENT_TILES)
        effects = [np.zeros((len(directions), len(bag.features)), np.float32) for bag in bags]
        means, weights = self.module.get_buffer("feature_mean"), torch.tensor(directions).float()
        for chunk in range(chunk_count):
            slices, inputs, chunk_bags = [], [], []
            for bag in bags:
                slices.append(rows := np.s_[chunk % len(bag.features) :: chunk_count])
                inputs.append(bag.features[rows].to(self.device, copy=True).requires_grad_())
                chunk_bags.append(Bag(inputs[-1], bag.centers[rows]))
            scores = weights.to(self.device) @ self.module(chunk_bags).logits
            for target, y in enumerate(scores):
                grads = torch.autograd.grad(y, inputs, retain_graph=True, materialize_grads=True)
                for scale, (grad, features) in enumerate(zip(grads, inputs, strict=True)):
                    effect = (grad * (features.detach() - means[scale])).sum(1) / chunk_count
                    effects[scale][target, slices[scale]] = effect.cpu().numpy()
        return effects
