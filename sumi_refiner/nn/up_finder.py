"""Which way is up in a scan at any rotation: geometry proposes axes, and a small network judges them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.frame import spread_frame
from sumi_refiner.geometry.square_axes import AXIAL_FEATURES, Sample, candidate_axes, seen_along
from sumi_refiner.geometry.surface import Surface
from sumi_refiner.nn.attention import Linear, mlp, zero_linear

WIDTH = 64
PROPOSING_POINTS, JUDGED_POINTS = 384, 128
FINALISTS = 4
# How much likelier than any other direction it is that each of a file's axes, or its opposite, points up.
AXIS_ODDS = {"x": (1.5, 1.5), "y": (30.0, 4.5), "z": (12.0, 1.5)}
STEADY = math.cos(math.radians(4))  # A file's axis counts only if the network would tilt it less than this.
CAMERA_ODDS = 5.0


class Judgement(NamedTuple):
    """For D axes: `logits` (B, D, 3) that each points up, points down and is square to the object at all.

    `corrected` (B, D, 3) is the nearest direction that is.
    """

    logits: Tensor
    corrected: Tensor


class UpFinder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read = nn.Sequential(Linear(AXIAL_FEATURES, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.context = mlp(2 * WIDTH, 2 * WIDTH, WIDTH)
        self.reread = nn.Linear(WIDTH, WIDTH)
        self.verdict = nn.Sequential(nn.LayerNorm(4 * WIDTH), mlp(4 * WIDTH, 2 * WIDTH, 3))
        self.gates = zero_linear(WIDTH, 4)

    @torch.no_grad()
    def forward(self, surface: Surface) -> Tensor:
        """The (B, 3) unit vector that points up in each scan."""
        sample = sample_of(surface)
        logits, axes = self.judge(sample, candidate_axes(sample))
        axes = ops.gather_rows(axes, _merit(logits).amax(dim=2).topk(FINALISTS, dim=1)[1])
        own_axes = torch.eye(3, dtype=axes.dtype, device=axes.device).expand(len(axes), 3, 3)
        axes = torch.cat([own_axes, self.judge(sample, axes).corrected], dim=1)
        logits, corrected = self.judge(sample, axes)
        steady = (corrected * axes).sum(dim=2, keepdim=True)[:, :3] > STEADY
        of_own = logits[:, :3, :2].sigmoid() * steady * axes.new_tensor(list(AXIS_ODDS.values()))
        directions = torch.stack([axes, -axes], dim=2)
        # A camera that looks down without rolling has y down and z ahead, or both the other way.
        x, y, z = directions[:, 3:].unbind(dim=3)
        of_camera = torch.where((x.abs() < 0.22) & (y * (z + 0.15 * y) > 0) & (y.abs() > 0.4), CAMERA_ODDS, 1)
        merit = torch.cat([of_own, _merit(logits[:, 3:]) * of_camera], dim=1)
        best = merit.flatten(1).argmax(dim=1, keepdim=True)
        return ops.gather_rows(directions.flatten(1, 2), best)[:, 0]

    def judge(self, sample: Sample, axes: Tensor) -> Judgement:
        """Judge (B, D, 3) unit vectors."""
        sample = sample.first(JUDGED_POINTS)
        first = self.read(seen_along(sample, axes))
        pooled = _pooled(first)
        second = self.reread((first + self.context(pooled)[:, :, None]).relu())
        logits = self.verdict(torch.cat([pooled, _pooled(second)], dim=2))

        # A tilt is a sum of the scan's own vectors, so it turns with the scan.
        points, normals, _ = sample
        height, rise = axes @ points.mT, axes @ normals.mT
        gates = self.gates(second.relu()).to(axes.dtype).unbind(dim=3)
        outwards = (points * normals).sum(dim=2)[:, None]
        tilt = (gates[0] + gates[1] * height) @ points + (3 * gates[2] * rise + gates[3] * outwards) @ normals
        tilt = (tilt - (tilt * axes).sum(dim=2, keepdim=True) * axes) / points.shape[1]
        return Judgement(logits, functional.normalize(axes + tilt, dim=2))


def sample_of(surface: Surface) -> Sample:
    rows = torch.arange(PROPOSING_POINTS, device=surface.lengths.device) % surface.lengths[:, None]
    points, normals = ops.gather_rows(surface.points, rows), ops.gather_rows(surface.normals, rows)
    return Sample(
        spread_frame(points, 1).enter(points),
        functional.normalize(normals, dim=2),
        normals.square().sum(dim=2),
    )


def _pooled(features: Tensor) -> Tensor:
    return torch.cat([features.mean(dim=2), features.amax(dim=2)], dim=2)


def _merit(logits: Tensor) -> Tensor:
    """(B, D, 2) for each axis and its opposite. A square axis that is not up still completes fairly well."""
    chances = logits.float().sigmoid()
    return chances[..., :2] + 0.3 * chances[..., 2:]
