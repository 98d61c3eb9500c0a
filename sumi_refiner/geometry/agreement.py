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
    # In float32, which the searches are compiled for already. Centred first, since a map's offsets are large.
    centred = ((rows - whole.points[0]) / whole.size for rows in (probes, whole.points))
    queries, points = (torch.tensor(rows, dtype=torch.float32)[None] for rows in centred)
    gap, size = nearest(queries, points)[0].median().item(), cloud.size / whole.size
    if gap <= most_gap and size >= least_size:
        return None
    return (
        f"the {cloud.name} has {size:.3g} times the {measure} of the {whole.name}, and lies {gap:.3g} of "
        f"that {measure} away from it: they are in different frames or units"
    )
