"""Time `refine` and `evaluate` on a folder, beside the same computation on clouds that are in memory.

    python -m benchmarks.folders --clouds 1200

The folder has the layout and sizes of PCN's test split. Each command is timed in this process, so that its
start-up is not spread over the clouds; a new process on a folder of one cloud gives the start-up apart.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from shutil import rmtree
from typing import NamedTuple

import numpy as np
import torch
import typer

from benchmarks.timing import machine
from sumi_refiner import cli, metrics, refine
from sumi_refiner.data.pcn import SYNSETS
from sumi_refiner.io import write_points

POINTS, SCAN_POINTS, TARGET = 16_384, 2048, 1.3


class Sample(NamedTuple):
    """Three (n, 3) float32 clouds."""

    prediction: np.ndarray
    scan: np.ndarray
    truth: np.ndarray


def write_folder(root: Path, count: int, suffix: str, own: bool) -> list[Sample]:
    """Ellipsoids, each with a scan of one side and a noisy prediction."""
    rng, samples = np.random.default_rng(0), []
    for number in range(count):
        directions = rng.normal(size=(3 * POINTS, 3))
        surface = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(0.2, 0.5, 3)
        guess, seen, truth = np.split(surface, 3)
        clouds = guess + rng.normal(0, 0.005, guess.shape), seen[seen[:, 0] > 0][:SCAN_POINTS], truth
        samples.append(Sample(*(cloud.astype(np.float32) for cloud in clouds)))
        name = f"{'things' if own else SYNSETS[number % len(SYNSETS)]}/{number:04}"
        files = f"saved/{name}{suffix}", f"data/test/partial/{name}/00.pcd", f"data/test/complete/{name}.pcd"
        for file, cloud in zip(files, samples[-1], strict=True):
            (root / file).parent.mkdir(parents=True, exist_ok=True)
            write_points(root / file, cloud)
    return samples


def arguments(command: str, root: Path) -> list[str]:
    """The command line. An earlier run's results are removed."""
    rmtree(root / "refined", ignore_errors=True)
    if command == "evaluate":
        return [command, f"{root}/data", "--predictions", f"{root}/saved"]
    return [command, f"{root}/saved", f"{root}/data/test/partial", "-o", f"{root}/refined", "--device", "cpu"]


def run(words: list[str]) -> None:
    with redirect_stdout(StringIO()):
        try:
            cli.main(words)
        except SystemExit as stop:
            if stop.code:
                raise


def refine_all(samples: list[Sample]) -> None:
    for sample in samples:
        refine(sample.prediction, sample.scan)


def score_all(samples: list[Sample]) -> None:
    for sample in samples:
        for metric in (metrics.chamfer_l1, metrics.chamfer_l2, metrics.f_score):
            metric(torch.from_numpy(sample.prediction)[None], torch.from_numpy(sample.truth)[None]).item()


def timed(clock: Callable[[], float], work: Callable, *given: object) -> float:
    start = clock()
    work(*given)
    return clock() - start


def main(
    clouds: int = 1200, rounds: int = 3, suffix: str = ".ply", own: bool = False, cpu_time: bool = False
) -> None:
    """`--suffix` is the predictions' format, `--own` makes own pairs, `--cpu-time` suits a busy machine."""
    # A child's time counts too, for the start-up.
    clock = (lambda: time.process_time() + sum(os.times()[2:4])) if cpu_time else time.perf_counter
    print(f"{machine()}; {clouds:,} {suffix} files; {'CPU' if cpu_time else 'wall'} time\n")
    print("| command | ms a cloud | computation alone | ratio | start-up, s | ratio with start-up | target |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        many, one = Path(folder, "many"), Path(folder, "one")
        os.environ["XDG_CONFIG_HOME"] = folder  # where the results' fingerprints go
        samples, first = write_folder(many, clouds, suffix, own), write_folder(one, 1, suffix, own)
        for command, compute in (("refine", refine_all), ("evaluate", score_all)):
            run(arguments(command, one))
            compute(first)
            times = [
                (timed(clock, run, arguments(command, many)), timed(clock, compute, samples))
                for _ in range(rounds)
            ]
            whole, alone = np.median(times, axis=0)
            process = [sys.executable, "-c", "from sumi_refiner.cli import main; main()"]
            start_up = timed(clock, subprocess.check_output, [*process, *arguments(command, one)])
            print(
                f"| `{command}` | {1000 * whole / clouds:.1f} | {1000 * alone / clouds:.1f} "
                f"| {whole / alone:.2f}x | {start_up:.1f} | {(whole + start_up) / alone:.2f}x | {TARGET}x |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
