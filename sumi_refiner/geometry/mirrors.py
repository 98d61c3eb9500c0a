"""The scan and its three mirror images, and both halves of the Chamfer distance from a prediction to them."""

from typing import NamedTuple

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.frame import bounds, heading_axes
from sumi_refiner.geometry.surface import Planes, Surface, shrinkage, transform
from sumi_refiner.ops.clouds import gather_columns, real_rows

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
    x, _, z = axes.unbind(dim=2)
    identity = torch.eye(3, dtype=axes.dtype, device=axes.device).expand_as(axes)
    flip_x, flip_z = 2 * x[:, :, None] * x[:, None], 2 * z[:, :, None] * z[:, None]
    reflections = torch.stack([identity, identity - flip_x, identity - flip_z, identity - flip_x - flip_z], 1)

    vectors = torch.stack([surface.points - centre, surface.centroids - centre, surface.normals], dim=1)
    images = transform(reflections[:, :, None], vectors.mT[:, None]).flatten(2, 3)
    origins = torch.cat([centre, centre, torch.zeros_like(centre)], dim=2)
    return Mirrored(surface, reflections, centre, images + origins[..., None])


def mirror_to_fit(surface: Surface, prediction: Tensor) -> Mirrored:
    """Mirror a scan at its own heading, about the middle of the whole (B, N, 3) predicted object."""
    heading = heading_axes(surface)
    low, high = bounds(transform(surface.points, heading))
    predicted_low, predicted_high = bounds(transform(prediction, heading))
    # The scan's own edges are exact, so they win near ties.
    below, above = low - predicted_low, predicted_high - high
    low = low - below * (below / SCAN_MARGIN - 1).clamp(0, 1)
    high = high + above * (above / SCAN_MARGIN - 1).clamp(0, 1)
    return mirror(surface, heading, transform((low + high) / 2, heading.mT))


def nearest_planes(queries: Tensor, mirrored: Mirrored) -> Planes:
    """For (B, N, 3) queries, the nearest point of each image. The vectors are differentiable in the queries.

    Reflecting the queries in place of the surface lets all the images share one search.
    """
    surface, reflections, centre, images = mirrored
    reflected = transform((queries.detach() - centre)[:, None], reflections) + centre[:, None]
    nearest = ops.knn_indices(reflected.flatten(1, 2), surface.points, 1, point_lengths=surface.lengths)
    found = images.gather(3, nearest.view(len(queries), VIEWS, 1, -1).expand(-1, -1, 9, -1))
    origin = queries.mT.contiguous()[:, None]
    return Planes(found[:, :, :3] - origin, found[:, :, 3:6] - origin, found[:, :, 6:])


def claimed_cells(points: Tensor, mirrored: Mirrored) -> Cells:
    """Hand each measured point, in each image, to the nearest of (B, N, 3) `points`.

    A point's nearest plane says whether it is on the scan. Only its cell says what it leaves uncovered.
    """
    measured, here = mirrored.images[:, :, :3, :CLAIMED_POINTS], points.detach()
    owners = ops.knn_indices(measured.mT.flatten(1, 2), here, 1).view(len(here), VIEWS, -1)
    offsets = measured - gather_columns(here, owners).transpose(1, 2)
    shrink = shrinkage(offsets.square().sum(dim=2, keepdim=True))
    real = real_rows(measured[:, 0].mT, mirrored.surface.lengths)[:, None, None]
    terms = torch.cat([torch.ones_like(shrink), offsets * shrink, 1 - shrink], dim=2) * real
    # A GPU adds in any order, and only integers then give the same sum every time.
    fixed_point = (terms * FIXED_POINT_ONE).int()
    sums = fixed_point.new_zeros(*terms.shape[:3], here.shape[1])
    sums = (
        sums.scatter_add(3, owners[:, :, None].expand_as(fixed_point), fixed_point).to(terms.dtype)
        / FIXED_POINT_ONE
    )

    means = sums / (sums[:, :, :1] + 0.5)
    filled, pull, remoteness = means[:, :, :1], means[:, :, 1:4], means[:, :, 4:]
    if points.requires_grad:
        # A point that moves towards its cell has less far to go. This adds zero, and that gradient.
        pull = pull + (here - points).mT[:, None] * (filled * (1 - remoteness))
    return Cells(sums[:, :, :1] * here.shape[1] / real.sum(dim=3, keepdim=True), pull, remoteness)
