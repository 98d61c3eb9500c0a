"""Sorted lists of neighbours, one a lane, which take in eight candidates at a time by sorting networks.

A list's entries are keys: a squared distance, then a row to settle ties. They live in the slots of a
(slots, 2, 16) array of the distances' dtype, which only `store_key` and `load_key` can read or write.

Distances are never negative, so their bits sort as they do. A float32 distance and its row therefore fit in
one float64 that sorts as the pair does, and ordering two keys is one minimum and one maximum, with no branch.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from sumi_refiner.ops.numba_backend.compiling import helper
from sumi_refiner.ops.numba_backend.lanes import WIDTH, LanesType, operation, spread
from sumi_refiner.ops.numba_backend.tree import NO_ROW

BLOCK = 8
MOST_SINGLES = 3  # Passing more keys than this one by one costs more than passing a padded block.

# Lanes that go through a network together: a register of keys, so that two blocks stay in registers.
_GROUP = 8 if "+avx512f" in get_host_cpu_features() else 4
# Added to a packed distance, or a key at distance 0 would be subnormal, and `set_flush_denormal` wipes those.
_BIAS = 1 << 20
# The lanes in the order that x86 interleaves them in, with a single instruction for each register.
_PACKED_LANES = [0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15]

_INTEGERS = ir.VectorType(ir.IntType(32), WIDTH)

Key = list[ir.Value]  # One packed vector, or the distances and the rows.


@helper
def list_slots(k: int) -> int:
    """Return how many slots a list of k keys takes. Those before the last k hold the lowest possible key."""
    return k if k > BLOCK and k % BLOCK <= MOST_SINGLES else k + -k % BLOCK


@helper
def clear(keys: np.ndarray, slots: int, k: int) -> None:
    """Make the first `slots` slots an empty list of k keys, at infinity and with NO_ROW."""
    for slot in range(slots - k):
        store_key(keys, slot, spread(keys.dtype.type(0)), spread(np.int32(0)))
    for slot in range(slots - k, slots):
        store_key(keys, slot, spread(keys.dtype.type(np.inf)), spread(NO_ROW))


@helper
def take_in(keys: np.ndarray, slots: int, candidates: int) -> None:
    """Keep in the first `slots` slots the lowest of their keys and of the block at `candidates`."""
    start = slots - BLOCK
    _keep_lowest(keys, start, candidates)
    while start >= BLOCK:
        start -= BLOCK
        _merge_blocks(keys, start)
    while start:
        start -= 1
        _merge_single(keys, start)


@operation(lambda keys, slot, distances, rows: types.none)
def store_key(
    builder: ir.IRBuilder, keys: ir.Value, slot: ir.Value, distances: ir.Value, rows: ir.Value
) -> None:
    if _packed(keys):
        high = builder.add(builder.bitcast(distances, _INTEGERS), _INTEGERS([_BIAS] * WIDTH))
        words = [_pick(builder, rows, high, [lane + half for lane in _PACKED_LANES for half in (0, WIDTH)])]
    else:
        words = [distances, builder.sitofp(rows, distances.type)]
    for word, address in zip(words, _addresses(builder, keys, slot, words[0].type), strict=True):
        builder.store(word, address, align=4)


@operation(lambda keys, slot: types.Tuple([LanesType(keys.dtype), LanesType(types.int32)]))
def load_key(builder: ir.IRBuilder, keys: ir.Value, slot: ir.Value) -> list[ir.Value]:
    """Return the distances and the rows in a slot."""
    floats = ir.VectorType(keys.type.pointee, WIDTH)
    if not _packed(keys):
        distances, rows = (builder.load(each, align=4) for each in _addresses(builder, keys, slot, floats))
        return [distances, builder.fptosi(rows, _INTEGERS)]
    (address,) = _addresses(builder, keys, slot, ir.VectorType(ir.IntType(32), 2 * WIDTH))
    both = builder.load(address, align=4)
    rows, high = (
        _pick(builder, both, both, [2 * _PACKED_LANES.index(lane) + half for lane in range(WIDTH)])
        for half in (0, 1)
    )
    return [builder.bitcast(builder.sub(high, _INTEGERS([_BIAS] * WIDTH)), floats), rows]


@operation(lambda keys, start, candidates: types.none)
def _keep_lowest(builder: ir.IRBuilder, keys: ir.Value, start: ir.Value, candidates: ir.Value) -> None:
    """Replace the sorted block at `start` with the lowest of its keys and the unsorted `candidates`."""
    slots = _run(builder, start, BLOCK) + _run(builder, candidates, BLOCK)
    network = [*_sorting(range(BLOCK, 2 * BLOCK)), *_merging(range(2 * BLOCK))]
    _apply(builder, keys, slots, network, kept=BLOCK)


@operation(lambda keys, start: types.none)
def _merge_blocks(builder: ir.IRBuilder, keys: ir.Value, start: ir.Value) -> None:
    """Sort the two sorted blocks that follow each other from `start`."""
    _apply(builder, keys, _run(builder, start, 2 * BLOCK), _merging(range(2 * BLOCK)), kept=2 * BLOCK)


@operation(lambda keys, start: types.none)
def _merge_single(builder: ir.IRBuilder, keys: ir.Value, start: ir.Value) -> None:
    """Move the key at `start` to its place in the sorted block after it."""
    network = [(place, place + 1) for place in range(BLOCK)]
    _apply(builder, keys, _run(builder, start, BLOCK + 1), network, kept=BLOCK + 1)


def _sorting(places: range) -> Iterator[tuple[int, int]]:
    """Yield the pairs to put in order to sort a power of two of places: Batcher's odd-even merge sort."""
    if len(places) > 1:
        yield from _sorting(places[: len(places) // 2])
        yield from _sorting(places[len(places) // 2 :])
        yield from _merging(places)


def _merging(places: range) -> Iterator[tuple[int, int]]:
    """Yield the pairs of `_sorting` that are left once both halves are sorted."""
    if len(places) == 2:
        yield places[0], places[1]
    else:
        yield from _merging(places[::2])
        yield from _merging(places[1::2])
        yield from zip(places[1:-1:2], places[2::2], strict=True)


def _apply(
    builder: ir.IRBuilder,
    keys: ir.Value,
    slots: Sequence[ir.Value],
    network: Iterable[tuple[int, int]],
    kept: int,
) -> None:
    """Run `network` on `slots` and write back the first `kept`. LLVM drops the work for the others."""
    vector = ir.VectorType(ir.DoubleType(), _GROUP)
    with cgutils.for_range(builder, ir.IntType(64)(WIDTH // _GROUP)) as group:
        addresses = [
            [builder.gep(word, [group.index]) for word in _addresses(builder, keys, slot, vector)]
            for slot in slots
        ]
        values = [[builder.load(word, align=4) for word in words] for words in addresses]
        for first, second in network:
            values[first], values[second] = _in_order(builder, values[first], values[second])
        for key, words in zip(values[:kept], addresses, strict=False):
            for word, address in zip(key, words, strict=True):
                builder.store(word, address, align=4)


def _in_order(builder: ir.IRBuilder, first: Key, second: Key) -> tuple[Key, Key]:
    def choose(mask: ir.Value, chosen: Key, other: Key) -> Key:
        return [builder.select(mask, *words) for words in zip(chosen, other, strict=True)]

    lower = builder.fcmp_ordered("<", first[0], second[0])
    if len(first) == 2:
        tied = builder.fcmp_ordered("==", first[0], second[0])
        lower = builder.or_(lower, builder.and_(tied, builder.fcmp_ordered("<", first[1], second[1])))
    return choose(lower, first, second), choose(lower, second, first)


def _packed(keys: ir.Value) -> bool:
    return isinstance(keys.type.pointee, ir.FloatType)


def _addresses(builder: ir.IRBuilder, keys: ir.Value, slot: ir.Value, kind: ir.Type) -> list[ir.Value]:
    """Point at the start of each word of a slot's keys, as a `kind`."""
    start = builder.gep(keys, [builder.mul(slot, slot.type(2 * WIDTH))])
    words = [start] if _packed(keys) else [start, builder.gep(start, [slot.type(WIDTH)])]
    return [builder.bitcast(word, kind.as_pointer()) for word in words]


def _run(builder: ir.IRBuilder, start: ir.Value, count: int) -> list[ir.Value]:
    return [builder.add(start, start.type(step)) for step in range(count)]


def _pick(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))
