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
from sumi_refiner.geometry.surface import fit_planes, measured_rows, neighbour_offsets, transform
from sumi_refiner.geometry.symmetry import find_mirrors
from sumi_refiner.ops.clouds import real_rows

RADIUS = 12.0  # The prediction's mean distance from its centre. A unit is then about a node's spacing.
PREDICTED_NODES, MEASURED_NODES = 768, 256
NODES = PREDICTED_NODES + MEASURED_NODES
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


class Survey(NamedTuple):
    """All that the universal refiner knows of a pair before it learns anything.

    Attributes:
        prediction: in curve order.
        scan: at most `SCAN_POINTS`, in farthest-first order.
        free: (B, N), the predicted points that may move: all but padding and measured ones.
        scan_gaps: (B, P), the distance from each point of the scan to the prediction.
        spacing: (B,), the distance between the prediction's points, were they spread evenly.
        scan_images: (B, V, P, 10), the `Patches` of the scan in each view.
        nodes: (B, NODES, 10), the `Patches` of the prediction around each node.
        grain: (B, 2, NODES), how far apart the prediction's points nearest to a node are, and how far off
            their common plane, in spacings.
        owners: (B, N + P), the node of each point of the prediction, and then of the scan.
        views: (B, V, 4, 3) affine maps, and `misfits` (B, V), how badly each fits the object.
    """

    frame: Frame
    prediction: Ordered
    scan: Ordered
    free: Tensor
    scan_gaps: Tensor
    spacing: Tensor
    scan_images: Tensor
    nodes: Tensor
    grain: Tensor
    owners: Tensor
    views: Tensor
    misfits: Tensor

    @property
    def real_candidates(self) -> Tensor:
        """(B, N + P), which of the prediction's and the scan's rows are not padding."""
        return torch.cat(
            [real_rows(cloud.points, cloud.lengths) for cloud in (self.prediction, self.scan)], 1
        )


@torch.no_grad()
def survey(prediction: Tensor, partial: Tensor, partial_lengths: Tensor | None) -> Survey:
    """Describe (B, N, 3) predictions and (B, P, 3) scans, in float32. Either may have padding."""
    real, measured = measured_rows(prediction), measured_rows(partial, partial_lengths)
    frame = _own_frame(prediction, real, partial, measured)
    predicted, whole_scan = _ordered(prediction, real, frame), _ordered(partial, measured, frame)
    picks = ops.farthest_points(whole_scan.points, min(SCAN_POINTS, partial.shape[1]))
    scan = Ordered(
        ops.gather_rows(whole_scan.points, picks), whole_scan.rows.gather(1, picks), 1 + (picks > 0).sum(1)
    )
    free = ops.nearest(predicted.points, whole_scan.points)[0] > COINCIDENT
    free = free & real_rows(free, predicted.lengths) & (real.any(dim=1) & measured.any(dim=1))[:, None]

    sample = _every_nth(predicted, min(SAMPLE_POINTS, prediction.shape[1]))
    even = ops.gather_rows(sample, ops.farthest_points(sample, PREDICTED_NODES))
    first_measured = torch.arange(MEASURED_NODES, device=picks.device) % scan.lengths[:, None]
    places = torch.cat([even, ops.gather_rows(scan.points, first_measured)], dim=1)
    nodes, patches = _patches(places, sample, 16), _patches(scan.points, scan.points, 8, scan.lengths)
    owners = [
        ops.knn_indices(predicted.points, even, 1),
        ops.knn_indices(scan.points, places[:, PREDICTED_NODES:], 1) + PREDICTED_NODES,
    ]

    repeated = torch.arange(max(picks.shape[1], 512), device=picks.device) % scan.lengths[:, None]
    views, misfits = find_mirrors(ops.gather_rows(patches, repeated), nodes[:, :PREDICTED_NODES])
    scan_gaps = ops.nearest(scan.points, predicted.points)[0]
    spacing = _spacing(even, predicted.lengths)
    grain = _grain(places, predicted) / spacing[:, None, None]
    owner = torch.cat(owners, dim=1)[..., 0]
    images = seen_in(views, patches)
    return Survey(
        frame, predicted, scan, free, scan_gaps, spacing, images, nodes, grain, owner, views, misfits
    )


def find_patches(images: Tensor, views: Tensor, rows: Tensor) -> Patches:
    """The patches of (B, V, M, 10) `images` at `views` and (B, K, N) `rows`, as (B, K, *, N)."""
    found = ops.gather_rows(images.flatten(1, 2), views * images.shape[2] + rows)
    return Patches(*found.mT.contiguous().split([3, 3, 3, 1], dim=2))


def seen_in(views: Tensor, patches: Tensor) -> Tensor:
    """The (B, V, M, 10) images of (B, M, 10) `patches` that each of (B, V, 4, 3) `views` maps onto them.

    So a point that a view takes to one of the patches finds the patch's image beside itself.
    """
    undo, shift = views[:, :, :3].mT, views[:, :, 3:]
    point, normal, centroid, radius = patches[:, None].split([3, 3, 3, 1], dim=3)
    moved = [transform(vectors, undo) for vectors in (point - shift, normal, centroid - shift)]
    return torch.cat([*moved, radius.expand(-1, views.shape[1], -1, -1)], dim=3)


def _own_frame(prediction: Tensor, real: Tensor, partial: Tensor, measured: Tensor) -> Frame:
    """A frame that turns with the clouds: its axes point at the scan's outermost points."""
    # Summed in float64, the order of the rows leaves no trace. Apple's GPUs do not have it.
    wide = prediction.dtype if prediction.is_mps else torch.float64

    def mean(values: Tensor) -> Tensor:
        total = values.where(real[..., None], 0).sum(dim=1, keepdim=True, dtype=wide)
        return (total / real.sum(dim=1).clamp(min=1)[:, None, None]).to(values.dtype)

    centre = mean(prediction)
    radius = mean(torch.linalg.vector_norm(prediction - centre, dim=2, keepdim=True))
    scale = radius.where(radius > 0, 1) / RADIUS

    offsets, found = ((partial - centre) / scale).where(measured[..., None], 0), []
    for _ in range(2):
        outermost = torch.linalg.vector_norm(offsets, dim=2).argmax(dim=1, keepdim=True)
        found.append(functional.normalize(ops.gather_rows(offsets, outermost), dim=2))
        offsets = offsets - transform(offsets, found[-1].mT) * found[-1]
    axes = torch.cat([*found, torch.linalg.cross(*found)], dim=1).mT
    identity = torch.eye(3, dtype=axes.dtype, device=axes.device)
    square = (transform(axes.mT, axes) - identity).abs().amax(dim=(1, 2), keepdim=True) < 1e-5
    return Frame(centre, scale, axes.where(square, identity))


def _ordered(points: Tensor, real: Tensor, frame: Frame) -> Ordered:
    inside = frame.enter(points).float().nan_to_num(0).clamp(-1e6, 1e6)
    rows, lengths = curve_order(inside, 8 * RADIUS, real), real.sum(dim=1).clamp(min=1)
    return Ordered(ops.gather_rows(inside, rows.where(real_rows(rows, lengths), rows[:, :1])), rows, lengths)


def _every_nth(cloud: Ordered, count: int) -> Tensor:
    """(B, count, 3) points that are spread as the cloud's real ones are."""
    places = torch.arange(count, device=cloud.rows.device)
    return ops.gather_rows(cloud.points, places * cloud.lengths[:, None] // count)


def _grain(places: Tensor, cloud: Ordered) -> Tensor:
    """(B, 2, M): the gap between the two points of `cloud` nearest to each place, and the roughness there."""
    offsets = neighbour_offsets(places, cloud.points, 7, cloud.lengths)
    to_centroid, normals = fit_planes(offsets)
    heights = ((offsets - to_centroid[:, :, None]) * functional.normalize(normals)[:, :, None]).sum(dim=1)
    gap = torch.linalg.vector_norm(offsets[:, :, 0] - offsets[:, :, :2].mean(dim=2), dim=1) * 2
    return torch.stack([gap, heights.abs().mean(dim=1)], dim=1)


def _spacing(even: Tensor, lengths: Tensor) -> Tensor:
    """The (B,) spacing of `lengths` points on the surface of which `even` is a farthest-first sample."""
    # In that order, a point's gap to those before it is the spacing of them all.
    count = (lengths // 2).clamp(1, even.shape[1] - 1)
    gaps = torch.linalg.vector_norm(even - ops.gather_rows(even, count[:, None]), dim=2)
    return (
        gaps.where(real_rows(even, count), torch.inf).amin(dim=1).clamp(min=0.05) * (count / lengths).sqrt()
    )


def _patches(places: Tensor, points: Tensor, k: int, lengths: Tensor | None = None) -> Tensor:
    """(B, M, 10): each of (B, M, 3) `places`, and the normal, centroid and radius of its k nearest points."""
    offsets = neighbour_offsets(places, points, k, lengths)
    to_centroid, normals = fit_planes(offsets)
    radius = (offsets - to_centroid[:, :, None]).square().sum(dim=1).mean(dim=1).sqrt()
    return torch.cat([places, normals.mT, places + to_centroid.mT, radius[..., None]], dim=2)
