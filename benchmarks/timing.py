"""The timer and the table that the speed benchmarks share."""

import math
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from llvmlite.binding import get_host_cpu_name

Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """One line of the table. Times are seconds a call, and `target` is the least speed-up aimed for."""

    work: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    target: float | None = None
    note: str = ""
    device: str = "cpu"

    @property
    def speedup(self) -> float | None:
        return None if self.peer_seconds is None else self.peer_seconds / self.seconds


def measure(*works: Work, device: str = "cpu", rounds: int = 7, seconds: float = 0.5) -> list[float]:
    """Return the median wall-clock seconds a call of each function, after one call to warm it up.

    The functions take turns for `rounds` rounds, so that a change in the machine's load falls on all alike.
    A quick one is repeated until it has run for about `seconds` in all.
    """
    for work in works:
        work()
    repeats = [1] * len(works)
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for place, work in enumerate(works):
            samples[place].append(_seconds_a_call(work, repeats[place], device))
            repeats[place] = math.ceil(seconds / rounds / samples[place][-1])
    return [statistics.median(times) for times in samples]


def compare(
    work: str,
    ours: Work,
    peer: str,
    theirs: Work,
    *,
    target: float | None = None,
    note: str = "",
    device: str = "cpu",
    rounds: int = 7,
) -> Row:
    """Time our function beside the peer's. Check that they agree before calling this."""
    seconds, peer_seconds = measure(ours, theirs, device=device, rounds=rounds)
    return Row(work, seconds, peer, peer_seconds, target, note, device)


def print_table(rows: Iterable[Row]) -> None:
    """Print the machine, then each row as it is measured, as a Markdown table."""
    print(machine(), end="\n\n")
    print("| where | work | ours, ms | beside | theirs, ms | speed-up | target | note |")
    print("|---|---|--:|---|--:|--:|---|---|")
    for row in rows:
        speedup = target = ""
        if row.speedup is not None:
            speedup = f"{row.speedup:.1f}x"
            if row.target is not None:
                target = f"{row.target:g}x, {'met' if row.speedup >= row.target else 'MISSED'}"
        where = "CPU" if row.device == "cpu" else "GPU"
        times = [_milliseconds(row.seconds), row.peer, _milliseconds(row.peer_seconds)]
        print("| " + " | ".join([where, row.work, *times, speedup, target, row.note]) + " |", flush=True)


def machine() -> str:
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    return (
        f"{platform.machine()} CPU ({get_host_cpu_name()}), threads: {torch.get_num_threads()}{card}; "
        f"Python {platform.python_version()}, torch {torch.__version__}"
    )


def _seconds_a_call(work: Work, repeats: int, device: str) -> float:
    synchronize = torch.get_device_module(torch.device(device).type).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:,.0f}" if seconds >= 0.1 else f"{seconds * 1000:.3g}"
