"""From a torch function to a program: its graph, with an address for everything that it reads and writes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sumi_refiner.ops.fusion.graph import REDUCTIONS, Graph
from sumi_refiner.ops.fusion.tracing import Symbols

GRID = "bsn"
FIXED = "."
# A cloud of a new size needs a new plan for every kernel that reads it, though most tensors are as before.
_remembered = functools.lru_cache(maxsize=4096)

Sizes = tuple[int, ...]


class Layout(NamedTuple):
    """What a kernel is compiled for, of one tensor.

    Attributes:
        axes: a letter for each axis whose size may change, and a dot for each of the others.
        shape: with 1 for the lettered axes.
        strides: None for those that are given at each launch.
    """

    dtype: torch.dtype
    axes: str
    shape: tuple[int, ...]
    strides: tuple[int | None, ...]

    @classmethod
    @_remembered
    def of(cls, dtype: torch.dtype, axes: str, shape: Sizes, strides: Sizes) -> "Layout":
        """Strides are compiled in for adjacent points, and for fixed axes that lie packed together."""
        fixed = tuple(size if axis == FIXED else 1 for axis, size in zip(axes, shape, strict=True))
        known: list[int | None] = []
        packed = 1
        for axis, size, stride in reversed(list(zip(axes, shape, strides, strict=True))):
            if axis != FIXED:
                known.append(1 if (axis, stride) == ("n", 1) else None)
            elif size > 1 and stride in (1, packed):
                known.append(stride)
                packed = stride * size
            else:
                known.append(None if size > 1 else 0)
        return cls(dtype, axes, fixed, tuple(known[::-1]))

    @_remembered
    def numbers(self, shape: Sizes, strides: Sizes) -> Sizes:
        """What a launch says of a tensor: its open strides, and the rows of a table."""
        given = zip(self.strides, shape, strides, strict=True)
        steps = [stride * (size > 1) for known, size, stride in given if known is None]
        return *steps, *(size for axis, size in zip(self.axes, shape, strict=True) if axis == "m")


class Program(NamedTuple):
    """A kernel's work. A launch gives it the tensors, then `numbers`: the grid's sizes and each `Layout`'s.

    Attributes:
        layouts: of the arguments, and then of the results.
        passes: the reductions that each sweep over the points finds, before any store.
        stores: a node for each element of each result.
        differentiable: for each result, whether it depends on an argument that needs a gradient.
    """

    graph: Graph
    layouts: list[Layout]
    numbers: int
    passes: list[list[int]]
    stores: list[int]
    differentiable: list[bool]


@_remembered
def contiguous_strides(shape: Sizes) -> Sizes:
    return tuple(math.prod(shape[place + 1 :]) for place in range(len(shape)))


def spelt_out(pattern: str, count: int) -> str:
    """A `pattern` for `count` axes, with dots in place of its star."""
    return pattern.replace("*", FIXED * (count - len(pattern) + 1))


def write_program(
    function: Any,
    arguments: Sequence[Layout],
    needs_gradient: Sequence[bool],
    result_patterns: Sequence[str],
) -> Program:
    """Run `function` on symbols, for one point of one cloud."""
    graph, symbols = Graph(), []
    for place, (layout, needed) in enumerate(zip(arguments, needs_gradient, strict=True)):
        rows = [graph.axis(axis) for axis in layout.axes if axis != FIXED]
        reads = [graph.add("read", layout.dtype, *rows, detail=(place, at)) for at in _elements(layout)]
        symbols.append(
            Symbols(graph, torch.tensor(reads).view(layout.shape), layout.dtype).requires_grad_(needed)
        )
    results = function(*symbols)

    layouts = list(arguments)
    for result, pattern in zip(results, result_patterns, strict=True):
        axes = spelt_out(pattern, result.ndim)
        # Any size above 1 shows which strides do not depend on the lettered axes.
        shape = tuple(size if axis == FIXED else 2 for axis, size in zip(axes, result.shape, strict=True))
        layouts.append(Layout.of(result.dtype, axes, shape, contiguous_strides(shape)))

    addressed = _Addressed(graph, layouts)
    stores = [
        addressed.store(place, at, graph.cast(number, result.dtype))
        for place, result in enumerate(results, len(arguments))
        for at, number in zip(_elements(layouts[place]), result.numbers.flatten().tolist(), strict=True)
    ]
    differentiable = [result.requires_grad for result in results]
    passes = _passes(addressed.graph, stores)
    return Program(addressed.graph, layouts, addressed.numbers, passes, stores, differentiable)


def _elements(layout: Layout) -> Any:
    return itertools.product(*map(range, layout.shape))


def _passes(graph: Graph, stores: list[int]) -> list[list[int]]:
    """Reductions go in the earliest sweep by which all that they need is known."""
    depths: dict[int, int] = {}
    passes: dict[int, list[int]] = {}
    for number in graph.in_order(stores):
        node = graph.nodes[number]
        depths[number] = max((depths[each] for each in node.operands), default=0)
        if node.operation in REDUCTIONS:
            passes.setdefault(depths[number], []).append(number)
            depths[number] += 1
    return [passes[depth] for depth in sorted(passes)]


class _Addressed:
    """A copy of a graph in which a "load" or "store" is at `offset + row * stride + shift`.

    The first three are its operands, and only `row` varies. Its detail is the tensor's place and `shift`.
    """

    def __init__(self, traced: Graph, layouts: list[Layout]) -> None:
        self.graph, self._traced, self._layouts = Graph(), traced, layouts
        self._copies: dict[int, int] = {}
        self.numbers = len(GRID)
        self._strides, self._table_rows = [], []
        for layout in layouts:
            self._strides.append(
                [self._given() if each is None else self.graph.constant(each) for each in layout.strides]
            )
            self._table_rows.append(self._given() if "m" in layout.axes else 0)

    def store(self, place: int, at: tuple[int, ...], number: int) -> int:
        graph, layout = self.graph, self._layouts[place]
        for each in self._traced.in_order([number], self._copies):
            self._copies[each] = self._copy(each)
        value = self._copies[number]
        rows = [graph.axis(axis) for axis in layout.axes if axis != FIXED]
        return graph.add(
            "store",
            layout.dtype,
            *self._address(place, at, rows),
            value,
            detail=(place, self._shift(place, at)),
        )

    def _copy(self, number: int) -> int:
        graph, (operation, dtype, old, detail) = self.graph, self._traced.nodes[number]
        operands = [self._copies[each] for each in old]
        if (operation, detail) == ("axis", "m"):
            raise ValueError("a table can only be gathered from or searched")
        if operation == "size":
            return self._table_rows[detail]
        if operation == "read":
            return graph.add(
                "load",
                dtype,
                *self._address(detail[0], detail[1], operands),
                detail=(detail[0], self._shift(*detail)),
            )
        if operation == "nearest":
            *query, count = operands
            place = detail[0][0]
            axes = self._layouts[place].axes
            rows = [graph.constant(0) if axis == "m" else graph.axis(axis) for axis in axes if axis != FIXED]
            offsets = [
                graph.add(
                    "add", dtype, self._address(place, at, rows)[0], graph.constant(self._shift(place, at))
                )
                for _, at in detail
            ]
            count, stride = self._least(count, self._table_rows[place]), self._strides[place][axes.index("m")]
            return graph.add("nearest", dtype, *query, *offsets, stride, count, detail=place)
        return graph.add(operation, dtype, *operands, detail=detail)

    def _address(self, place: int, at: tuple[int, ...], rows: list[int]) -> tuple[int, int, int]:
        graph, given = self.graph, iter(rows)
        offset = zero = graph.constant(0)
        varying = []
        layout = self._layouts[place]
        for axis, index, known, stride in zip(
            layout.axes, at, layout.strides, self._strides[place], strict=True
        ):
            if axis == FIXED and known is not None:
                continue
            row = graph.constant(index) if axis == FIXED else next(given)
            if axis == "m" and row != zero:  # No index may lead outside its table.
                row = self._least(
                    row, graph.add("sub", torch.int64, self._table_rows[place], graph.constant(1))
                )
                row = graph.add("where", torch.int64, graph.add("lt", torch.bool, row, zero), zero, row)
            if graph.varies[row]:
                varying.append((row, stride))
            else:
                offset = graph.add("add", torch.int64, offset, graph.add("mul", torch.int64, row, stride))
        if len(varying) > 1:
            steps = [graph.add("mul", torch.int64, *pair) for pair in varying]
            varying = [(graph.add("add", torch.int64, *steps), graph.constant(1))]
        return offset, *(varying[0] if varying else (zero, zero))

    def _shift(self, place: int, at: tuple[int, ...]) -> int:
        return sum(
            index * (stride or 0) for index, stride in zip(at, self._layouts[place].strides, strict=True)
        )

    def _least(self, first: int, second: int) -> int:
        return self.graph.add(
            "where", torch.int64, self.graph.add("lt", torch.bool, first, second), first, second
        )

    def _given(self) -> int:
        self.numbers += 1
        return self.graph.add("given", torch.int64, detail=self.numbers - 1)
