"""What a `SUMICompletion` with a surface head learns by.

The coarse and fine clouds learn by the Chamfer distance, which pays for a haze wherever the shape is in
doubt. That tells the head where to look. Its own points' errors count by their logarithm, so a point gains
most by being exactly right in the likeliest place.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.frame import Frame, bounds
from sumi_refiner.geometry.grid import dilated
from sumi_refiner.geometry.patches import spacing_and_reach
from sumi_refiner.geometry.surface import fit_planes, neighbour_offsets
from sumi_refiner.nn.surface_head import TOLERANCES, Landed, Volume

# Errors well below these count in full, for the object's box and for landed points.
BOX_SCALE, LANDED_SCALE = 0.05, 0.01
SEEN_WEIGHT = 0.05  # Of true surface that the scan has, against surface that it lacks.
COVERED_POINTS = 4096
COVERING_SHARE = 0.55  # Of the Chamfer distance. A stray point can be dropped later, but a gap stays.
LACKING_PREFERRED = 0.012  # A point lands on what the scan lacks unless that is this much further.


class Workings(NamedTuple):
    """The stages of a completion, in the `frame` of the `scan` (B, N, 3), whose first `scan_lengths` count.

    `draws` (B, 1 + D, N, 3) holds the default coarse cloud and, in training or for a sample, its
    alternatives. Where `sampled` (B,), the later stages were given the first alternative.
    """

    frame: Frame
    scan: Tensor
    scan_lengths: Tensor
    draws: Tensor
    sampled: Tensor | None
    fine: Tensor
    landed: Landed


def surface_loss(workings: Workings, target: Tensor) -> Tensor:
    """The (B,) loss for a (B, M, 3) `target` in the caller's frame."""
    frame, scan, scan_lengths, _, _, fine, landed = workings
    target = frame.enter(target.to(fine.dtype))
    low, high = bounds(target)
    size = (high - low).amax(dim=2)
    reach = spacing_and_reach(scan, scan_lengths)[1].clamp(0.011, 0.035)
    lacking = ops.nearest(target, scan)[0] > reach

    scan_low, scan_high = bounds(scan)
    misses = landed.volume.margins - torch.cat([scan_low - low, high - scan_high], dim=1)
    box = _soft(misses.abs().flatten(1) / size, BOX_SCALE).mean(dim=1)
    placing, judging = _landing_losses(landed, target, lacking, size)
    loss = 0.3 * box + placing + 0.006 * judging + 0.01 * _cell_loss(landed.volume, target, lacking)
    # When the head trains alone, nothing learns from these searches.
    frozen = torch.is_grad_enabled() and not fine.requires_grad
    return loss if frozen else loss + _cloud_loss(workings, target, lacking, size)


def _soft(distances: Tensor, scale: float) -> Tensor:
    return scale * (distances / scale).log1p()


def _cloud_loss(workings: Workings, target: Tensor, lacking: Tensor, size: Tensor) -> Tensor:
    """(B,) for the coarse cloud, the best of its alternatives, and the fine cloud."""
    stride = max(1, target.shape[1] // COVERED_POINTS)
    covered, weights = target[:, ::stride], torch.where(lacking[:, ::stride], 1, SEEN_WEIGHT)
    coarse = _chamfer(workings.draws, covered, covered[:, ::4], weights[:, ::4]) / size
    fine = (_chamfer(workings.fine[:, None], target, covered, weights) / size)[:, 0]
    if workings.sampled is None:
        return 0.7 * coarse[:, 0] + fine
    # The fine stage must not learn to undo an alternative, which is there to differ from the default.
    return 0.4 * coarse[:, 0] + 0.3 * coarse[:, 1:].amin(dim=1) + fine * ~workings.sampled


def _chamfer(clouds: Tensor, target: Tensor, covered: Tensor, weights: Tensor) -> Tensor:
    """(B, D) for (B, D, N, 3) clouds: how far they are from `target`, and weighted `covered` from them."""
    batch, count = clouds.shape[:2]
    strays = ops.nearest(clouds.flatten(1, 2), target)[0].view(batch, count, -1)
    gaps = ops.nearest(covered.repeat_interleave(count, dim=0), clouds.flatten(0, 1))[0]
    shares = (weights / weights.sum(dim=1, keepdim=True))[:, None]
    return strays.mean(dim=2).lerp((gaps.view(batch, count, -1) * shares).sum(dim=2), COVERING_SHARE)


def _cell_loss(volume: Volume, target: Tensor, lacking: Tensor) -> Tensor:
    """(B,), the cross-entropy of the cells' logits."""
    with torch.no_grad():
        cells, within = volume.grid.locate(target)
        counts = volume.grid.sums(cells, torch.stack([within[..., 0], within[..., 0] * lacking], dim=2))
        # The surface around what is lacking counts too, so that points land up to the scan's rim.
        missing = (counts[..., 0] > 0) & (dilated(counts[..., 1]) > 0)
        truth = torch.stack([missing, volume.grid.solid(target)], dim=4).to(volume.logits.dtype)
    errors = functional.binary_cross_entropy_with_logits(volume.logits, truth, reduction="none")
    # A few small holes are to count for nearly as much as a whole far side.
    usual = 50 * (missing.sum(dim=(1, 2, 3)) + 300).sqrt()
    return errors[..., 0].sum(dim=(1, 2, 3)) / usual + errors[..., 1].sum(dim=(1, 2, 3)) / 12_000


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
