"""Tensors of graph nodes. Running plain torch code on them, or its backward pass, writes the graph."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sumi_refiner.ops.fusion import sizes
from sumi_refiner.ops.fusion.graph import COMPARISONS, Graph
from sumi_refiner.ops.fusion.sizes import MixingError, for_one_point, letters

_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.bool)


class Symbols(Tensor):
    """A tensor whose elements are the nodes of `graph` that the int64 tensor `numbers` names.

    `numbers` is of one point. `shape` may also have the sizes that stand in for lettered axes.
    """

    graph: Graph
    numbers: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, graph: Graph, numbers: Tensor, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> "Symbols":
        if dtype not in _DTYPES:
            raise NotImplementedError(f"{dtype} cannot be fused")
        shape = numbers.shape if shape is None else shape
        sizes.check_shape(shape, numbers.shape)
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=numbers.device)
        self.graph, self.numbers = graph, numbers.contiguous()
        return self

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = function.overloadpacket.__name__.strip("_"), kwargs or {}
        # Torch discards what an operation in place returns, so its rule would have no effect.
        if function._schema.is_mutable or function is torch.ops.aten.view.dtype:
            raise NotImplementedError(f"{function} cannot be fused")
        first = args[0][0] if isinstance(args[0], list | tuple) else args[0]
        sizes.check_operation(name, function, getattr(first, "shape", ()), args, kwargs)
        if name in _REARRANGING:
            return _rearranged(name, function, *args, **kwargs)
        # Autograd has seen this operation already, and must not see its parts.
        args = [[*map(_unseen, each)] if isinstance(each, list) else _unseen(each) for each in args]
        try:
            result = _RULES.get(name, function.decompose)(*args, **kwargs)
        except MixingError as error:  # Name what the function called, and not a part of its rule.
            raise (MixingError(f"`{name}`", error.axis) if error.operation[0] == "`" else error) from None
        if result is NotImplemented:
            raise NotImplementedError(f"{function} cannot be fused")
        return result.fresh() if isinstance(result, Symbols) else result

    def fresh(self, shape: Sequence[int] | None = None) -> "Symbols":
        """The same nodes with no history, and perhaps with other stand-in sizes."""
        return Symbols(self.graph, self.numbers, self.dtype, shape or self.shape)

    def mapped(self, change: Callable[[int], int], dtype: torch.dtype | None = None) -> "Symbols":
        changed = _as_tensor([change(number) for number in self.numbers.flatten().tolist()], self.numbers)
        return Symbols(self.graph, changed, dtype or self.dtype, self.shape)


def _unseen(value: Any) -> Any:
    return value.fresh() if isinstance(value, Symbols) and value.requires_grad else value


def _as_tensor(numbers: list[int], like: Tensor) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64).view(like.shape)


def as_symbols(graph: Graph, value: Any, dtype: torch.dtype) -> Symbols:
    """A number, a tensor of constants or `Symbols`, as `dtype`."""
    if isinstance(value, Symbols):
        if value.dtype == dtype == torch.float32:  # Any other type may hold the float32 zero of padding.
            return value
        return value.mapped(lambda number: graph.cast(number, dtype), dtype)
    if not isinstance(value, Tensor):
        sizes.check_constant(value)
        return Symbols(graph, torch.tensor(graph.constant(value, dtype)), dtype)
    if value.requires_grad:
        raise NotImplementedError("a tensor that learns must be an argument of a fused function")
    one_point = value
    for dim, size in enumerate(value.shape):
        if named := letters(size):
            if not one_point.equal((first := one_point.narrow(dim, 0, 1)).expand_as(one_point)):
                raise MixingError("a constant that differs", named[0])
            one_point = first
    one_point = one_point.expand(for_one_point(value.shape))
    numbers = [graph.constant(each, dtype) for each in one_point.flatten().tolist()]
    return Symbols(graph, _as_tensor(numbers, one_point), dtype, value.shape)


def _graph(values: Sequence[Any]) -> Graph:
    return next(value.graph for value in values if isinstance(value, Symbols))


def _rearranged(name: str, function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """What only moves elements about is done to the nodes' numbers."""
    if name in _COPYING:
        return _copied(name, function, x, *args, **kwargs)
    # A view of one element gives the shape, with its stand-in sizes, at no cost.
    shaped = function(x.numbers.new_empty(()).expand(x.shape), *args, **kwargs)
    if name in ("view", "unsafe_view", "squeeze", "expand"):
        if name != "expand":
            sizes.check_view(x.shape, shaped.shape)
        numbers = (x.numbers.expand if name == "expand" else x.numbers.view)(for_one_point(shaped.shape))
    else:
        numbers = function(x.numbers, *args, **kwargs)
    if isinstance(shaped, Tensor):
        return Symbols(x.graph, numbers, x.dtype, shaped.shape)
    return [Symbols(x.graph, part, x.dtype, like.shape) for part, like in zip(numbers, shaped, strict=True)]


def _copied(name: str, function: Any, x: Any, *args: Any, **kwargs: Any) -> Symbols:
    if name in ("clone", "roll", "flip"):
        return Symbols(x.graph, function(x.numbers, *args, **kwargs), x.dtype, x.shape)
    numbers = function(x.numbers, for_one_point(args[0]), *args[1:])
    shape = list(args[0])
    if name == "repeat":
        for dim in range(-x.ndim, 0):
            if shape[dim] > 1 and (named := letters(x.shape[dim])):
                raise MixingError("`repeat`", named[0])
            shape[dim] *= x.shape[dim]
    return Symbols(x.graph, numbers, x.dtype, shape)


def _joined(parts: Sequence[Any], dim: int = 0) -> Symbols:
    graph, dtype = _graph(parts), functools.reduce(torch.promote_types, [part.dtype for part in parts])
    numbers = torch.cat([as_symbols(graph, part, dtype).numbers for part in parts], dim)
    shapes = [list(part.shape) for part in parts]
    for shape in shapes:
        if named := letters(shape[dim]):
            raise MixingError("`cat`", named[0])
        shape[dim] = numbers.shape[dim]
        if shape != shapes[0]:
            raise ValueError(f"cannot join shapes {', '.join(sizes.described(part.shape) for part in parts)}")
    return Symbols(graph, numbers, dtype, shapes[0])


def _elementwise(operation: str, *values: Any) -> Symbols:
    graph = _graph(values)
    dtype = torch.result_type(*values[-2:]) if len(values) > 1 else values[0].dtype
    if operation in ("div", "sqrt", "exp", "log") and not dtype.is_floating_point:
        dtype = torch.float32
    if operation == "add" and dtype == torch.bool:  # One bit would overflow.
        operation = "or"
    kinds = [torch.bool, dtype, dtype] if operation == "where" else [dtype] * len(values)
    symbols = [as_symbols(graph, *pair) for pair in zip(values, kinds, strict=True)]
    shape = sizes.broadcast([each.shape for each in symbols])
    operands = torch.broadcast_tensors(*(each.numbers for each in symbols))
    dtype = torch.bool if operation in COMPARISONS else dtype
    rows = zip(*(operand.flatten().tolist() for operand in operands), strict=True)
    numbers = [graph.add(operation, dtype, *row) for row in rows]
    return Symbols(graph, _as_tensor(numbers, operands[0]), dtype, shape)


def _folded(combine: Callable[[Any, Any], Any], x: Any, dim: Any = None, keepdim: bool = False) -> Any:
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    for axis in sorted((each % x.ndim for each in dims), reverse=True):
        x = functools.reduce(combine, x.split(1, axis))
        x = x if keepdim else x.squeeze(axis)
    return x


def _sum(x: Any, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    return _folded(
        torch.add, x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), dim, keepdim
    )


def _mean(x: Any, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Any:
    total = _sum(x, dim, keepdim, dtype)
    return total * (total.numel() / x.numel())


def _maximum(x: Any, y: Any) -> Any:
    return torch.where((x < y) | (y != y), y, x)


def _minimum(x: Any, y: Any) -> Any:
    return torch.where((x > y) | (y != y), y, x)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is not None:
        x = _maximum(x, min) if isinstance(min, Tensor) else torch.where(x < min, min, x)
    if max is not None:
        x = _minimum(x, max) if isinstance(max, Tensor) else torch.where(x > max, max, x)
    return x


def _argmax(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return NotImplemented
    is_best, found = (x == x.amax(dim, keepdim=True)) | (x != x), x.shape[dim] - 1
    for place in reversed(range(x.shape[dim])):
        found = torch.where(is_best.narrow(dim, place, 1), place, found)  # type: ignore[assignment]
    return found if keepdim else found.squeeze(dim)  # type: ignore[attr-defined]


def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or exponent not in (1, 2, 3):
        return NotImplemented
    return functools.reduce(torch.mul, [x.to(torch.result_type(x, exponent))] * int(exponent))


def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not x.is_floating_point():
        return x
    largest = torch.finfo(x.dtype).max
    x = x.where(x != math.inf, largest if posinf is None else posinf)
    return x.where(x != -math.inf, -largest if neginf is None else neginf).where(x == x, nan or 0)


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    """A divisor that is shared widely is inverted once, as multiplying is several times as fast."""
    if rounding_mode is not None:
        return _floor_divide(x, y) if rounding_mode == "floor" else NotImplemented
    if not isinstance(x, Tensor) or not x.is_floating_point():
        shared = False
    elif isinstance(y, Tensor):
        of_x, of_y = (math.prod(for_one_point(each.shape)) for each in (x, y))
        shared = y.dtype == x.dtype and of_x > 4 * of_y
    else:
        shared = y != 0
    return x * (1 / y) if shared else _elementwise("div", x, y)


def _floor_divide(x: Any, y: Any) -> Any:
    if torch.result_type(x, y).is_floating_point:
        raise NotImplementedError("only integers' remainders and rounded quotients can be fused")
    y = y.where(y != 0, 1) if isinstance(y, Tensor) else y or 1  # A CPU would end the process.
    quotient = _elementwise("quotient", x, y)
    return quotient - ((quotient * y != x) & ((x < 0) ^ (y < 0))).long()


def _polynomial(terms: Sequence[Any], at: Tensor) -> Tensor:
    return functools.reduce(lambda total, term: total * at + term, terms)


def _sine(x: Any, shift: float = 0) -> Any:
    """sin(x + shift pi) in single precision, for angles of up to some thousands. Others stay bounded."""
    if x.dtype != torch.float32:
        return NotImplemented
    rounder = 1.5 * 2**23  # Adding it leaves no fraction.
    half_turns = x * (1 / math.pi) + shift + rounder - rounder
    rest = x - (half_turns - shift) * 3.140625 - (half_turns - shift) * (math.pi - 3.140625)
    rest = rest.clamp(-2, 2)
    series = [(-1) ** order / math.factorial(2 * order + 1) for order in range(6, -1, -1)]
    return rest * _polynomial(series, rest * rest) * (1 - 2 * (half_turns.int() & 1))


def _erfinv(x: Any) -> Any:
    """In single precision (Giles, "Approximating the erfinv function", 2010)."""
    w = -((1 - x) * (1 + x)).log()
    middle = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087)
    middle += (-0.00125372503, -0.00417768164, 0.246640727, 1.50140941)  # type: ignore[assignment]
    tails = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773)
    tails += (-0.0076224613, 0.00943887047, 1.00167406, 2.83297682)  # type: ignore[assignment]
    return x * _polynomial(middle, w - 2.5).where(w < 5, _polynomial(tails, w.sqrt() - 3).abs())


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Any:
    """Rows of a table are read where they lie. Along a fixed axis, each choice is tried."""
    graph, dim = _graph([x, index]), dim % x.ndim
    x, index = as_symbols(graph, x, x.dtype), as_symbols(graph, index, torch.int64)
    for other, size in enumerate(index.shape):
        if other != dim and size != x.shape[other]:
            x = x.narrow(other, 0, size)
    if x.shape[dim] == sizes.STAND_INS["m"]:
        rows = iter(index.numbers.flatten().tolist())
        at_any_row = Symbols(graph, x.numbers.expand_as(index.numbers), x.dtype, index.shape)
        return at_any_row.mapped(lambda number: graph.at_row(number, next(rows)))
    found = x.narrow(dim, 0, 1)
    for place in range(1, x.shape[dim]):
        found = torch.where(index == place, x.narrow(dim, place, 1), found)
    return found.expand(index.shape)


def _index_select(x: Any, dim: int, index: Any) -> Any:
    dim %= x.ndim
    rows = index.view([-1 if axis == dim else 1 for axis in range(x.ndim)])
    return _gather(x, dim, rows.expand(*x.shape[:dim], -1, *x.shape[dim + 1 :]))


def _nearest(queries: Any, query_lengths: Any, points: Any, lengths: Any, k: int, *_: Any) -> Any:
    """The search of a table, with k = 1. Every row is tried, so it suits a few thousand."""
    if (named := letters(points.shape[1])) not in ("", "m"):
        raise MixingError("a search", named[0])
    if k != 1 or query_lengths is not None or points.shape[1] != sizes.STAND_INS["m"]:
        return NotImplemented
    graph = points.graph
    table = [graph.nodes[number] for number in points.numbers.flatten().tolist()]
    if any(node.operation != "read" or node[:3] != table[0][:3] for node in table) or (
        len({node.detail[0] for node in table}) > 1 or graph.axis("m") not in table[0].operands
    ):
        raise NotImplementedError("a fused search needs its table as one argument")
    count = graph.constant(2**31 - 1) if lengths is None else lengths.clamp(min=0).numbers.item()
    found = [
        graph.add("nearest", torch.int64, *query, count, detail=tuple(node.detail for node in table))
        for query in as_symbols(graph, queries, queries.dtype).numbers[0].tolist()
    ]
    return Symbols(graph, torch.tensor(found).view(1, -1, 1), torch.int64, (*queries.shape[:2], 1))


def _filled(x: Any, shape: Any, value: float, dtype: torch.dtype | None = None, **_: Any) -> Any:
    return as_symbols(x.graph, value, dtype or x.dtype).expand(shape)


def _product(x: Any, y: Any) -> Any:
    return (x.unsqueeze(-1) * y.unsqueeze(-3)).sum(-2)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + (-x).exp())


def _norm(x: Any, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return _sum(x * x, dim, keepdim).sqrt() if (order, dtype) == (2, None) else NotImplemented


def _cross(x: Any, y: Any, dim: int = -1) -> Any:
    return x.roll(-1, dim) * y.roll(1, dim) - x.roll(1, dim) * y.roll(-1, dim)


def _primitive(operation: str) -> Callable[..., Symbols]:
    return functools.partial(_elementwise, operation)


_COPYING = {"clone", "roll", "flip", "repeat", "slice_backward", "select_backward"}
_REARRANGING = {
    *(
        "alias",
        "detach",
        "view",
        "unsafe_view",
        "expand",
        "squeeze",
        "unsqueeze",
        "permute",
        "transpose",
        "t",
    ),
    *("slice", "select", "split", "split_with_sizes", "unbind", *_COPYING),
}
_RULES: dict[str, Callable[..., Any]] = {
    "cat": _joined,
    "stack": lambda parts, dim=0: _joined([part.unsqueeze(dim) for part in parts], dim),
    **{name: _primitive(name) for name in ("mul", "sqrt", "exp", "log", "where", *COMPARISONS)},
    **{f"bitwise_{name}": _primitive(name) for name in ("and", "or", "xor")},
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "abs": lambda x: _elementwise("abs", x) if x.is_floating_point() else x.where(x >= 0, -x),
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
    "to_copy": lambda x, dtype=None, **_: as_symbols(x.graph, x, dtype or x.dtype),
    "zeros_like": lambda x, **options: _filled(x, x.shape, 0, **options),
    "ones_like": lambda x, **options: _filled(x, x.shape, 1, **options),
    "new_zeros": lambda x, shape, **options: _filled(x, shape, 0, **options),
    "new_full": _filled,
    "any": lambda x, dim=None, keepdim=False: _folded(torch.logical_or, x.bool(), dim, keepdim),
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
