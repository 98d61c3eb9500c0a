"""The CPU back end: exact searches in a tree of boxes, compiled by numba, on as many threads as torch has."""

import functools

import numpy as np
import torch
from torch import Tensor

from sumi_refiner.ops.clouds import Batch
from sumi_refiner.ops.numba_backend.sampling import sample
from sumi_refiner.ops.numba_backend.sharing import Job, run_searches, threads_for
from sumi_refiner.ops.team import run_jobs

# glibc hands free memory back to the system once it has twice the largest block yet freed, of up to 32 MiB.
# Until a process has freed a large one, each call's arrays of a few megabytes are fresh pages, which are slow
# to touch. This block is freed untouched, so it costs nothing.
np.empty(31 << 20, np.uint8)


def knn(queries: Batch, points: Batch, k: int) -> Tensor:
    return run_searches([Job(queries, points, k)])[0].indices


def nearest_both_ways(first: Batch, second: Batch) -> tuple[Tensor, ...]:
    return tuple(found.indices for found in run_searches([Job(first, second, 1), Job(second, first, 1)]))


def farthest_points(cloud: Batch, count: int) -> Tensor:
    arrays = list(cloud.points.numpy())
    if cloud.lengths is not None:
        arrays = [rows[:length] for rows, length in zip(arrays, cloud.lengths.tolist(), strict=True)]
    picks = np.zeros((len(arrays), count), np.int64)
    jobs = [functools.partial(sample, *pair) for pair in zip(arrays, picks, strict=True)]
    run_jobs(jobs, threads_for(sum(map(len, arrays[1:]))))
    return torch.from_numpy(picks)
