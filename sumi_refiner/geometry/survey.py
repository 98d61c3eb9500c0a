"""A prediction and its scan, described in a way that depends on neither pose, units nor row order.

A thousand even points of the two, the nodes, stand for them. Each node is looked at in each view: as it
is, and in the object's mirrors. Vectors are laid out with the points last, as in `surface.py`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sumi_refiner import ops
from sumi_refiner.geometry.frame import Frame
from sumi_refiner.geometry.order import curve_order
from sumi_refiner.geometry.surface import fit_planes, measured_rows, offsets_to, transform
from sumi_refiner.geometry.symmetry import find_mirrors
from sumi_refiner.geometry.vectors import squared
from sumi_refiner.ops.clouds import gather_columns
from sumi_refiner.ops.fusion import fused, greatest, row_count, row_numbers, row_of_greatest, total, within
from sumi_refiner.ops.searches import Search, knn_together

RADIUS = 12.0  # The prediction's mean distance from its centre. A unit is then about a node's spacing.
PREDICTED_NODES, MEASURED_NODES = 768, 256
NODES = PREDICTED_NODES + MEASURED_NODES
NODE_NEIGHBOURS = 8
SAMPLE_POINTS = 4096
SCAN_POINTS = 2048
COINCIDENT = 1e-4


class Ordered(NamedTuple):
    """`points` (B, N, 3) in the survey's frame, and each one's `rows` (B, N) in the caller's tensor.

    The first `lengths` (B,) are real, and the rest repeat one of them.
    """

    points: Tensor
    rows: Tensor
    lengths: Tensor


class Patches(NamedTuple):
    """Points, and the normals, centroids and radii of their neighbourhoods: (..., 3, N), and (..., 1, N)."""

    point: Tensor
    normal: Tensor
    centroid: Tensor
    radius: Tensor

    @classmethod
    def at(cls, table: Tensor, rows: Tensor) -> "Patches":
        """Those at (B, ..., N) `rows` of a (B, M, 10) `table`."""
        return cls(*ops.gather_rows(table, rows).mT.contiguous().split([3, 3, 3, 1], dim=-2))

    def seen_in(self, maps: Tensor) -> "Patches":
        """The images that (..., 4, 3, N) affine `maps` take onto these patches.

        So a point that a view takes to one of the patches finds the patch's image beside itself.
        """
        turn, shift = maps[..., :3, :, :], maps[..., 3, :, :]
        point, normal, centroid = (
            (turn * vectors.unsqueeze(-3)).sum(dim=-2)
            for vectors in (self.point - shift, self.normal, self.centroid - shift)
        )
        return Patches(point, normal, centroid, self.radius)


class Survey(NamedTuple):
    """All that the universal refiner knows of a pair before it learns anything.

    Attributes:
        prediction: in curve order.
        scan: at most `SCAN_POINTS`, in farthest-first order.
        free: (B, N), the predicted points that may move: all but padding and measured ones.
        scan_gaps: (B, P), the distance from each point of the scan to the prediction.
        spacing: (B,), the distance between the prediction's points, were they spread evenly.
        scan_patches: (B, P, 10), the `Patches` of the scan.
        nodes: (B, NODES, 10), the `Patches` of the prediction around each node.
        neighbours: (B, NODES, k), the nodes nearest to each.
        grain: (B, 2, NODES), how far apart the prediction's points nearest to a node are, and how far off
            their common plane, in spacings.
        owners: (B, N + P), the node of each point of the prediction, and then of the scan.
        real_candidates: (B, N + P), 1 for those of these points that are not padding, and otherwise 0.
        views: (B, V, 4, 3) affine maps, and `misfits` (B, V), how badly each fits the object.
    """

    frame: Frame
    prediction: Ordered
    scan: Ordered
    free: Tensor
    scan_gaps: Tensor
    spacing: Tensor
    scan_patches: Tensor
    nodes: Tensor
    neighbours: Tensor
    grain: Tensor
    owners: Tensor
    real_candidates: Tensor
    views: Tensor
    misfits: Tensor


@torch.no_grad()
def survey(prediction: Tensor, partial: Tensor, partial_lengths: Tensor | None) -> Survey:
    """Describe (B, N, 3) predictions and (B, P, 3) scans, in float32. Either may have padding."""
    real, count, centre, scale = _extent(prediction)
    measured, measured_count, axes = _axes(partial, partial_lengths, centre, scale)
    frame = Frame(centre, scale, axes)
    predicted, whole_scan = (
        _ordered(prediction, real, count, frame),
        _ordered(partial, measured, measured_count, frame),
    )
    picks = ops.farthest_points(whole_scan.points, min(SCAN_POINTS, partial.shape[1]))
    scan = Ordered(*_picked(whole_scan.points, whole_scan.rows, picks))
    sample = _every_nth(
        predicted.points, _repeated(predicted.lengths, min(SAMPLE_POINTS, prediction.shape[1]))
    )
    even = ops.gather_rows(sample, ops.farthest_points(sample, PREDICTED_NODES))
    first_measured = cycled(scan.points, _repeated(scan.lengths, MEASURED_NODES))
    places = torch.cat([even, first_measured], dim=1)

    in_scan, in_prediction, own_nodes, measured_nodes, around_nodes, around_scan, closest, neighbours = (
        knn_together(
            Search(predicted.points, whole_scan.points, 1, reach=2 * COINCIDENT),
            Search(scan.points, predicted.points, 1),
            Search(predicted.points, even, 1),
            Search(scan.points, first_measured, 1),
            Search(places, sample, min(16, sample.shape[1])),
            Search(scan.points, scan.points, min(8, picks.shape[1]), scan.lengths),
            Search(places, predicted.points, min(7, prediction.shape[1]), predicted.lengths),
            Search(places, places, NODE_NEIGHBOURS),
        )
    )
    nodes, patches = _patches(places, sample, around_nodes), _patches(scan.points, scan.points, around_scan)
    owners = (
        _owned(own_nodes, predicted.lengths, first=0),
        _owned(measured_nodes, scan.lengths, first=PREDICTED_NODES),
    )
    owner, real_candidates = torch.cat(owners, dim=2).unbind(dim=1)
    spacing = _spacing(even, even, predicted.lengths)
    enough = cycled(patches, _repeated(scan.lengths, max(picks.shape[1], 512)))
    return Survey(
        frame,
        predicted,
        scan,
        _free(predicted.points, whole_scan.points, in_scan, count, measured_count),
        _gaps(scan.points, predicted.points, in_prediction),
        spacing,
        patches,
        nodes,
        neighbours,
        _grain(places, predicted.points, closest, spacing),
        owner,
        real_candidates,
        *find_mirrors(enough, nodes[:, :PREDICTED_NODES]),
    )


def mapped(points: Tensor, maps: Tensor) -> Tensor:
    """(..., 3, N) points under (..., 4, 3, N) affine maps."""
    return (points.unsqueeze(-2) * maps[..., :3, :, :]).sum(dim=-3) + maps[..., 3, :, :]


def maps_of(views: Tensor, chosen: Tensor) -> Tensor:
    """The (B, 4, 3, N) maps of the (B, N) `chosen` of (B, V, 4, 3) `views`."""
    return gather_columns(views.flatten(2), chosen).unflatten(1, (4, 3))


@fused("bm., bn -> bn.")
def cycled(table: Tensor, lengths: Tensor) -> Tensor:
    """(B, N, C): the real rows of (B, M, C) `table`, over and over. `lengths` (B, N) repeats their number."""
    return ops.gather_rows(table, row_numbers(lengths, 1) % lengths)


def _repeated(lengths: Tensor, count: int) -> Tensor:
    return lengths[:, None].expand(-1, count)


@fused("bn. -> bn, b, b.., b..")
def _extent(prediction: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The real rows, their number, and the centre and scale of the survey's frame."""
    real = measured_rows(prediction)
    count = total(real, 1)
    # Summed in float64, the order of the rows leaves no trace. Apple's GPUs do not have it.
    wide = prediction.dtype if prediction.is_mps else torch.float64

    def mean(values: Tensor) -> Tensor:
        return (total(values.where(real[..., None], 0).to(wide), 1) / count.clamp(min=1)[..., None]).to(
            values.dtype
        )

    centre = mean(prediction)
    radius = mean(torch.linalg.vector_norm(prediction - centre, dim=2, keepdim=True))
    return real, count[:, 0], centre, radius.where(radius > 0, 1) / RADIUS


@fused("bn., b, b.., b.. -> bn, b, b..")
def _axes(
    partial: Tensor, lengths: Tensor | None, centre: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The measured rows, their number, and axes that turn with the clouds: to the scan's outermost points."""
    measured = measured_rows(partial, lengths)
    offsets, found = ((partial - centre) / scale).where(measured[..., None], 0), []
    for _ in range(2):
        outermost = row_numbers(partial, 1) == row_of_greatest(torch.linalg.vector_norm(offsets, dim=2), 1)
        found.append(functional.normalize(total(offsets.where(outermost[..., None], 0), 1), dim=2))
        offsets = offsets - transform(offsets, found[-1].mT) * found[-1]
    axes = torch.cat([*found, torch.linalg.cross(*found)], dim=1).mT
    identity = torch.eye(3, dtype=axes.dtype, device=axes.device)
    square = (transform(axes.mT, axes) - identity).abs().amax(dim=(1, 2), keepdim=True) < 1e-5
    return measured, total(measured, 1)[:, 0], axes.where(square, identity)


def _ordered(points: Tensor, real: Tensor, count: Tensor, frame: Frame) -> Ordered:
    inside = _inside(points, *frame)
    rows = curve_order(inside, 8 * RADIUS, real)
    points, lengths = _in_order(inside, rows, rows[:, :1], count)
    return Ordered(points, rows, lengths)


@fused("bn., b.., b.., b.. -> bn.")
def _inside(points: Tensor, centre: Tensor, scale: Tensor, axes: Tensor | None) -> Tensor:
    return Frame(centre, scale, axes).enter(points).float().nan_to_num(0).clamp(-1e6, 1e6)


@fused("bm., bn, b., b -> bn., b")
def _in_order(points: Tensor, rows: Tensor, first_row: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    return ops.gather_rows(points, rows.where(within(rows, count), first_row)), count.clamp(min=1)


@fused("bm., bm, bn -> bn., bn, b")
def _picked(points: Tensor, rows: Tensor, picks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return ops.gather_rows(points, picks), rows.gather(1, picks), 1 + total(picks > 0, 1)[:, 0]


@fused("bn., bm., bn. -> bn")
def _gaps(queries: Tensor, points: Tensor, nearest: Tensor) -> Tensor:
    return squared(offsets_to(queries, points, nearest)[:, :, 0])[:, 0].sqrt()


@fused("bn., bm., bn., b, b -> bn")
def _free(predicted: Tensor, scan: Tensor, nearest: Tensor, count: Tensor, measured_count: Tensor) -> Tensor:
    return (
        (_gaps(predicted, scan, nearest) > COINCIDENT)
        & within(predicted, count)
        & (measured_count[:, None] > 0)
    )


@fused("bm., bn -> bn.")
def _every_nth(points: Tensor, lengths: Tensor) -> Tensor:
    """(B, N, 3) points that are spread as the real ones are. `lengths` (B, N) repeats their number."""
    return ops.gather_rows(points, row_numbers(lengths, 1) * lengths // row_count(lengths, 1))


@fused("bn., b -> b.n")
def _owned(nearest: Tensor, lengths: Tensor, *, first: int) -> Tensor:
    """(B, 2, N): the `nearest` node, counted from `first`, and 1 for a real point."""
    return torch.stack([nearest[..., 0] + first, within(nearest, lengths).long()], dim=1)


@fused("bn., bm., bn., b -> b.n")
def _grain(places: Tensor, points: Tensor, nearest: Tensor, spacing: Tensor) -> Tensor:
    """(B, 2, M): the gap between the two `points` nearest to each place, and the roughness there."""
    offsets = offsets_to(places, points, nearest)
    to_centroid, normals = fit_planes(offsets)
    heights = ((offsets - to_centroid[:, :, None]) * functional.normalize(normals)[:, :, None]).sum(dim=1)
    gap = torch.linalg.vector_norm(offsets[:, :, 0] - offsets[:, :, :2].mean(dim=2), dim=1) * 2
    return torch.stack([gap, heights.abs().mean(dim=1)], dim=1) / spacing[:, None, None]


@fused("bn., bm., b -> b")
def _spacing(even: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """The (B,) spacing of `lengths` points on the surface of which `even` is a farthest-first sample.

    `table` is the same sample.
    """
    # In that order, a point's gap to those before it is the spacing of them all.
    count = (lengths // 2).clamp(1, PREDICTED_NODES - 1)
    gaps = torch.linalg.vector_norm(even - ops.gather_rows(table, count[:, None]), dim=2)
    least = -greatest(-gaps.where(within(even, count), torch.inf), 1)[:, 0]
    return least.clamp(min=0.05) * (count / lengths).sqrt()


@fused("bn., bm., bn. -> bn.")
def _patches(places: Tensor, points: Tensor, nearest: Tensor) -> Tensor:
    """(B, M, 10): each of (B, M, 3) `places`, and the normal, centroid and radius of its `nearest` points."""
    offsets = offsets_to(places, points, nearest)
    to_centroid, normals = fit_planes(offsets)
    radius = (offsets - to_centroid[:, :, None]).square().sum(dim=1).mean(dim=1).sqrt()
    return torch.cat([places, normals.mT, places + to_centroid.mT, radius[..., None]], dim=2)
