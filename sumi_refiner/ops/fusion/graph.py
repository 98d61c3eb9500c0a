"""The work of one point, as a graph of operations on single numbers."""

from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

REDUCTIONS = ("total", "greatest")
COMPARISONS = ("lt", "le", "eq", "ne")


class Node(NamedTuple):
    """An `operation` on earlier nodes. `detail` is a constant, an axis's letter or a tensor's place."""

    operation: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    detail: Any = None


class Graph:
    """Nodes by number, each kept once. Node 0 is zero, so that what torch pads with zeros is right."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.varies: list[bool] = []  # Whether a node differs from point to point.
        self._numbers: dict[Node, int] = {}
        self.constant(0, torch.float32)

    def add(self, operation: str, dtype: torch.dtype, *operands: int, detail: Any = None) -> int:
        if (simpler := self._simplified(operation, operands)) is not None:
            return simpler
        node = Node(operation, dtype, operands, detail)
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
            inherited = operation not in REDUCTIONS and any(self.varies[each] for each in operands)
            self.varies.append(inherited or (operation, detail) == ("axis", "n"))
        return number

    def constant(self, value: float, dtype: torch.dtype = torch.int64) -> int:
        kinds: dict[torch.dtype, Any] = {torch.bool: bool, torch.float32: np.float32, torch.float64: float}
        value = kinds.get(dtype, int)(value)
        return self.add("constant", dtype, detail=float(value) if dtype.is_floating_point else int(value))

    def axis(self, letter: str) -> int:
        return self.add("axis", torch.int64, detail=letter)

    def cast(self, number: int, dtype: torch.dtype) -> int:
        node = self.nodes[number]
        if node.dtype == dtype:
            return number
        if node.operation == "constant":
            return self.constant(node.detail, dtype)
        if dtype == torch.bool:
            return self.add("ne", dtype, number, self.constant(0, node.dtype))
        return self.add("cast", dtype, number)

    def at_row(self, number: int, row: int) -> int:
        """What a node that reads tables is at their `row`."""
        replaced = {self.axis("m"): row}
        for each in self.in_order([number], replaced):
            operation, dtype, operands, detail = self.nodes[each]
            moved = tuple(replaced[old] for old in operands)
            if operation in REDUCTIONS and moved != operands and self.varies[row]:
                raise NotImplementedError(f"a table's {operation} cannot be gathered at each point's own row")
            replaced[each] = self.add(operation, dtype, *moved, detail=detail)
        return replaced[number]

    def in_order(self, wanted: Iterable[int], known: Container[int] = ()) -> Iterator[int]:
        """The nodes that `wanted` needs beyond those `known`, as late as can be, to save registers."""
        seen: set[int] = set()
        stack = [(number, False) for number in wanted][::-1]
        while stack:
            number, ready = stack.pop()
            if ready:
                yield number
            elif number not in seen and number not in known:
                seen.add(number)
                stack += [(number, True), *((each, False) for each in self.nodes[number].operands[::-1])]

    def _simplified(self, operation: str, operands: tuple[int, ...]) -> int | None:
        """Gradients and identity matrices are mostly zeros and ones. Zero times even NaN is zero."""
        if operation not in ("add", "sub", "mul", "where"):
            return None
        first, second = (
            node.detail if node.operation == "constant" else None
            for node in (self.nodes[operands[0]], self.nodes[operands[1]])
        )
        if operation == "where":
            return None if first is None else operands[1 if first else 2]
        if operation == "mul" and (first == 0 or second == 1):
            return operands[0]
        if operation == "mul":
            return operands[1] if second == 0 or first == 1 else None
        if second == 0:
            return operands[0]
        return operands[1] if first == 0 and operation == "add" else None
