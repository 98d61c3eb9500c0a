"""Telling that two clouds which should show one object are in different frames or units."""

from typing import NamedTuple

import numpy as np
import torch

from sumi_refiner.ops import nearest

_PROBES = 256


class Sized(NamedTuple):
    """What a message calls a cloud, its (N, 3) points, and its size by some measure."""

    name: str
    points: np.ndarray
    size: float


def frame_fault(cloud: Sized, whole: Sized, measure: str, most_gap: float, least_size: float) -> str | None:
    """Say so if `cloud` is mostly far from `whole`, or a speck. Limits are shares of `whole.size`."""
    probes = cloud.points[np.linspace(0, len(cloud.points) - 1, _PROBES).astype(int)]
    queries, points = (torch.from_numpy(np.array(rows, np.float64))[None] for rows in (probes, whole.points))
    gap, size = nearest(queries, points)[0].median().item() / whole.size, cloud.size / whole.size
    if gap <= most_gap and size >= least_size:
        return None
    return (
        f"the {cloud.name} has {size:.3g} times the {measure} of the {whole.name}, and lies {gap:.3g} of "
        f"that {measure} away from it: they are in different frames or units"
    )
