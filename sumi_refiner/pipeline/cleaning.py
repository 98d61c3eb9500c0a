"""Finding the rows of a scan that are not the object: zero padding and stray far points."""

import numpy as np

from sumi_refiner.io import Cloud
from sumi_refiner.ops.numba_backend.compiling import kernel

_CORE_SHARE = 0.9
# How far from the rest a point may lie, in diagonals of the core. In depth scans of single objects, parts
# cut off by occlusion lie up to about one diagonal away, and lone points of thin parts much nearer.
_PART_REACH = 1.5
_LONE_REACH = 0.5
_LINK = 0.15


def zero_padding(points: np.ndarray) -> np.ndarray:
    """Mask the (0, 0, 0) rows of (N, 3) points, if they repeat more often than a measured point does."""
    zero = np.logical_not(points.any(axis=1))
    if zero.sum() > 1:
        others = points[:20_000][~zero[:20_000]]
        if zero.sum() > np.unique(others, axis=0, return_counts=True)[1].max(initial=0):
            return zero
    return np.zeros(len(points), dtype=bool)


def without_padding(cloud: Cloud) -> Cloud:
    """A finite cloud without its zero padding. A vertex that a face uses is never padding."""
    padding = zero_padding(cloud.points)
    if cloud.triangles is not None:
        padding[cloud.triangles] = False
    return cloud.select(~padding)


def is_plain_part(points: np.ndarray, triangles: np.ndarray, far: np.ndarray) -> bool:
    """Whether the `far` ones, an (N,) mask, of a mesh's (N, 3) vertices belong to the object after all.

    A modelled table top has so few vertices that they look stray. But it is a closed solid that meets the
    rest, whereas a scan's debris is an open patch, a lone spike, or apart from everything.
    """
    faces = triangles[far[triangles].any(axis=1)]
    if not far[faces].all(axis=1).any():
        return False
    # Formats that repeat a vertex for each face join their faces only by position.
    corners = np.unique(points[faces.ravel()], axis=0, return_inverse=True)[1].reshape(-1, 3)
    edges = np.sort(np.stack([corners, np.roll(corners, 1, axis=1)], axis=2), axis=2)
    outer_edges = edges[far[faces] | np.roll(far[faces], 1, axis=1)]
    closed = np.unique(outer_edges, axis=0, return_counts=True)[1].min() > 1
    part, rest = points[faces.ravel()], points[~far]
    gap = np.maximum(part.min(axis=0) - rest.max(axis=0), rest.min(axis=0) - part.max(axis=0)).max()
    return bool(closed and gap < _LONE_REACH * np.hypot.reduce(np.ptp(rest, axis=0)))


@kernel
def _distances(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(R, N): from each of (R,) `rows` of (N, 3) points to all of them."""
    x, y, z = points[:, 0].copy(), points[:, 1].copy(), points[:, 2].copy()
    distances = np.empty((len(rows), len(points)))
    for place, row in enumerate(rows):
        for n in range(len(points)):
            distances[place, n] = np.sqrt((x[row] - x[n]) ** 2 + (y[row] - y[n]) ** 2 + (z[row] - z[n]) ** 2)
    return distances


def stray_points(points: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """Mask the clearly stray ones of (N, 3) points, judging by `sample`, a few thousand distinct rows.

    The object starts as its core, the nine tenths nearest the middle, and takes in every group of points
    within reach, so that it grows along a thin part. A lone point must be nearer, and extends nothing.
    """
    middle = np.median(points[sample], axis=0)
    radius = np.abs(points[sample] - middle).max(axis=1)
    body = radius <= np.quantile(radius, _CORE_SHARE, method="higher")
    diagonal = np.hypot.reduce(np.ptp(points[sample[body]], axis=0))
    local = np.clip((points[sample] - middle) / diagonal, -1e4, 1e4)

    outer = np.flatnonzero(~body)
    distances = _distances(local, outer)
    distances[np.arange(len(outer)), outer] = np.inf
    spacing = len(sample) ** -0.5
    # A point is part of something if it has one close neighbour or, as along a thin pole, two further off.
    grouped = (distances < 2 * spacing).any(axis=1) | ((distances < _LINK).sum(axis=1) >= 2)
    while True:
        gap = distances.min(axis=1, where=body, initial=np.inf)
        joining = ~body[outer] & grouped & (gap < _PART_REACH)
        if not joining.any():
            break
        body[outer[joining]] = True
    # In a sparse scan a whole part may be one point.
    reach = max(_LONE_REACH, 20 * spacing)
    body[outer[gap < reach]] = True

    # The rows that were not sampled are judged by the object's box.
    kept = points[sample[body]]
    low, high = kept.min(axis=0) - reach * diagonal, kept.max(axis=0) + reach * diagonal
    stray = ((points < low) | (points > high)).any(axis=1)
    stray[sample[~body]] = True
    return stray
