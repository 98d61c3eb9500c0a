"""Lands points on the surface that a scan lacks, and says how likely each is to be right.

A network over the object's box reads the scan and the fine cloud. It says which cells hold missing surface,
and which are solid. Points start in the first kind, and on the boundary of the second, which closes a shape
whose far side could be anywhere. Each point then reads what is near it and nothing of the others, so a few
train for any number:

    x0 = x + offset + sum_j gates_j v_j         v_j: to the scan and its mirror images

Everything is in the scan's frame, where the scan's longest side is 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner.geometry.frame import bounds
from sumi_refiner.geometry.grid import Grid, interpolated
from sumi_refiner.geometry.mirrors import VIEWS, mirror, nearest_planes
from sumi_refiner.geometry.starts import START_FEATURES, starts
from sumi_refiner.geometry.surface import Planes, Surface
from sumi_refiner.nn.attention import GatedFeedForward, Linear, mlp, zero_linear
from sumi_refiner.nn.local import PLANE_FEATURES, describe_planes
from sumi_refiner.nn.volume import SIDE, WIDTHS, doubled, halved, volume_network
from sumi_refiner.ops.fusion import fused

WIDTH, VOLUME_WIDTH = 64, 48
UNIT = 0.025
# Within these shares of the object's size a point is right, and is not far off.
TOLERANCES = 0.02, 0.05
LOGIT_GAIN = 3


class Guess(NamedTuple):
    """The fine cloud's `points` (B, M, 3) and `features` (B, M, C), and LSTNet's (B, K, width)."""

    points: Tensor
    features: Tensor
    keypoint_features: Tensor


class Volume(NamedTuple):
    """For each cell of `grid`, `logits` (B, S, S, S, 2) of holding missing surface and of being solid.

    `margins` (B, 2, 3) say how far the object reaches below and above the scan's box.
    """

    grid: Grid
    logits: Tensor
    margins: Tensor


class Landed(NamedTuple):
    """`points` (B, Q, 3), their `logits` (B, Q, 2) of being within each of `TOLERANCES`, and their `start`.

    Those that are `closing` (B, Q) started on the solid's boundary.
    """

    points: Tensor
    logits: Tensor
    start: Tensor
    closing: Tensor
    volume: Volume


class SurfaceHead(nn.Module):
    def __init__(self, fine_width: int, keypoint_width: int) -> None:
        super().__init__()
        self.margins = nn.Sequential(Linear(keypoint_width + 18, 128), nn.GELU(), zero_linear(128, 12))
        self.whole = mlp(keypoint_width + 9, 128, WIDTHS[0])
        self.read_fine = mlp(fine_width + 4, WIDTH, WIDTHS[0])
        self.read_scan = Linear(8 * 4, WIDTHS[0])
        self.places = nn.Parameter(torch.zeros(3, SIDE, WIDTHS[0]).flatten())
        self.volume = volume_network(VOLUME_WIDTH)
        self.cells = Linear(VOLUME_WIDTH, 8 * 2)
        self.read_start = Linear(VOLUME_WIDTH + VIEWS * PLANE_FEATURES + START_FEATURES + 3, WIDTH)
        self.layers = nn.Sequential(GatedFeedForward(WIDTH), GatedFeedForward(WIDTH), nn.LayerNorm(WIDTH))
        self.head = zero_linear(WIDTH, len(TOLERANCES) + 3 + 2 * VIEWS)

    def forward(self, guess: Guess, scan: Tensor, surface: Surface, count: int, swelling: Tensor) -> Landed:
        """Land `count` points for the (B, N, 3) measured points, which `surface` describes.

        `swelling` (B,) is added to the logits of being solid, which moves the boundary where it is in doubt.
        """
        fine, summary = guess.points.detach(), guess.keypoint_features.mean(dim=1)
        margins, centre, cell, box = self._box(fine, *bounds(scan), summary)
        grid, wide = (
            Grid(centre.detach(), cell.detach(), 2 * SIDE),
            Grid(centre.detach(), 2 * cell.detach(), SIDE),
        )

        measured = grid.sums(*grid.locate(scan))
        measured = measured / (measured[..., :1] + 0.25)
        cells, within = wide.locate(fine)
        proposed = self.read_fine(torch.cat([guess.features, 2 * within.to(guess.features.dtype)], dim=2))
        whole = self.whole(torch.cat([summary, box.detach()], dim=1))
        x, y, z = 4 * self.places.view(3, SIDE, -1)
        features = self.volume(
            self.read_scan(3 * halved(measured))
            + wide.sums(cells, proposed * within[..., :1])
            + (whole[:, None, None, None] + x[:, None, None] + y[:, None] + z)
        )
        logits = LOGIT_GAIN * doubled(self.cells(features)).to(fine.dtype)

        with torch.no_grad():
            start, places, closing, known = starts(grid, logits, swelling, measured[..., 0], count)
            axes = torch.eye(3, dtype=fine.dtype, device=fine.device).expand(len(fine), 3, 3)
            seen, pulls = _described(*nearest_planes(start, mirror(surface, axes, grid.centre)))
        around = [
            interpolated(features, places / 2),
            seen.mT,
            known,
            box.detach()[:, None, 6:].expand_as(start),
        ]
        output = self.head(self.layers(self.read_start(torch.cat(around, dim=2)))).to(start.dtype)
        return Landed(
            *_landed(output, start, grid.cell, pulls), start, closing, Volume(grid, logits, margins)
        )

    def _box(self, fine: Tensor, low: Tensor, high: Tensor, summary: Tensor) -> tuple[Tensor, ...]:
        """`_fitted` to the fine cloud's own margins, corrected, since a few of its points always stray."""
        outermost = _beyond(fine, low, high).topk(min(24, fine.shape[1]), dim=2)[0]
        beyond = torch.stack([outermost[..., rank] for rank in (0, outermost.shape[2] // 3, -1)], dim=2)
        inputs = torch.cat([summary, (beyond.flatten(1) / 0.05).asinh().to(summary.dtype)], dim=1)
        return _fitted(beyond, self.margins(inputs).to(fine.dtype), low, high)


@fused("bn., bn., b.., b..n -> bn., bn.")
def _landed(output: Tensor, start: Tensor, cell: Tensor, pulls: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, Q, 3) points and (B, Q, 2) logits that the head's `output` (B, Q, C) stands for."""
    logits, offset, gates = output.mT.contiguous().split([2, 3, pulls.shape[1]], dim=1)
    move = cell.mT * offset + UNIT * (gates[:, :, None] * pulls).sum(dim=1)
    return start + move.mT, LOGIT_GAIN * logits.mT


@fused("bn., b.., b.. -> b.n")
def _beyond(fine: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return torch.cat([low - fine, fine - high], dim=2).mT


@fused("b.., b., b.., b.. -> b.., b.., b.., b.")
def _fitted(beyond: Tensor, output: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
    """The margins (B, 2, 3), the centre and cell of a grid with room around them, and (B, 9) features."""
    share, shift = output.chunk(2, dim=1)
    margins = (beyond[..., 1] * (0.8 + share) + 0.03 * shift).unflatten(1, (2, 3))
    reach = margins.detach().clamp(min=0)
    low, high = low - reach[:, :1], high + reach[:, 1:]
    cell = ((1.1 * (high - low)).square() + 0.06).sqrt() / (2 * SIDE)
    return margins, (low + high) / 2, cell, torch.cat([10 * reach, (cell / UNIT).log()], dim=1).flatten(1)


@fused("b..n, b..n, b..n -> b.n, b..n")
def _described(to_point: Tensor, to_centroid: Tensor, normals: Tensor) -> tuple[Tensor, Tensor]:
    return describe_planes(Planes(to_point / UNIT, to_centroid / UNIT, normals))
