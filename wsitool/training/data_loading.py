"""Batching, caching and prefetching of training examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from wsitool.models.base import Bag, Examples, TrainingExample, move_to_device
from wsitool.utils.parallel import map_with_prefetch

MAX_VALIDATION_BATCH_BYTES = 2**21

BagBatch = list[list[Bag]]  # for each slide, its bag at each scale


class BagCache:
    """Keeps bags in memory after their first read, up to a total of `max_bytes`."""

    def __init__(self, max_bytes: float) -> None:
        self._free_bytes = max_bytes
        self._bags_by_loader: dict[Callable[[], list[Bag]], list[Bag]] = {}

    def wrap_examples(self, examples: Examples) -> Examples:
        """Return copies of `examples` that load their bags through this cache."""
        return replace_loaders(examples, lambda index: self._load_bags(examples[index].load_bags))

    def _load_bags(self, loader: Callable[[], list[Bag]]) -> list[Bag]:
        if loader in self._bags_by_loader:
            return self._bags_by_loader[loader]
        if _count_bytes(bags := loader()) <= self._free_bytes:
            self._free_bytes -= _count_bytes(bags)
            self._bags_by_loader[loader] = bags
        return bags


def replace_loaders(examples: Examples, load_bags: Callable[[int], list[Bag]]) -> Examples:
    """Return copies of `examples` that get their bags from `load_bags(example_index)`."""
    return [
        example._replace(load_bags=partial(load_bags, index))
        for index, example in enumerate(examples)
    ]


def prefetch_bags(examples: Examples, device: torch.device) -> Iterator[list[Bag]]:
    """Yield each example's bags on the host, reading the next example in a background thread."""
    return map_with_prefetch(partial(_load_pinned_bags, device=device), examples, workers=1)


def make_stratified_batches(examples: Examples, batch_size: int) -> list[Examples]:
    """Shuffle `examples` into near-equal batches, with each stratum spread evenly over them."""
    order = torch.randperm(len(examples))
    if batch_size > 1:
        strata = torch.tensor([example.stratum for example in examples])[order]
        sort_keys = torch.rand(len(order))
        for stratum in torch.unique(strata):
            indices = (strata == stratum).nonzero()[:, 0]
            sort_keys[indices] = (torch.arange(len(indices)) + sort_keys[indices]) / len(indices)
        order = order[sort_keys.argsort()]
    batch_indices = order.tensor_split(math.ceil(len(order) / batch_size))
    return [[examples[index] for index in indices.tolist()] for indices in batch_indices]


def load_batches(batches: Sequence[Examples], device: torch.device) -> Iterator[BagBatch]:
    """Yield each batch's bags on `device`, reading the next batch in a background thread."""

    def load_batch(batch: Examples) -> BagBatch:
        return [_load_pinned_bags(example, device) for example in batch]

    for slides in map_with_prefetch(load_batch, batches, workers=1):
        yield [[bag.to(device) for bag in bags] for bags in slides]


def load_validation_batches(examples: Examples, device: torch.device) -> Iterator[BagBatch]:
    """Yield the bags on `device` in order, batching slides up to MAX_VALIDATION_BATCH_BYTES."""
    batch: BagBatch = []
    byte_count = 0
    for bags in prefetch_bags(examples, device):
        if batch and byte_count + _count_bytes(bags) > MAX_VALIDATION_BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
        batch.append([bag.to(device) for bag in bags])
        byte_count += _count_bytes(bags)
    yield batch


def stack_labels(examples: Examples, device: torch.device) -> Tensor:
    """Return the labels [examples, label columns] on `device`."""
    return move_to_device(torch.stack([example.labels for example in examples]), device)


def _load_pinned_bags(example: TrainingExample, device: torch.device) -> list[Bag]:
    if device.type == "cuda":
        return [bag._replace(features=bag.features.pin_memory()) for bag in example.load_bags()]
    return example.load_bags()


def _count_bytes(bags: Sequence[Bag]) -> int:
    return sum(bag.features.nbytes + bag.centers.nbytes for bag in bags)
