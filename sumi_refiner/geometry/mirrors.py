"""The scan and its three mirror images, and both halves of the Chamfer distance from a prediction to them."""

from typing import NamedTuple

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.frame import bounds, heading_axes
from sumi_refiner.geometry.surface import Planes, Surface, shrinkage, transform
from sumi_refiner.ops.clouds import gather_columns
from sumi_refiner.ops.fusion import fused, row_count, within

VIEWS = 4
# Farthest-first order makes these an even sample of the scan.
CLAIMED_POINTS = 512
FIXED_POINT_ONE = 2**20  # No term is above 2, so a cell's sum fits 31 bits.
# A prediction that reaches less than this past the scan is taken to end where the scan does.
SCAN_MARGIN = 0.8


class Mirrored(NamedTuple):
    """A `surface` under (B, V, 3, 3) `reflections` about `centre` (B, 1, 3). The first is the identity.

    `images` (B, V, 9, M) holds the reflected points, centroids and normals.
    """

    surface: Surface
    reflections: Tensor
    centre: Tensor
    images: Tensor


class Cells(NamedTuple):
    """For each of N points and V images, the measured points that have no nearer point.

    `load` (B, V, 1, N) is their number over the average. `pull` (B, V, 3, N) is the mean of the bounded
    vectors to them, and `remoteness` (B, V, 1, N) grows from 0 to 1 with their distance. An empty cell
    has zeros.
    """

    load: Tensor
    pull: Tensor
    remoteness: Tensor


def mirror(surface: Surface, axes: Tensor, centre: Tensor) -> Mirrored:
    """Add the two upright mirrors and the half turn of (B, 3, 3) `axes`, in columns, about `centre`."""
    reflections, images = _reflected(surface.points, surface.centroids, surface.normals, axes, centre)
    return Mirrored(surface, reflections, centre, images)


@fused("bn., bn., bn., b.., b.. -> b..., b..n")
def _reflected(
    points: Tensor, centroids: Tensor, normals: Tensor, axes: Tensor, centre: Tensor
) -> tuple[Tensor, Tensor]:
    x, _, z = axes.unbind(dim=2)
    identity = torch.eye(3, dtype=axes.dtype, device=axes.device).expand_as(axes)
    flip_x, flip_z = 2 * x[:, :, None] * x[:, None], 2 * z[:, :, None] * z[:, None]
    reflections = torch.stack([identity, identity - flip_x, identity - flip_z, identity - flip_x - flip_z], 1)

    vectors = torch.stack([points - centre, centroids - centre, normals], dim=1)
    images = transform(reflections[:, :, None], vectors.mT[:, None]).flatten(2, 3)
    origins = torch.cat([centre, centre, torch.zeros_like(centre)], dim=2)
    return reflections, images + origins[..., None]


def mirror_to_fit(surface: Surface, prediction: Tensor) -> Mirrored:
    """Mirror a scan at its own heading, about the middle of the whole (B, N, 3) predicted object."""
    heading = heading_axes(surface)
    boxes = *_bounds_along(surface.points, heading), *_bounds_along(prediction, heading)
    return mirror(surface, heading, _middle(*boxes, heading))


@fused("bn., b.. -> b.., b..")
def _bounds_along(points: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
    return bounds(transform(points, axes))


@fused("b.., b.., b.., b.., b.. -> b..")
def _middle(low: Tensor, high: Tensor, predicted_low: Tensor, predicted_high: Tensor, axes: Tensor) -> Tensor:
    # The scan's own edges are exact, so they win near ties.
    below, above = low - predicted_low, predicted_high - high
    low = low - below * (below / SCAN_MARGIN - 1).clamp(0, 1)
    high = high + above * (above / SCAN_MARGIN - 1).clamp(0, 1)
    return transform((low + high) / 2, axes.mT)


def nearest_planes(queries: Tensor, mirrored: Mirrored) -> Planes:
    """For (B, N, 3) queries, the nearest point of each image. The vectors are differentiable in the queries.

    Reflecting the queries in place of the surface lets all the images share one search.
    """
    surface, reflections, centre, images = mirrored
    reflected = _in_each_view(queries.detach(), reflections, centre)
    nearest = ops.knn_indices(reflected.flatten(1, 2), surface.points, 1, point_lengths=surface.lengths)
    return Planes(*_planes_at(queries, images, nearest.view(len(queries), VIEWS, -1)))


@fused("bn., b..., b.. -> b.n.")
def _in_each_view(points: Tensor, reflections: Tensor, centre: Tensor) -> Tensor:
    return transform((points - centre)[:, None], reflections) + centre[:, None]


@fused("bn., b..m, b.n -> b..n, b..n, b..n")
def _planes_at(queries: Tensor, images: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    found, origin = images.gather(3, rows[:, :, None].expand(-1, -1, 9, -1)), queries.mT.contiguous()[:, None]
    return found[:, :, :3] - origin, found[:, :, 3:6] - origin, found[:, :, 6:]


def claimed_cells(points: Tensor, mirrored: Mirrored) -> Cells:
    """Hand each measured point, in each image, to the nearest of (B, N, 3) `points`.

    A point's nearest plane says whether it is on the scan. Only its cell says what it leaves uncovered.
    """
    measured, here = mirrored.images[:, :, :3, :CLAIMED_POINTS], points.detach()
    owners = ops.knn_indices(measured.mT.flatten(1, 2), here, 1).view(len(here), VIEWS, -1)
    lengths = mirrored.surface.lengths
    terms = _claims(measured, here, owners, lengths)
    sums = terms.new_zeros(*terms.shape[:3], here.shape[1]).scatter_add(
        3, owners[:, :, None].expand_as(terms), terms
    )
    return Cells(*_cells(sums, points, lengths, measured[:, 0, 0]))


@fused("b..n, bm., b.n, b -> b..n")
def _claims(measured: Tensor, points: Tensor, owners: Tensor, lengths: Tensor) -> Tensor:
    """(B, V, 5, M), what each measured point adds to its cell."""
    offsets = measured - gather_columns(points, owners).transpose(1, 2)
    shrink = shrinkage(offsets.square().sum(dim=2, keepdim=True))
    real = within(measured[:, 0].mT, lengths)[:, None, None]
    terms = torch.cat([torch.ones_like(shrink), offsets * shrink, 1 - shrink], dim=2) * real
    # A GPU adds in any order, and only integers then give the same sum every time.
    return (terms * FIXED_POINT_ONE).int()


@fused("b..n, bn., b, bm -> b..n, b..n, b..n")
def _cells(sums: Tensor, points: Tensor, lengths: Tensor, claimants: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of `claimants` (B, M), only the size counts."""
    sums = sums.to(points.dtype) / FIXED_POINT_ONE
    means = sums / (sums[:, :, :1] + 0.5)
    filled, pull, remoteness = means[:, :, :1], means[:, :, 1:4], means[:, :, 4:]
    if points.requires_grad:
        # A point that moves towards its cell has less far to go. This adds zero, and that gradient.
        pull = pull + (points.detach() - points).mT[:, None] * (filled * (1 - remoteness))
    real = lengths.clamp(max=row_count(claimants, 1))[:, None, None, None]
    return sums[:, :, :1] * row_count(points, 1) / real, pull, remoteness
