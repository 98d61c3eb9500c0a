"""Directions that a scan's faces are square to, and how the scan looks along each."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.vectors import hemisphere

STARTS, KEPT, SPREAD = 64, 12, 20
AXIAL_FEATURES = 22


class Sample(NamedTuple):
    """(B, N, 3) `points` of zero mean and unit radius, their unit `normals`, and their `flatness` (B, N)."""

    points: Tensor
    normals: Tensor
    flatness: Tensor

    def first(self, count: int) -> "Sample":
        return Sample(*(values[:, :count] for values in self))


def candidate_axes(sample: Sample) -> Tensor:
    """(B, D, 3) unit vectors of either sign: those square to most faces, the principal ones, and a spread."""
    points, normals, flatness = sample
    products = (normals[..., None] * normals[:, :, None]).flatten(2)
    identity = torch.eye(3, dtype=points.dtype, device=points.device)
    axes = hemisphere(STARTS, points).expand(len(points), -1, -1)
    for degrees in (14, 10, 7, 5, 4, 3):
        sharpness = 0.5 / math.radians(degrees) ** 2
        lean = (axes @ normals.mT).square()
        walls, floors = (
            torch.exp((-sharpness * x).clamp(min=-30)) * flatness[:, None] for x in (lean, 1 - lean)
        )
        # Inverse iteration for the direction that is most along the walls and most across the floors.
        system = ((walls - floors) @ products).unflatten(2, (3, 3))
        system = system + (floors.sum(dim=2) + 0.003 * points.shape[1])[..., None, None] * identity
        axes = functional.normalize(torch.linalg.solve_ex(system, axes[..., None])[0][..., 0], dim=2)

    # One large face is a wall to a whole circle of directions, so a second one has to count for more.
    second = torch.linalg.eigvalsh((walls @ products).unflatten(2, (3, 3)))[..., 1]
    support = (
        walls.sum(dim=2) + floors.sum(dim=2) + 4 * second + 1e-4 * torch.arange(STARTS, device=axes.device)
    )
    beaten = ((axes @ axes.mT).abs() > 0.995) & (support[:, None] > support[..., None])
    square = ops.gather_rows(axes, (support * ~beaten.any(dim=2)).topk(KEPT, dim=1)[1])
    principal = torch.linalg.eigh(points.mT @ points)[1].mT
    return torch.cat([square, principal, hemisphere(SPREAD, points).expand(len(points), -1, -1)], dim=1)


def seen_along(sample: Sample, axes: Tensor) -> Tensor:
    """(B, D, N, AXIAL_FEATURES) of each point, for (B, D, 3) `axes`. No turn about an axis changes them."""
    points, normals, flatness = sample
    # A single view bulges towards its camera.
    facing = functional.normalize(((points * normals).sum(dim=2, keepdim=True) * normals).mean(dim=1), dim=1)
    facing = facing[:, None].expand_as(axes)
    side = functional.normalize(torch.linalg.cross(axes, facing + 1e-4), dim=2)
    basis = torch.stack([torch.linalg.cross(side, axes), axes, side], dim=2)
    x, height, z = (basis @ points.mT[:, None]).unbind(dim=2)
    normal_x, rise, normal_z = (basis @ normals.mT[:, None]).unbind(dim=2)
    elevation = (facing * axes).sum(dim=2, keepdim=True)

    def across(values: Tensor) -> tuple[Tensor, Tensor]:
        """The values from -1 to 1, and half their range."""
        low, high = values.aminmax(dim=2, keepdim=True)
        return (2 * values - low - high) / (high - low + 0.02), (high - low) / 2

    angle, upright = 4 * torch.atan2(normal_z, normal_x), (1 - rise.square()).square() * flatness[:, None]
    cos, sin = angle.cos() * upright, angle.sin() * upright
    heading = torch.atan2(sin.sum(dim=2, keepdim=True), cos.sum(dim=2, keepdim=True))
    turn_cos, turn_sin = (heading / 4).cos(), (heading / 4).sin()
    (u, length), (v, breadth) = across(x * turn_cos + z * turn_sin), across(z * turn_cos - x * turn_sin)
    level, tallness = across(height)
    radius = (x.square() + z.square() + 1e-6).sqrt()
    outwards = (normal_x * x + normal_z * z) / radius
    lean = rise.square()
    peaks = [
        torch.exp((-sharpness * values).clamp(min=-30))
        for values in (lean, 1 - lean)
        for sharpness in (25, 300)
    ]
    features = [
        *(height, level, radius, x, z.abs(), lean, *peaks, 2 * rise * outwards, outwards.square()),
        *(2 * rise * normal_x, cos * heading.cos() + sin * heading.sin(), flatness[:, None]),
        *(torch.maximum(u.abs(), v.abs()), torch.minimum(u.abs(), v.abs())),
        *(1 / (1 + 20 * (1 - level)), 1 / (1 + 20 * (1 + level)), elevation, tallness, length * breadth),
    ]
    return torch.stack(torch.broadcast_tensors(*features), dim=2).mT
