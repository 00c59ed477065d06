"""A network's output for one slide, as NumPy arrays, from either torch or OpenVINO."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsitool.targets.base import Floats


class NetworkOutput(NamedTuple):
    logits: Floats  # [output_count]
    maps: list[dict[str, NDArray[Any]]]  # for each scale, per-tile values by column name
    tile_embeddings: NDArray[np.float32] | None  # [n, d], if the network computes them
    is_ood: bool  # whether the slide is out of distribution
