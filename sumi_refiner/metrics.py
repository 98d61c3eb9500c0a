"""Chamfer distance and F-score, in the conventions of the point cloud completion benchmarks.

Each takes a (B, N, 3) prediction and a (B, M, 3) target, as tensors with optional (B,) lengths or as
pytorch3d `Pointclouds`, and returns one unscaled score per cloud, (B,). A cloud that is empty or has a
non-finite coordinate never gets a finite score.
"""

import torch
from torch import Tensor

from sumi_refiner.ops.clouds import AnyClouds, Batch, checked_pair, real_rows
from sumi_refiner.ops.neighbours import distances_both_ways

_NAMES = ("prediction", "target")


def chamfer_l1(
    prediction: AnyClouds,
    target: AnyClouds,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return CD-L1: the mean Euclidean distance to the other cloud, averaged over the two directions."""
    first, second = checked_pair(_NAMES, (prediction, target), (prediction_lengths, target_lengths))
    there, back = distances_both_ways(first, second, backend)
    return (_mean(there, first) + _mean(back, second)) / 2


def chamfer_l2(
    prediction: AnyClouds,
    target: AnyClouds,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return CD-L2: the mean squared distance to the other cloud, summed over the two directions."""
    first, second = checked_pair(_NAMES, (prediction, target), (prediction_lengths, target_lengths))
    there, back = distances_both_ways(first, second, backend)
    return _mean(there.square(), first) + _mean(back.square(), second)


def f_score(
    prediction: AnyClouds,
    target: AnyClouds,
    threshold: float = 0.01,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return the harmonic mean of precision and recall, or 0 where both are 0.

    A point counts if the other cloud is strictly nearer than `threshold`, a distance in the clouds' units.
    """
    if not threshold > 0:
        raise ValueError(f"threshold must be a positive distance, got {threshold}")
    first, second = checked_pair(_NAMES, (prediction, target), (prediction_lengths, target_lengths))
    with torch.no_grad():
        there, back = distances_both_ways(first, second, backend)
    precision, recall = _share_within(threshold, there, first), _share_within(threshold, back, second)
    total = precision + recall
    return 2 * precision * recall / total.where(total > 0, 1)


def _mean(values: Tensor, cloud: Batch) -> Tensor:
    """Average (B, N) `values`, which are 0 on padding, over the real rows of `cloud`."""
    return values.mean(1) if cloud.lengths is None else values.sum(1) / cloud.lengths


def _share_within(threshold: float, distances: Tensor, cloud: Batch) -> Tensor:
    hits = distances < threshold
    if cloud.lengths is not None:
        hits = hits & real_rows(cloud.points, cloud.lengths)
    # A comparison alone would count a NaN as an ordinary miss.
    return _mean(hits.to(distances.dtype).where(distances.isfinite(), torch.nan), cloud)
