"""Nearest neighbours: a back end picks the pairs, and their distances are computed here."""

import math

import torch
from torch import Tensor

from sumi_refiner.ops.clouds import AnyClouds, Batch, checked_pair, gather_columns, real_rows
from sumi_refiner.ops.dispatch import find_directly, find_knn, find_nearest_both_ways


def nearest(
    queries: AnyClouds,
    points: AnyClouds,
    *,
    query_lengths: Tensor | None = None,
    point_lengths: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the (B, N) Euclidean distances and indices of each query's nearest point: `knn` with k = 1."""
    distances, indices = knn(
        queries, points, 1, query_lengths=query_lengths, point_lengths=point_lengths, backend=backend
    )
    return distances.squeeze(2), indices.squeeze(2)


def knn(
    queries: AnyClouds,
    points: AnyClouds,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    point_lengths: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Find the k nearest points of each query, exactly.

    Args:
        queries: (B, N, 3).
        points: (B, M, 3). A cloud with fewer than k points repeats its farthest one.
        k: Neighbours per query.
        query_lengths: (B,) real rows of each cloud of queries. The rest get distance 0 and index 0.
        point_lengths: (B,) real rows of each cloud of points. The rest are never chosen.
        backend: One of `BACKENDS`; by default the fastest for the device.

    Returns:
        (B, N, k) Euclidean distances, ascending and differentiable, and (B, N, k) int64 indices; the lowest
        index wins a tie. Distances to a cloud that is empty or has a non-finite coordinate are NaN.
    """
    source, searched = checked_pair(("queries", "points"), (queries, points), (query_lengths, point_lengths))
    found = find_directly([(source, searched, k, math.inf)], backend, _needs_no_gradient(source, searched))
    distances, indices = (None, find_knn(source, searched, k, backend)) if found is None else found[0]
    if distances is None:
        distances = pair_distances(source, searched, indices) + _nan_if_unusable(searched)
    return distances, indices


def knn_indices(
    queries: AnyClouds,
    points: AnyClouds,
    k: int,
    *,
    query_lengths: Tensor | None = None,
    point_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return only the (B, N, k) indices of `knn`. They lie in [0, M) whatever the input."""
    source, searched = checked_pair(("queries", "points"), (queries, points), (query_lengths, point_lengths))
    return find_knn(source, searched, k, backend)


def distances_both_ways(first: Batch, second: Batch, backend: str | None) -> tuple[Tensor, Tensor]:
    """Return the (B, N) distances from `first` to `second` and the (B, M) ones back, with 0 for padding."""
    searches = [(first, second, 1, math.inf), (second, first, 1, math.inf)]
    found = find_directly(searches, backend, _needs_no_gradient(first, second))
    if found is None:
        found = [(None, indices) for indices in find_nearest_both_ways(first, second, backend)]
    there, back = (
        (pair_distances(*search[:2], indices) if distances is None else distances).squeeze(2)
        for search, (distances, indices) in zip(searches, found, strict=True)
    )
    return there, back


def pair_distances(queries: Batch, points: Batch, indices: Tensor) -> Tensor:
    """Return the (B, N, k) distances from each query to the points that `indices` names."""
    # Channels first: a CPU cannot vectorise along an axis of three.
    found, origins = gather_columns(points.points, indices), queries.points.mT.contiguous().unsqueeze(3)
    # With no gradient to keep, working in place spares two arrays that are larger than a CPU's cache.
    in_place = not (found.requires_grad or origins.requires_grad)
    offsets = found.sub_(origins) if in_place else found - origins
    if queries.lengths is not None:
        offsets = offsets.where(real_rows(queries.points, queries.lengths)[:, None, :, None], 0)
    if in_place:
        return offsets.square_().sum(1).sqrt_()
    squared = (offsets * offsets).sum(1)
    zero = squared == 0  # where the root's gradient would be infinite
    return squared.masked_fill(zero, 1).sqrt().masked_fill(zero, 0)


def _needs_no_gradient(*clouds: Batch) -> bool:
    """Whether the distances that a search has measured will do, so that none need be computed again."""
    return not (torch.is_grad_enabled() and any(cloud.points.requires_grad for cloud in clouds))


def _nan_if_unusable(cloud: Batch) -> Tensor:
    """Return (B, 1, 1) zeros, with NaN for a cloud that is empty or has a point that a search passes over."""
    points = cloud.points.detach()
    if cloud.lengths is None:
        total = points.sum((1, 2))
    else:
        total = points.where(real_rows(points, cloud.lengths)[:, :, None], 0).sum((1, 2)) / cloud.lengths
    return torch.zeros_like(total).where(total.isfinite(), torch.nan).view(-1, 1, 1)
