"""The measured surface: evenly spread points, the plane at each, and their mirror images.

Nothing here is learned. Neighbourhoods are laid out as (B, 3, k, N), with the points
last, because a CPU vectorises along the last axis and 3 or k would leave most of its lanes empty.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.ops.clouds import gather_planes, real_rows

SURFACE_POINTS = 1024
PLANE_NEIGHBOURS = 10


class Surface(NamedTuple):
    """A scan's `points` in farthest-first order, with the `centroids` and `normals` of their neighbourhoods.

    All three are (B, M, 3). Past `lengths` (B,), rows repeat row 0. A normal has either sign, and is
    shorter than 1 where its neighbourhood is not flat.
    """

    points: Tensor
    centroids: Tensor
    normals: Tensor
    lengths: Tensor


class Planes(NamedTuple):
    """V planes near each of N points, as (B, V, 3, N) vectors from that point."""

    to_point: Tensor
    to_centroid: Tensor
    normals: Tensor


def as_coordinates(points: Tensor) -> Tensor:
    """Widen half types to float32: they would move a point by more than a refiner does."""
    return points.to(torch.promote_types(points.dtype, torch.float32))


def transform(points: Tensor, matrices: Tensor) -> Tensor:
    """`points @ matrices`, in full precision even under autocast."""
    with torch.autocast(points.device.type, enabled=False):
        return points @ matrices


def fill_padding(partial: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Replace the (0, 0, 0) rows of (B, P, 3), and those past `lengths`, by the cloud's first real point."""
    real = (partial != 0).any(dim=-1)
    if lengths is not None:
        real = real & real_rows(partial, lengths)
    first = ops.gather_rows(partial, real.to(torch.uint8).argmax(dim=1, keepdim=True))
    return torch.where(real[..., None], partial, first)


@torch.no_grad()
def measure_surface(partial: Tensor, lengths: Tensor | None = None) -> Surface:
    """Describe a (B, P, 3) scan, whatever its density and padding."""
    partial = fill_padding(as_coordinates(partial), lengths)
    order = ops.farthest_points(partial, SURFACE_POINTS)
    points = ops.gather_rows(partial, order)
    distinct = 1 + (order != 0).sum(dim=1)
    to_centroid, normals = fit_planes(neighbour_offsets(points, points, PLANE_NEIGHBOURS, distinct))
    return Surface(points, points + to_centroid.mT, normals.mT, distinct)


def neighbour_offsets(queries: Tensor, points: Tensor, k: int, lengths: Tensor | None = None) -> Tensor:
    """The (B, 3, k, N) vectors from each of (B, N, 3) queries to its k nearest of (B, M, 3) points."""
    nearest = ops.knn_indices(queries, points, min(k, points.shape[1]), point_lengths=lengths)
    return gather_planes(points, nearest.mT) - queries.mT.contiguous()[:, :, None]


def fit_planes(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The centroids and normals, both (B, 3, N), of (B, 3, k, N) neighbourhoods."""
    centroids = offsets.mean(dim=2)
    centred = offsets - centroids[:, :, None]
    centred = centred / (centred.abs().amax(dim=(1, 2), keepdim=True) + 1e-30)
    covariance = (centred[:, :, None] * centred[:, None]).mean(dim=3)
    covariance = covariance + 1e-4 * torch.eye(3, dtype=offsets.dtype, device=offsets.device)[..., None]

    # The adjugate is the inverse up to scale, so the normal dominates it. Unlike an eigensolver it
    # vectorises, and never waits for the device.
    a, b = covariance.roll(-1, dims=1), covariance.roll(-2, dims=1)
    adjugate = a.roll(-1, dims=2) * b.roll(-2, dims=2) - a.roll(-2, dims=2) * b.roll(-1, dims=2)
    xx, yy, zz = (adjugate[:, axis, axis, None] for axis in range(3))
    normals = torch.where(xx > yy, adjugate[:, 0], adjugate[:, 1])
    normals = torch.where(zz > torch.maximum(xx, yy), adjugate[:, 2], normals)
    normals = normals * normals.square().sum(dim=1, keepdim=True).rsqrt()
    return centroids, (adjugate * normals[:, None]).sum(dim=2) / (xx + yy + zz)


def mirrors(heading: Tensor) -> Tensor:
    """The identity, two upright mirrors and the half turn, (B, 4, 3, 3), for (B, 3, 3) axes in columns."""
    x, _, z = heading.unbind(dim=2)
    identity = torch.eye(3, dtype=heading.dtype, device=heading.device).expand_as(heading)
    flip_x, flip_z = 2 * x[:, :, None] * x[:, None], 2 * z[:, :, None] * z[:, None]
    return torch.stack([identity, identity - flip_x, identity - flip_z, identity - flip_x - flip_z], dim=1)


def nearest_planes(queries: Tensor, surface: Surface, reflections: Tensor, centre: Tensor) -> Planes:
    """For (B, N, 3) queries, the nearest point of each of the surface's V mirror images.

    `reflections` (B, V, 3, 3) act about `centre` (B, 1, 3). Reflecting the queries in place of the
    surface lets all the images share one search. The vectors are differentiable in the queries.
    """
    images = transform((queries.detach() - centre)[:, None], reflections) + centre[:, None]
    nearest = ops.knn_indices(images.flatten(1, 2), surface.points, 1, point_lengths=surface.lengths)
    nearest = nearest.reshape(images.shape[:3])

    table = torch.stack([surface.points - centre, surface.centroids - centre, surface.normals], dim=1)
    table = transform(reflections[:, :, None], table.mT[:, None]).flatten(2, 3)
    found = table.gather(3, nearest[:, :, None].expand(-1, -1, 9, -1))
    origin = (queries - centre).mT.contiguous()[:, None]
    return Planes(found[:, :, :3] - origin, found[:, :, 3:6] - origin, found[:, :, 6:])


def normal_products(normals: Tensor) -> Tensor:
    """The six distinct products (..., 6, N) of (..., 3, N) normals, which do not depend on their sign."""
    return torch.cat([normals.square(), normals * normals.roll(1, dims=-2)], dim=-2)
