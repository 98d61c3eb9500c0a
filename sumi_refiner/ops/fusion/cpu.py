"""Programs as machine code, through numba. Eight points are worked on at once, one in each SIMD lane."""

import array
import functools
import hashlib
import math
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sumi_refiner.ops.fusion.graph import COMPARISONS, Node
from sumi_refiner.ops.fusion.program import GRID, Program
from sumi_refiner.ops.team import run_native

LANES = 8
RUN = 128  # Adjacent points that one thread takes together.
WORK_A_CLAIM = 50_000  # Operations, for which a thread asks at a time.
WORK_A_SEARCH = 5_000
SEARCHED_AT_ONCE = 8

_INDEX, _LANE = ir.IntType(64), ir.IntType(32)
_TYPES = {
    torch.float32: ir.FloatType(),
    torch.float64: ir.DoubleType(),
    torch.int64: _INDEX,
    torch.int32: _LANE,
    torch.bool: ir.IntType(1),
}
_SYMBOLS = dict(zip(COMPARISONS, ("<", "<=", "==", "!="), strict=True))
_ON_INTEGERS = {"and": "and_", "or": "or_", "lshift": "shl", "rshift": "ashr", "quotient": "sdiv"}
# A launch is an int64 array: the next run to claim, how many to claim at once, the points in a run, the
# program's numbers, and the tensors' addresses.
_HEADER = 3


def compile_program(program: Program) -> Callable[[Sequence[Tensor], list[int]], None]:
    """Return a function that runs `program` on its tensors and numbers."""
    compiled = _compiled(program)
    work = sum(WORK_A_SEARCH if node.operation == "nearest" else 1 for node in program.graph.nodes)

    def launch(tensors: Sequence[Tensor], numbers: list[int]) -> None:
        clouds, shares, points = numbers[: len(GRID)]
        run = points if program.passes else min(points, RUN)
        runs, at_once = clouds * shares * -(-points // run), WORK_A_CLAIM // (work * run) + 1
        table = array.array("q", [0, at_once, run, *numbers, *(tensor.data_ptr() for tensor in tensors)])
        run_native(compiled.ctypes, table.buffer_info()[0], min(torch.get_num_threads(), runs // at_once))

    return launch


def _entry(table: Any) -> None:
    body(table)  # type: ignore[name-defined]  # noqa: F821


def _compiled(program: Program) -> Any:
    @intrinsic
    def body(typing: Any, table: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            _Writer(program, builder, values[0]).write()
            return context.get_dummy_value()

        return numba.void(table), generate

    # numba keys its cache by a function's name, so the name stands for all that the code depends on.
    content = repr((program.graph.nodes, *program[1:5])).encode() + Path(__file__).read_bytes()
    entry = types.FunctionType(_entry.__code__, {"body": body, "__name__": __name__})
    entry.__qualname__ = f"fused_{hashlib.sha256(content).hexdigest()[:20]}"
    signature = numba.void(numba.types.voidptr)
    try:
        return numba.cfunc(signature, cache=True)(entry)
    except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
        # No cache folder can be written, or its files are another user's or cut short.
        return numba.cfunc(signature)(entry)


class _Writer:
    """Writes a program in LLVM's language. A node that varies is a vector, and any other a scalar."""

    def __init__(self, program: Program, builder: ir.IRBuilder, table: ir.Value) -> None:
        self.program, self.graph, self.builder = program, program.graph, builder
        self.table = builder.bitcast(table, _INDEX.as_pointer())
        self.given = [
            builder.load(builder.gep(self.table, [_INDEX(place)]))
            for place in range(1, _HEADER + program.numbers + len(program.layouts))
        ]
        self.numbers = self.given[_HEADER - 1 :]
        self.tensors = [
            builder.inttoptr(address, _in_memory(layout.dtype).as_pointer())
            for address, layout in zip(self.numbers[program.numbers :], program.layouts, strict=True)
        ]
        self.axes: dict[str, ir.Value] = {}
        self.values: dict[Any, Any] = {}
        self.quads = self._find_quads()

    def write(self) -> None:
        builder, (at_once, run, clouds, shares, points) = self.builder, self.given[:5]
        runs_a_share = builder.udiv(builder.add(points, builder.sub(run, _INDEX(1))), run)
        runs = builder.mul(builder.mul(clouds, shares), runs_a_share)
        claim, work, done = (builder.append_basic_block(name) for name in ("claim", "work", "done"))
        builder.branch(claim)
        builder.position_at_end(claim)
        first = builder.atomic_rmw("add", self.table, at_once, "monotonic")
        builder.cbranch(builder.icmp_signed("<", first, runs), work, done)
        builder.position_at_end(work)
        with self._loop(first, self._least(builder.add(first, at_once), runs), 1) as index:
            share, start = (
                builder.udiv(index, runs_a_share),
                builder.mul(builder.urem(index, runs_a_share), run),
            )
            self.axes = {"b": builder.udiv(share, shares), "s": builder.urem(share, shares)}
            self._write_run(start, self._least(builder.add(start, run), points))
        builder.branch(claim)
        builder.position_at_end(done)

    def _write_run(self, start: ir.Value, end: ir.Value) -> None:
        for reductions in self.program.passes:
            self._reduce(reductions, end)
        varying = [store for store in self.program.stores if self.graph.varies[store]]
        self._evaluate([store for store in self.program.stores if not self.graph.varies[store]])
        if varying:
            with self._points(start, end):
                self._evaluate(varying)

    def _reduce(self, reductions: list[int], end: ir.Value) -> None:
        builder, nodes = self.builder, [self.graph.nodes[number] for number in reductions]
        neutral = [_constant(_neutral(node), node.dtype, True) for node in nodes]
        totals = [cgutils.alloca_once_value(builder, value) for value in neutral]
        with self._points(_INDEX(0), end) as is_new:
            for node, total, nothing in zip(nodes, totals, neutral, strict=True):
                self._evaluate(node.operands)
                term = builder.select(is_new, self._vector(self.values[node.operands[0]]), nothing)
                builder.store(self._combine(node, builder.load(total), term), total)
        for number, node, total in zip(reductions, nodes, totals, strict=True):
            lanes = builder.load(total)
            for distance in (4, 2, 1):
                swapped = _shuffle(builder, lanes, lanes, [lane ^ distance for lane in range(LANES)])
                lanes = self._combine(node, lanes, swapped)
            self.values[number] = builder.extract_element(lanes, _LANE(0))

    def _combine(self, node: Node, first: ir.Value, second: ir.Value) -> ir.Value:
        if node.operation == "total":
            return self._arithmetic("add", node.dtype, first, second)
        return self.builder.select(self._arithmetic("lt", node.dtype, first, second), second, first)

    @contextmanager
    def _loop(self, start: ir.Value, end: ir.Value, step: int) -> Iterator[ir.Value]:
        known = dict(self.values)
        with cgutils.for_range_slice(self.builder, start, end, _INDEX(step)) as (index, _):
            yield index
        self.values = known

    @contextmanager
    def _points(self, start: ir.Value, end: ir.Value) -> Iterator[ir.Value]:
        """Loop over points, with the mask of those not seen yet: the last eight overlap earlier ones."""
        builder = self.builder
        with self._loop(start, end, LANES) as index:
            self.first_point = self._least(index, builder.sub(end, _INDEX(LANES)))
            lanes = ir.VectorType(_INDEX, LANES)(list(range(LANES)))
            self.axes["n"] = builder.add(self._vector(self.first_point), lanes)
            yield builder.icmp_signed(">=", self.axes["n"], self._vector(index))

    def _evaluate(self, wanted: Sequence[int]) -> None:
        for number in self.graph.in_order(wanted, self.values):
            self.values[number] = self._value(self.graph.nodes[number], self.graph.varies[number])

    def _value(self, node: Node, varies: bool) -> Any:
        operation, dtype, _, detail = node
        if operation == "constant":
            return _constant(detail, dtype, False)
        if operation in ("given", "axis"):
            return self.numbers[detail] if operation == "given" else self.axes[detail]
        if operation in ("load", "store", "nearest"):
            return getattr(self, f"_{operation}")(node, varies)
        operands = [
            self._vector(self.values[each]) if varies else self.values[each] for each in node.operands
        ]
        source = self.graph.nodes[node.operands[-1]].dtype
        if operation == "bits":
            return self.builder.bitcast(operands[0], _like(operands[0], _LANE))
        if operation == "cast":
            return self._cast(operands[0], source, dtype)
        return self._arithmetic(operation, source, *operands)

    def _arithmetic(self, operation: str, dtype: torch.dtype, *operands: ir.Value) -> ir.Value:
        builder, real = self.builder, dtype.is_floating_point
        if operation == "where":
            return builder.select(*operands)
        if operation in _SYMBOLS:
            on_reals = builder.fcmp_unordered if operation == "ne" else builder.fcmp_ordered
            on_integers = builder.icmp_unsigned if dtype == torch.bool else builder.icmp_signed
            return (on_reals if real else on_integers)(_SYMBOLS[operation], *operands)
        if operation in ("exp", "log"):
            if dtype != torch.float32:
                raise NotImplementedError(f"{operation} can be fused only in float32")
            return (_exp if operation == "exp" else _log)(_Numbers(builder, operands[0])).value
        if operation in ("sqrt", "abs"):
            return _intrinsic(
                builder, {"abs": "fabs"}.get(operation, operation), operands[0].type, operands[0]
            )
        if real:
            return getattr(builder, f"f{operation}")(*operands, flags=["contract"])
        return getattr(builder, _ON_INTEGERS.get(operation, operation))(*operands)

    def _cast(self, value: ir.Value, source: torch.dtype, dtype: torch.dtype) -> ir.Value:
        builder, kind, wider = self.builder, _like(value, _TYPES[dtype]), dtype.itemsize > source.itemsize
        if source == torch.bool:
            return (builder.uitofp if dtype.is_floating_point else builder.zext)(value, kind)
        if source.is_floating_point and dtype.is_floating_point:
            return (builder.fpext if wider else builder.fptrunc)(value, kind)
        if source.is_floating_point:  # The plain conversion of a NaN is undefined.
            return _intrinsic(builder, f"fptosi.sat.{_name(kind)}", kind, value)
        return (builder.sitofp if dtype.is_floating_point else builder.sext if wider else builder.trunc)(
            value, kind
        )

    def _addresses(self, node: Node, shift: int) -> list[ir.Value]:
        """Where a load or store goes: one address, of a scalar or a vector, or one for each lane."""
        builder, (offset, row, stride) = self.builder, node.operands[:3]
        if (key := (node.detail[0], offset, row, stride)) not in self.values:
            tensor = builder.gep(self.tensors[node.detail[0]], [self.values[offset]])
            if not self.graph.varies[row]:
                self.values[key] = [tensor]
            elif self._is_adjacent(node):
                self.values[key] = [builder.gep(tensor, [self.first_point])]
            else:
                self.values[key] = [
                    builder.gep(tensor, [builder.mul(self._lane(row, lane), self.values[stride])])
                    for lane in range(LANES)
                ]
        addresses = [builder.gep(start, [_INDEX(shift)]) for start in self.values[key]]
        return [_as_vector(builder, addresses[0], LANES)] if self._is_adjacent(node) else addresses

    def _is_adjacent(self, node: Node) -> bool:
        row, stride = (self.graph.nodes[each] for each in node.operands[1:3])
        return row.operation == "axis" and stride == Node("constant", torch.int64, (), 1)

    def _lane(self, number: int, lane: int) -> ir.Value:
        if self.graph.nodes[number].operation == "axis":
            return self.builder.add(self.first_point, _INDEX(lane))
        return self.builder.extract_element(self.values[number], _LANE(lane))

    def _find_quads(self) -> dict[Node, list[Node]]:
        """Loads and stores that are among four adjacent floats of each lane's row. Those move together."""
        rows: dict[Any, dict[int, Node]] = {}
        for number in self.graph.in_order(self.program.stores):
            node = self.graph.nodes[number]
            moves = node.operation in ("load", "store") and node.dtype == torch.float32
            if moves and self.graph.varies[node.operands[1]] and not self._is_adjacent(node):
                rows.setdefault((node.detail[0], node.operands[:3]), {})[node.detail[1]] = node
        quads: dict[Node, list[Node]] = {}
        for by_shift in rows.values():
            for shift in sorted(by_shift):
                quad = [by_shift[each] for each in range(shift, shift + 4) if each in by_shift]
                if len(quad) == 4 and quad[0] not in quads:
                    quads |= dict.fromkeys(quad, quad)
        return quads

    def _load(self, node: Node, varies: bool) -> ir.Value:
        builder = self.builder
        if (quad := self.quads.get(node)) is not None:
            if node not in self.values:
                rows = [
                    builder.load(_as_vector(builder, each, 4), align=4)
                    for each in self._addresses(node, quad[0].detail[1])
                ]
                pairs = [_shuffle(builder, rows[lane], rows[lane + 4], range(LANES)) for lane in range(4)]
                self.values.update(zip(quad, _transposed(builder, pairs), strict=True))
            return self.values[node]
        parts = [
            builder.load(each, align=node.dtype.itemsize) for each in self._addresses(node, node.detail[1])
        ]
        value = self._joined(parts) if len(parts) > 1 else parts[0]
        return builder.trunc(value, _like(value, _TYPES[torch.bool])) if node.dtype == torch.bool else value

    def _store(self, node: Node, varies: bool) -> None:
        builder = self.builder
        if (quad := self.quads.get(node)) is not None:
            if node == quad[-1]:  # Stores come in the order of their addresses.
                pairs = _transposed(builder, [self._vector(self.values[each.operands[3]]) for each in quad])
                for lane, address in enumerate(self._addresses(node, quad[0].detail[1])):
                    half = range(4) if lane < 4 else range(4, 8)
                    row = _shuffle(builder, pairs[lane % 4], pairs[lane % 4], half)
                    builder.store(row, _as_vector(builder, address, 4), align=4)
            return
        addresses, value = self._addresses(node, node.detail[1]), self.values[node.operands[3]]
        value = self._vector(value) if varies else value
        if node.dtype == torch.bool:
            value = builder.zext(value, _like(value, _in_memory(torch.bool)))
        for lane, address in enumerate(addresses):
            part = builder.extract_element(value, _LANE(lane)) if len(addresses) > 1 else value
            builder.store(part, address, align=node.dtype.itemsize)

    def _nearest(self, node: Node, varies: bool) -> ir.Value:
        """Find the nearest block of rows, which takes fewer instructions a row, and then the row in it."""
        builder, (*operands, stride, count) = self.builder, [self.values[each] for each in node.operands]
        query = [_Numbers(builder, self._vector(value)) for value in operands[:3]]
        columns = [builder.gep(self.tensors[node.detail], [offset]) for offset in operands[3:]]
        last = builder.sub(count, _INDEX(1))
        infinite = _Numbers(builder, _constant(math.inf, torch.float32, True)).bits()
        least, found = (cgutils.alloca_once_value(builder, each) for each in (infinite, infinite.type(None)))

        def distance(rows: list[ir.Value]) -> ir.Value:
            """Squared, as bits: they sort as the numbers do, and NaN comes last. One row, or one a lane."""
            places, gaps = [builder.mul(row, stride) for row in rows], []
            for own, column in zip(query, columns, strict=True):
                gaps.append(
                    own - self._joined([builder.load(builder.gep(column, [each])) for each in places])
                )
            return (gaps[0] * gaps[0] + gaps[1] * gaps[1] + gaps[2] * gaps[2]).bits()

        def lesser(first: ir.Value, second: ir.Value) -> ir.Value:
            return builder.select(builder.icmp_unsigned("<", first, second), first, second)

        def offer(bits: ir.Value, rows: ir.Value) -> None:
            best = builder.load(least)
            builder.store(lesser(bits, best), least)
            builder.store(
                builder.select(builder.icmp_unsigned("<", bits, best), rows, builder.load(found)), found
            )

        whole = builder.and_(count, _INDEX(-SEARCHED_AT_ONCE))
        with self._loop(_INDEX(0), whole, SEARCHED_AT_ONCE) as first:
            block = [distance([builder.add(first, _INDEX(each))]) for each in range(SEARCHED_AT_ONCE)]
            offer(functools.reduce(lesser, block), self._vector(builder.trunc(first, _LANE)))
        with self._loop(whole, count, 1) as row:
            offer(distance([row]), self._vector(builder.trunc(row, _LANE)))
        starts = builder.load(found)
        builder.store(infinite, least)
        with self._loop(_INDEX(0), self._least(count, _INDEX(SEARCHED_AT_ONCE)), 1) as step:
            lanes = [
                builder.zext(builder.extract_element(starts, _LANE(lane)), _INDEX) for lane in range(LANES)
            ]
            bits = distance([self._least(builder.add(each, step), last) for each in lanes])
            offer(bits, builder.add(starts, self._vector(builder.trunc(step, _LANE))))
        rows = builder.zext(builder.load(found), ir.VectorType(_INDEX, LANES))
        return rows if varies else builder.extract_element(rows, _LANE(0))

    def _joined(self, parts: list[ir.Value]) -> ir.Value:
        """A vector of one scalar, or of one for each lane."""
        if len(parts) == 1:
            return self._vector(parts[0])
        value = ir.VectorType(parts[0].type, LANES)(ir.Undefined)
        for lane, part in enumerate(parts):
            value = self.builder.insert_element(value, part, _LANE(lane))
        return value

    def _vector(self, value: ir.Value) -> ir.Value:
        if isinstance(value.type, ir.VectorType):
            return value
        kind = ir.VectorType(value.type, LANES)
        if isinstance(value, ir.Constant):
            return kind([value] * LANES)
        one = self.builder.insert_element(kind(ir.Undefined), value, _LANE(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(_LANE, LANES)(None))

    def _least(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)


class _Numbers:
    """A float32 scalar or vector with operators, for formulas."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: Any) -> "_Numbers":
        return self._apply(self.builder.fadd, other, flags=["contract"])

    def __sub__(self, other: Any) -> "_Numbers":
        return self._apply(self.builder.fsub, other, flags=["contract"])

    def __mul__(self, other: Any) -> "_Numbers":
        return self._apply(self.builder.fmul, other, flags=["contract"])

    def __truediv__(self, other: Any) -> "_Numbers":
        return self._apply(self.builder.fdiv, other)

    def unless(self, tested: "_Numbers", symbol: str, limit: float, other: Any) -> "_Numbers":
        """These numbers, but `other` where `tested` is `symbol` than `limit`."""
        chosen = self.builder.fcmp_ordered(symbol, tested.value, self._operand(limit))
        return _Numbers(self.builder, self.builder.select(chosen, self._operand(other), self.value))

    def polynomial(self, *terms: float) -> "_Numbers":
        total = self * terms[0] + terms[1]
        for term in terms[2:]:
            total = total * self + term
        return total

    def bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, _like(self.value, _LANE))

    def whole(self, value: int) -> ir.Value:
        return _constant(value, torch.int32, isinstance(self.value.type, ir.VectorType))

    def from_bits(self, bits: ir.Value) -> "_Numbers":
        return _Numbers(self.builder, self.builder.bitcast(bits, self.value.type))

    def _operand(self, other: Any) -> ir.Value:
        if isinstance(other, int | float):
            return _constant(other, torch.float32, isinstance(self.value.type, ir.VectorType))
        return other.value if isinstance(other, _Numbers) else other

    def _apply(self, instruction: Any, other: Any, **options: Any) -> "_Numbers":
        return _Numbers(self.builder, instruction(self.value, self._operand(other), **options))


def _exp(x: _Numbers) -> _Numbers:
    """LLVM would call the C library once a lane. Results that are not normal numbers become 0 or infinite."""
    rounder = 1.5 * 2**23 + 127  # Adding it leaves the nearest integer, as an exponent, in the low bits.
    shifted = x * math.log2(math.e) + rounder
    power = shifted - rounder
    rest = x - power * 0.693359375 - power * -2.12194440e-4  # ln 2, in an exact part and a small one
    series = rest.polynomial(*(1 / math.factorial(order) for order in range(7, -1, -1)))
    result = series * x.from_bits(x.builder.shl(shifted.bits(), x.whole(23)))
    return result.unless(x, "<", -87, 0).unless(x, ">", 88.3, math.inf)


def _log(x: _Numbers) -> _Numbers:
    """x = 2^p m with m near 1, and ln m = 2 artanh((m - 1) / (m + 1))."""
    builder, root_of_half = x.builder, 0x3F3504F3
    power = builder.ashr(builder.sub(x.bits(), x.whole(root_of_half)), x.whole(23))
    near_one = x.from_bits(builder.sub(x.bits(), builder.shl(power, x.whole(23))))
    ratio = (near_one - 1) / (near_one + 1)
    result = (ratio * ratio).polynomial(2 / 9, 2 / 7, 2 / 5, 2 / 3, 2) * ratio
    result = _Numbers(builder, builder.sitofp(power, x.value.type)) * math.log(2) + result
    return x.unless(x, "<", math.inf, result).unless(x, "==", 0, -math.inf).unless(x, "<", 0, math.nan)


def _transposed(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose the 4 x 4 matrix in the low halves of four vectors, and the one in their high halves."""
    a, b, c, d = vectors
    for pattern in ((0, 8, 1, 9, 4, 12, 5, 13), (0, 1, 8, 9, 4, 5, 12, 13)):
        a, c, b, d = (
            _shuffle(builder, first, second, [each + skip for each in pattern])
            for first, second in ((a, b), (c, d))
            for skip in (0, 2)
        )
    return [a, c, b, d]


def _shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(_LANE, len(order))(list(order)))


def _as_vector(builder: ir.IRBuilder, address: ir.Value, count: int) -> ir.Value:
    return builder.bitcast(address, ir.VectorType(address.type.pointee, count).as_pointer())


def _neutral(node: Node) -> float:
    return 0 if node.operation == "total" else -math.inf if node.dtype.is_floating_point else -(2**63)


def _constant(value: float, dtype: torch.dtype, vector: bool) -> ir.Constant:
    scalar = _TYPES[dtype](float(value) if dtype.is_floating_point else value)
    return ir.VectorType(scalar.type, LANES)([scalar] * LANES) if vector else scalar


def _in_memory(dtype: torch.dtype) -> ir.Type:
    return ir.IntType(8) if dtype == torch.bool else _TYPES[dtype]


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element


def _name(kind: ir.Type) -> str:
    return (
        f"v{LANES}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
    )


def _intrinsic(builder: ir.IRBuilder, name: str, kind: ir.Type, value: ir.Value) -> ir.Value:
    signature = ir.FunctionType(kind, [value.type])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{_name(value.type)}")
    return builder.call(function, [value])
