"""How the kernels are compiled."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

# A part of a kernel: compiled into its caller, with no entry point from Python.
helper = register_jitable(error_model="numpy", forceinline=True, no_cfunc_wrapper=True)

_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, release the GIL, and keep the machine code on disk for the next process."""
    # numba notices a change only in the kernel's own file. The name, which keys its cache, covers the others.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(**options)(function)
