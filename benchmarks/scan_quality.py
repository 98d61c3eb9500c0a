"""How well `complete` does on clean, noisy and sparse scans: python -m benchmarks.scan_quality DATA

It scores what a user gets, the measured points with the generated ones, on simulated scans of own shapes.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from sumi_refiner import complete, metrics, ops
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Split
from sumi_refiner.pipeline import load_model

CONDITIONS = {
    "clean": lambda scan, rng: scan,
    "noise of 0.5% of the object's size": lambda scan, rng: scan + rng.normal(0, 0.005, scan.shape),
    "thinned to 300 points": lambda scan, rng: rng.permutation(scan)[:300],
}
PERCENTILES = (10, 30, 50, 70, 90, 100)
# A stray's fifth neighbour is this many times as far as the median generated point's.
STRAY_DISTANCE = 4


def whole_scan(split: Split, row: int) -> tuple[np.ndarray, np.ndarray]:
    scan, target = split[row]
    return scan[scan.any(axis=1)], target


def score(cloud: np.ndarray, target: np.ndarray) -> tuple[float, float]:
    clouds = torch.tensor(cloud, dtype=torch.float32)[None], torch.from_numpy(target)[None]
    return 1000 * metrics.chamfer_l1(*clouds).item(), metrics.f_score(*clouds).item()


def without_strays(whole: np.ndarray, measured: int) -> np.ndarray:
    """What an outlier filter would leave of a completion whose first `measured` rows are the scan."""
    generated = torch.from_numpy(whole[measured:])[None]
    reach = ops.knn(generated, generated, 6)[0][0, :, -1].numpy()
    return np.concatenate([whole[:measured], whole[measured:][reach < STRAY_DISTANCE * np.median(reach)]])


def draw_cases(path: Path, split: Split, distances: np.ndarray, model: torch.nn.Module) -> None:
    """The scan, its completion and the true shape, from good cases to the very worst."""
    figure = Figure(figsize=(2 * len(PERCENTILES), 6.3), layout="constrained")
    for percentile, column in zip(PERCENTILES, figure.subplots(3, len(PERCENTILES)).T, strict=True):
        row = np.argsort(distances)[(len(distances) - 1) * percentile // 100]
        scan, target = whole_scan(split, row)
        # A quarter turn from the seen side shows both what was measured and what was not.
        x, _, z = scan.mean(axis=0) - target.mean(axis=0)
        toward = np.array([z, 0.45 * np.hypot(x, z), -x]) / (1.1 * np.hypot(x, z))
        right = np.array([toward[2], 0, -toward[0]]) / np.hypot(toward[0], toward[2])
        view = np.stack([right, np.cross(toward, right), toward], axis=1)
        for axes, cloud in zip(column, (scan, complete(scan, model=model), target), strict=True):
            u, v, depth = (cloud @ view)[np.argsort(cloud @ toward)].T
            axes.scatter(u, v, c=depth, s=1, linewidths=0, cmap="viridis_r", vmin=-0.6, vmax=0.6)
            axes.set(xlim=(-0.7, 0.7), ylim=(-0.7, 0.7), xticks=[], yticks=[], aspect=1)
        rank = "worst" if percentile == 100 else f"{percentile}th percentile"
        column[0].set_title(f"{rank}: {distances[row]:.1f}", fontsize=10)
        if percentile == PERCENTILES[0]:
            for axes, name in zip(column, ("scan", "completed", "true shape"), strict=True):
                axes.set_ylabel(name)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", type=Path, help="the bundled one by default")
    parser.add_argument("--picture", type=Path, help="a PNG of typical clean cases and the worst")
    arguments = parser.parse_args()
    split = open_data(arguments.data, scan_points=16384, views=2).split(arguments.split)
    model = load_model(arguments.model)

    print("| scans | CD-L1 as they are | completed | F-score | without strays | F-score | strays |")
    print("|---" * 7 + "|")
    for name, spoil in CONDITIONS.items():
        rows = []
        for row in range(len(split)):
            scan, target = whole_scan(split, row)
            scan = spoil(scan, np.random.default_rng(row))
            whole = complete(scan, model=model)
            kept = without_strays(whole, len(scan))
            strays = (len(whole) - len(kept)) / (len(whole) - len(scan))
            rows.append((score(scan, target)[0], *score(whole, target), *score(kept, target), strays))
        cells = "{:.2f} | {:.2f} | {:.3f} | {:.2f} | {:.3f} | {:.1%}".format(*np.mean(rows, axis=0))
        print(f"| {name} | {cells} |", flush=True)
        if name == "clean" and arguments.picture:
            draw_cases(arguments.picture, split, np.array(rows)[:, 1], model)


if __name__ == "__main__":
    main()
