import json

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from benchmarks.small_sets import write_kitti, write_pcn
from sumi_refiner.data import open_data
from sumi_refiner.evaluation.scoring import _share
from sumi_refiner.evaluation.selection import select
from sumi_refiner.io import read_points
from sumi_refiner.training import compare, draw, evaluate, evaluate_predictions


@pytest.fixture(scope="module")
def kitti(tmp_path_factory):
    return write_kitti(tmp_path_factory.mktemp("kitti"), points=50)


def stretched(partial):
    return partial * 1.2


def cd_l2(first, second):
    squared = cdist(first, second, "sqeuclidean")
    return 1000 * (squared.min(axis=0).mean() + squared.min(axis=1).mean())


def test_the_three_scores_match_a_plain_reference(kitti, tmp_path):
    pcn, test = write_pcn(tmp_path, categories=3, points=64), open_data(kitti).test
    cars = [read_points(file) for file in pcn.glob("*/complete/02958343/*.pcd")]
    scans = {label.name: scan[scan.any(axis=1)] for label, (scan, _) in zip(test.labels, test, strict=True)}

    def step(car, frame):
        return cd_l2(*(stretched(scans[f"frame_{each}_car_{car}"]) for each in (frame - 1, frame)))

    expected = {
        "fidelity": np.mean(
            [1000 * cdist(scan, stretched(scan), "sqeuclidean").min(axis=1) for scan in scans.values()]
        ),
        "mmd": np.mean([min(cd_l2(stretched(scan), car) for car in cars) for scan in scans.values()]),
        "consistency": np.mean([step(0, 10), step(0, 11), step(12, 9), step(12, 12)]),
    }
    scores = evaluate(stretched, kitti, cars=pcn, batch_size=2)
    assert scores.overall == pytest.approx(expected, rel=1e-5)
    report = json.loads(json.dumps(scores.to_dict(), allow_nan=False))
    assert report["per_sample"]["consistency"].count(None) == 3


def test_consistency_weighs_every_car_alike(tmp_path):
    kitti = write_kitti(tmp_path, points=50)
    for file in (
        "KITTI.json",
        "cars/frame_12_car_12.pcd",
    ):  # One car is left with two steps, and one with one.
        (kitti / file).unlink()
    table = compare({"same": lambda partial: partial, "twice": lambda partial: 2 * partial}, kitti)
    scores = table.methods["same"]
    cars, steps = np.array([label.shape for label in scores.labels]), scores.per_sample["consistency"]
    by_car = np.mean([np.nanmean(steps[cars == car]) for car in set(cars)])
    assert scores.overall["consistency"] == pytest.approx(by_car) != np.nanmean(steps)
    assert table.change("twice", "consistency").mean == pytest.approx(3)
    assert "consistency" not in evaluate(stretched, kitti, limit=1).overall


def test_a_cars_frames_stay_in_one_process(kitti):
    selection = select(kitti, None, {}, None)
    shares = [_share(selection, rank, 3) for rank in range(3)]
    assert sorted(row for share in shares for row in share) == list(range(7))
    assert sum(len({selection.split.labels[row].shape for row in share}) for share in shares) == 2


def test_the_folders_of_pointrs_runner_are_read_and_drawn(kitti, tmp_path):
    test = open_data(kitti).test
    for number, (label, (scan, _)) in enumerate(zip(test.labels, test, strict=True)):
        (folder := tmp_path / f"{label.name}_{number:03d}").mkdir()
        np.save(folder / "input.npy", scan)
        np.save(folder / "pred.npy", stretched(scan))
    assert evaluate_predictions(tmp_path, kitti).overall == evaluate(stretched, kitti).overall
    picture = draw({"theirs": tmp_path}, kitti, samples=["car_12"])
    assert [axis.get_title() for axis in picture.axes] == ["Input", "theirs"]
    np.save(folder / "pred.npy", read_points(kitti / "cars" / f"{label.name}.pcd"))
    with pytest.raises(ValueError, match="different frames or units"):
        evaluate_predictions(tmp_path, kitti)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": "mmd"}, "needs the folder of PCN"),
        ({"metrics": "cd_l1"}, "any of fidelity, mmd, consistency"),
        ({"metrics": "fidelity", "cars": "."}, "only for the MMD"),
        ({"cars": "nowhere"}, "not the folder of PCN"),
    ],
)
def test_a_score_that_cannot_be_given_is_refused(kitti, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(stretched, kitti, **options)
