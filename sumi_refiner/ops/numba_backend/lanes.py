"""A numba type for 16 numbers that are worked on at once.

It is an LLVM vector, which becomes whatever SIMD instructions the CPU has. The kernels spell their vector
work out with it because numba's automatic vectoriser gives up on minima, masks and short loops.
Operators accept a scalar on the right. Arrays must be C-contiguous, and their bounds are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16

Lanes = Any  # For annotations: values of this type exist only inside compiled code.


class LanesType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), WIDTH))


def operation(result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a numba function of `emit(builder, *values)`; `result_type` maps argument types to its type."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def function(*arguments: Any) -> Any:
            raise NotImplementedError(f"{emit.__name__} runs only in code compiled by numba")

        @type_callable(function)
        def _type(context: Any) -> Any:
            return result_type

        @lower_builtin(function, types.VarArg(types.Any))
        def _lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            arguments = [
                context.make_array(kind)(context, builder, value).data
                if isinstance(kind, types.Array)
                else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            result = emit(builder, *arguments)
            if isinstance(result, list):
                return context.make_tuple(builder, signature.return_type, result)
            return context.get_dummy_value() if result is None else result

        return function

    return decorate


def _shuffle(builder: ir.IRBuilder, vector: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), WIDTH)(order))


def _spread(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    undefined = ir.VectorType(scalar.type, WIDTH)(ir.Undefined)
    return _shuffle(builder, builder.insert_element(undefined, scalar, ir.IntType(32)(0)), [0] * WIDTH)


def _address(
    builder: ir.IRBuilder, data: ir.Value, block: ir.Value, axes: int = 1, axis: int = 0
) -> ir.Value:
    """Point at [block, axis, 0] of an array of shape (blocks, axes, WIDTH)."""
    start = builder.mul(block, block.type(axes * WIDTH))
    return builder.gep(data, [builder.add(start, block.type(axis * WIDTH))])


def _as_vector(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.bitcast(address, ir.VectorType(address.type.pointee, WIDTH).as_pointer())


def _compare(builder: ir.IRBuilder, symbol: str, first: ir.Value, second: ir.Value) -> ir.Value:
    integers = isinstance(first.type.element, ir.IntType)
    return (builder.icmp_signed if integers else builder.fcmp_ordered)(symbol, first, second)


def _extreme(builder: ir.IRBuilder, symbol: str, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(_compare(builder, symbol, first, second), first, second)


def _reduce(builder: ir.IRBuilder, symbol: str, vector: ir.Value) -> ir.Value:
    for distance in (8, 4, 2, 1):
        swapped = _shuffle(builder, vector, [lane ^ distance for lane in range(WIDTH)])
        vector = _extreme(builder, symbol, vector, swapped)
    return builder.extract_element(vector, ir.IntType(32)(0))


@operation(lambda scalar: LanesType(scalar))
def spread(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Copy a scalar to every lane."""
    return _spread(builder, scalar)


@operation(lambda array, block: LanesType(array.dtype))
def load(builder: ir.IRBuilder, data: ir.Value, block: ir.Value) -> ir.Value:
    """Read the block-th 16 numbers of an array."""
    return builder.load(_as_vector(builder, _address(builder, data, block)), align=4)


@operation(lambda array, block, lanes: types.none if lanes.dtype == array.dtype else None)
def store(builder: ir.IRBuilder, data: ir.Value, block: ir.Value, lanes: ir.Value) -> None:
    """Write the block-th 16 numbers of an array."""
    builder.store(lanes, _as_vector(builder, _address(builder, data, block)), align=4)


@operation(lambda array, block, lane: LanesType(array.dtype))
def load_one(builder: ir.IRBuilder, data: ir.Value, block: ir.Value, lane: ir.Value) -> ir.Value:
    """Read one number of the block-th 16 into every lane."""
    return _spread(builder, builder.load(builder.gep(_address(builder, data, block), [lane])))


@operation(lambda array, block: types.UniTuple(LanesType(array.dtype), 3))
def load_points(builder: ir.IRBuilder, data: ir.Value, block: ir.Value) -> list[ir.Value]:
    """Read the (x, y, z) of 16 points from a (blocks, 3, 16) array."""
    addresses = [_address(builder, data, block, 3, axis) for axis in range(3)]
    return [builder.load(_as_vector(builder, address), align=4) for address in addresses]


@operation(lambda array, block, lane: types.UniTuple(LanesType(array.dtype), 3))
def load_one_point(builder: ir.IRBuilder, data: ir.Value, block: ir.Value, lane: ir.Value) -> list[ir.Value]:
    """Read the (x, y, z) of one point of a (blocks, 3, 16) array into every lane."""
    addresses = [builder.gep(_address(builder, data, block, 3, axis), [lane]) for axis in range(3)]
    return [_spread(builder, builder.load(address)) for address in addresses]


@operation(lambda mask, chosen, other: chosen if chosen == other else None)
def where(builder: ir.IRBuilder, mask: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
    return builder.select(mask, chosen, other)


@operation(lambda lanes: lanes.dtype)
def smallest(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    return _reduce(builder, "<", lanes)


@operation(lambda lanes: lanes.dtype)
def largest(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    return _reduce(builder, ">", lanes)


@operation(lambda lanes: lanes)
def root(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    name = f"llvm.sqrt.v{WIDTH}{lanes.type.element.intrinsic_name}"
    signature = ir.FunctionType(lanes.type, [lanes.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [lanes])


@operation(lambda lanes: LanesType(types.int32))
def tag_with_lane(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    """Return integers that sort nearly as the non-negative `lanes` do, and equal their lane modulo 16."""
    integers = ir.VectorType(ir.IntType(32), WIDTH)
    bits = builder.bitcast(builder.fptrunc(lanes, ir.VectorType(ir.FloatType(), WIDTH)), integers)
    # Without the sign, which a NaN may have.
    return builder.or_(builder.and_(bits, integers([2**31 - WIDTH] * WIDTH)), integers(list(range(WIDTH))))


@operation(lambda mask: types.int64)
def as_bits(builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
    """Pack a mask into an integer, with lane 0 as its lowest bit."""
    return builder.zext(builder.bitcast(mask, ir.IntType(WIDTH)), ir.IntType(64))


@operation(lambda bits: types.int64)
def first_lane(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Return the position of the lowest set bit."""
    return builder.cttz(bits, ir.IntType(1)(0))


@operation(lambda bits: types.int64)
def count_lanes(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.ctpop(bits)


def minimum(first: Lanes, second: Lanes) -> Lanes:
    raise NotImplementedError("minimum runs only in code compiled by numba")


def maximum(first: Lanes, second: Lanes) -> Lanes:
    raise NotImplementedError("maximum runs only in code compiled by numba")


def _register_operator(
    function: Callable[..., Any], emit: Callable[..., Any], gives_mask: bool = False
) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        def result_type(first: Any, second: Any) -> Any:
            if isinstance(first, LanesType) and (second == first or isinstance(second, types.Number)):
                return LanesType(types.boolean) if gives_mask else first
            return None

        return result_type

    @lower_builtin(function, LanesType, types.Any)
    def _lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (first, second), (first_type, second_type) = values, signature.args
        if second_type != first_type:
            second = _spread(builder, context.cast(builder, second, second_type, first_type.dtype))
        return emit(builder, first, second)


# No fast-math flags, and so no fused multiply-add: results match the torch back end bit for bit on any CPU.
_register_operator(operator.add, ir.IRBuilder.fadd)
_register_operator(operator.sub, ir.IRBuilder.fsub)
_register_operator(operator.mul, ir.IRBuilder.fmul)
_register_operator(operator.truediv, ir.IRBuilder.fdiv)
_register_operator(operator.and_, ir.IRBuilder.and_)
_register_operator(operator.or_, ir.IRBuilder.or_)
_register_operator(operator.xor, ir.IRBuilder.xor)
_register_operator(operator.lshift, ir.IRBuilder.shl)
_register_operator(operator.rshift, ir.IRBuilder.lshr)
_register_operator(operator.lt, lambda builder, a, b: _compare(builder, "<", a, b), gives_mask=True)
_register_operator(operator.le, lambda builder, a, b: _compare(builder, "<=", a, b), gives_mask=True)
_register_operator(operator.eq, lambda builder, a, b: _compare(builder, "==", a, b), gives_mask=True)
_register_operator(minimum, lambda builder, a, b: _extreme(builder, "<", a, b))
_register_operator(maximum, lambda builder, a, b: _extreme(builder, ">", a, b))
