"""Farthest point sampling."""

from torch import Tensor

from sumi_refiner.ops.clouds import AnyClouds, checked
from sumi_refiner.ops.dispatch import find_farthest_points


def farthest_points(
    points: AnyClouds, count: int, *, lengths: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """Start at row 0, then keep picking the point that is farthest from all those picked so far.

    Args:
        points: (B, N, 3).
        count: Picks per cloud. Once its distinct points run out, the rest are index 0.
        lengths: (B,) real rows of each cloud. The rest are never picked.
        backend: One of `BACKENDS`; by default the fastest for the device.

    Returns:
        (B, count) int64 indices in the order picked; the lowest index wins a tie.
    """
    return find_farthest_points(checked("points", points, lengths), count, backend)
