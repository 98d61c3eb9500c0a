"""The back end's launches, compiled for real cards and not run. `test_triton_backend.py` runs this file."""

from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sumi_refiner import ops
from sumi_refiner.ops import triton_backend


@pytest.fixture(params=[80, 90], ids=["sm_80", "sm_90"])
def compiled(request, monkeypatch):
    """The kernels that a test launches, compiled for one architecture by a driver with no card behind it."""
    capability = request.param
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Kernels are cached by device.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    kernels = []
    run = triton.JITFunction.run

    def compile_only(*arguments, **options):
        kernels.append(run(*arguments, **options | {"warmup": True}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    yield kernels
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]


@pytest.mark.parametrize(
    ("k", "tiled", "dtype", "lengths"),
    [
        (1, True, torch.float32, None),
        (16, False, torch.float32, torch.tensor([5])),
        (3, True, torch.float64, torch.tensor([5])),
    ],
)
def test_search(compiled, monkeypatch, k, tiled, dtype, lengths):
    if tiled:
        monkeypatch.setattr(triton_backend, "PAIRS_WORTH_SORTING", 0)
    points = torch.zeros(1, 100, 3, dtype=dtype)
    ops.knn_indices(points, points, k, query_lengths=lengths, point_lengths=lengths, backend="triton")
    assert len(compiled) == (5 if tiled else 1)


@pytest.mark.parametrize(
    ("size", "dtype", "lengths"), [(2048, torch.float32, None), (16384, torch.float64, torch.tensor([5]))]
)
def test_sampling(compiled, size, dtype, lengths):
    ops.farthest_points(torch.zeros(1, size, 3, dtype=dtype), 4, lengths=lengths, backend="triton")
    assert len(compiled) == 1
