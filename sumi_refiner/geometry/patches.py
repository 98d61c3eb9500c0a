"""The scan at its own density."""

import math

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.diffusion import fixed_noise
from sumi_refiner.geometry.surface import as_coordinates, measured_rows

MOST_POINTS = 4096


@torch.no_grad()
def shuffled_scan(partial: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Up to `MOST_POINTS` of a (B, P, 3) scan, shuffled, and (B,) how many. Other rows repeat row 0."""
    partial = as_coordinates(partial)
    real = measured_rows(partial, lengths)
    lots = fixed_noise(1, partial)[0, ..., 0].where(real, torch.inf)
    rows = lots.argsort(dim=1, stable=True)[:, :MOST_POINTS]
    points = ops.gather_rows(partial, rows.where(real.gather(1, rows), rows[:, :1]))
    return points, real.sum(dim=1).clamp(1, MOST_POINTS)


def spacing_and_reach(points: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """For (B, N, 3) shuffled points, both (B, 1): the root of the area of each, and the widest usual gap.

    A place further than that from every point is one that the scan lacks. Random points leave gaps about
    twice as wide as a depth camera's grid does.
    """
    k = min(7, points.shape[1] - 1)
    rows = torch.arange(256, device=points.device) % (
        points.shape[1] if lengths is None else lengths[:, None]
    )
    some = ops.gather_rows(points, rows.expand(len(points), -1))
    gaps = ops.knn(some, points, k + 1, point_lengths=lengths)[0].median(dim=1, keepdim=True)[0]
    spacing = gaps[..., -1] * math.sqrt(math.pi / k)
    return spacing, (2.2 * spacing - 1.7 * gaps[..., 1]).clamp(0.75 * spacing, 1.5 * spacing)
