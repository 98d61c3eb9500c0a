"""What `refine` gains: python -m benchmarks.universal.score CASES

CASES is `published PAGE`, `held-out MESHES HOSTS`, or `right MESHES` for clouds that are already right.

"Merged" is the control that costs nothing: the prediction and the scan together, thinned evenly to the
prediction's count. "Turned" refines the same clouds at a random rotation, in other units and row order.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from sumi_refiner.geometry.shape import Shape, surface_points

Pair = tuple[np.ndarray, np.ndarray]
Refine = Callable[[np.ndarray, np.ndarray], np.ndarray]
METRICS = metrics.chamfer_l1, metrics.chamfer_l2, metrics.f_score
HEADINGS = ["", "points", "CD-L1", "merged", "refined", "turned", "worse", "worst shape", "CD-L2", "F-score"]
RIGHT_HEADINGS = ["", "points", "shapes", "moved", "worse", "worst shape"]
SCAN_NOISE = 0.005  # Of the shape's longest side.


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
        f"{(others[1][:, 0] > stock[:, 0]).mean():.1%}",
        f"{(others[1][:, 0] / stock[:, 0]).max() - 1:+.1%}",
        f"{after[1] / before[1] - 1:+.0%}",
        f"{before[2]:.3f} to {after[2]:.3f}",
    ]


def right_row(name: str, cases: Sequence[Sample], method: Refine) -> list[str]:
    """Any move makes the truth itself worse, by no finite share."""
    changes = []
    for scan, truth, cloud in cases:
        if not np.array_equal(result := method(cloud, scan), cloud):
            before, after = (metrics.chamfer_l1(as_batch(each), as_batch(truth)) for each in (cloud, result))
            changes.append((after / before - 1).item())
    worst = max(changes + [0] * (len(cases) - len(changes)))
    return [
        name,
        f"{np.median([len(case[2]) for case in cases]):,.0f}",
        str(len(cases)),
        *(f"{count / len(cases):.1%}" for count in (len(changes), sum(change > 0 for change in changes))),
        f"{worst:+.1%}" if np.isfinite(worst) else "",
    ]


def right_cases(pairs: Sequence[Pair], shapes: Sequence[Shape] = ()) -> Iterator[tuple[str, list[Sample]]]:
    """Right clouds for each (scan, truth) of `pairs`, and others from their `shapes`, if there are any."""
    rng = np.random.default_rng(0)
    yield "the truth itself", [(scan, truth, truth) for scan, truth in pairs]
    noisy = [(scan + rng.normal(size=scan.shape) * SCAN_NOISE, truth) for scan, truth in pairs]
    yield "the same, with a noisy scan", [(scan, truth, truth) for scan, truth in noisy]
    yield "the same, with a crop as the scan", [(crop(truth, rng), truth, truth) for _, truth in pairs]
    yield "thinned at random", [(scan, truth, rng.permutation(truth)[:2048]) for scan, truth in pairs]
    for count in (1024, 2048, 8192):
        yield "thinned evenly", [(scan, truth, truth[farthest(truth, count)]) for scan, truth in pairs]
    for count, stride in ((16384, 1), (100_000, 4)) if shapes else ():
        others = zip(pairs[::stride], shapes[::stride], strict=True)
        yield "another sampling", [(*pair, surface_points(shape, count, rng)) for pair, shape in others]


def scanned_shapes(meshes: Path, split: str) -> tuple[list[Pair], list[Shape]]:
    """One depth scan of each shape with its truth, and the shapes."""
    samples = open_data(meshes, views=1, turn=False).split(split)
    pairs = (samples[n] for n in range(len(samples)))
    return [(scan[scan.any(axis=1)], truth) for scan, truth in pairs], list(samples.shapes)


def own_cases(meshes: Path, hosts: Path, split: str) -> dict[str, list[Sample]]:
    """One depth scan or crop of each shape, with no hints."""
    (scans, shapes), rng = scanned_shapes(meshes, split), np.random.default_rng(0)
    cases = {}
    for name in (*HELD_OUT, "AdaPoinTr", "sumi"):
        predict, note = predictor(hosts, name, "late"), "held out" if name in HELD_OUT else "trained on"
        inputs = (scan if name == "sumi" else host_input(scan, truth, rng, False) for scan, truth in scans)
        cases[f"{name}, {note}"] = [(*pair, predict(seen)) for pair, seen in zip(scans, inputs, strict=True)]

    predict = predictor(hosts, "narrow", "late")
    for count, host in ((2048, predict), (8192, predictor(hosts, "AdaPoinTr", "late"))):
        for shape in shapes:
            truth = surface_points(shape, count, rng)
            scan = crop(truth, rng)
            prediction = rng.permutation(host(host_input(scan, truth, rng, False)))[:count]
            cases.setdefault(f"crops of a truth of {count:,}", []).append((scan, truth, prediction))
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", choices=["published", "held-out", "right"])
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--model", type=Path, help="a saved refiner; by default the bundled one")
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    model = SUMIRefiner.from_pretrained(*filter(None, [arguments.model]))

    def method(prediction: np.ndarray, scan: np.ndarray) -> np.ndarray:
        return refine(prediction, scan, model=model, steps=arguments.steps)

    def show(headings: list[str], rows: Iterable[list[str]]) -> None:
        print(tabulate(rows, headings, "github", disable_numparse=True), end="\n\n")

    if arguments.cases == "held-out":
        cases = own_cases(*arguments.folders, arguments.split)
        show(HEADINGS, (row(*named, method) for named in cases.items()))
        return
    if arguments.cases == "published":
        cases = published_cases(*arguments.folders, Path(tempfile.gettempdir()) / "sumi-published")
        show(HEADINGS, (row(*named, method) for named in cases.items()))
        right = right_cases([case[:2] for case in cases["SIMECO"]])
    else:
        right = right_cases(*scanned_shapes(*arguments.folders, arguments.split))
    show(RIGHT_HEADINGS, (right_row(*named, method) for named in right))


if __name__ == "__main__":
    main()
