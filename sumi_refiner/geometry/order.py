"""Row orders that follow from where the points are."""

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.ops.fusion import fused

_BITS = 20  # Of each axis.
_SPREAD = (
    (32, 0x1F00000000FFFF),
    (16, 0x1F0000FF0000FF),
    (8, 0x100F00F00F00F00F),
    (4, 0x10C30C30C30C30C3),
    (2, 0x1249249249249249),
)


def curve_order(points: Tensor, reach: float, real: Tensor | None = None) -> Tensor:
    """The (B, N) rows of (B, N, 3) points along a Morton curve through the cube within `reach` of the origin.

    Every nth of them is then an even sample. Rows that are not `real` (B, N) come last.
    """
    return _curve_keys(points, real, reach=reach).argsort(dim=1, stable=True)


@fused("bn., bn -> bn")
def _curve_keys(points: Tensor, real: Tensor | None, *, reach: float) -> Tensor:
    cells = ((points.mT / reach + 1) * 2 ** (_BITS - 1)).nan_to_num(0).clamp(0, 2**_BITS - 1).long()
    for shift, mask in _SPREAD:
        cells = (cells | (cells << shift)) & mask
    keys = cells[:, 0] | (cells[:, 1] << 1) | (cells[:, 2] << 2)
    return keys if real is None else keys.where(real, 2**62)


def children_in_order(parents: Tensor, children: Tensor) -> Tensor:
    """The (B, R) rows of (B, R, 3) `children` that list those of each of (B, N, 3) `parents` together.

    Most networks list them so already, and some tile them. Rows that follow neither layout are dealt out to
    parents near them. The parents are centred on the origin.
    """
    batch, count, _ = parents.shape
    adjacent = torch.arange(children.shape[1], device=children.device).expand(batch, -1)
    tiled = adjacent.unflatten(1, (-1, count)).mT.flatten(1)

    ranks = curve_order(parents / parents.abs().amax(dim=(1, 2), keepdim=True), 1.0).argsort(dim=1)
    along_curve = ranks.gather(1, ops.knn_indices(children, parents, 1)[..., 0]).argsort(dim=1, stable=True)
    dealt = ops.gather_rows(along_curve.unflatten(1, (count, -1)), ranks).flatten(1)

    def distance(order: Tensor) -> Tensor:
        families = ops.gather_rows(children, order).unflatten(1, (count, -1))
        return torch.linalg.vector_norm(families - parents[:, :, None], dim=3).mean(dim=(1, 2))[:, None]

    # An order that has nothing to do with the parents leaves a child about 1.3 radii from its own. A layout
    # is given up only if it is nearly that bad and the next is far better, as networks scatter children too.
    radius = torch.linalg.vector_norm(parents, dim=2).mean(dim=1, keepdim=True)
    order, gap = adjacent, distance(adjacent)
    for other in (tiled, dealt):
        other_gap = distance(other)
        better = (gap > 0.7 * radius) & (other_gap < gap / 2)
        order, gap = other.where(better, order), other_gap.where(better, gap)
    return order
