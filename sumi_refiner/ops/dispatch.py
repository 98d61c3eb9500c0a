"""The index searches as torch operators, which choose a back end when they run.

A back end is a module that finds int64 indices; `torch_backend` is their specification.
To `torch.compile` each search is one opaque node with a known output shape.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sumi_refiner.ops.clouds import Batch
from sumi_refiner.ops.fusion import are_ordinary
from sumi_refiner.ops.matching import match

BACKENDS = ("torch", "numba", "triton", "pytorch3d")


def load_backend(name: str | None, device: torch.device | str) -> ModuleType:
    """Import the back end called `name`, or the fastest one that runs on `device`."""
    device = torch.device(device)
    if name is None:
        name = _fastest_on_cuda(device) if device.type == "cuda" else "numba"
        # The others make the host wait, which a CUDA graph cannot hold.
        if device.type == "cuda" and name != "triton" and torch.cuda.is_current_stream_capturing():
            name = "torch"
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {name!r}")
    return _imported("copying" if name == "numba" and device.type != "cpu" else name)


@functools.cache
def _imported(name: str) -> ModuleType:
    return importlib.import_module(f"sumi_refiner.ops.{name}_backend")


@functools.cache
def _fastest_on_cuda(device: torch.device) -> str:
    """Try the back ends once on each card, and say why if the best one is passed over."""
    faults = []
    for name in ("triton", "pytorch3d"):
        if (fault := _fault(name, device)) is None:
            break
        faults.append(f"{name} {fault}")
    else:
        name = "numba"
    if faults:
        instead = "run on the CPU" if name == "numba" else f"use {name}"
        warnings.warn(f"searches on {device} {instead}, which is slower: {'; '.join(faults)}", stacklevel=1)
    return name


def _fault(name: str, device: torch.device) -> str | None:
    """Triton may lack a C compiler or refuse the card; pytorch3d may be a CPU build."""
    if find_spec(name) is None:
        return "is not installed"
    try:
        _imported(name).farthest_points(Batch(torch.zeros(1, 32, 3, device=device), None), 2)
    except Exception as error:
        # torch's allocator, the driver and Triton each have their own type for this, but the same words.
        if "out of memory" in str(error):
            raise  # It says nothing of the back end, so the next call tries again.
        return f"cannot run here ({error})"
    return None


def _prepared(points: Tensor, lengths: Tensor | None) -> Batch:
    """Give a back end contiguous points, and lengths that cannot lead it out of bounds."""
    if lengths is not None:
        rows = points.shape[1]
        # Reading the values on any other device would make the host wait for it.
        if lengths.is_cpu and not all(0 <= length <= rows for length in lengths.tolist()):
            raise ValueError(f"lengths must be between 0 and the {rows} rows given, got {lengths.tolist()}")
        lengths = lengths.clamp(0, rows)
    return Batch(points.contiguous(), lengths)


def _knn(
    queries: Tensor,
    query_lengths: Tensor | None,
    points: Tensor,
    point_lengths: Tensor | None,
    k: int,
    backend: str | None,
) -> Tensor:
    module = load_backend(backend, points.device)
    return module.knn(_prepared(queries, query_lengths), _prepared(points, point_lengths), k)


def _nearest_both_ways(
    first: Tensor,
    first_lengths: Tensor | None,
    second: Tensor,
    second_lengths: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    module = load_backend(backend, first.device)
    one, other = _prepared(first, first_lengths), _prepared(second, second_lengths)
    if hasattr(module, "nearest_both_ways"):  # It can share work between the two directions.
        return module.nearest_both_ways(one, other)
    return module.knn(one, other, 1), module.knn(other, one, 1)


def _farthest_points(points: Tensor, lengths: Tensor | None, count: int, backend: str | None) -> Tensor:
    return load_backend(backend, points.device).farthest_points(_prepared(points, lengths), count)


def _matching(
    first: Tensor,
    first_lengths: Tensor | None,
    second: Tensor,
    second_lengths: Tensor | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    return match(_prepared(first, first_lengths), _prepared(second, second_lengths), backend)


def _empty_matching(first: Tensor, second: Tensor) -> Tensor:
    rows = torch.sym_max(first.shape[1], second.shape[1])
    return first.new_empty((first.shape[0], rows), dtype=torch.int64)


def _empty_neighbours(queries: Tensor, k: int) -> Tensor:
    return queries.new_empty((*queries.shape[:2], k), dtype=torch.int64)


# `torch.library.custom_op` would import all of torch._dynamo on first use, and costs more per call.
_library = torch.library.Library("sumi_refiner", "DEF")


def _define(schema: str, kernel: Callable[..., Any], empty_result: Callable[..., Any]) -> None:
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sumi_refiner::{name}", empty_result, lib=_library)


_define(
    "knn(Tensor queries, Tensor? query_lengths, Tensor points, Tensor? point_lengths, SymInt k, "
    "str? backend) -> Tensor",
    _knn,
    lambda queries, _, points, __, k, backend: _empty_neighbours(queries, k),
)
_define(
    "nearest_both_ways(Tensor first, Tensor? first_lengths, Tensor second, Tensor? second_lengths, "
    "str? backend) -> (Tensor, Tensor)",
    _nearest_both_ways,
    lambda first, _, second, __, backend: (_empty_neighbours(first, 1), _empty_neighbours(second, 1)),
)
_define(
    "matching(Tensor first, Tensor? first_lengths, Tensor second, Tensor? second_lengths, "
    "str? backend) -> (Tensor, Tensor)",
    _matching,
    lambda first, _, second, __, backend: (_empty_matching(first, second), _empty_matching(first, second)),
)
_define(
    "farthest_points(Tensor points, Tensor? lengths, SymInt count, str? backend) -> Tensor",
    _farthest_points,
    lambda points, _, count, backend: points.new_empty((points.shape[0], count), dtype=torch.int64),
)


def find_directly(
    searches: Sequence[tuple[Batch, Batch, int, float]], backend: str | None, measure: bool = False
) -> Sequence[tuple[Tensor | None, Tensor]] | None:
    """`numba_backend.sharing.run_searches`, or None unless that back end is due and nothing is tracing."""
    clouds = [cloud.points for search in searches for cloud in search[:2]]
    if torch.compiler.is_compiling() or backend not in (None, "numba") or not are_ordinary(clouds):
        return None
    if torch._C._len_torch_dispatch_stack():  # A mode, such as `make_fx`'s, sees only operators.
        return None
    if not all(cloud.is_cpu and cloud.dtype == clouds[0].dtype for cloud in clouds):
        return None
    from sumi_refiner.ops.numba_backend.sharing import Job, run_searches

    jobs = [
        Job(_prepared(*queries), _prepared(*points), _checked_k(k), reach)
        for queries, points, k, reach in searches
    ]
    return run_searches(jobs, measure)


def _checked_k(k: int) -> int:
    if k < 1:
        raise ValueError(f"k must be at least 1, got {k}")
    return k


def find_knn(queries: Batch, points: Batch, k: int, backend: str | None) -> Tensor:
    """Return the (B, N, k) rows of `points` that are nearest to each query."""
    _checked_k(k)
    return torch.ops.sumi_refiner.knn.default(
        queries.points.detach(), queries.lengths, points.points.detach(), points.lengths, k, backend
    )


def find_nearest_both_ways(first: Batch, second: Batch, backend: str | None) -> tuple[Tensor, Tensor]:
    """Return the (B, N, 1) rows of `second` nearest to `first`, and the (B, M, 1) rows the other way."""
    return torch.ops.sumi_refiner.nearest_both_ways.default(
        first.points.detach(), first.lengths, second.points.detach(), second.lengths, backend
    )


def find_matching(first: Batch, second: Batch, backend: str | None) -> tuple[Tensor, Tensor]:
    """Return the (B, max(N, M)) rows of `first` and of `second` that `matching.match` pairs."""
    return torch.ops.sumi_refiner.matching.default(
        first.points.detach(), first.lengths, second.points.detach(), second.lengths, backend
    )


def find_farthest_points(cloud: Batch, count: int, backend: str | None) -> Tensor:
    """Return the (B, count) rows that farthest point sampling picks."""
    if count < 1:
        raise ValueError(f"count must be at least 1, got {count}")
    return torch.ops.sumi_refiner.farthest_points.default(
        cloud.points.detach(), cloud.lengths, count, backend
    )
