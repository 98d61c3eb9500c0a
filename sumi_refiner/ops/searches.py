"""Several searches among the same few clouds. On a CPU they share each cloud's tree, and the threads."""

import math
from typing import NamedTuple

from torch import Tensor

from sumi_refiner.ops.clouds import checked_pair
from sumi_refiner.ops.dispatch import find_directly, find_knn


class Search(NamedTuple):
    """The arguments of `knn_indices`. `lengths` are those of the points.

    In place of a neighbour that is farther than `reach`, any row may be found.
    """

    queries: Tensor
    points: Tensor
    k: int
    lengths: Tensor | None = None
    reach: float = math.inf


def knn_together(*searches: Search) -> list[Tensor]:
    """`knn_indices` of each search."""
    jobs = [
        (*checked_pair(("queries", "points"), (queries, points), (None, lengths)), k, reach)
        for queries, points, k, lengths, reach in searches
    ]
    if (found := find_directly(jobs, None)) is not None:
        return [indices for _, indices in found]
    return [find_knn(queries, points, k, None) for queries, points, k, _ in jobs]
