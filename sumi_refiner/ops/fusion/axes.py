"""What a fused function may ask about an axis of any size. Elsewhere these are plain torch calls."""

from typing import Any

import torch
from torch import Tensor

from sumi_refiner.ops.fusion.tracing import Symbols


def row_numbers(like: Tensor, dim: int, axis: str = "n") -> Tensor:
    """0, 1, 2, ... as many as `like` has along `dim`, which is the function's `axis`."""
    if isinstance(like, Symbols):
        return Symbols(like.graph, torch.tensor([like.graph.axis(axis)]), torch.int64)
    return torch.arange(like.shape[dim], device=like.device)


def within(like: Tensor, lengths: Tensor) -> Tensor:
    """`real_rows` for a fused function: the (B, N) mask of the first `lengths` (B,) rows of `like`."""
    return row_numbers(like, 1) < lengths[:, None]


def row_count(argument: Tensor, dim: int) -> Any:
    """The size of an argument along `dim`, which is its m if it is a table, and otherwise n."""
    if not isinstance(argument, Symbols):
        return argument.shape[dim]
    graph = argument.graph
    place, _ = graph.nodes[int(argument.numbers.flatten()[0])].detail
    return Symbols(graph, torch.tensor(graph.add("size", torch.int64, detail=place)), torch.int64)


def total(values: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, which is n, and is kept."""
    if isinstance(values, Symbols):
        return _reduced("total", values if values.is_floating_point() else values.long())
    return values.sum(dim, keepdim=True)


def average(values: Tensor, dim: int) -> Tensor:
    """The mean along `dim`, which is n, and is kept."""
    if isinstance(values, Symbols):
        return total(values, dim) / total(torch.ones_like(values), dim)
    return values.mean(dim, keepdim=True)


def greatest(values: Tensor, dim: int) -> Tensor:
    """The maximum along `dim`, which is n, and is kept. A kernel passes over NaN."""
    return _reduced("greatest", values) if isinstance(values, Symbols) else values.amax(dim, keepdim=True)


def row_of_greatest(values: Tensor, dim: int) -> Tensor:
    """The first row with the maximum along `dim`, which is n, and is kept."""
    if not isinstance(values, Symbols):
        return values.argmax(dim, keepdim=True)
    graph, last = values.graph, 2**31 - 1
    bits = values.mapped(lambda number: graph.add("bits", torch.int32, number), torch.int32).long()
    ranks = bits.where(bits >= 0, bits ^ last)  # These sort as the numbers do.
    return last - (greatest(ranks * 2**32 + (last - row_numbers(values, dim)), dim) & last)


def _reduced(operation: str, values: Any) -> Tensor:
    if values.requires_grad:
        raise NotImplementedError(f"a fused {operation} has no gradient")
    graph, dtype = values.graph, values.dtype
    return values.mapped(lambda number: graph.add(operation, dtype, graph.cast(number, dtype)))
