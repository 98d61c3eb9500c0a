"""Telling that two clouds which should show one object are in different frames or units."""

import numpy as np
import torch

from sumi_refiner.geometry.box import Box
from sumi_refiner.ops import knn

_PROBES = 256
# Shares of the complete shape's longest side.
_SCAN_GAP, _ROUGH_GAP, _SPECK = 0.03, 0.25, 0.015
# The narrowest view of a shape, along its length, spans its second side. A scan may cover this little of it.
_LEAST_COVER = 0.15


def check_on_surface(scan: np.ndarray, complete: np.ndarray) -> None:
    """Require most of an (N, 3) scan to lie on the (M, 3) points of its complete shape."""
    _, middle, longest = np.sort(np.ptp(np.ascontiguousarray(complete.T), axis=1))
    spacing = 1.2 / np.sqrt(len(complete))  # From a cube's surface to the nearest of that many points on it.
    _check("scan", scan, complete, _SCAN_GAP + spacing, max(_SPECK, _LEAST_COVER * middle / longest))


def check_nearby(kind: str, cloud: np.ndarray, complete: np.ndarray) -> None:
    """Require what even a poor (N, 3) prediction has: about the place and size of (M, 3) `complete`."""
    if not _plainly_near(cloud, complete):
        _check(kind, cloud, complete, _ROUGH_GAP, _SPECK)


def _plainly_near(cloud: np.ndarray, complete: np.ndarray) -> bool:
    """A few points of each settle most pairs, with no search."""
    probes, some = cloud[:: len(cloud) // 8 + 1].T, complete[:: len(complete) // 64 + 1].T
    size = np.ptp(some, axis=1).max() if probes.size and some.size else 0
    if not size > 0:
        return False
    gaps = np.square(probes[:, :, None] - some[:, None]).sum(axis=0).min(axis=1)
    return gaps.max() < (_ROUGH_GAP * size) ** 2 and np.ptp(probes, axis=1).max() > 4 * _SPECK * size


def _check(kind: str, cloud: np.ndarray, complete: np.ndarray, most_gap: float, least_size: float) -> None:
    box = Box.around(complete)
    if not (len(cloud) and box.size > 0):
        return  # `Split.sample` names an empty cloud.
    probes = cloud[np.linspace(0, len(cloud) - 1, _PROBES).astype(int)]
    queries, points = (torch.from_numpy(box.enter(rows)).float()[None] for rows in (probes, complete))
    gap, size = knn(queries, points, 1)[0].median().item(), Box.around(cloud).size / box.size
    if not (gap <= most_gap and size >= least_size):
        raise ValueError(
            f"the {kind} is {size:.3g} times the size of its complete shape, and lies {gap:.3g} of that "
            "shape's size away from it; they must share one frame and unit"
        )
