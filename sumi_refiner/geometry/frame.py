"""Frames found from the points alone, so that a network need not learn every pose of a shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.surface import Surface, transform
from sumi_refiner.ops.fusion import (
    average,
    fused,
    greatest,
    row_count,
    row_numbers,
    row_of_greatest,
    total,
    within,
)

HEADINGS = 180
HARMONICS = 8
FOOTPRINT_WEIGHT = 0.15
# A scan is levelled only if that lines up this much more of its area with the axes.
LEVELLING_GAIN = 0.25


class Frame(NamedTuple):
    """A `centre` (B, 1, 3), a unit of length `scale` (B, 1, 1), and optional `axes` (B, 3, 3) in columns."""

    centre: Tensor
    scale: Tensor
    axes: Tensor | None = None

    def enter(self, points: Tensor) -> Tensor:
        """Express (B, N, 3) points in this frame."""
        return _entered(points, *self)

    def leave(self, points: Tensor) -> Tensor:
        """Undo `enter`."""
        return _left(points, *self)

    def enter_surface(self, surface: Surface) -> Surface:
        """Express a surface in this frame."""
        points, centroids, normals, lengths = surface
        normals = normals if self.axes is None else transform(normals, self.axes)
        return Surface(self.enter(points), self.enter(centroids), normals, lengths)


@fused("bn., b.., b.., b.. -> bn.")
def _entered(points: Tensor, centre: Tensor, scale: Tensor, axes: Tensor | None) -> Tensor:
    points = (points - centre) / scale
    return points if axes is None else transform(points, axes)


@fused("bn., b.., b.., b.. -> bn.")
def _left(points: Tensor, centre: Tensor, scale: Tensor, axes: Tensor | None) -> Tensor:
    return (points if axes is None else transform(points, axes.mT)) * scale + centre


@fused("bn. -> b.., b..")
def bounds(points: Tensor) -> tuple[Tensor, Tensor]:
    """The low and high corners, each (B, 1, 3), of the boxes around (B, N, 3) points."""
    by_axis = points.mT.contiguous()
    return -greatest(-by_axis, 2).mT, greatest(by_axis, 2).mT


def spread_frame(points: Tensor, radius: float) -> Frame:
    """The frame in which (B, N, 3) points have zero mean and the given root-mean-square radius."""
    centre, spread = _centre_and_spread(points.detach())
    return Frame(centre, spread / radius)


@fused("bn. -> b.., b..")
def _centre_and_spread(points: Tensor) -> tuple[Tensor, Tensor]:
    centre = average(points, 1)
    return centre, _nonzero(average((points - centre).square().sum(dim=2, keepdim=True), 1).sqrt())


@torch.no_grad()
def scan_frame(surface: Surface) -> Frame:
    """The frame in which a scan is level, square to the axes, seen from +x and +z, and longer in x than z.

    Its bounding box is then centred on the origin, with a longest side of 1.
    """
    points, lengths = surface.points, surface.lengths
    normals, candidates = surface.normals[:, :256], surface.normals[:, :96]
    support = _support(candidates, normals, lengths)
    axes = _levelled(normals, lengths, candidates, support, heading_axes(surface))
    return Frame(*_boxed(points, points[:, :1], lengths, axes))


@fused("bn., b.., b, b.. -> b.., b.., b..")
def _boxed(points: Tensor, origin: Tensor, lengths: Tensor, axes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    points = transform(points - origin, axes)
    low, high = bounds(points)
    middle, size = (low + high) / 2, high - low

    # The seen side of an object holds more of the scan's points than the far side.
    lean = _mean(points - middle, lengths)[:, None]
    horizontal = torch.arange(3, device=points.device) != 1
    facing = torch.where((lean < 0) & horizontal, -axes, axes)
    facing = torch.where(size[..., 2:] > size[..., :1], facing.flip(dims=(2,)), facing)
    return origin + transform(middle, axes.mT), _nonzero(size.amax(dim=2, keepdim=True)), facing


@torch.no_grad()
def heading_axes(surface: Surface) -> Tensor:
    """The (B, 3, 3) axes, within 45 degrees of the given ones about y, that the scan is most square to."""
    points, _, normals, lengths = surface
    harmonics = _wall_harmonics(normals, lengths)[:, None].expand(-1, HEADINGS, -1)
    return _best_heading(_squareness(harmonics, points[:, :256], points[:, :1]))


@fused("bn., b -> b.")
def _wall_harmonics(normals: Tensor, lengths: Tensor) -> Tensor:
    """(B, 2 HARMONICS), a smooth histogram: walls vote for their direction modulo a quarter turn."""
    x, _, z = normals.split(1, dim=2)
    level = x.square() + z.square()
    cos, sin = (x.square() - z.square()) / (level + 1e-30), 2 * x * z / (level + 1e-30)  # Of twice the angle.
    cos, sin = cos.square() - sin.square(), 2 * cos * sin
    while cos.shape[2] < HARMONICS:  # Adding the highest multiple so far to each gives as many more.
        top_cos, top_sin = cos[..., -1:], sin[..., -1:]
        more = cos * top_cos - sin * top_sin, sin * top_cos + cos * top_sin
        cos, sin = torch.cat([cos, more[0]], dim=2), torch.cat([sin, more[1]], dim=2)
    return _mean(torch.cat([cos, sin], dim=2) * level.square(), lengths)


@fused("bs., bn., b.. -> bs")
def _squareness(harmonics: Tensor, points: Tensor, origin: Tensor) -> Tensor:
    """(B, HEADINGS), how square the scan is to each. Its `harmonics` are repeated for each."""
    angles = _angles(row_numbers(harmonics, 1, "s"), points)[:, None]
    turns = 4 * torch.arange(1, HARMONICS + 1, device=points.device) * angles
    votes = (harmonics * torch.cat([turns.cos(), turns.sin()], dim=1)).sum(dim=2) / HARMONICS

    # Shapes with few walls, such as aircraft and animals, still have a tightest footprint.
    x, _, z = (points - origin).mT.contiguous().split(1, dim=1)
    cos, sin = angles.cos(), angles.sin()
    reach = torch.stack([x * cos + z * sin, z * cos - x * sin], dim=2)
    log_area = (greatest(reach, 3) + greatest(-reach, 3) + 1e-30).log().sum(dim=(2, 3))
    return votes - FOOTPRINT_WEIGHT * log_area


@fused("bn -> b..")
def _best_heading(squareness: Tensor) -> Tensor:
    angle = _angles(row_of_greatest(squareness, 1), squareness)
    cos, sin, zero, one = angle.cos(), angle.sin(), torch.zeros_like(angle), torch.ones_like(angle)
    return torch.cat([cos, zero, -sin, zero, one, zero, sin, zero, cos], dim=1).unflatten(1, (3, 3))


def _angles(headings: Tensor, like: Tensor) -> Tensor:
    return (headings - HEADINGS // 2).to(like.dtype) * (math.pi / 2 / HEADINGS)


def _agreement(normals: Tensor, lengths: Tensor, directions: Tensor) -> Tensor:
    """(B, N, D): near 1 for the (B, N, 3) normals within about 10 degrees of each of (B, 3, D) directions."""
    weights = normals.square().sum(dim=2) * within(normals, lengths)
    cosines = transform(functional.normalize(normals, dim=2), directions)
    return torch.exp(30 * (cosines.square() - 1)) * weights[..., None]


@fused("bs., bn., b -> bs")
def _support(candidates: Tensor, normals: Tensor, lengths: Tensor) -> Tensor:
    return total(_agreement(normals, lengths, functional.normalize(candidates, dim=2).mT), 1)[:, 0]


@fused("bn., b, bm., bm, b.. -> b..")
def _levelled(
    normals: Tensor, lengths: Tensor, candidates: Tensor, support: Tensor, upright: Tensor
) -> Tensor:
    """The axes of the scan's two largest perpendicular faces where they clearly fit better than `upright`."""
    units, count = functional.normalize(normals, dim=2), total(within(normals, lengths), 1)[:, 0]
    # The last candidate is repeated, so that there is one for each normal.
    rows = row_numbers(normals, 1).clamp(max=row_count(support, 1) - 1).expand(len(normals), -1)
    candidates, support = functional.normalize(candidates, dim=2), support.gather(1, rows)

    def sharpened(direction: Tensor) -> Tensor:
        pull = _agreement(normals, lengths, direction.mT) * transform(units, direction.mT)
        return functional.normalize(total(pull * units, 1), dim=2)

    first = sharpened(sharpened(ops.gather_rows(candidates, row_of_greatest(support, 1))))
    across = transform(ops.gather_rows(candidates, rows), first.mT)[..., 0].abs() < 0.2
    second = sharpened(ops.gather_rows(candidates, row_of_greatest(support * across, 1)))
    third = functional.normalize(torch.linalg.cross(first, second), dim=2)
    faces = torch.cat([first, torch.linalg.cross(third, first), third], dim=1)

    # The face normal nearest to y becomes up.
    order = faces[..., 1].abs().argmax(dim=1, keepdim=True) + torch.arange(2, 5, device=faces.device)
    tilted = ops.gather_rows(faces, order % 3).mT
    tilted = tilted * tilted[:, 1:2, 1:2].sign()

    gains = _agreement(normals, lengths, tilted) - _agreement(normals, lengths, upright)
    gain = total(gains.sum(dim=2), 1)[:, 0] / count
    two_faces = greatest(support * across, 1)[:, 0] > 0.05 * count
    return torch.where(((gain > LEVELLING_GAIN) & two_faces)[:, None, None], tilted, upright)


def _mean(values: Tensor, lengths: Tensor) -> Tensor:
    """The (B, C) mean over the first `lengths` rows of (B, M, C)."""
    return total(values * within(values, lengths)[..., None], 1)[:, 0] / lengths[:, None]


def _nonzero(size: Tensor) -> Tensor:
    return torch.where(size == 0, 1, size)
