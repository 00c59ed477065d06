"""The inputs, outputs and base classes of all architectures, and shared tensor operations."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional


class Bag(NamedTuple):
    """One slide's n tiles at one scale, in raster order. A batch of b bags has a leading b axis."""

    features: Tensor  # [n, d]; for a model that reads pixels, uint8 [n, size, size, 3]
    centers: Tensor  # [n, 2] in level-0 pixels; always on the CPU

    def to(self, device: torch.device) -> Bag:
        return Bag(move_to_device(self.features, device), self.centers)


class TrainingExample(NamedTuple):
    """A labeled slide. Its bags are loaded each time they are needed."""

    load_bags: Callable[[], list[Bag]]
    labels: Tensor  # float [k], NaN where a value is missing; only an `Objective` reads it
    stratum: int  # the group for stratified sampling; the class index for a class target

    @classmethod
    def from_class_index(cls, load_bags: Callable[[], list[Bag]], class_index: int) -> Self:
        return cls(load_bags, torch.tensor([float(class_index)]), class_index)


Examples = Sequence[TrainingExample]


class Objective(Protocol):
    """Computes the training loss and the validation metric for a batch of b slides.

    `outputs` holds the fp32 logits [b, output_count], and `y_true` holds the labels [b, k].
    """

    def compute_loss(
        self, outputs: Tensor, y_true: Tensor, smoothing: float = 0.0, one_vs_rest: bool = False, /
    ) -> Tensor:
        """Return the batch's mean loss. Class weights must have an effect even if b is 1.

        `smoothing` is the label smoothing; `one_vs_rest` selects a binary loss for each class.
        """

    def reduce_class_losses(self, class_losses: Tensor, y_true: Tensor, /) -> Tensor:
        """Return the batch mean of the entries of `class_losses` that `y_true` selects.

        `class_losses` is the field of `ModelOutput` with the same name.
        """

    def compute_accuracy(self, outputs: Tensor, y_true: Tensor, /) -> Tensor:
        """Return a score from 0 to 1, where higher is better."""


class ModelShape(NamedTuple):
    """The dimensions of a model that the data determines."""

    input_size: int  # features per tile; for a model that reads pixels, the tile size in pixels
    output_count: int  # the length of `ModelOutput.logits`
    scale_count: int
    backbone: dict[str, Any] | None = None  # the CNN of a model that reads pixels


class ModelOutput(NamedTuple):
    """A model's output for one slide. For a batch, `logits` is [b, outputs] and `maps` is empty."""

    logits: Tensor  # [outputs]
    # One dict per scale, of per-tile values [n] by name; may be empty in training. `attention` is
    # required and sums to 1, `class_attention` is [n, outputs], and `evidence` is a lesion logit.
    maps: list[dict[str, Tensor]]
    auxiliary_logits: Sequence[tuple[float, Tensor]] = ()  # (loss weight, logits) of extra heads
    tile_embeddings: Tensor | None = None  # [n, d], if the model computes them from pixels
    slide_embedding: Tensor | None = None  # [channels]: the mean output of the model's backbone
    penalty: Tensor | float = 0.0  # a regularization loss, which needs no labels
    loss_weight: float = 1.0  # multiplies the loss on `logits`
    one_vs_rest: bool = False  # train with a binary loss for each class
    # [outputs, 2]: extra losses. Row c uses column 1 if the slide has class c, otherwise column 0.
    class_losses: Tensor | None = None


class Network(nn.Module):
    """A trainable module whose `forward` maps one slide's bags to a `ModelOutput`."""

    def forward_batch(self, slides: Sequence[Sequence[Bag]]) -> ModelOutput:
        """Return one batched output for `slides`. By default, run one forward pass per slide."""
        return _join_outputs([self(bags) for bags in slides], torch.stack)


class BagClassifier(Network):
    """Classifies a slide from its feature bags, finest scale first.

    `forward` standardizes the features and calls `classify_bags`, which subclasses implement.
    """

    feature_mean: Tensor
    feature_std: Tensor
    feature_dropout = tile_dropout = 0.0  # applied in training only
    supports_stacking = True  # `classify_bags` also accepts batched bags, and then returns no maps
    supports_sampling = True  # the model can be trained on a sample of each bag's tiles

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(shape.scale_count, shape.input_size))
        self.register_buffer("feature_std", torch.ones(shape.scale_count, shape.input_size))

    def forward(self, bags: Sequence[Bag]) -> ModelOutput:
        if any(bag.features.shape[-2] == 0 for bag in bags):
            raise ValueError("cannot classify an empty bag")
        moments = zip(bags, self.feature_mean, self.feature_std, strict=True)
        bags = [Bag((bag.features - mean) / std, bag.centers) for bag, mean, std in moments]
        if self.training:
            bags = [self._apply_input_dropout(bag) for bag in bags]
        return self.classify_bags(bags)

    def forward_batch(self, slides: Sequence[Sequence[Bag]]) -> ModelOutput:
        """Group `slides` by their tile counts, and run one forward pass for each group."""
        if not self.supports_stacking:
            return super().forward_batch(slides)
        indices_by_size: dict[tuple[int, ...], list[int]] = {}
        for index, bags in enumerate(slides):
            indices_by_size.setdefault(tuple(len(bag.features) for bag in bags), []).append(index)
        groups = indices_by_size.values()
        outputs = [self(_stack_bags([slides[index] for index in group])) for group in groups]
        order = torch.tensor([index for group in groups for index in group]).argsort()
        order = move_to_device(order, self.feature_mean.device)
        return _join_outputs(outputs, lambda parts: torch.cat(parts).index_select(0, order))

    def _apply_input_dropout(self, bag: Bag) -> Bag:
        features, centers = bag
        if self.tile_dropout:
            indices = sample_keep_mask(features.shape[-2], self.tile_dropout).nonzero()[:, 0]
            features = features[..., move_to_device(indices, features.device), :]
            centers = centers[..., indices, :]
        return Bag(functional.dropout(features, self.feature_dropout), centers)

    def classify_bags(self, bags: Sequence[Bag]) -> ModelOutput:
        """Return the output for `bags`, whose features are already standardized."""
        raise NotImplementedError

    def fit_preprocessing(self, train: Examples) -> Examples:
        """Fit the state that gradient descent does not learn; return the examples to train on."""
        return train


def _stack_bags(slides: Sequence[Sequence[Bag]]) -> list[Bag]:
    return [Bag(*map(torch.stack, zip(*scale, strict=True))) for scale in zip(*slides, strict=True)]


def _join_outputs(
    outputs: Sequence[ModelOutput], join: Callable[[list[Tensor]], Tensor]
) -> ModelOutput:
    auxiliary_logits = [
        (weight, join([output.auxiliary_logits[index][1] for output in outputs]))
        for index, (weight, _) in enumerate(outputs[0].auxiliary_logits)
    ]
    class_losses = [output.class_losses for output in outputs if output.class_losses is not None]
    return ModelOutput(
        join([output.logits for output in outputs]),
        [],
        auxiliary_logits,
        penalty=sum(output.penalty for output in outputs) / len(outputs),
        loss_weight=outputs[0].loss_weight,
        one_vs_rest=outputs[0].one_vs_rest,
        class_losses=join(class_losses) if class_losses else None,
    )


def move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`; on CUDA, without blocking the host."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_batched(bags: Sequence[Bag]) -> bool:
    return bags[0].features.dim() == 3


def pool_tiles(weights: Tensor, tiles: Tensor) -> Tensor:
    """Return the weighted sum [..., d] of `tiles` [..., n, d], with `weights` [..., n]."""
    return (weights.unsqueeze(-2) @ tiles).squeeze(-2)


def gather_rows(tiles: Tensor, indices: Tensor) -> Tensor:
    """Select `indices` [..., m] from `tiles` [..., n, d], giving [..., m, d]."""
    return tiles.gather(-2, indices.unsqueeze(-1).expand(*indices.shape, tiles.shape[-1]))


def prepend_token(token: Tensor, tiles: Tensor) -> Tensor:
    """Insert `token` [1, d] before the tiles [..., n, d] of each bag."""
    return torch.cat([token.expand(*tiles.shape[:-2], -1, -1), tiles], dim=-2)


@torch.inference_mode()
def run_inference(model: nn.Module, bags: Sequence[Bag]) -> ModelOutput:
    """Run `model` on one slide, always in fp32, so that validation, test and prediction agree."""
    device = next(model.parameters()).device
    output: ModelOutput = model.eval()([bag.to(device) for bag in bags])
    return output


def sample_keep_mask(tile_count: int, dropout: float) -> Tensor:
    """Return a bool mask that drops each tile with probability `dropout`, but never all of them."""
    samples = torch.rand(tile_count)
    return (samples >= dropout) | (samples == samples.max())


def normalize_weights(weights: Tensor) -> Tensor:
    """Clamp `weights` [n] at zero and scale them to sum to 1; uniform if none is positive."""
    clamped_weights = weights.detach().float().clamp_min(0)
    total = clamped_weights.sum()
    return torch.where(total > 0, clamped_weights / total, 1 / weights.shape[0])


def center_logits(logits: Tensor) -> Tensor:
    """Subtract the mean over the last axis of `logits` [..., outputs], unless its length is 1."""
    return logits if logits.shape[-1] == 1 else logits - logits.mean(-1, keepdim=True)


def compute_evidence_map(tile_logits: Tensor, logits: Tensor) -> Tensor:
    """Return per-tile weights [n] that replace attention in a model without tile attention.

    The weights are the softmax, over tiles, of the centered `tile_logits` [n, outputs] of the
    output that is largest in the slide's `logits` [outputs].
    """
    scores, top_index = center_logits(tile_logits.detach().float()), logits.argmax(0, keepdim=True)
    return normalize_weights(scores.index_select(1, top_index)[:, 0].softmax(0))
