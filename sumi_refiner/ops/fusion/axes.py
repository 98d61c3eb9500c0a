"""What a fused function may ask about an axis of any size. Elsewhere these are plain torch calls."""

from typing import Any

import torch
from torch import Tensor

from sumi_refiner.ops.fusion.program import GRID
from sumi_refiner.ops.fusion.sizes import STAND_INS, described
from sumi_refiner.ops.fusion.tracing import Symbols


def row_numbers(like: Tensor, dim: int, axis: str = "n") -> Tensor:
    """0, 1, 2, ... as many as `like` has along `dim`, which is the function's `axis`."""
    if isinstance(like, Symbols):
        _letter("row_numbers", like, dim, axis)
        return Symbols(like.graph, torch.tensor([like.graph.axis(axis)]), torch.int64, [like.shape[dim]])
    return torch.arange(like.shape[dim], device=like.device)


def within(like: Tensor, lengths: Tensor) -> Tensor:
    """`real_rows` for a fused function: the (B, N) mask of the first `lengths` (B,) rows of `like`."""
    return row_numbers(like, 1) < lengths[:, None]


def row_count(like: Tensor, dim: int) -> Any:
    """The size of `like` along `dim`, which is s, n or m."""
    if not isinstance(like, Symbols):
        return like.shape[dim]
    graph, axis = like.graph, _letter("row_count", like, dim, "snm")
    if axis != "m":
        number = graph.add("given", torch.int64, detail=GRID.index(axis))
    else:
        nodes = (graph.nodes[each] for each in graph.in_order(like.numbers.flatten().tolist()))
        tables = (node for node in nodes if node.operation == "read" and graph.axis("m") in node.operands)
        if (table := next(tables, None)) is None:
            raise NotImplementedError("`row_count` of a table needs some of its values")
        number = graph.add("size", torch.int64, detail=table.detail[0])
    return Symbols(graph, torch.tensor(number), torch.int64)


def total(values: Tensor, dim: int) -> Tensor:
    """The sum along `dim`, which is n, and is kept."""
    if isinstance(values, Symbols):
        return _reduced("total", values if values.is_floating_point() else values.long(), dim)
    return values.sum(dim, keepdim=True)


def average(values: Tensor, dim: int) -> Tensor:
    """The mean along `dim`, which is n, and is kept."""
    if isinstance(values, Symbols):
        return total(values, dim) / total(torch.ones_like(values), dim)
    return values.mean(dim, keepdim=True)


def greatest(values: Tensor, dim: int) -> Tensor:
    """The maximum along `dim`, which is n, and is kept."""
    if not isinstance(values, Symbols):
        return values.amax(dim, keepdim=True)
    if not values.is_floating_point():
        return _reduced("greatest", values.long(), dim).to(values.dtype)
    # A kernel's comparisons pass over NaN, but its sums do not.
    return _reduced("greatest", values, dim) + total(values.where(values != values, 0), dim)


def row_of_greatest(values: Tensor, dim: int) -> Tensor:
    """The first row with the maximum along `dim`, which is n, and is kept."""
    if not isinstance(values, Symbols):
        return values.argmax(dim, keepdim=True)
    rows = row_numbers(values, dim).view(-1, *[1] * (values.ndim - 1 - dim % values.ndim))
    graph, last = values.graph, 2**31 - 1
    if values.dtype != torch.float32:
        is_best = (values == greatest(values.detach(), dim)) | (values != values)
        return -greatest(-rows.where(is_best, last), dim)
    # One sweep is enough where a rank and a row fit one integer. Zeros of either sign tie, and NaN wins.
    bits = values.mapped(lambda number: graph.add("bits", torch.int32, number), torch.int32)
    ranks = bits.where(bits >= 0, -(bits & last)).where(values == values, last).long()
    return last - (greatest(ranks * 2**32 + (last - rows), dim) & last)


def _letter(name: str, values: Tensor, dim: int, allowed: str) -> str:
    """The letter of axis `dim`, which the helper called `name` needs to be one of those `allowed`."""
    for letter in allowed:
        if values.shape[dim] == STAND_INS[letter]:
            return letter
    raise ValueError(
        f"`{name}` needs axis {' or '.join(allowed)}, which is not at dim {dim} of {described(values.shape)}"
    )


def _reduced(operation: str, values: Any, dim: int) -> Tensor:
    _letter(operation, values, dim, "n")
    if values.requires_grad:
        raise NotImplementedError(f"a fused {operation} has no gradient")
    graph, dtype, shape = values.graph, values.dtype, list(values.shape)
    shape[dim] = 1
    return values.mapped(lambda number: graph.add(operation, dtype, graph.cast(number, dtype))).fresh(shape)
