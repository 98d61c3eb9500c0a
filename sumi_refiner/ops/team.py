"""Running our kernels on torch's own threads.

After each of torch's operations, its OpenMP threads spin for milliseconds in wait for the next. Other threads
would have to fight them for the cores, so the work goes to those threads themselves.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

_IMPORTED_IN = os.getpid()
_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_native(function: Any, argument: int, threads: int) -> None:
    """Call a C `function` of one pointer on about `threads` threads, which share out the work themselves."""
    if threads < 2:
        function(argument)
    elif (parallel := _openmp()) is not None and os.getpid() == _IMPORTED_IN:  # OpenMP hangs after a fork.
        # A team of another size than torch's would make OpenMP end and start threads.
        parallel(function, argument, torch.get_num_threads(), 0)
    else:
        others = [_pool(os.getpid()).submit(function, argument) for _ in range(threads - 1)]
        function(argument)
        for other in others:
            if not other.cancel():  # One that has not started by now has nothing left to do.
                other.result()


def run_jobs(jobs: Sequence[Callable[[], Result]], threads: int) -> list[Result]:
    """Call each of `jobs`, which should release the GIL, on about `threads` threads."""
    if min(threads, len(jobs)) < 2:
        return [job() for job in jobs]
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    unclaimed = iter(range(len(jobs)))

    def work(_: Any) -> None:
        try:
            for place in unclaimed:
                results[place] = jobs[place]()
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    run_native(_CALLBACK(work), 0, min(threads, len(jobs)))
    if errors:
        raise errors[0]
    return [results[place] for place in range(len(jobs))]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Return this process's threads: a forked child inherits its parent's pool, but none of the threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sumi_refiner")


@functools.cache
def _openmp() -> Any:
    """The call that starts a parallel region, in the OpenMP library that torch has loaded, if it has one."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return None
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is not None:
        parallel.argtypes, parallel.restype = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2, None
    return parallel
