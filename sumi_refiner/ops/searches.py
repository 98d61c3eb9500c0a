"""Several searches among the same few clouds. On a CPU they share each cloud's tree, and the threads."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sumi_refiner.ops.fusion import are_ordinary
from sumi_refiner.ops.neighbours import knn_indices
from sumi_refiner.ops.team import run_jobs

FEWEST_SHARED = 20_000  # With fewer neighbours to find than this, a second thread gains nothing.
NEIGHBOURS_A_JOB = 8_192


class Search(NamedTuple):
    """The arguments of `knn_indices`. `lengths` are those of the points."""

    queries: Tensor
    points: Tensor
    k: int
    lengths: Tensor | None = None


def knn_together(*searches: Search) -> list[Tensor]:
    """`knn_indices` of each search. A cloud is recognised by being the same tensor."""
    clouds = [cloud for each in searches for cloud in each[:2]]
    if (
        torch.compiler.is_compiling()
        or not are_ordinary(clouds)
        or not all(cloud.is_cpu and cloud.dtype == torch.float32 for cloud in clouds)
    ):
        return [knn_indices(*each[:3], point_lengths=each.lengths) for each in searches]
    return _on_cpu(searches)


def _on_cpu(searches: tuple[Search, ...]) -> list[Tensor]:
    from sumi_refiner.ops.numba_backend.search import search
    from sumi_refiner.ops.numba_backend.tree import build_tree

    found = [np.zeros((*each.queries.shape[:2], each.k), np.int64) for each in searches]
    threads = torch.get_num_threads() if sum(rows.size for rows in found) >= FEWEST_SHARED else 1
    arrays, pairs = {}, []

    def named(clouds: Tensor, place: int, length: int) -> tuple[int, int, int]:
        if (name := (length, id(clouds), place)) not in arrays:
            arrays[name] = np.ascontiguousarray(clouds.detach().numpy()[place, :length])
        return name

    for (queries, points, _, lengths), rows in zip(searches, found, strict=True):
        counts = [points.shape[1]] * len(points) if lengths is None else lengths.tolist()
        for place, count in enumerate(counts):
            pairs.append((named(queries, place, queries.shape[1]), named(points, place, count), rows[place]))

    names = sorted(arrays, reverse=True)  # The longest jobs go first, so that the threads end together.
    trees = dict(
        zip(names, run_jobs([partial(build_tree, arrays[name]) for name in names], threads), strict=True)
    )
    jobs = []
    for queried, searched, rows in sorted(pairs, key=lambda pair: -pair[2].size):
        parts = 1 if threads == 1 else min(-(-rows.size // NEIGHBOURS_A_JOB), threads)
        jobs += [partial(search, trees[queried], trees[searched], rows, part, parts) for part in range(parts)]
    run_jobs(jobs, threads)
    return [torch.from_numpy(rows) for rows in found]
