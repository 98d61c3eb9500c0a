"""How the kernels are compiled."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

# A part of a kernel: compiled into its caller, with no entry point from Python.
helper = register_jitable(error_model="numpy", forceinline=True, no_cfunc_wrapper=True)
# A long part with one caller. LLVM would optimise a helper twice: alone, and again in its caller.
inlined = numba.njit(inline="always")

_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, release the GIL, and keep the machine code on disk for the next process."""
    return _cached(function, functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True))


def callback(function: Callable[..., None]) -> Any:
    """Compile a C function of one pointer for `team.run_native`, and keep it on disk."""
    return _cached(function, functools.partial(numba.cfunc, numba.void(numba.types.voidptr)))


def _cached(function: Callable[..., Any], compiler: Callable[..., Any]) -> Any:
    # numba notices a change only in the kernel's own file. The name, which keys its cache, covers the others.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    try:
        return compiler(cache=True, error_model="numpy")(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return compiler(error_model="numpy")(function)
