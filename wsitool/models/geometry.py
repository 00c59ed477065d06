"""Spatial relations between tiles, computed on the host from their centers in level-0 pixels."""

import numpy as np
import torch
from scipy.spatial import cKDTree
from torch import Tensor

from wsitool.models.base import move_to_device


def find_adjacent_pairs(centers: Tensor, device: torch.device) -> Tensor:
    """Return index pairs [2, edges] of tiles that share an edge or a corner, in both directions."""
    points = centers.numpy()
    tree = cKDTree(points)
    spacing = np.median(tree.query(points, [2], p=np.inf)[0]) if len(points) > 1 else 0
    pairs = torch.from_numpy(tree.query_pairs(1.5 * spacing, p=np.inf, output_type="ndarray").T)
    return move_to_device(torch.cat([pairs, pairs.flip(0)], dim=1), device)


def find_nearest_indices(
    points: Tensor, candidates: Tensor, device: torch.device, norm: float = np.inf
) -> Tensor:
    """Return the index of the nearest of `candidates` [m, 2] for each of `points` [n, 2].

    The default `norm` is the maximum norm. If `candidates` are the centers of square tiles, the
    nearest candidate is then the tile that contains the point, if any tile does.
    """
    _, indices = cKDTree(candidates.numpy()).query(points.numpy(), p=norm)
    return move_to_device(torch.from_numpy(indices), device)
