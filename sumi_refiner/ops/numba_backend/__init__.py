"""The CPU back end: exact searches in a tree of boxes, compiled by numba, on as many threads as torch has."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from sumi_refiner.ops.clouds import Batch
from sumi_refiner.ops.numba_backend.sampling import sample
from sumi_refiner.ops.numba_backend.search import search
from sumi_refiner.ops.numba_backend.tree import build_tree
from sumi_refiner.ops.team import run_jobs

POINTS_PER_THREAD = 20_000  # With less work than this, waking a thread costs more than it saves.

Result = TypeVar("Result")


def knn(queries: Batch, points: Batch, k: int) -> Tensor:
    return _neighbours(queries, points, k, both_ways=False)[0]


def nearest_both_ways(first: Batch, second: Batch) -> tuple[Tensor, ...]:
    return _neighbours(first, second, 1, both_ways=True)


def farthest_points(cloud: Batch, count: int) -> Tensor:
    arrays = _arrays(cloud)
    picks = np.zeros((len(arrays), count), np.int64)
    in_threads(sample, list(zip(arrays, picks, strict=True)), _threads(sum(map(len, arrays))))
    return torch.from_numpy(picks)


def _neighbours(first: Batch, second: Batch, k: int, both_ways: bool) -> tuple[Tensor, ...]:
    """Search `second` for `first`, and with the same two trees `first` for `second` if `both_ways`."""
    sides = [first, second] if both_ways else [first]
    found = [np.zeros((*side.points.shape[:2], k), np.int64) for side in sides]
    pairs = list(zip(_arrays(first), _arrays(second), strict=True))
    same_points = first.points.is_set_to(second.points)
    threads = _threads(sum(len(one) * k + len(other) for one, other in pairs))

    def search_pair(cloud: int, threads: int) -> None:
        one, other = pairs[cloud]
        if same_points and len(one) == len(other):
            trees = [build_tree(one)] * 2
        else:
            trees = in_threads(build_tree, [(one,), (other,)], threads)
        shares = [
            (trees[side], trees[1 - side], indices[cloud], part, threads)
            for side, indices in enumerate(found)
            for part in range(threads)
        ]
        in_threads(search, shares, threads)

    if 2 * len(pairs) > threads:
        in_threads(search_pair, [(cloud, 1) for cloud in range(len(pairs))], threads)
    else:  # Too few clouds to go round, so the threads share each one.
        for cloud in range(len(pairs)):
            search_pair(cloud, threads)
    return tuple(map(torch.from_numpy, found))


def _arrays(cloud: Batch) -> list[np.ndarray]:
    """Return each cloud's real rows, without copying them."""
    points = cloud.points.numpy()
    if cloud.lengths is None:
        return list(points)
    return [rows[:length] for rows, length in zip(points, cloud.lengths.tolist(), strict=True)]


def _threads(points: int) -> int:
    return max(1, min(torch.get_num_threads(), points // POINTS_PER_THREAD))


def in_threads(function: Callable[..., Result], jobs: Sequence[tuple], threads: int) -> list[Result]:
    """Call `function` with each tuple of arguments, on about `threads` threads."""
    return run_jobs([functools.partial(function, *job) for job in jobs], threads)
