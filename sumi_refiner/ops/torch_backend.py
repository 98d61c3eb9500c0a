"""The plain-torch back end: the specification of the others. It runs on any device, and never waits."""

import torch
from torch import Tensor

from sumi_refiner.ops.clouds import Batch, real_rows


def pairs_at_once(points: Tensor) -> int:
    """How many pairs to compare in one operation: a CPU is bound by its cache, and a GPU by its launches."""
    return 1 << 20 if points.is_cpu else 1 << 23


def knn(queries: Batch, points: Batch, k: int) -> Tensor:
    """Return (B, N, k) indices, nearest first, comparing a few queries at a time with every point."""
    batch, rows, _ = points.points.shape
    usable = usable_rows(points)
    indices = queries.points.new_empty((*queries.points.shape[:2], min(k, rows)), dtype=torch.int64)
    step = max(1, pairs_at_once(points.points) // max(1, batch * rows))
    for some_queries, found in zip(queries.points.split(step, 1), indices.split(step, 1), strict=True):
        squared = _squared_distances(some_queries[:, :, None], points.points[:, None])
        squared = squared.where(usable[:, None], torch.inf)
        # topk would be quicker than a stable sort, but it breaks ties in no particular way.
        order = squared.argmin(2, keepdim=True) if k == 1 else squared.argsort(dim=2, stable=True)
        found.copy_(order[:, :, :k])
    return fill_missing(indices, usable_rows(queries), usable.sum(1), k)


def farthest_points(cloud: Batch, count: int) -> Tensor:
    """Return (B, count) indices, measuring every point against each pick in turn."""
    points = cloud.points
    picks = points.new_zeros((len(points), count), dtype=torch.int64)
    gaps = torch.zeros_like(points[:, :, 0]).masked_fill(usable_rows(cloud), torch.inf)
    for step in range(1, count):
        latest = points.take_along_dim(picks[:, step - 1, None, None], dim=1)
        gaps = torch.fmin(gaps, _squared_distances(points, latest))
        picks[:, step] = gaps.argmax(1)
    return picks


def usable_rows(cloud: Batch) -> Tensor:
    """Return the (B, N) mask of the rows that take part in a search: finite, and not padding."""
    finite = cloud.points.isfinite().all(2)
    return finite if cloud.lengths is None else finite & real_rows(cloud.points, cloud.lengths)


def fill_missing(indices: Tensor, usable_queries: Tensor, available: Tensor, k: int) -> Tensor:
    """Extend the first `available` (B,) neighbours to k by repeating the last; other queries get index 0."""
    ranks = torch.arange(k, device=indices.device).minimum((available[:, None, None] - 1).clamp(min=0))
    return indices.take_along_dim(ranks, dim=2) * usable_queries[:, :, None]


def _squared_distances(first: Tensor, second: Tensor) -> Tensor:
    # Subtracting first keeps the precision that a matrix product loses away from the origin.
    x, y, z = (first[..., axis] - second[..., axis] for axis in range(3))
    return x * x + y * y + z * z
