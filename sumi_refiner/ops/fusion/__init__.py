"""Plain torch functions on single points, run as one kernel each.

Geometry is hundreds of small operations on every point. `fused` runs such a function once on symbols, for one
point, and compiles what it did: through numba for a CPU, and Triton for CUDA. The function stays the only
statement of its logic, gradient included, and is itself what runs wherever a kernel cannot.
"""

import functools
import importlib
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sumi_refiner.ops.fusion.axes import (
    average,
    greatest,
    row_count,
    row_numbers,
    row_of_greatest,
    total,
    within,
)
from sumi_refiner.ops.fusion.program import (
    GRID,
    Layout,
    Program,
    contiguous_strides,
    spelt_out,
    write_program,
)
from sumi_refiner.ops.fusion.sizes import described, for_all_points
from sumi_refiner.ops.fusion.tracing import Symbols, as_symbols

__all__ = [
    "are_ordinary",
    "average",
    "fused",
    "greatest",
    "row_count",
    "row_numbers",
    "row_of_greatest",
    "total",
    "within",
]

FEWEST_POINTS = 8
_DTYPES = (torch.float32, torch.int64, torch.int32, torch.bool)

Function = TypeVar("Function", bound=Callable[..., Any])
Launch = Callable[[Sequence[Tensor], list[int]], None]


def fused(signature: str) -> Callable[[Function], Function]:
    """Run a function of tensors as one kernel. Its results are equal up to rounding.

    `signature` has a pattern for each positional argument and each result, as in "bn., bm., bn. -> b*n":

        b, s, n   axes of any size, along which the work is the same: clouds, anything more, and points
        m         the rows of a table, which is only gathered from, or searched by `knn_indices` with k = 1
        . and *   an axis, and any number of axes, for whose sizes the kernel is compiled

    Along a lettered axis, the function must go through `axes.py` to reduce, count or number. A plain `sum`,
    slice or the like along one raises a ValueError when the kernel is compiled. An argument may be
    None. Keyword arguments and outside tensors are compiled in, so pass tensors by position.

    It runs as it is written for float64 and half types, under `torch.compile` and export, on other devices,
    for shapes that do not fit the patterns (only b broadcasts), and when a table or a broadcast argument
    needs a gradient. So it does, with a warning, if it works in place or calls an operation with no rule.
    """
    arguments, results = (tuple(side.replace(",", " ").split()) for side in signature.split("->"))

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def run(*tensors: Tensor | None, **constants: Any) -> Any:
            if torch.compiler.is_compiling() or not are_ordinary(tensors):
                return function(*tensors, **constants)
            if constants and any(isinstance(value, Tensor) for value in constants.values()):
                return function(*tensors, **constants)
            typed = tuple((name, value, type(value)) for name, value in constants.items())  # 1 is not 1.0.
            missing = tuple(tensor is None for tensor in tensors)
            given = [tensor for tensor in tensors if tensor is not None]
            found = _run(_Formula(function, arguments, results, missing, typed), given)
            return found[0] if len(results) == 1 else tuple(found)

        return cast(Function, run)

    return decorate


class _Formula(NamedTuple):
    """A function with its patterns and constants. Called with the tensors that are not `missing`."""

    function: Callable[..., Any]
    all_arguments: tuple[str, ...]
    results: tuple[str, ...]
    missing: tuple[bool, ...]
    constants: tuple[tuple[str, Any, type], ...]

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(
            each for each, absent in zip(self.all_arguments, self.missing, strict=False) if not absent
        )

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        given, constants = iter(tensors), {name: value for name, value, _ in self.constants}
        found = self.function(*(None if absent else next(given) for absent in self.missing), **constants)
        return [found] if len(self.results) == 1 else found


class _Gradient(NamedTuple):
    """From a formula's arguments and the gradients of its `used` results, those of its `wanted` arguments."""

    formula: _Formula
    wanted: tuple[bool, ...]
    used: tuple[bool, ...]

    @property
    def arguments(self) -> tuple[str, ...]:
        return *self.formula.arguments, *_chosen(self.formula.results, self.used)

    @property
    def results(self) -> tuple[str, ...]:
        return _chosen(self.formula.arguments, self.wanted)

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        again = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        with torch.enable_grad():
            inputs = [
                tensor.view_as(tensor)
                if again and tensor.requires_grad
                else tensor.detach().requires_grad_(wanted)
                for tensor, wanted in zip(tensors, self.wanted, strict=False)
            ]
            outputs, sources = _chosen(self.formula(*inputs), self.used), _chosen(inputs, self.wanted)
            found = torch.autograd.grad(
                outputs, sources, tensors[len(inputs) :], create_graph=again, allow_unused=True
            )
        return [
            torch.zeros_like(source) if each is None else each
            for each, source in zip(found, sources, strict=True)
        ]


class _Plan(NamedTuple):
    """A launch for arguments of known sizes and strides."""

    launch: Launch
    numbers: list[int]
    results: list[tuple[tuple[int, ...], torch.dtype]]
    differentiable: list[bool]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        results = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self.results]
        self.launch([*tensors, *results], self.numbers)
        return results


class _Differentiated(torch.autograd.Function):
    """The backward kernel repeats what it needs of the forward one, so only the arguments are kept."""

    @staticmethod
    def forward(context: Any, formula: _Formula, plan: _Plan, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = plan.run(tensors)
        context.formula, context.differentiable = formula, plan.differentiable
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*_chosen(results, [not each for each in plan.differentiable]))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wanted = tuple(context.needs_input_grad[2:])
        used = tuple(  # Autograd's own zeros, as from `sgn`, have no memory for a kernel to read.
            live and each is not None and not each._is_zerotensor()
            for each, live in zip(gradients, context.differentiable, strict=True)
        )
        if not any(used):
            return (None,) * (2 + len(wanted))
        gradient, tensors = (
            _Gradient(context.formula, wanted, used),
            [*context.saved_tensors, *_chosen(gradients, used)],
        )
        plain = torch.is_grad_enabled() or not are_ordinary(tensors)
        found = iter(gradient(*tensors) if plain else _run(gradient, tensors))
        return None, None, *(next(found) if each else None for each in wanted)


def _chosen(values: Sequence[Any], mask: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(value for value, chosen in zip(values, mask, strict=True) if chosen)


def are_ordinary(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, which nothing is tracing."""
    return (
        all(tensor is None or type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors)
        and not torch._C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()
        and forward_ad._current_level < 0
    )


def _run(formula: _Formula | _Gradient, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.get_default_dtype() != torch.float32:  # It decides the type of an integer times a fraction.
        return formula(*tensors)
    learning = torch.is_grad_enabled()
    facts = [
        (each.dtype, each.shape, each.stride(), each.device, learning and each.requires_grad)
        for each in tensors
    ]
    plan = _plan(formula, *facts)
    if plan is None:
        return formula(*tensors)
    return _Differentiated.apply(formula, plan, *tensors) if any(plan.differentiable) else plan.run(tensors)


@functools.lru_cache(maxsize=4096)
def _plan(formula: _Formula | _Gradient, *facts: Any) -> _Plan | None:
    """None if no kernel suits these dtypes, shapes, strides, devices and needs of a gradient."""
    dtypes, shapes, strides, devices, needs_gradient = zip(*facts, strict=True)
    compiler = _compiler(devices[0]) if len(set(devices)) == 1 else None
    if compiler is None or not all(dtype in _DTYPES for dtype in dtypes) or not all(map(math.prod, shapes)):
        return None
    axes = [spelt_out(pattern, len(shape)) for pattern, shape in zip(formula.arguments, shapes, strict=True)]
    if list(map(len, axes)) != list(map(len, shapes)):
        return None
    sizes = [dict(zip(*pair, strict=True)) for pair in zip(axes, shapes, strict=True)]
    grid = {axis: max(each.get(axis, 1) for each in sizes) for axis in GRID}
    for each in sizes:  # Only b broadcasts: one row would be counted, summed and read as though it were all.
        if any(
            each.get(axis, size) != size and (axis, each[axis]) != ("b", 1) for axis, size in grid.items()
        ):
            return None
    if "n" in "".join(axes) and grid["n"] < FEWEST_POINTS:
        return None
    for each in _chosen(sizes, needs_gradient):  # Its gradient would be a sum over several threads' work.
        if "m" in each or any(each.get(axis) != grid[axis] for axis in GRID if axis in "".join(axes)):
            return None

    layouts = tuple(map(Layout.of, dtypes, axes, shapes, strides))
    if (kernel := _kernel(formula, layouts, needs_gradient, compiler)) is None:
        return None
    program, launch = kernel
    results = [
        (
            tuple(grid.get(axis, size) for axis, size in zip(layout.axes, layout.shape, strict=True)),
            layout.dtype,
        )
        for layout in program.layouts[len(layouts) :]
    ]
    shapes += tuple(shape for shape, _ in results)
    strides += tuple(contiguous_strides(shape) for shape, _ in results)
    numbers = list(grid.values())
    for layout, shape, steps in zip(program.layouts, shapes, strides, strict=True):
        numbers += layout.numbers(shape, steps)
    return _Plan(launch, numbers, results, program.differentiable)


@functools.cache
def _kernel(
    formula: _Formula | _Gradient,
    layouts: tuple[Layout, ...],
    needs_gradient: tuple[bool, ...],
    compiler: Callable[[Program], Launch],
) -> tuple[Program, Launch] | None:
    try:
        traced = functools.partial(_traced, formula)
        program = _in_new_thread(lambda: write_program(traced, layouts, needs_gradient, formula.results))
        return program, compiler(program)
    except NotImplementedError as error:  # Another version of torch may do the same by other operations.
        warnings.warn(f"some geometry runs as plain torch, which is slower: {error}", stacklevel=1)
        return None


def _traced(formula: _Formula | _Gradient, *arguments: Symbols) -> list[Tensor]:
    """Call `formula` on one point's symbols, with stand-in sizes that expose what needs other points."""
    stretched = [
        each.fresh(for_all_points(each.shape, spelt_out(pattern, each.ndim))).requires_grad_(
            each.requires_grad
        )
        for each, pattern in zip(arguments, formula.arguments, strict=True)
    ]
    results = []
    for result, pattern in zip(formula(*stretched), formula.results, strict=True):
        symbols, axes = as_symbols(arguments[0].graph, result, result.dtype), spelt_out(pattern, result.ndim)
        one_point = symbols.numbers.shape
        if len(axes) != result.ndim or for_all_points(one_point, axes) != list(result.shape):
            raise ValueError(
                f"a result of shape {described(result.shape)} does not fit its pattern {pattern!r}"
            )
        results.append(symbols.fresh(one_point).requires_grad_(result.requires_grad))
    return results


def _in_new_thread(job: Callable[[], Program]) -> Program:
    """A new thread is in none of the caller's modes: autocast, inference, a default device, no_grad."""
    outcome: Future[Program] = Future()

    def work() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work).start()  # An executor takes no work once the main thread has ended.
    return outcome.result()


def _compiler(device: torch.device) -> Callable[[Program], Launch] | None:
    from sumi_refiner.ops.dispatch import load_backend  # It imports this package.

    has_triton = device.type == "cuda" and load_backend(None, device).__name__.endswith("triton_backend")
    if device.type == "cpu" or has_triton:
        return importlib.import_module(f"{__name__}.{device.type}").compile_program
    return None
