"""Fused functions as Triton kernels, with no card. `test_fusion.py` runs each half in a process of its own.

The kernels of the models take minutes, so they are checked only with SUMI_EVERY_KERNEL=1.
"""

import os
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sumi_refiner.ops import fusion
from sumi_refiner.ops.fusion import cuda
from tests.ops.formulas import FORMULAS, arguments, assert_mostly_close, check, model_calls

# The interpreter computes with numpy, which warns about infinities.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_kernel = pytest.mark.skipif(not os.environ.get("SUMI_EVERY_KERNEL"), reason="takes minutes")


def use_triton(monkeypatch):
    monkeypatch.setattr(fusion, "_compiler", lambda device: cuda.compile_program)
    fusion._plan.cache_clear()


@pytest.fixture
def compiled(monkeypatch):
    driver_with_no_card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver_with_no_card)
    kernels, run = [], triton.JITFunction.run
    monkeypatch.setattr(
        triton.JITFunction,
        "run",
        lambda *given, **options: kernels.append(run(*given, **options | {"warmup": True})),
    )
    return kernels


@pytest.mark.parametrize("function", FORMULAS)
def test_interpreted(function, monkeypatch):
    use_triton(monkeypatch)
    monkeypatch.setattr(cuda, "SWEEP_BLOCK", 32)
    check(function, 70)


@pytest.mark.parametrize("function", FORMULAS)
def test_it_compiles(function, compiled, monkeypatch):
    use_triton(monkeypatch)
    function(*arguments(function, 70))
    assert [".target sm_90" in kernel.asm["ptx"] for kernel in compiled] == [True]


@every_kernel
@torch.no_grad()
def test_the_models_interpreted(monkeypatch):
    with torch.enable_grad():
        calls = model_calls(monkeypatch)
    use_triton(monkeypatch)
    monkeypatch.setattr(cuda, "BLOCK", 512)
    for formula, given, expected in calls:
        # The interpreter is slow at each program, so only the first few along s are run.
        given, expected = (
            [
                each.narrow(axes.index("s"), 0, min(2, each.shape[axes.index("s")])) if "s" in axes else each
                for each, axes in zip(*side, strict=True)
            ]
            for side in ((given, formula.arguments), (expected, formula.results))
        )
        assert_mostly_close(fusion._run(formula, given), expected, formula)


@every_kernel
@torch.no_grad()
def test_each_of_the_models_kernels_compiles(compiled, monkeypatch):
    with torch.enable_grad():
        calls = model_calls(monkeypatch)
    use_triton(monkeypatch)
    for formula, given, _ in calls:
        fusion._run(formula, given)
    assert compiled and all(kernel.asm["cubin"] for kernel in compiled)
