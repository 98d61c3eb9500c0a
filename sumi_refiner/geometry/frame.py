"""Frames found from the points alone, so that a network need not learn every pose of a shape."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.surface import Surface, transform
from sumi_refiner.ops.clouds import real_rows

HEADINGS = 180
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
        return self._turn((points - self.centre) / self.scale)

    def leave(self, points: Tensor) -> Tensor:
        """Undo `enter`."""
        return (points if self.axes is None else transform(points, self.axes.mT)) * self.scale + self.centre

    def enter_surface(self, surface: Surface) -> Surface:
        """Express a surface in this frame."""
        points, centroids, normals, lengths = surface
        return Surface(self.enter(points), self.enter(centroids), self._turn(normals), lengths)

    def _turn(self, vectors: Tensor) -> Tensor:
        return vectors if self.axes is None else transform(vectors, self.axes)


def bounds(points: Tensor) -> tuple[Tensor, Tensor]:
    """The low and high corners, each (B, 1, 3), of the boxes around (B, N, 3) points."""
    by_axis = points.mT.contiguous()
    return by_axis.amin(dim=2)[:, None], by_axis.amax(dim=2)[:, None]


def spread_frame(points: Tensor, radius: float) -> Frame:
    """The frame in which (B, N, 3) points have zero mean and the given root-mean-square radius."""
    points = points.detach()
    centre = points.mean(dim=1, keepdim=True)
    spread = (3 * (points - centre).square().mean(dim=(1, 2), keepdim=True)).sqrt()
    return Frame(centre, _nonzero(spread) / radius)


@torch.no_grad()
def scan_frame(surface: Surface) -> Frame:
    """The frame in which a scan is level, square to the axes, seen from +x and +z, and longer in x than z.

    Its bounding box is then centred on the origin, with a longest side of 1.
    """
    origin = surface.points[:, :1]
    upright = heading_axes(surface)
    axes = _levelled(surface, upright)
    points = transform(surface.points - origin, axes)
    low, high = bounds(points)
    middle, size = (low + high) / 2, high - low

    # The seen side of an object holds more of the scan's points than the far side.
    lean = _mean(points - middle, surface.lengths)[:, None]
    horizontal = torch.arange(3, device=points.device) != 1
    facing = torch.where((lean < 0) & horizontal, -axes, axes)
    facing = torch.where(size[..., 2:] > size[..., :1], facing.flip(dims=(2,)), facing)
    return Frame(origin + transform(middle, axes.mT), _nonzero(size.amax(dim=2, keepdim=True)), facing)


@torch.no_grad()
def heading_axes(surface: Surface) -> Tensor:
    """The (B, 3, 3) axes, within 45 degrees of the given ones about y, that the scan is most square to."""
    points, _, normals, lengths = surface
    angles = (torch.arange(HEADINGS, dtype=points.dtype, device=points.device) / HEADINGS - 0.5) * math.pi / 2

    # Walls vote for their direction modulo a quarter turn. A few harmonics make a smooth histogram.
    x, _, z = normals.unbind(dim=2)
    orders = 4 * torch.arange(1, 9, dtype=points.dtype, device=points.device)
    phases, weights = torch.atan2(z, x)[..., None] * orders, (x.square() + z.square()).square()[..., None]
    harmonics = _mean(torch.cat([phases.cos(), phases.sin()], dim=2) * weights, lengths)
    turns = orders[:, None] * angles
    votes = transform(harmonics, torch.cat([turns.cos(), turns.sin()])) / len(orders)

    # Shapes with few walls, such as aircraft and animals, still have a tightest footprint.
    cos, sin = angles.cos(), angles.sin()
    directions = torch.stack([torch.cat([cos, -sin]), torch.cat([sin, cos])])
    reach = transform(points[:, :256, ::2] - points[:, :1, ::2], directions)
    log_sides = (reach.amax(dim=1) - reach.amin(dim=1) + 1e-30).log()
    log_area = log_sides[:, :HEADINGS] + log_sides[:, HEADINGS:]

    best = (votes - FOOTPRINT_WEIGHT * log_area).argmax(dim=1)
    cos, sin = cos[best], sin[best]
    zero, one = torch.zeros_like(cos), torch.ones_like(cos)
    return torch.stack([cos, zero, -sin, zero, one, zero, sin, zero, cos], dim=1).unflatten(1, (3, 3))


def _levelled(surface: Surface, upright: Tensor) -> Tensor:
    """The axes of the scan's two largest perpendicular faces where they clearly fit better than `upright`."""
    normals = surface.normals[:, :256]
    real = real_rows(normals, surface.lengths)
    weights = normals.square().sum(dim=2) * real
    normals = functional.normalize(normals, dim=2)

    def agreement(directions: Tensor) -> Tensor:
        """(B, 256, D): near 1 for the normals within about 10 degrees of each of (B, 3, D) directions."""
        return torch.exp(30 * (transform(normals, directions).square() - 1)) * weights[..., None]

    def sharpened(direction: Tensor) -> Tensor:
        pull = agreement(direction.mT) * transform(normals, direction.mT)
        return functional.normalize(transform(pull.mT, normals), dim=2)

    candidates = normals[:, :96]
    support = agreement(candidates.mT).sum(dim=1)
    first = sharpened(sharpened(ops.gather_rows(candidates, support.argmax(dim=1, keepdim=True))))
    across = transform(candidates, first.mT)[..., 0].abs() < 0.2
    second = sharpened(ops.gather_rows(candidates, (support * across).argmax(dim=1, keepdim=True)))
    third = functional.normalize(torch.linalg.cross(first, second), dim=2)
    faces = torch.cat([first, torch.linalg.cross(third, first), third], dim=1)

    # The face normal nearest to y becomes up.
    order = faces[..., 1].abs().argmax(dim=1, keepdim=True) + torch.arange(2, 5, device=faces.device)
    tilted = ops.gather_rows(faces, order % 3).mT
    tilted = tilted * tilted[:, 1:2, 1:2].sign()

    gain = (agreement(tilted) - agreement(upright)).sum(dim=(1, 2)) / real.sum(dim=1)
    two_faces = (support * across).amax(dim=1) > 0.05 * real.sum(dim=1)
    return torch.where(((gain > LEVELLING_GAIN) & two_faces)[:, None, None], tilted, upright)


def _mean(values: Tensor, lengths: Tensor) -> Tensor:
    """The (B, C) mean over the first `lengths` rows of (B, M, C)."""
    real = real_rows(values, lengths)
    return transform((real / lengths[:, None]).to(values.dtype)[:, None], values)[:, 0]


def _nonzero(size: Tensor) -> Tensor:
    return torch.where(size == 0, 1, size)
