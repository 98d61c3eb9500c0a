"""Programs as Triton kernels, with a point in each thread."""

import hashlib
import linecache
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from sumi_refiner.ops.fusion.graph import COMPARISONS, Node
from sumi_refiner.ops.fusion.program import GRID, Program
from sumi_refiner.ops.triton_backend.common import INFINITY

BLOCK = 64
SWEEP_BLOCK = 512  # A program with reductions takes a whole cloud, so it needs more threads.
STEP = tl.constexpr(32)  # Rows of a table that a search tries at a time.

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "quotient": "//",
    "lshift": "<<",
    "rshift": ">>",
    **dict(zip(("and", "or", "xor", *COMPARISONS), ("&", "|", "^", "<", "<=", "==", "!="), strict=True)),
}


def compile_program(program: Program) -> Callable[[Sequence[Tensor], list[int]], None]:
    """Return a function that runs `program` on its tensors and numbers."""
    block = SWEEP_BLOCK if program.passes else BLOCK
    source = _Writer(program, block).source()
    # Triton reads a kernel's source through `inspect`, which looks here.
    file = f"<fused {hashlib.sha256(source.encode()).hexdigest()[:20]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names: dict[str, Any] = {"tl": tl, "nearest": nearest, "__name__": __name__}
    exec(compile(source, file, "exec"), names)
    kernel = triton.jit(names["fused"], do_not_specialize=[f"g{place}" for place in range(program.numbers)])

    def launch(tensors: Sequence[Tensor], numbers: list[int]) -> None:
        clouds, shares, points = numbers[: len(GRID)]
        programs = clouds * shares * (1 if program.passes else -(-points // block))
        with torch.cuda.device_of(tensors[0]):
            kernel[(programs,)](*tensors, *numbers, num_warps=min(block // 32, 8), enable_fp_fusion=True)

    return launch


@triton.jit
def nearest(
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    xs: tl.tensor,
    ys: tl.tensor,
    zs: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
) -> tl.tensor:
    """The lowest of the rows nearest to each (x, y, z), in a table whose columns start at xs, ys and zs."""
    least, found = tl.full(x.shape, INFINITY, tl.float32), tl.zeros(x.shape, tl.int32)
    for first in range(0, count.to(tl.int32), STEP):
        rows = tl.minimum(first + tl.arange(0, STEP), count.to(tl.int32) - 1)[:, None]
        to_x = x[None, :] - tl.load(xs + rows * stride)
        to_y = y[None, :] - tl.load(ys + rows * stride)
        to_z = z[None, :] - tl.load(zs + rows * stride)
        squared = to_x * to_x + to_y * to_y + to_z * to_z
        squared = tl.where(squared < INFINITY, squared, INFINITY)
        best = tl.min(squared, 0)
        row = tl.min(tl.where(squared == best[None, :], rows, 2**31 - 1), 0)
        least, found = tl.minimum(best, least), tl.where(best < least, row, found)
    return found.to(tl.int64)


class _Writer:
    """Writes a program as Triton source. Tensors are t0, t1, ..., and the numbers of a launch g0, g1, ..."""

    def __init__(self, program: Program, block: int) -> None:
        self.program, self.graph, self.block = program, program.graph, block
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.indent = "    "

    def source(self) -> str:
        program, varies = self.program, self.graph.varies
        self._line(f"runs = {1 if program.passes else f'tl.cdiv(g2, {self.block})'}")
        self._line("share = (tl.program_id(0) // runs).to(tl.int64)")
        self._line("b, s = share // g1, share % g1")
        for reductions in program.passes:
            self._reduce(reductions)
        self._evaluate([store for store in program.stores if not varies[store]])
        if varying := [store for store in program.stores if varies[store]]:
            with self._points():
                self._evaluate(varying)
        parameters = [f"t{place}" for place in range(len(program.layouts))]
        parameters += [f"g{place}" for place in range(program.numbers)]
        return "\n".join([f"def fused({', '.join(parameters)}):", *self.lines, ""])

    def _reduce(self, reductions: list[int]) -> None:
        nodes = {f"r{number}": self.graph.nodes[number] for number in reductions}
        for name, node in nodes.items():
            lowest = -math.inf if node.dtype.is_floating_point else -(2**63)
            self._line(
                f"{name} = {_full(0 if node.operation == 'total' else lowest, node.dtype, self.block)}"
            )
        with self._points():
            for name, node in nodes.items():
                self._evaluate(node.operands)
                term = self.names[node.operands[0]]
                if node.operation == "total":
                    self._line(f"{name} = tl.where(real, {name} + {term}, {name})")
                else:
                    self._line(f"{name} = tl.where({name} < {term}, {term}, {name})")
        for number, (name, node) in zip(reductions, nodes.items(), strict=True):
            self._assign(number, f"tl.{'sum' if node.operation == 'total' else 'max'}({name}, 0)")

    @contextmanager
    def _points(self) -> Iterator[None]:
        """Threads past the last point repeat it, so that no load needs a mask."""
        known, indent, first = dict(self.names), self.indent, f"tl.program_id(0) % runs * {self.block}"
        if self.program.passes:
            self._line(f"for first in range(0, g2, {self.block}):")
            self.indent, first = 2 * indent, "first"
        self._line(f"places = {first} + tl.arange(0, {self.block})")
        self._line("n, real = tl.minimum(places, g2 - 1).to(tl.int64), places < g2")
        yield
        self.names, self.indent = known, indent

    def _evaluate(self, wanted: Sequence[int]) -> None:
        for number in self.graph.in_order(wanted, self.names):
            self._assign(number, self._expression(self.graph.nodes[number], self.graph.varies[number]))

    def _expression(self, node: Node, varies: bool) -> str:
        (operation, dtype, _, detail), operands = node, [self.names[each] for each in node.operands]
        if operation == "constant":
            return _full(detail, dtype)
        if operation in ("given", "axis"):
            return f"g{detail} + {_full(0, torch.int64)}" if operation == "given" else detail
        if operation in ("load", "store"):
            address = "t{} + {} + {} + {} * {}".format(*detail, *operands[:3])
            if operation == "load":
                return f"tl.load({address}){' != 0' * (dtype == torch.bool)}"  # Some versions load a byte.
            return f"tl.store({address}, {operands[3]}{', mask=real' if varies else ''})"
        if operation == "nearest":
            query = [f"{each} + {_full(0, torch.float32, self.block)}" for each in operands[:3]]
            table = [f"t{detail} + {offset}" for offset in operands[3:6]]
            rows = f"nearest({', '.join([*query, *table, *operands[6:]])})"
            return rows if varies else f"tl.max({rows}, 0)"
        if operation in ("cast", "bits"):
            return f"{operands[0]}.to({_type(dtype)}, bitcast={operation == 'bits'})"
        if operation in _OPERATORS:
            return f" {_OPERATORS[operation]} ".join(operands)
        return f"tl.{operation}({', '.join(operands)})"

    def _assign(self, number: int, expression: str) -> None:
        self.names[number] = f"v{len(self.lines)}"
        self._line(
            expression if expression.startswith("tl.store") else f"{self.names[number]} = {expression}"
        )

    def _line(self, text: str) -> None:
        self.lines.append(self.indent + text)


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _full(value: float, dtype: torch.dtype, *shape: int) -> str:
    if dtype == torch.bool:  # Triton 3.0's interpreter has no such constants.
        return f"{_full(value, torch.int32, *shape)} != 0"
    written = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({shape}, {written}, {_type(dtype)})"
