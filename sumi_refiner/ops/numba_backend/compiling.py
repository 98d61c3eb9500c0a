"""How the kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

# A part of a kernel: compiled into its caller, with no entry point from Python.
helper = register_jitable(error_model="numpy", forceinline=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, release the GIL, and keep the machine code on disk for the next process."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(**options)(function)
