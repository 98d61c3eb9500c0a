"""`sumi-refiner complete` as a user runs it: the time and peak memory of the whole process.

Run `python -m benchmarks.scans`, on Linux or macOS. It writes about 1.5 GB of temporary files.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.timing import Row, print_table
from sumi_refiner import io
from sumi_refiner.data.simulate import demo_scan

IMPORTS = "import torch; from diffusers import DDPMScheduler"
COMMAND = "from sumi_refiner.cli import main; main()"
# A child's peak memory starts from its parent's, so a small process in between does the measuring.
WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def run_python(code: str, *arguments: object) -> Cost:
    line = [sys.executable, "-c", WATCHER, sys.executable, "-c", code, *map(str, arguments)]
    seconds, peak = map(float, subprocess.check_output(line).split())
    return Cost(seconds, peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024))


def run_complete(source: Path, output: Path) -> Cost:
    return run_python(COMMAND, "complete", source, "--output", output, "--device", "cpu")


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def rows(rounds: int = 5, folder_scans: int = 200, large_points: int = 10_000_000) -> Iterator[Row]:
    scan, rng = demo_scan(), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, output = folder / "scan.ply", folder / "result.ply"
        io.write_points(source, scan)
        run_complete(source, output)  # the first run compiles the operators
        pairs = [(run_complete(source, output), run_python(IMPORTS)) for _ in range(rounds)]
        ours, imports = (Cost(*costs) for costs in np.median(pairs, axis=0))
        more = Cost(ours.seconds - imports.seconds, ours.gigabytes - imports.gigabytes)
        yield Row(
            f"`complete`, one scan of {len(scan):,} points, whole process",
            ours.seconds,
            "importing torch and diffusers' scheduler",
            imports.seconds,
            note=f"{more.seconds:+.2f} s (at most 2, {verdict(more.seconds <= 2)}); "
            f"{more.gigabytes:+.2f} GB (under 1, {verdict(more.gigabytes < 1)})",
        )

        (folder / "scans").mkdir()
        for number in range(folder_scans):
            io.write_points(folder / "scans" / f"{number}.ply", scan + rng.normal(0, 0.001, scan.shape))
        seconds = run_complete(folder / "scans", folder / "results").seconds
        yield Row(
            f"`complete`, a folder of {folder_scans} such scans, whole process",
            seconds,
            note=f"{folder_scans / seconds:.1f} scans a second, start-up included",
        )

        large = (rng.choice(scan, large_points) + rng.normal(0, 0.001, (large_points, 3))).round(6)
        cloud = io.Cloud(large, rng.integers(256, size=large.shape, dtype=np.uint8))
        for suffix in (".ply", ".laz", ".xyz"):
            source, output = folder / f"large{suffix}", folder / f"large-result{suffix}"
            io.write_cloud(source, cloud)
            cost = run_complete(source, output)
            if not np.array_equal(io.read_points(output)[:large_points], io.read_points(source)):
                raise AssertionError(f"the measured points did not come back exactly from {suffix}")
            source.unlink()
            output.unlink()
            met = verdict(cost.seconds <= 60 and cost.gigabytes <= 3)
            yield Row(
                f"`complete`, {large_points:,} coloured points, {suffix} in and out, whole process",
                cost.seconds,
                note=f"{cost.gigabytes:.2f} GB at most (within 60 s and 3 GB, {met})",
            )


if __name__ == "__main__":
    print_table(rows())
