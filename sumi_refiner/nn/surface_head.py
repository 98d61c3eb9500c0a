"""Lands noisy points on the surface that a scan lacks, and says how likely each is to be right.

The noisy points are drawn around the fine cloud, the scan and the scan's mirror images, where the scan has
no points. Each reads what is near it and nothing else of the others, so a few train for any number:

    x0 = x + offset + sum_j gates_j v_j         v_j: to the fine cloud, the scan, its images and the box

Everything is in the scan's frame, where the scan's longest side is 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.diffusion import Sampler
from sumi_refiner.geometry.frame import bounds
from sumi_refiner.geometry.mirrors import VIEWS, Mirrored, mirror, nearest_planes
from sumi_refiner.geometry.patches import spacing_and_reach
from sumi_refiner.geometry.surface import Planes, Surface, fit_planes, offsets_to, shrinkage
from sumi_refiner.nn.attention import GatedFeedForward, Linear, mlp, zero_linear
from sumi_refiner.nn.local import PLANE_FEATURES, describe_planes
from sumi_refiner.ops.fusion import fused

WIDTH = 64
UNIT = 0.025
NEIGHBOURS = 8
FIT_POINTS = 256
# Within these shares of the object's size a point is right, and is not far off.
TOLERANCES = 0.02, 0.05
# The noise around a fine point, a mirrored point and a measured one.
FINE_NOISE, IMAGE_NOISE, SCAN_NOISE = 0.013, 0.004, 0.018
FINE_SHARES = 6  # The fine cloud proposes this many points for each that the scan or an image does.
LOGIT_GAIN = 3
CELL = 0.02


class Guess(NamedTuple):
    """What the earlier stages believe.

    Attributes:
        points: (B, M, 3), the fine cloud, with its `features` (B, M, C).
        doubt: (B, M, 2), how far the alternatives of a point's parent spread, and how far it was moved.
        keypoint_features: (B, K, width), LSTNet's.
    """

    points: Tensor
    features: Tensor
    doubt: Tensor
    keypoint_features: Tensor


class Landed(NamedTuple):
    """`points` (B, Q, 3), their `logits` (B, Q, 2) of being within each of `TOLERANCES`, and their `start`.

    `margins` (B, 2, 3) say how far the object reaches below and above the scan's box.
    """

    points: Tensor
    logits: Tensor
    start: Tensor
    margins: Tensor


class SurfaceHead(nn.Module):
    def __init__(self, fine_width: int, keypoint_width: int) -> None:
        super().__init__()
        self.margins = nn.Sequential(Linear(keypoint_width + 18, 128), nn.GELU(), zero_linear(128, 12))
        self.whole = mlp(keypoint_width + 9 + 3 * (VIEWS - 1), 128, WIDTH)
        self.fine = Linear(fine_width + 2, WIDTH)
        self.read = Linear((VIEWS + 1) * PLANE_FEATURES + VIEWS + 1 + 2 + 12, WIDTH)
        self.layers = nn.Sequential(GatedFeedForward(WIDTH), GatedFeedForward(WIDTH), nn.LayerNorm(WIDTH))
        self.head = zero_linear(WIDTH, len(TOLERANCES) + 3 + 3 + 2 * (VIEWS + 1))

    def forward(self, guess: Guess, scan: Surface, count: int, sampler: Sampler) -> Landed:
        """Land `count` points. `scan` has the measured points in any order, and as many as can be had."""
        fine, summary = guess.points.detach(), guess.keypoint_features.mean(dim=1)
        low, high = bounds(scan.points)
        margins = self._margins(fine, low, high, summary)
        reach = margins.detach().clamp(min=0)
        low, high = low - reach[:, :1], high + reach[:, 1:]
        axes = torch.eye(3, dtype=fine.dtype, device=fine.device).expand(len(fine), 3, 3)
        mirrored = mirror(scan, axes, (low + high) / 2)

        with torch.no_grad():
            start, source = _noisy_points(fine, mirrored, count, sampler)
            nearest = ops.knn_indices(start, fine, min(NEIGHBOURS, fine.shape[1]))
            offsets = offsets_to(start, fine, nearest) / UNIT
            distances = offsets.square().sum(dim=1).add(1e-2).sqrt()
            to_point, to_centroid, normals = nearest_planes(start, mirrored)
            planes = zip(
                (to_point / UNIT, to_centroid / UNIT, normals),
                (offsets[:, :, 0], *fit_planes(offsets)),
                strict=True,
            )
            seen, pulls = describe_planes(Planes(*(torch.cat([a, b[:, None]], dim=1) for a, b in planes)))
            in_box, to_faces = _describe_box(start, low, high)
            sources = source[:, None] == torch.arange(VIEWS + 1, device=source.device)[:, None]
            seen = torch.cat([seen, sources, distances[:, :1].log(), distances[:, -1:].log(), in_box], dim=1)
            whole = torch.cat([10 * reach.flatten(1), (high - low)[:, 0], _mirror_fits(fine, mirrored)], 1)

        doubt = (guess.doubt.detach() / UNIT + 0.1).log()
        features = self.fine(torch.cat([guess.features, doubt.to(guess.features.dtype)], dim=2))
        shares = (-2 * distances[:, :3].mT).softmax(dim=2).to(features.dtype)
        features = (ops.gather_rows(features, nearest[..., :3]) * shares[..., None]).sum(dim=2)
        features = features + self.whole(torch.cat([summary, whole.to(summary.dtype)], dim=1))[:, None]
        output = self.head(self.layers(features + self.read(seen.mT))).to(start.dtype)
        return Landed(*_landed(output, start, to_faces, pulls), start, margins)

    def _margins(self, fine: Tensor, low: Tensor, high: Tensor, summary: Tensor) -> Tensor:
        """(B, 2, 3): the fine cloud's own margins, corrected, since a few of its points always stray."""
        outermost = torch.cat([low - fine, fine - high], dim=2).mT.topk(min(24, fine.shape[1]), dim=2)[0]
        beyond = torch.stack([outermost[..., rank] for rank in (0, outermost.shape[2] // 3, -1)], dim=2)
        inputs = torch.cat([summary, (beyond.flatten(1) / 0.05).asinh().to(summary.dtype)], dim=1)
        share, shift = self.margins(inputs).to(fine.dtype).chunk(2, dim=1)
        return (beyond[..., 1] * (0.8 + share) + 0.03 * shift).unflatten(1, (2, 3))


@fused("bn., bn., b.n, b..n -> bn., bn.")
def _landed(output: Tensor, start: Tensor, to_faces: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, Q, 3) points and (B, Q, 2) logits that the head's `output` (B, Q, C) stands for."""
    logits, offset, face_gates, gates = output.mT.contiguous().split([2, 3, 3, pulls.shape[1]], dim=1)
    move = 0.3 * offset + face_gates * to_faces + (gates[:, :, None] * pulls).sum(dim=1)
    return start + UNIT * move.mT, LOGIT_GAIN * logits.mT


def typical_reach(scan: Surface) -> Tensor:
    """(B, 1): how far from the nearest measured point a place must be for the scan to lack it."""
    return spacing_and_reach(scan.points, scan.lengths)[1].clamp(0.011, 0.035)


def _noisy_points(fine: Tensor, mirrored: Mirrored, count: int, sampler: Sampler) -> tuple[Tensor, Tensor]:
    """(B, count, 3) even points, mostly where the scan has none, and the (B, count) source of each.

    Source 0 is the scan, the next are its images, and the last is the fine cloud.
    """
    scan, each = mirrored.surface, -(-count // 4)
    rows = torch.arange(each, device=fine.device) % scan.lengths[:, None]
    images = mirrored.images[:, :, :3].gather(3, rows[:, None, None].expand(-1, VIEWS, 3, -1))
    source = (torch.arange((VIEWS + FINE_SHARES) * each, device=fine.device) // each).clamp(max=VIEWS)
    noise, lots = sampler.noise(2, fine[:, :1].expand(-1, len(source), -1))
    lots, reach = torch.special.ndtr(lots), typical_reach(scan)

    # Fine points are too far apart for noise alone, so each goes part of the way towards two neighbours.
    # Those that the scan lacks are used most, and more still where they are sparse.
    gaps, neighbours = ops.knn(fine, fine, min(7, fine.shape[1]))
    need = (ops.nearest(fine, scan.points)[0] / reach).clamp(0.3, 1) ** 2 * gaps[..., -1].clamp(0.02, 0.1)
    places = (torch.arange(FINE_SHARES * each, device=fine.device) + 0.5) / (FINE_SHARES * each)
    parents = torch.searchsorted(need.cumsum(dim=1), places * need.sum(dim=1, keepdim=True))
    parents, (_, one, other) = parents.clamp(max=fine.shape[1] - 1), lots[:, VIEWS * each :].unbind(dim=2)
    around = ops.gather_rows(fine, parents)
    for lot in (one, other):
        which = 1 + lot.clamp(max=0.999) * (neighbours.shape[2] - 1)
        neighbour = neighbours.flatten(1).gather(1, parents * neighbours.shape[2] + which.long())
        around = around + 0.45 * which.frac()[..., None] * (ops.gather_rows(fine, neighbour) - around)
    spread = torch.where(source == 0, SCAN_NOISE, torch.where(source < VIEWS, IMAGE_NOISE, FINE_NOISE))
    points = torch.cat([images.mT.flatten(1, 2), around], dim=1) + spread[:, None] * noise

    # Weighted sampling without replacement (Efraimidis and Spirakis, 2006), with one point of a cell first.
    keys = lots[..., 0].log() / (ops.nearest(points, scan.points)[0] / reach).clamp(0.1, 1) ** 4
    x, y, z = (points / CELL).floor().long().unbind(dim=2)
    cells = (x * 73856093 ^ y * 19349663 ^ z * 83492791) % (8 * len(source))
    best = keys.new_full((len(keys), 8 * len(source)), -torch.inf).scatter_reduce(1, cells, keys, "amax")
    chosen = (keys - 4 * (keys < best.gather(1, cells))).topk(count, dim=1, sorted=False)[1]
    return ops.gather_rows(points, chosen), source[chosen]


@fused("bn., b.., b.. -> b.n, b.n")
def _describe_box(points: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Features (B, 12, Q) of (B, Q, 3) points in the object's box, and the (B, 3, Q) ways to its faces."""
    above, below = ((high - points) / UNIT).mT.contiguous(), ((low - points) / UNIT).mT.contiguous()
    way = torch.where(above < -below, above, below)
    shrink = shrinkage(way.square())
    inside = torch.minimum(above, -below)
    across = (above + below) / (above - below + 1)
    return torch.cat([way * shrink, inside * shrink, 1 / (1 + 8 * way.square()), across], dim=1), way * shrink


def _mirror_fits(fine: Tensor, mirrored: Mirrored) -> Tensor:
    """(B, 3 * (VIEWS - 1)): how much of each image lies near the fine cloud, near the scan, and on it."""
    images = mirrored.images[:, 1:, :3, :FIT_POINTS].mT.flatten(1, 2)
    to_fine, to_scan = ops.nearest(images, fine)[0], ops.nearest(images, mirrored.surface.points)[0]
    nearness = torch.stack([to_fine / 0.03, to_scan / 0.03, to_scan / 0.01], dim=1).square()
    return 3 * functional.adaptive_avg_pool1d(1 / (1 + nearness), VIEWS - 1).flatten(1)
