"""What `refine` gains: python -m benchmarks.universal.score published PAGE | held-out MESHES HOSTS

"Merged" is the control that costs nothing: the prediction and the scan together, thinned evenly to the
prediction's count. "Turned" refines the same clouds at a random rotation, in other units and row order.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation
from tabulate import tabulate

from benchmarks.universal.collect import predictor
from benchmarks.universal.hosts import HELD_OUT
from benchmarks.universal.published import published_cases
from benchmarks.universal.samples import Sample
from benchmarks.universal.scans import as_batch, crop, farthest, host_input
from sumi_refiner import SUMIRefiner, metrics, refine
from sumi_refiner.data import open_data
from sumi_refiner.geometry.shape import surface_points

Refine = Callable[[np.ndarray, np.ndarray], np.ndarray]
METRICS = metrics.chamfer_l1, metrics.chamfer_l2, metrics.f_score
HEADINGS = ["", "points", "CD-L1", "merged", "refined", "turned", "worst shape", "CD-L2", "F-score"]


def merged(prediction: np.ndarray, scan: np.ndarray) -> np.ndarray:
    both = np.concatenate([scan, prediction])
    return both[farthest(both, len(prediction))]


def turned(method: Refine) -> Refine:
    rng = np.random.default_rng(0)

    def run(prediction: np.ndarray, scan: np.ndarray) -> np.ndarray:
        pose = Rotation.random(random_state=rng).as_matrix()
        result = method(*(rng.permutation(cloud) @ pose * 1000 + 5000 for cloud in (prediction, scan)))
        return (result - 5000) / 1000 @ pose.T

    return run


def scores(method: Refine, cases: Sequence[Sample]) -> np.ndarray:
    """(cases, 3): CD-L1, CD-L2 and the F-score."""
    pairs = ((as_batch(method(prediction, scan)), as_batch(truth)) for scan, truth, prediction in cases)
    return np.array([[metric(*pair).item() for metric in METRICS] for pair in pairs])


def row(name: str, cases: Sequence[Sample], method: Refine) -> list[str]:
    stock, *others = (
        scores(each, cases) for each in (lambda cloud, _: cloud, merged, method, turned(method))
    )
    before, after = stock.mean(axis=0), others[1].mean(axis=0)
    return [
        name,
        f"{np.median([len(case[2]) for case in cases]):,.0f}",
        f"{1000 * before[0]:.2f}",
        *(f"{each[:, 0].mean() / before[0] - 1:+.1%}" for each in others),
        f"{(others[1][:, 0] / stock[:, 0]).max() - 1:+.1%}",
        f"{after[1] / before[1] - 1:+.0%}",
        f"{before[2]:.3f} to {after[2]:.3f}",
    ]


def own_cases(meshes: Path, hosts: Path, split: str) -> dict[str, list[Sample]]:
    """One depth scan or crop of each shape, with no hints."""
    samples, rng = open_data(meshes, views=1, turn=False).split(split), np.random.default_rng(0)
    scans = [(scan[scan.any(axis=1)], truth) for scan, truth in (samples[n] for n in range(len(samples)))]
    cases = {}
    for name in (*HELD_OUT, "AdaPoinTr", "bundled"):
        predict, note = predictor(hosts, name, "late"), "held out" if name in HELD_OUT else "trained on"
        inputs = (scan if name == "bundled" else host_input(scan, truth, rng, False) for scan, truth in scans)
        cases[f"{name}, {note}"] = [(*pair, predict(seen)) for pair, seen in zip(scans, inputs, strict=True)]

    predict = predictor(hosts, "narrow", "late")
    for count, host in ((2048, predict), (8192, predictor(hosts, "AdaPoinTr", "late"))):
        for shape in samples.shapes:
            truth = surface_points(shape, count, rng)
            scan = crop(truth, rng)
            prediction = rng.permutation(host(host_input(scan, truth, rng, False)))[:count]
            cases.setdefault(f"crops of a truth of {count:,}", []).append((scan, truth, prediction))
    cases["already right"] = [
        (*pair, surface_points(shape, 16384, rng)) for pair, shape in zip(scans, samples.shapes, strict=True)
    ]
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", choices=["published", "held-out"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", type=Path, help="a saved refiner; by default the bundled one")
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    model = SUMIRefiner.from_pretrained(*filter(None, [arguments.model]))
    if arguments.cases == "published":
        cases = published_cases(*arguments.folders, Path(tempfile.gettempdir()) / "sumi-published")
    else:
        cases = own_cases(*arguments.folders, arguments.split)

    def method(prediction: np.ndarray, scan: np.ndarray) -> np.ndarray:
        return refine(prediction, scan, model=model, steps=arguments.steps)

    table = [row(name, samples, method) for name, samples in cases.items()]
    print(tabulate(table, HEADINGS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
