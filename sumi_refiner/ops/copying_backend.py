"""The numba back end for tensors on another device: the clouds go to the CPU, and the indices come back.

Where a device has no kernels, that beats plain torch by far, which takes 13 operations for each point that it
samples and compares every pair. The host waits for the device at each search.
"""

from torch import Tensor

from sumi_refiner.ops import numba_backend
from sumi_refiner.ops.clouds import Batch


def knn(queries: Batch, points: Batch, k: int) -> Tensor:
    return numba_backend.knn(_on_cpu(queries), _on_cpu(points), k).to(points.points.device)


def nearest_both_ways(first: Batch, second: Batch) -> tuple[Tensor, ...]:
    found = numba_backend.nearest_both_ways(_on_cpu(first), _on_cpu(second))
    return tuple(indices.to(first.points.device) for indices in found)


def farthest_points(cloud: Batch, count: int) -> Tensor:
    return numba_backend.farthest_points(_on_cpu(cloud), count).to(cloud.points.device)


def _on_cpu(cloud: Batch) -> Batch:
    return Batch(cloud.points.cpu(), None if cloud.lengths is None else cloud.lengths.cpu())
