"""Chamfer distances, F-score and earth mover's distance, in the conventions of the completion benchmarks.

Each takes a (B, N, 3) prediction and a (B, M, 3) target, as tensors with optional (B,) lengths or as
pytorch3d `Pointclouds`, and returns one unscaled score per cloud, (B,). A cloud that is empty or has a
non-finite coordinate never gets a finite score.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sumi_refiner.ops.clouds import AnyClouds, Batch, checked_pair, gather_rows, real_rows
from sumi_refiner.ops.dispatch import find_matching, find_nearest_both_ways
from sumi_refiner.ops.neighbours import distances_both_ways, pair_distances

__all__ = ["chamfer_l1", "chamfer_l2", "dcd", "emd", "f_score"]

_NAMES = ("prediction", "target")


class Distances(NamedTuple):
    """From each point of two batches to the other, (B, N) and (B, M). Several scores can share the search."""

    first: Batch
    second: Batch
    there: Tensor
    back: Tensor

    @classmethod
    def between(
        cls,
        prediction: AnyClouds,
        target: AnyClouds,
        lengths: tuple[Tensor | None, Tensor | None] = (None, None),
        backend: str | None = None,
    ) -> "Distances":
        first, second = checked_pair(_NAMES, (prediction, target), lengths)
        return cls(first, second, *distances_both_ways(first, second, backend))

    def chamfer_l1(self) -> Tensor:
        return (_mean(self.there, self.first) + _mean(self.back, self.second)) / 2

    def chamfer_l2(self) -> Tensor:
        return _mean(self.there.square(), self.first) + _mean(self.back.square(), self.second)

    def f_score(self, threshold: float) -> Tensor:
        precision = _share_within(threshold, self.there, self.first)
        recall = _share_within(threshold, self.back, self.second)
        total = precision + recall
        return 2 * precision * recall / total.where(total > 0, 1)


def chamfer_l1(
    prediction: AnyClouds,
    target: AnyClouds,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return CD-L1: the mean Euclidean distance to the other cloud, averaged over the two directions."""
    return Distances.between(prediction, target, (prediction_lengths, target_lengths), backend).chamfer_l1()


def chamfer_l2(
    prediction: AnyClouds,
    target: AnyClouds,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return CD-L2: the mean squared distance to the other cloud, summed over the two directions."""
    return Distances.between(prediction, target, (prediction_lengths, target_lengths), backend).chamfer_l2()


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
    with torch.no_grad():
        distances = Distances.between(prediction, target, (prediction_lengths, target_lengths), backend)
    return distances.f_score(threshold)


def dcd(
    prediction: AnyClouds,
    target: AnyClouds,
    alpha: float = 1000,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return the density-aware Chamfer distance of Wu et al. (2021), from 0 to 1 for clouds of one size.

    A point at distance d from its nearest point, which n points have as their nearest, costs
    1 - r exp(-alpha d^2) / n, where r is the size of its own cloud over that of the other. Costs are averaged
    over each cloud, and then over the two.
    """
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha must be a positive number, got {alpha}")
    first, second = checked_pair(_NAMES, (prediction, target), (prediction_lengths, target_lengths))
    there, back = find_nearest_both_ways(first, second, backend)
    return 1 - (_coverage(first, second, there, alpha) + _coverage(second, first, back, alpha)) / 2


def emd(
    prediction: AnyClouds,
    target: AnyClouds,
    *,
    prediction_lengths: Tensor | None = None,
    target_lengths: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return the earth mover's distance: the mean Euclidean distance under the best one-to-one matching.

    The result is that of a real matching, and at most 1% above the least, or a millionth of the clouds'
    extent if that is more. Where sizes differ, the smaller cloud's rows are repeated evenly up to the size of
    the larger. The matching is found on the CPU, unless `backend` is "torch".
    """
    first, second = checked_pair(_NAMES, (prediction, target), (prediction_lengths, target_lengths))
    rows, partners = find_matching(first, second, backend)
    sizes = torch.stack([_sizes(first), _sizes(second)])
    paired = Batch(gather_rows(first.points, rows), sizes.amax(0) * (sizes > 0).all(0))
    return _mean(pair_distances(paired, second, partners.unsqueeze(2)).squeeze(2), paired)


def _sizes(cloud: Batch) -> Tensor:
    batch, rows, _ = cloud.points.shape
    return torch.full((batch,), rows, device=cloud.points.device) if cloud.lengths is None else cloud.lengths


def _coverage(queries: Batch, points: Batch, nearest: Tensor, alpha: float) -> Tensor:
    """Return (B,) one minus the mean cost of `queries` in `dcd`, given their (B, N, 1) `nearest` points."""
    distances, nearest = pair_distances(queries, points, nearest).squeeze(2), nearest.squeeze(2)
    real = real_rows(queries.points, _sizes(queries)).to(distances.dtype)
    hits = real.new_zeros(points.points.shape[:2]).scatter_add(1, nearest, real).gather(1, nearest)
    # The exponential alone would count an infinite distance as an ordinary miss.
    closeness = torch.exp(-alpha * distances.square()).where(distances.isfinite(), torch.nan)
    return (real * closeness / hits.clamp(min=1)).sum(1) / _sizes(points)


def _mean(values: Tensor, cloud: Batch) -> Tensor:
    """Average (B, N) `values`, which are 0 on padding, over the real rows of `cloud`."""
    return values.mean(1) if cloud.lengths is None else values.sum(1) / cloud.lengths


def _share_within(threshold: float, distances: Tensor, cloud: Batch) -> Tensor:
    hits = distances < threshold
    if cloud.lengths is not None:
        hits = hits & real_rows(cloud.points, cloud.lengths)
    # A comparison alone would count a NaN as an ordinary miss.
    return _mean(hits.to(distances.dtype).where(distances.isfinite(), torch.nan), cloud)
