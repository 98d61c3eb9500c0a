"""Score `complete` on real depth scans: python -m benchmarks.completer.redwood FOLDER

FOLDER is `data` of github.com/liannuaa/GenPC at commit e293334: Redwood scans, with their true shapes in GT.
Both clouds are thinned to 16,384 points by farthest point sampling, in the files' own frame.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.completer.pictures import draw_results
from sumi_refiner import complete_scans, io, metrics, ops

# The tenth scan that is usually reported, 06830, has another object as its truth there.
SCANS = {
    "reported": ("01184", "05117", "05452", "06127", "06145", "06188", "07136", "07306", "09639"),
    "development": ("01373", "07089", "09868"),
}
POINTS = 16384


def thinned(points: np.ndarray) -> Tensor:
    cloud = torch.tensor(points, dtype=torch.float32)[None]
    return ops.gather_rows(cloud, ops.farthest_points(cloud, min(POINTS, len(points))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scans", choices=SCANS, default="reported")
    parser.add_argument("--model", type=Path, help="the bundled one by default")
    parser.add_argument("--picture", type=Path)
    arguments = parser.parse_args()

    names = SCANS[arguments.scans]
    scans = [io.read_points(arguments.folder / f"{name}.ply") for name in names]
    results = complete_scans(scans, model=arguments.model)
    print(
        "| scan | CD-L1 x 100 as it is | completed | at a longest side of 1 | F-score |\n" + "|---" * 5 + "|"
    )
    rows = []
    for name, scan, result in zip(names, scans, results, strict=True):
        truth, whole = (
            thinned(io.read_points(arguments.folder / "GT" / f"{name}.ply")),
            thinned(result.points),
        )
        before, after = (100 * metrics.chamfer_l1(cloud, truth).item() for cloud in (thinned(scan), whole))
        rows.append(
            (
                before,
                after,
                after / np.ptp(truth[0].numpy(), axis=0).max(),
                metrics.f_score(whole, truth).item(),
            )
        )
    for name, row in zip([*names, "mean"], [*rows, np.mean(rows, axis=0)], strict=True):
        print(f"| {name} | " + " | ".join(f"{value:.2f}" for value in row) + " |")
    if arguments.picture:
        titles = [f"{name}: {row[1]:.2f}" for name, row in zip(names, rows, strict=True)]
        draw_results(arguments.picture, titles, results)


if __name__ == "__main__":
    main()
