"""Telling a scene from one object: things that stand on a floor, or well apart."""

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.sight import plane_normals
from sumi_refiner.geometry.vectors import squared

POINTS, PLANES = 384, 48
# Lengths are for a scan whose longest side is 1.
FLAT, APART = 0.012, 0.3


def looks_like_a_scene(points: Tensor) -> bool:
    """Judge (N, 3) points."""
    even = points[ops.farthest_points(points[None], min(POINTS, len(points)))[0]]
    return _has_floor(even, points) or _has_separate_parts(even[: POINTS // 3])


def _has_floor(even: Tensor, points: Tensor) -> bool:
    """Whether a plane as wide as the scan has things standing on it, clear of its edge."""
    origins = even[-PLANES:]
    normals = plane_normals(origins, points, 32)
    on_plane = ((normals @ even.T) - (normals * origins).sum(dim=1, keepdim=True)).abs() < 2 * FLAT
    floor = even[on_plane[on_plane.sum(dim=1).argmax()]]
    if len(floor) < 0.45 * len(even):
        return False
    centre = floor.mean(dim=0)
    axes = torch.linalg.eigh((floor - centre).T @ (floor - centre))[1]
    floor, local = (floor - centre) @ axes, (points - centre) @ axes
    height = local[:, 0] * local[:, 0].clamp(-0.1, 0.1).sum().sign()

    angles = torch.arange(16) * (torch.pi / 8)
    directions = torch.stack([angles.cos(), angles.sin()])
    edge = (floor[:, 1:] @ directions).amax(dim=0)
    inside = (local[:, 1:] @ directions < edge - 0.06).all(dim=1)
    standing = height > 2 * FLAT
    # What hangs below a table top is hidden where it meets it. What stands on one is seen down to its foot.
    feet = standing & inside & (height < 4 * FLAT)
    return bool(
        (edge[:8] + edge[8:]).min() > 0.4
        and (standing & inside).float().mean() > 0.04
        and (standing & inside).sum() > 0.7 * standing.sum()
        and feet.float().mean() > 0.008
        and (height < -2 * FLAT).float().mean() < 0.1
    )


def _has_separate_parts(even: Tensor) -> bool:
    """Whether a third or more of the (n, 3) points lie well apart from the largest part."""
    gaps = squared(even.T[None] - even[..., None])[:, 0].sqrt()
    # In farthest-first order, the last point has the widest gap that a surface can leave.
    joined = (gaps < max(APART, 2 * float(gaps[-1, :-1].min()))).float()
    for _ in range(5):
        joined = (joined @ joined).clamp(max=1)
    return bool(joined.sum(dim=1).max() < 0.67 * len(even))
