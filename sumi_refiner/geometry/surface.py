"""The measured surface: evenly spread points, and the plane at each.

Nothing here is learned. Neighbourhoods are laid out as (B, 3, k, N), with the points
last, because a CPU vectorises along the last axis and 3 or k would leave most of its lanes empty.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner._precision import is_autocasting, rounds_products
from sumi_refiner.ops.clouds import gather_columns
from sumi_refiner.ops.fusion import fused, total, within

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
    """`points @ matrices`, in full precision even under autocast or TF32."""
    if rounds_products(points):  # The setting is shared by all threads, so it cannot be turned off for one.
        return (points.double() @ matrices.double()).float()
    if not is_autocasting(points):  # The context costs more than a small product.
        return points @ matrices
    with torch.autocast(points.device.type, enabled=False):
        return points @ matrices


@fused("bn., b -> bn")
def measured_rows(points: Tensor, lengths: Tensor | None = None) -> Tensor:
    """The (B, P) mask of the rows of (B, P, 3) that are finite, not (0, 0, 0) and not past `lengths`."""
    size = points.abs().sum(dim=2)
    real = (size > 0) & (size < torch.inf)
    return real if lengths is None else real & within(points, lengths)


def fill_padding(partial: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Replace the rows of (B, P, 3) that are no `measured_rows` by the cloud's first that is."""
    real = measured_rows(partial, lengths)
    first = ops.gather_rows(partial, real.to(torch.uint8).argmax(dim=1, keepdim=True))
    return torch.where(real[..., None], partial, first)


@torch.no_grad()
def measure_surface(partial: Tensor, lengths: Tensor | None = None, count: int = SURFACE_POINTS) -> Surface:
    """Describe a (B, P, 3) scan by `count` points, whatever its density and padding."""
    partial = fill_padding(as_coordinates(partial), lengths)
    order = ops.farthest_points(partial, count)
    points, distinct = _sampled(partial, order)
    return with_planes(points, distinct, PLANE_NEIGHBOURS)


def with_planes(points: Tensor, lengths: Tensor, k: int) -> Surface:
    """The first `lengths` (B,) of (B, M, 3) points, each with the plane of its k nearest."""
    to_centroid, normals = fit_planes(neighbour_offsets(points, points, k, lengths))
    return Surface(points, points + to_centroid.mT, normals.mT, lengths)


@fused("bm., bn -> bn., b")
def _sampled(points: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    return ops.gather_rows(points, order), 1 + total(order != 0, 1)[:, 0]


def neighbour_offsets(queries: Tensor, points: Tensor, k: int, lengths: Tensor | None = None) -> Tensor:
    """The (B, 3, k, N) vectors from each of (B, N, 3) queries to its k nearest of (B, M, 3) points."""
    nearest = ops.knn_indices(queries, points, min(k, points.shape[1]), point_lengths=lengths)
    return offsets_to(queries, points, nearest)


@fused("bn., bm., bn. -> b..n")
def offsets_to(queries: Tensor, points: Tensor, rows: Tensor) -> Tensor:
    """The (B, 3, k, N) vectors from each of (B, N, 3) queries to its (B, N, k) `rows` of (B, M, 3) points."""
    return gather_columns(points, rows.mT) - queries.mT.contiguous()[:, :, None]


@fused("b..n -> b.n, b.n")
def fit_planes(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The centroids and normals, both (B, 3, N), of (B, 3, k, N) neighbourhoods."""
    centroids = offsets.mean(dim=2)
    centred = offsets - centroids[:, :, None]
    centred = centred / (centred.abs().amax(dim=(1, 2), keepdim=True) + 1e-30)
    covariance = (centred[:, :, None] * centred[:, None]).mean(dim=3)
    covariance = covariance + 1e-4 * torch.eye(3, dtype=offsets.dtype, device=offsets.device)[..., None]

    # The adjugate is the inverse up to scale, so the normal dominates it. Unlike an eigensolver it
    # vectorises, and never waits for the device.
    tiled = covariance.repeat(1, 2, 2, 1)
    adjugate = tiled[:, 1:4, 1:4] * tiled[:, 2:5, 2:5] - tiled[:, 1:4, 2:5] * tiled[:, 2:5, 1:4]
    xx, yy, zz = adjugate.flatten(1, 2)[:, ::4, None].unbind(dim=1)
    by_x, by_y, by_z = adjugate.unbind(dim=1)
    normals = torch.where(zz > torch.maximum(xx, yy), by_z, torch.where(xx > yy, by_x, by_y))
    normals = normals * normals.square().sum(dim=1, keepdim=True).rsqrt()
    return centroids, (adjugate * normals[:, None]).sum(dim=2) / (xx + yy + zz)


def shrinkage(squared_lengths: Tensor, limit: float = 2) -> Tensor:
    """The factor that leaves a short vector as it is, and brings a long one to a length of nearly `limit`."""
    return (1 + squared_lengths / limit**2).rsqrt()


def normal_products(normals: Tensor) -> Tensor:
    """The six distinct products (..., 6, N) of (..., 3, N) normals, which do not depend on their sign."""
    return torch.cat([normals.square(), normals * normals.roll(1, dims=-2)], dim=-2)
