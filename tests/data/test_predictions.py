import shutil

import numpy as np
import pytest

from benchmarks.small_sets import write_pcn, write_shapenet
from sumi_refiner.data import open_data
from sumi_refiner.data.predictions import with_predictions
from sumi_refiner.io import read_points, write_points
from tests.data.own_files import write_boxes, write_pairs
from tests.data.test_benchmarks import rows_as_set


def assert_each_prediction_is_its_scan(split):
    for row in range(len(split)):
        for seed in range(3):
            scan, _, prediction = split.sample(row, np.random.default_rng(seed))
            assert rows_as_set(scan[scan.any(axis=1)]) == rows_as_set(prediction)


def test_a_prediction_stays_with_its_whole_scan_and_loses_its_padding(tmp_path):
    pairs = write_pairs(tmp_path / "pairs", sizes=(700, 6000, 6000))
    shutil.copytree(pairs / "partial", tmp_path / "saved")
    for file in (tmp_path / "saved").rglob("*.ply"):
        write_points(file, np.concatenate([np.zeros((9, 3)), read_points(file)]))
    data = with_predictions(open_data(pairs, scan_points=64, target_points=512, up="z"), tmp_path / "saved")
    assert (len(data.train), len(data.val)) == (4, 2)
    assert_each_prediction_is_its_scan(data.train)
    assert_each_prediction_is_its_scan(data.val)
    file.unlink()
    with pytest.raises(ValueError, match=f"lacks a prediction for {file.parent.name}/{file.stem}"):
        with_predictions(open_data(pairs), tmp_path / "saved")


def test_pcn_trains_unmirrored_on_the_views_that_have_a_prediction(tmp_path):
    pcn, saved = write_pcn(tmp_path / "pcn", categories=2, points=512), tmp_path / "saved"
    for split in ("train", "val"):
        shutil.copytree(pcn / split / "partial", saved / split)
    for file in (saved / "train").rglob("0[0-5].pcd"):
        file.unlink()
    train = with_predictions(open_data(pcn), saved).train
    assert [label.name[-2:] for label in train.labels] == ["06", "07"] * 2
    assert_each_prediction_is_its_scan(train)
    shutil.rmtree(file.parent)
    with pytest.raises(ValueError, match=f"lacks a prediction for .*{file.parent.name}"):
        with_predictions(open_data(pcn), saved)


def test_predictions_that_belong_to_no_one_scan_are_refused(tmp_path):
    for split in ("train", "val"):
        pairs = write_pairs(tmp_path / "pairs" / split)
    for data, message in [
        (pairs.parent, "would serve a training and a validation sample"),
        (write_boxes(tmp_path / "boxes"), "needs the scan that each prediction was made from"),
        (write_shapenet(tmp_path / "shapenet", points=64) / "ShapeNet-34", "random crops"),
    ]:
        with pytest.raises(ValueError, match=message):
            with_predictions(open_data(data), pairs / "partial")
