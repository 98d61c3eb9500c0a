"""Any number of searches as two calls of native code on every thread: one builds the trees, one walks them.

A Python function on each thread would wait for the GIL about as long as a small search takes. So the work is
a table of addresses, from which the threads claim their shares with no lock.
"""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from sumi_refiner.ops.clouds import Batch
from sumi_refiner.ops.numba_backend.compiling import callback, helper
from sumi_refiner.ops.numba_backend.curve import curve_order
from sumi_refiner.ops.numba_backend.lanes import WIDTH, operation
from sumi_refiner.ops.numba_backend.search import search, workspace_size
from sumi_refiner.ops.numba_backend.tree import Tree, fill_tree, tree_size
from sumi_refiner.ops.team import run_native

# With less than this for each, another thread costs more than it saves.
POINTS_PER_THREAD = 4_000
LEAVES_A_CLAIM = 4

# A table's rows are this long. The first holds the next job to claim, the number of jobs, and what else they
# share. The jobs follow.
_COLUMNS = 16
_FINISHED = _COLUMNS - 1  # In a job's row.


class Job(NamedTuple):
    """The k nearest of `points` to `queries`, both contiguous. Beyond `reach`, any rows may be found."""

    queries: Batch
    points: Batch
    k: int
    reach: float = np.inf


class Found(NamedTuple):
    """(B, N, k) `indices`, and their `distances` if those were asked for and every row is real and finite."""

    distances: Tensor | None
    indices: Tensor


def run_searches(jobs: Sequence[Job], measure: bool = False) -> list[Found]:
    """Do `jobs`, whose clouds have one dtype, with one tree for each cloud however often it comes."""
    dtype = jobs[0].points.points.dtype
    build, walk = _callbacks(np.float32 if dtype == torch.float32 else np.float64)
    sides = [(_clouds(job.queries, dtype), _clouds(job.points, dtype)) for job in jobs]

    # The longest go first, so that the threads end together.
    clouds = sorted({cloud for pair in sides for side in pair for cloud in side}, reverse=True)
    spaces = [torch.empty(_tree_numbers(size), dtype=dtype, device="cpu") for size, _ in clouds]
    rows = [(*cloud, space.data_ptr()) for cloud, space in zip(clouds, spaces, strict=True)]
    counts = _run(build, rows, threads_for(sum(size for size, _ in clouds[1:])))
    trees = {cloud: (count, row[2]) for cloud, count, row in zip(clouds, counts, rows, strict=True)}

    results, searches = [], []
    for job, (queried, searched) in zip(jobs, sides, strict=True):
        shape = (*job.queries.points.shape[:2], job.k)
        all_asked = all(trees[cloud][0] == shape[1] for cloud in queried)
        whole = measure and all_asked and all(0 < trees[cloud][0] == cloud[0] for cloud in searched)
        indices = (torch.empty if all_asked else torch.zeros)(shape, dtype=torch.int64, device="cpu")
        distances = torch.empty(shape, dtype=dtype, device="cpu") if whole else None
        results.append(Found(distances, indices))
        reach = int(np.float64(job.reach).view(np.int64))
        for place, (one, other) in enumerate(zip(queried, searched, strict=True)):
            outputs = (0 if each is None else _address(each, place) for each in results[-1])
            searches.append((0, *trees[one], *trees[other], *shape[1:], reach, *outputs))
    threads = threads_for(sum(found.indices.numel() for found in results))
    workspaces = torch.empty(threads, workspace_size(max(job.k for job in jobs)), dtype=dtype, device="cpu")
    _run(walk, searches, threads, 0, *workspaces.shape, workspaces.data_ptr())
    for distances, _ in results:
        if distances is not None:
            distances.sqrt_()  # torch's root, which is not always the nearest float, as with a gradient.
    return results


def threads_for(points: int) -> int:
    return min(torch.get_num_threads(), 1 + points // POINTS_PER_THREAD)


def _clouds(batch: Batch, dtype: torch.dtype) -> list[tuple[int, int]]:
    """The length and the address of each cloud."""
    count, rows, axes = batch.points.shape
    # Native code checks nothing, and an exported program calls the operators with whatever it is given.
    if axes != 3 or batch.points.dtype != dtype or dtype not in (torch.float32, torch.float64):
        raise ValueError("a search needs clouds of shape (B, N, 3), all float32 or all float64")
    lengths = [rows] * count if batch.lengths is None else batch.lengths.tolist()
    return [(length, _address(batch.points, place)) for place, length in enumerate(lengths)]


def _address(tensor: Tensor, place: int) -> int:
    return tensor.data_ptr() + place * tensor.stride(0) * tensor.itemsize


def _run(function: Any, rows: Sequence[Sequence[int]], threads: int, *shared: int) -> Sequence[int]:
    """Have threads do a job for each of `rows`, and return the number that each leaves when it finishes."""
    table = array.array("q")
    for row in [(0, len(rows), *shared), *rows]:
        table.extend([*row, *[-1] * (_COLUMNS - len(row))])
    run_native(function.ctypes, table.buffer_info()[0], threads)
    finished = table[_COLUMNS + _FINISHED :: _COLUMNS]
    if -1 in finished:  # An exception cannot pass through C, and this is the only one that can arise.
        raise MemoryError("no memory is left for a search")
    return finished


def _tree_numbers(points: int) -> int:
    """The room that `_tree_at` needs."""
    leaves, inner = tree_size(points)
    return WIDTH * (4 * leaves + 7 * inner)


@functools.cache
def _callbacks(real: Any) -> tuple[Callable[..., None], Callable[..., None]]:
    itemsize = np.dtype(real).itemsize

    def build(address: Any) -> None:
        """A job is a cloud's length and address, and its tree's address. It leaves the tree's size."""
        table = _table(address)
        place = _claim(table[0], 1)
        while place < table[0, 1]:
            job = table[1 + place]
            cloud = numba.carray(_pointer(job[1]), (job[0], 3), real)
            order = curve_order(cloud)
            fill_tree(cloud, order, _tree_at(len(order), job[2], real))
            job[_FINISHED], place = len(order), _claim(table[0], 1)

    def walk(address: Any) -> None:
        """A job is the next leaf to claim, two trees' sizes and addresses, N, k, the reach, and the results.

        The jobs share the next workspace to claim, and the workspaces' number, size and address.
        """
        table, helped = _table(address), 0
        thread, threads, room = _claim(table[0, 2:], 1), table[0, 3], table[0, 4]
        if thread >= threads:
            return
        space = _pointer(table[0, 5] + thread * room * itemsize)
        floats = numba.carray(space, (room // WIDTH, WIDTH), real)
        integers = numba.carray(space, (room // WIDTH, WIDTH), np.int32)
        # A thread takes searches of its own while any are left, and then helps with those of the others.
        while helped < table[0, 1]:
            place = _claim(table[0], 1)
            if place >= table[0, 1]:
                place, helped = helped, helped + 1
            job = table[1 + place]
            queries, tree = _tree_at(job[1], job[2], real), _tree_at(job[3], job[4], real)
            size, k, reach = job[5], job[6], np.int64(job[7]).view(np.float64)
            squares = numba.carray(_pointer(job[8]), (size if job[8] else 0, k), real)
            indices = numba.carray(_pointer(job[9]), (size, k), np.int64)
            first = _claim(job, LEAVES_A_CLAIM)
            while first < len(queries.rows):
                packets = first, min(first + LEAVES_A_CLAIM, len(queries.rows))
                search(queries, packets, tree, real(reach), squares, indices, floats, integers)
                first = _claim(job, LEAVES_A_CLAIM)
            job[_FINISHED] = 0

    for function in (build, walk):  # The name keys numba's cache.
        function.__qualname__ = f"{function.__name__}_{real.__name__}"
    return callback(build), callback(walk)


@helper
def _table(address: Any) -> np.ndarray:
    return numba.carray(address, (1 + numba.carray(address, 2, np.int64)[1], _COLUMNS), np.int64)


@helper
def _tree_at(points: int, address: int, real: Any) -> Tree:
    leaves, inner = tree_size(points)
    boxes = numba.carray(_pointer(address), (leaves + 2 * inner, 3, WIDTH), real)
    rows = numba.carray(_pointer(address + boxes.size * boxes.itemsize), (leaves + inner, WIDTH), np.int32)
    low, high = boxes[leaves : leaves + inner], boxes[leaves + inner :]
    return Tree(boxes[:leaves], rows[:leaves], low, high, rows[leaves:])


@operation(lambda address: types.voidptr)
def _pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@operation(lambda counter, count: types.int64)
def _claim(builder: ir.IRBuilder, counter: ir.Value, count: ir.Value) -> ir.Value:
    """Add `count` to the first number of `counter` atomically, and return what it was."""
    return builder.atomic_rmw("add", counter, count, "monotonic")
