"""How closely a scan or a prediction must agree with its complete shape to count as being in its frame."""

import numpy as np

from sumi_refiner.geometry.agreement import Sized, frame_fault
from sumi_refiner.geometry.box import Box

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
    whole = Sized("complete shape", complete, Box.around(complete).size)
    if not (len(cloud) and whole.size > 0):
        return  # `Split.sample` names an empty cloud.
    if fault := frame_fault(Sized(kind, cloud, Box.around(cloud).size), whole, "size", most_gap, least_size):
        raise ValueError(fault)
