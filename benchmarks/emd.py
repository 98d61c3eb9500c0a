"""`metrics.emd` beside the exact solvers of scipy and POT, in CPU seconds on one thread.

    python -m benchmarks.emd [PREDICTIONS TRUTH]

With two folders, the files of PREDICTIONS and of its subfolders are also matched with those of the same name
in TRUTH. The exact solvers are not run at 16,384 points, where their matrix of distances alone takes 2 GB.
"""

import argparse
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import ot
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from tabulate import tabulate

from benchmarks.small_sets import box_points
from benchmarks.timing import machine
from sumi_refiner.io import read_points
from sumi_refiner.io.folders import point_files
from sumi_refiner.metrics import emd

SMALL, LARGE = 2048, 16384
Pair = tuple[np.ndarray, np.ndarray]


def ours(prediction: np.ndarray, target: np.ndarray) -> float:
    return emd(torch.from_numpy(prediction)[None], torch.from_numpy(target)[None]).item()


def by_scipy(prediction: np.ndarray, target: np.ndarray) -> float:
    costs = cdist(prediction, target)
    return costs[linear_sum_assignment(costs)].mean()


def by_pot(prediction: np.ndarray, target: np.ndarray) -> float:
    return ot.emd2([], [], cdist(prediction, target), numItermax=10**9)


def timed(solver: Callable[..., float], pair: Pair) -> tuple[float, float]:
    start = time.process_time()
    return solver(*pair), time.process_time() - start


def two_samplings(rng: np.random.Generator) -> Pair:
    return tuple(np.split(box_points(rng, 2 * LARGE), 2))


def uneven_with_strays(rng: np.random.Generator) -> Pair:
    """One end of the shape is 20 times as dense as the other, and 2% of the points are off it."""
    surface = box_points(rng, 9 * LARGE)
    target, pool = surface[:LARGE], surface[LARGE:]
    density = 20 ** (pool[:, 0].astype(np.float64) / np.ptp(pool[:, 0]))
    prediction = rng.choice(pool, LARGE, replace=False, p=density / density.sum())
    noise = np.where(rng.random((LARGE, 1)) < 0.02, 0.1, 0.003)
    return (prediction + rng.normal(0, noise, prediction.shape)).astype(np.float32), target


def drawn(pair: Pair, count: int) -> Pair:
    rng = np.random.default_rng(0)
    return tuple(cloud[np.resize(rng.permutation(len(cloud)), count)].astype(np.float32) for cloud in pair)


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def beside_exact(pairs: list[Pair]) -> list[str]:
    runs = [[timed(solver, drawn(pair, SMALL)) for solver in (ours, by_scipy, by_pot)] for pair in pairs]
    values, seconds = np.transpose(runs)
    np.testing.assert_allclose(values[2], values[1], rtol=1e-6)
    return [
        spread(1000 * seconds[0], ".0f"),
        *(spread(theirs / seconds[0], ".0f") for theirs in seconds[1:]),
        f"{(values[0] / values[1] - 1).max():.2%}",
    ]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, metavar="PREDICTIONS TRUTH")
    parser.add_argument("--exact", type=int, default=5, help="pairs of each kind for the exact solvers")
    arguments = parser.parse_args()
    if len(arguments.folders) not in (0, 2):
        parser.error("give both PREDICTIONS and TRUTH, or neither")
    torch.set_num_threads(1)
    kinds = {
        name: [make(np.random.default_rng(seed)) for seed in range(5)]
        for name, make in (
            ("two samplings of a box", two_samplings),
            ("uneven, with strays", uneven_with_strays),
        )
    }
    if arguments.folders:
        predictions, truth = arguments.folders
        kinds["networks' predictions"] = [
            (read_points(predictions / file), read_points(truth / Path(file).name))
            for file in point_files(predictions)
        ]

    ours(*drawn(two_samplings(np.random.default_rng(0)), 64))  # Compiles, or loads what was compiled.
    before = peak_megabytes()
    large = {name: [timed(ours, drawn(pair, LARGE))[1] for pair in pairs] for name, pairs in kinds.items()}
    memory = f"Peak memory: {before:.0f} MB before the 16,384-point pairs, {peak_megabytes():.0f} MB after."
    rows = []
    for name, pairs in kinds.items():
        some = [pairs[row] for row in np.random.default_rng(0).permutation(len(pairs))[: arguments.exact]]
        rows.append([name, len(some), *beside_exact(some), len(pairs), spread(large[name], ".2f")])
    headings = ["clouds", "pairs", "2,048 points, ms", "speed-up on scipy", "on POT", "most above exact"]
    print(machine(), "Medians, with the least and the most.", memory, sep="\n", end="\n\n")
    print(tabulate(rows, [*headings, "pairs", "16,384 points, s"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
