"""Tensors of graph nodes. Running plain torch code on them, or its backward pass, writes the graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from sumi_refiner.ops.fusion.graph import COMPARISONS, Graph


class Symbols(Tensor):
    """A tensor whose elements are the nodes of `graph` that the int64 tensor `numbers` names."""

    graph: Graph
    numbers: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, graph: Graph, numbers: Tensor, dtype: torch.dtype) -> "Symbols":
        self = Tensor._make_wrapper_subclass(cls, numbers.shape, dtype=dtype, device=numbers.device)
        self.graph, self.numbers = graph, numbers.contiguous()
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = function.overloadpacket.__name__.strip("_"), kwargs or {}
        if name in _REARRANGING:
            return _rearranged(function, args, kwargs)
        # Autograd has seen this operation already, and must not see its parts.
        args = [each.fresh() if isinstance(each, Symbols) and each.requires_grad else each for each in args]
        result = _RULES.get(name, function.decompose)(*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError(f"{function} cannot be fused")
        return result.fresh() if isinstance(result, Symbols) else result

    def fresh(self) -> "Symbols":
        return Symbols(self.graph, self.numbers, self.dtype)

    def mapped(self, change: Callable[[int], int], dtype: torch.dtype | None = None) -> "Symbols":
        changed = torch.tensor([change(number) for number in self.numbers.flatten().tolist()])
        return Symbols(self.graph, changed.view(self.shape), dtype or self.dtype)


def _symbols(graph: Graph, value: Any, dtype: torch.dtype) -> Symbols:
    """A number, a tensor of constants or `Symbols`, as `dtype`."""
    if isinstance(value, Symbols):
        return value.mapped(lambda number: graph.cast(number, dtype), dtype)
    if not isinstance(value, Tensor):
        return Symbols(graph, torch.tensor(graph.constant(value, dtype)), dtype)
    numbers = torch.tensor([graph.constant(each, dtype) for each in value.flatten().tolist()])
    return Symbols(graph, numbers.view(value.shape), dtype)


def _graph(values: Sequence[Any]) -> Graph:
    return next(value.graph for value in values if isinstance(value, Symbols))


def _rearranged(function: Any, args: Any, kwargs: Any) -> Any:
    """What only moves elements about is done to the nodes' numbers."""
    parts = [args[0]] if isinstance(args[0], Tensor) else args[0]
    graph, dtype = _graph(parts), functools.reduce(torch.promote_types, [part.dtype for part in parts])
    numbers = [
        (part if isinstance(part, Symbols) and part.dtype == dtype else _symbols(graph, part, dtype)).numbers
        for part in parts
    ]
    result = function(numbers[0] if isinstance(args[0], Tensor) else numbers, *args[1:], **kwargs)
    return tree_map_only(Tensor, lambda each: Symbols(graph, each, dtype), result)


def _elementwise(operation: str, *values: Any) -> Symbols:
    graph = _graph(values)
    dtype = torch.result_type(*values[-2:]) if len(values) > 1 else values[0].dtype
    if operation in ("div", "sqrt", "exp", "log") and not dtype.is_floating_point:
        dtype = torch.float32
    kinds = [torch.bool, dtype, dtype] if operation == "where" else [dtype] * len(values)
    operands = torch.broadcast_tensors(
        *(_symbols(graph, *pair).numbers for pair in zip(values, kinds, strict=True))
    )
    dtype = torch.bool if operation in COMPARISONS else dtype
    rows = zip(*(operand.flatten().tolist() for operand in operands), strict=True)
    numbers = torch.tensor([graph.add(operation, dtype, *row) for row in rows])
    return Symbols(graph, numbers.view(operands[0].shape), dtype)


def _folded(combine: Callable[[Any, Any], Any], x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    for axis in sorted([each % x.ndim for each in dim] if dim else range(x.ndim), reverse=True):
        x = functools.reduce(combine, x.split(1, axis))
        x = x if keepdim else x.squeeze(axis)
    return x


def _sum(x: Any, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    return _folded(
        torch.add, x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim, keepdim
    )


def _mean(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    total = _sum(x, dim, keepdim)
    return total * (total.numel() / x.numel())


def _maximum(x: Any, y: Any) -> Any:
    return torch.where((x < y) | (y != y), y, x)


def _minimum(x: Any, y: Any) -> Any:
    return torch.where((x > y) | (y != y), y, x)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else torch.where(x < min, min, x)
    return x if max is None else torch.where(x > max, max, x)


def _argmax(x: Any, dim: int, keepdim: bool = False) -> Any:
    best, found = x.amax(dim, keepdim=True), x.shape[dim] - 1
    for place in reversed(range(x.shape[dim])):
        found = torch.where(x.narrow(dim, place, 1) == best, place, found)  # type: ignore[assignment]
    return found if keepdim else found.squeeze(dim)  # type: ignore[attr-defined]


def _power(x: Any, exponent: float) -> Any:
    if exponent not in (1, 2, 3):
        return NotImplemented
    return functools.reduce(torch.mul, [x] * int(exponent))


def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    largest = torch.finfo(x.dtype).max
    x = x.where(x != math.inf, largest if posinf is None else posinf)
    return x.where(x != -math.inf, -largest if neginf is None else neginf).where(x == x, nan or 0)


def _divide(x: Any, y: Any) -> Any:
    """A divisor that is shared widely is inverted once, as multiplying is several times as fast."""
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return _elementwise("div", x, y)
    shared = not isinstance(y, Tensor) or (y.dtype == x.dtype and x.numel() > 4 * y.numel())
    return x * (1 / y) if shared else _elementwise("div", x, y)


def _floor_divide(x: Any, y: Any) -> Any:
    if x.is_floating_point():
        return NotImplemented
    if isinstance(y, Tensor):
        y = y.where(y != 0, 1)  # A CPU would end the process.
    quotient = _elementwise("quotient", x, y)
    return quotient - ((quotient * y != x) & ((x < 0) ^ (y < 0))).long()


def _polynomial(terms: Sequence[Any], at: Tensor) -> Tensor:
    return functools.reduce(lambda total, term: total * at + term, terms)


def _sine(x: Any, shift: float = 0) -> Any:
    """sin(x + shift pi) in single precision, for angles of up to some thousands."""
    if x.dtype != torch.float32:
        return NotImplemented
    rounder = 1.5 * 2**23  # Adding it leaves no fraction.
    half_turns = x * (1 / math.pi) + shift + rounder - rounder
    rest = x - (half_turns - shift) * 3.140625 - (half_turns - shift) * (math.pi - 3.140625)
    series = [(-1) ** order / math.factorial(2 * order + 1) for order in range(6, -1, -1)]
    return rest * _polynomial(series, rest * rest) * (1 - 2 * (half_turns.int() & 1))


def _erfinv(x: Any) -> Any:
    """In single precision (Giles, "Approximating the erfinv function", 2010)."""
    w = -((1 - x) * (1 + x)).log()
    middle = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087)
    middle += (-0.00125372503, -0.00417768164, 0.246640727, 1.50140941)  # type: ignore[assignment]
    tails = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773)
    tails += (-0.0076224613, 0.00943887047, 1.00167406, 2.83297682)  # type: ignore[assignment]
    return x * _polynomial(middle, w - 2.5).where(w < 5, _polynomial(tails, w.sqrt() - 3))


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    """An axis of size 1 stands for a table's rows. Along a fixed axis, each choice is tried."""
    if x.shape[dim] > 1:
        found = x.narrow(dim, 0, 1)
        for place in range(1, x.shape[dim]):
            found = torch.where(index == place, x.narrow(dim, place, 1), found)
        return found
    rows = iter(_symbols(x.graph, index, torch.int64).numbers.flatten().tolist())
    return x.expand(index.shape).mapped(lambda number: x.graph.at_row(number, next(rows)))


def _index_select(x: Any, dim: int, index: Any) -> Any:
    rows = index.view([-1 if axis == dim else 1 for axis in range(x.ndim)])
    return _gather(x, dim, rows.expand(*x.shape[:dim], -1, *x.shape[dim + 1 :]))


def _nearest(queries: Any, query_lengths: Any, points: Any, lengths: Any, k: int, *_: Any) -> Any:
    """The search of a table, with k = 1. Every row is tried, so it suits a few thousand."""
    if k != 1 or query_lengths is not None:
        return NotImplemented
    graph, table = queries.graph, points.numbers.flatten().tolist()
    count = graph.constant(2**31 - 1) if lengths is None else lengths.numbers.item()
    sources = tuple(graph.nodes[number].detail for number in table)
    if any(graph.nodes[number].operation != "read" for number in table):
        raise NotImplementedError("a fused search needs its table as an argument")
    found = [
        graph.add("nearest", torch.int64, *query, count, detail=sources)
        for query in queries.numbers[0].tolist()
    ]
    return Symbols(graph, torch.tensor(found).view(1, -1, 1), torch.int64)


def _filled(x: Any, shape: Any, value: float, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return _symbols(x.graph, value, dtype or x.dtype).expand(shape)


def _product(x: Any, y: Any) -> Any:
    return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + (-x).exp())


def _norm(x: Any, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: None = None) -> Any:
    return _sum(x * x, dim, keepdim).sqrt() if order == 2 else NotImplemented


def _cross(x: Any, y: Any, dim: int = -1) -> Any:
    return x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)


def _primitive(operation: str) -> Callable[..., Symbols]:
    return functools.partial(_elementwise, operation)


_REARRANGING = {
    *("alias", "clone", "detach", "view", "unsafe_view", "expand", "squeeze", "unsqueeze", "repeat"),
    *("permute", "transpose", "t", "roll", "flip", "diagonal", "cat", "stack"),
    *("slice", "select", "split", "split_with_sizes", "unbind", "slice_backward", "select_backward"),
}
_RULES: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in ("mul", "sqrt", "exp", "log", "abs", "where", *COMPARISONS)},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor")},
    **{f"logical_{name}": _primitive(name) for name in ("and", "or")},
    **{name: _primitive(name) for name in ("lshift", "rshift")},
    "add": lambda x, y, alpha=1: _elementwise("add", x, y if alpha == 1 else y * alpha),
    "sub": lambda x, y, alpha=1: _elementwise("sub", x, y if alpha == 1 else y * alpha),
    "div": _divide,
    "rsub": lambda x, y: _elementwise("sub", y, x),
    "gt": lambda x, y: _elementwise("lt", y, x),
    "ge": lambda x, y: _elementwise("le", y, x),
    "neg": lambda x: x * -1,
    "bitwise_not": lambda x: x ^ (True if x.dtype == torch.bool else -1),
    "reciprocal": lambda x: _elementwise("div", 1, x),
    "rsqrt": lambda x: 1 / x.sqrt(),
    "log1p": lambda x: (1 + x).log(),
    **dict.fromkeys(("sign", "sgn"), lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    "relu": lambda x: _clamp(x, 0),
    "threshold_backward": lambda gradient, x, least: gradient.where(x > least, 0),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * y * (1 - y),
    "tanh": lambda x: 2 * _sigmoid(2 * x) - 1,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "softmax": _softmax,
    "softmax_backward_data": lambda gradient, y, dim, _: y * (gradient - (gradient * y).sum(dim, True)),
    "sin": _sine,
    "cos": lambda x: _sine(x, 0.5),
    "erfinv": _erfinv,
    "pow": _power,
    "floor_divide": _floor_divide,
    "remainder": lambda x, y: x - _floor_divide(x, y) * y,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "nan_to_num": _nan_to_num,
    "to_copy": lambda x, dtype=None, **_: _symbols(x.graph, x, dtype or x.dtype),
    "zeros_like": lambda x, **options: _filled(x, x.shape, 0, **options),
    "ones_like": lambda x, **options: _filled(x, x.shape, 1, **options),
    "new_zeros": lambda x, shape, **options: _filled(x, shape, 0, **options),
    "new_full": _filled,
    "any": lambda x, dim, keepdim=False: _folded(torch.logical_or, x, [dim], keepdim),
    "sum": _sum,
    "mean": _mean,
    "amax": functools.partial(_folded, _maximum),
    "amin": functools.partial(_folded, _minimum),
    "argmax": _argmax,
    "linalg_vector_norm": _norm,
    "linalg_cross": _cross,
    "mm": _product,
    "bmm": _product,
    "gather": _gather,
    "index_select": _index_select,
    "knn": _nearest,
}
