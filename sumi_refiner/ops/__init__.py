"""Nearest neighbours and farthest point sampling for batches of point clouds, on any device."""

from sumi_refiner.ops.clouds import AnyClouds, as_padded, gather_rows
from sumi_refiner.ops.dispatch import BACKENDS
from sumi_refiner.ops.neighbours import knn, knn_indices, nearest
from sumi_refiner.ops.sampling import farthest_points

__all__ = [
    "BACKENDS",
    "AnyClouds",
    "as_padded",
    "farthest_points",
    "gather_rows",
    "knn",
    "knn_indices",
    "nearest",
]
