"""Telling, while a function is traced, which of a tensor's axes are the lettered ones.

A trace is of one point, but its tensors claim a prime size for each letter. Torch's own rules for shapes then
carry the letters through every view and broadcast, and what would mix points shows as work along such a size.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

STAND_INS = {"b": 173, "s": 179, "n": 7919, "m": 7877}

_ADVICE = {
    "n": "sees one point at a time: use `total`, `average`, `greatest`, `row_of_greatest`, `within`, "
    "`row_numbers` or `row_count`, or pass the tensor again as a table (m)",
    "m": "has no loop over a table, which can only be gathered from or searched",
}
# These name axes, but leave each element of a lettered one to itself, or check for themselves.
_WORK_ALONG_NO_AXIS = {
    *("squeeze", "unsqueeze", "permute", "transpose", "stack"),
    *("gather", "index_select", "slice_backward", "select_backward"),
}


class MixingError(ValueError):
    """An `operation` that needs several elements of a lettered `axis`, where a kernel has one."""

    def __init__(self, operation: str, axis: str) -> None:
        advice = _ADVICE.get(axis, f"sees one element of {axis} at a time: do this outside the function")
        super().__init__(f"{operation} along axis {axis} cannot be fused, since a kernel {advice}")
        self.operation, self.axis = operation, axis


@functools.cache
def letters(size: int) -> str:
    """The lettered axes that are flattened into an axis of this `size`."""
    return "".join(letter for letter, prime in STAND_INS.items() if size and size % prime == 0)


def for_one_point(shape: Sequence[int]) -> list[int]:
    """`shape` with one element along each lettered axis."""
    return [size // math.prod(STAND_INS[letter] for letter in letters(size)) for size in shape]


def for_all_points(shape: Sequence[int], axes: str) -> list[int]:
    """Undo `for_one_point`, for a tensor with the pattern `axes`."""
    return [STAND_INS.get(axis, size) for axis, size in zip(axes, shape, strict=True)]


def described(shape: Sequence[int]) -> str:
    """`shape` in letters, as "(n, 3)"."""
    sizes = zip(for_one_point(shape), map(letters, shape), strict=True)
    return f"({', '.join(named if named and fixed == 1 else f'{fixed}{named}' for fixed, named in sizes)})"


def broadcast(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    if len(set(shapes)) == 1:
        return tuple(shapes[0])
    try:
        return np.broadcast_shapes(*shapes)  # Torch's own imports sympy.
    except ValueError:
        advice = "; a table can only be gathered from or searched"
        has_table = any(STAND_INS["m"] in shape for shape in shapes)
        raise ValueError(
            f"cannot broadcast {' with '.join(map(described, shapes))}{advice * has_table}"
        ) from None


def check_shape(shape: Sequence[int], of_one_point: Sequence[int]) -> None:
    if any(map(letters, of_one_point)):
        raise NotImplementedError(f"a fixed axis of {tuple(of_one_point)} is too long to be fused")
    if len(set(named := "".join(map(letters, shape)))) < len(named):
        raise MixingError("pairing each element with every other", max(named, key=named.count))


def check_operation(name: str, function: Any, shape: Sequence[int], args: Any, kwargs: Any) -> None:
    """Refuse an aten `function` whose `dim` is a lettered axis of its first tensor, which has `shape`."""
    if name in _WORK_ALONG_NO_AXIS or not any(map(letters, shape)):
        return
    names, defaults = _arguments(function)
    given = defaults | dict(zip(names, args, strict=False)) | kwargs
    if name == "slice" and not given["start"] and given["step"] == 1 and (given["end"] or 0) >= 2**62:
        return  # x[:]
    for key in given.keys() & {"dim", "dims"}:
        for dim in [given[key]] if isinstance(given[key], int) else given[key] or range(len(shape)):
            if named := letters(shape[dim]):
                raise MixingError(f"`{name}`", named[0])


@functools.cache
def _arguments(function: Any) -> tuple[list[str], dict[str, Any]]:
    defaults = {each.name: each.default_value for each in function._schema.arguments}
    return list(defaults), defaults


def check_view(before: Sequence[int], after: Sequence[int]) -> None:
    """Refuse a view that deals elements out among the points anew, as from (n, 3) to (3, n)."""
    for prime in set(STAND_INS.values()).intersection(before, after):
        if math.prod(before[: before.index(prime)]) != math.prod(after[: after.index(prime)]):
            raise MixingError(f"a view of {described(before)} as {described(after)}", letters(prime))


def check_constant(value: float) -> None:
    """Refuse the usual numbers that come of reading a size: N, its neighbours, and their inverses."""
    for letter in "nm":
        size = STAND_INS[letter]
        if any(value == each or value == 1 / each for each in (size - 1, size, size + 1)):
            raise ValueError(
                f"a fused function cannot compute with the size of axis {letter}: use `row_count`"
            )
