"""What a `SUMICompletion` with a surface head learns by.

The Chamfer distance pays for a haze: one far guess among many costs little and may cover much. Here every
distance counts by its logarithm, so a point gains most by being exactly right in the likeliest place.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.frame import Frame, bounds
from sumi_refiner.geometry.surface import Surface, fit_planes, neighbour_offsets
from sumi_refiner.nn.surface_head import TOLERANCES, Landed, typical_reach

# Distances well below these count in full, for coarse, fine and landed points.
COARSE_SCALE, FINE_SCALE, LANDED_SCALE = 3.0, 0.5, 0.01
SEEN_WEIGHT = 0.05  # Of true surface that the scan has, against surface that it lacks.
COVERED_POINTS = 4096
COVERING_SHARE = 0.55  # Of the loss. A stray point can be dropped later, but a gap stays.
LACKING_PREFERRED = 0.012  # A point lands on what the scan lacks unless that is this much further.


class Workings(NamedTuple):
    """The stages of a completion, in the scan's `frame`.

    `draws` (B, 1 + D, N, 3) holds the default coarse cloud and its alternatives. Where `sampled` (B,), the
    later stages were given the first alternative.
    """

    frame: Frame
    scan: Surface
    draws: Tensor
    sampled: Tensor
    fine: Tensor
    landed: Landed


def surface_loss(workings: Workings, target: Tensor) -> Tensor:
    """The (B,) loss for a (B, M, 3) `target` in the caller's frame."""
    frame, scan, draws, sampled, fine, landed = workings
    target = frame.enter(target.to(fine.dtype))
    low, high = bounds(target)
    size = (high - low).amax(dim=2)
    lacking = ops.nearest(target, scan.points)[0] > typical_reach(scan)
    stride = max(1, target.shape[1] // COVERED_POINTS)
    covered, weights = target[:, ::stride], torch.where(lacking[:, ::stride], 1, SEEN_WEIGHT)

    coarse = _soft_chamfer(draws, covered, covered[:, ::4], weights[:, ::4], size, COARSE_SCALE)
    # The fine stage must not learn to undo an alternative, which is there to differ from the default.
    finer = _soft_chamfer(fine[:, None], target, covered, weights, size, FINE_SCALE)[:, 0] * ~sampled
    scan_low, scan_high = bounds(scan.points)
    misses = (landed.margins - torch.cat([scan_low - low, high - scan_high], dim=1)).abs().flatten(1)
    box = _soft(misses / size, LANDED_SCALE).mean(dim=1) * ~sampled
    placing, judging = _landing_losses(landed, target, lacking, size)
    return 0.4 * coarse[:, 0] + 0.3 * coarse[:, 1:].amin(dim=1) + finer + 0.3 * box + placing + 0.01 * judging


def _soft(distances: Tensor, scale: float) -> Tensor:
    return scale * (distances / scale).log1p()


def _soft_chamfer(
    clouds: Tensor, target: Tensor, covered: Tensor, weights: Tensor, size: Tensor, scale: float
) -> Tensor:
    """(B, D) for (B, D, N, 3) clouds: how far they are from `target`, and weighted `covered` from them."""
    batch, count = clouds.shape[:2]
    strays = ops.nearest(clouds.flatten(1, 2), target)[0].view(batch, count, -1)
    gaps = ops.nearest(covered.repeat_interleave(count, dim=0), clouds.flatten(0, 1))[0].view(
        batch, count, -1
    )
    shares = (weights / weights.sum(dim=1, keepdim=True))[:, None]
    strays, gaps = _soft(strays / size[..., None], scale), _soft(gaps / size[..., None], scale)
    return strays.mean(dim=2).lerp((gaps * shares).sum(dim=2), COVERING_SHARE)


def _landing_losses(landed: Landed, target: Tensor, lacking: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """How far points landed from the surface nearest their start, and their logits' cross-entropy; (B,)."""
    with torch.no_grad():
        # Aiming from the start keeps the points spread. From the end, all would gather on the scan.
        choices = [
            neighbour_offsets(landed.start, points, 5)
            for points in (target, target + 8 * ~lacking[..., None])
        ]
        to_any, to_lacking = (offsets[:, :, :1].norm(dim=1, keepdim=True) for offsets in choices)
        offsets = choices[1].where(to_lacking < to_any + LACKING_PREFERRED, choices[0])
        to_centroid, normals = fit_planes(offsets)
        errors = ops.nearest(landed.points, target)[0] / size
        right = torch.stack([errors < tolerance for tolerance in TOLERANCES], dim=2)
    miss = ((landed.points - landed.start).mT - (to_centroid + offsets[:, :, 0]) / 2) / size[..., None]
    squared = (miss * normals).sum(dim=1).square() + 0.2 * miss.square().sum(dim=1)
    judging = functional.binary_cross_entropy_with_logits(
        landed.logits, right.to(miss.dtype), reduction="none"
    )
    return _soft(squared.add(1e-8).sqrt(), LANDED_SCALE).mean(dim=1), judging.mean(dim=(1, 2))
