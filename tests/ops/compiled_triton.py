"""The back end's launches, compiled for real cards and not run. `test_triton_backend.py` runs this file."""

import importlib
import pkgutil
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from sumi_refiner.ops import triton_backend
from sumi_refiner.ops.clouds import Batch

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
REGISTERS_A_PROGRAM = 1 << 16  # A launch that needs more is refused.


def cloud(size, dtype=torch.float32, padded=True):
    """No kernel runs, so it need hold no values."""
    return Batch(torch.empty(1, 1, 3, dtype=dtype).expand(1, size, 3), torch.tensor([5]) if padded else None)


def search(size, k, **options):
    return lambda: triton_backend.knn(cloud(size, **options), cloud(size, **options), k)


def sampling(size, **options):
    return lambda: triton_backend.farthest_points(cloud(size, **options), 4)


# Calls that launch each kernel at its most demanding, and the bytes that a thread may spill in each.
CALLS = {
    "nearest of ten million": (search(10_000_000, 1, padded=False), 0),
    "3 neighbours of every pair": (search(100, 3), 0),
    "16 neighbours in tiles": (search(16384, 16), 0),
    "the most neighbours": (search(16384, triton_backend.MOST_NEIGHBOURS), 768),
    "neighbours in float64": (search(16384, 3, dtype=torch.float64), 0),
    "sampling in registers": (sampling(2048, padded=False), 0),
    "sampling beyond them": (sampling(100_000), 0),
    "sampling in float64": (sampling(100_000, dtype=torch.float64), 0),
}


class Usage(NamedTuple):
    """A thread's registers and its bytes in memory."""

    registers: int
    spilled: int


def usage(kernel, folder):
    (folder / "cubin").write_bytes(kernel.asm["cubin"])
    listing = subprocess.check_output([CUOBJDUMP, "--dump-resource-usage", folder / "cubin"], text=True)
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", listing)}
    return Usage(found["REG"], found["STACK"] + found["LOCAL"])


@pytest.fixture(autouse=True)
def unsorted(monkeypatch):
    """The keys were never written, and sorting millions of them takes seconds."""
    monkeypatch.setattr(torch.Tensor, "argsort", lambda keys, **_: torch.empty_like(keys, dtype=torch.int64))


@pytest.mark.parametrize("capability", [75, 90], ids=["sm_75", "sm_90"])
@pytest.mark.parametrize("name", CALLS)
def test_registers_and_spills(name, capability, monkeypatch, tmp_path):
    driver_with_no_card = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,  # Kernels are cached by device.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver_with_no_card)
    kernels, run = [], triton.JITFunction.run

    def compile_only(*arguments, **options):
        kernels.append(run(*arguments, **options | {"warmup": True}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    call, most_spilled = CALLS[name]
    call()
    assert kernels
    for kernel in dict.fromkeys(kernels):
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        registers, spilled = usage(kernel, tmp_path)
        print(f"sm_{capability}, {name}: {kernel.name} has {registers} registers and spills {spilled} bytes")
        assert registers * 32 * kernel.metadata.num_warps <= REGISTERS_A_PROGRAM, kernel.name
        assert spilled <= most_spilled, kernel.name


def test_the_calls_launch_every_kernel(monkeypatch):
    """A new kernel needs an entry in `CALLS`. It is told from its parts by asking which program it is."""
    launched = set()
    monkeypatch.setattr(triton.JITFunction, "run", lambda kernel, *_, **__: launched.add(kernel.__name__))
    for call, _ in CALLS.values():
        call()
    modules = pkgutil.walk_packages(triton_backend.__path__, f"{triton_backend.__name__}.")
    kernels = {
        value.__name__
        for module in modules
        for value in vars(importlib.import_module(module.name)).values()
        if isinstance(value, triton.JITFunction) and "program_id" in value.src
    }
    assert {name for name in kernels if not name.startswith("_")} == launched
