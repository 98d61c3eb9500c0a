import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from sumi_refiner.data.own import PAIRS
from sumi_refiner.data.splits import Label
from sumi_refiner.evaluation.columns import METRICS
from sumi_refiner.evaluation.comparison import Comparison
from sumi_refiner.evaluation.scores import Scores
from sumi_refiner.io import read_points, write_points
from sumi_refiner.training import evaluate_predictions, evaluate_refinement
from tests.data.own_files import write_pairs


def scores_of(values, categories, protocol=PAIRS, views=1):
    labels = [Label(str(row), category, str(row // views)) for row, category in enumerate(categories)]
    per_sample = dict.fromkeys(METRICS, np.array(values, dtype=float))
    return Scores(protocol, "test", labels, per_sample, np.ones((len(labels), 3), int))


@pytest.mark.parametrize(("by_category", "expected"), [(False, -0.125), (True, -0.25)])
def test_the_change_is_that_of_the_overall_figure(by_category, expected):
    protocol = replace(PAIRS, by_category=by_category)
    comparison = Comparison(
        scores_of([2, 2, 2, 2], "aaab", protocol), scores_of([2, 2, 2, 1], "aaab", protocol)
    )
    assert comparison.change() == (pytest.approx(expected), None)


def test_further_scans_of_the_same_shapes_do_not_narrow_the_interval():
    after = np.random.default_rng(0).normal(9, 1, 50)
    once, often = (
        Comparison(
            *(scores_of(np.repeat(side, views), "a" * 50 * views, views=views) for side in ([10] * 50, after))
        )
        for views in (1, 9)
    )
    low, high = once.change().interval
    assert often.change().interval == pytest.approx((low, high))
    assert (high - low) / 2 == pytest.approx(1.96 * after.std() / 10 / 50**0.5, rel=0.1)


def test_a_categorys_name_stays_text():
    scores = scores_of([1, 2, 3], ["007", "1e3", "two\nlines"])
    for table in (scores, Comparison(scores, scores)):
        assert [line.split()[0] for line in str(table).splitlines()[4:7]] == ["007", "1e3", r"'two\nlines'"]


class OnlyTheScan(torch.nn.Module):
    def forward(self, prediction, *, partial):
        return partial


def test_before_and_after_are_the_scores_of_the_two_folders(tmp_path):
    pairs = write_pairs(tmp_path / "pairs")
    saved = shutil.copytree(pairs / "partial", tmp_path / "saved")
    for file in saved.rglob("*.ply"):
        write_points(file, read_points(file) + 0.2)
    comparison = evaluate_refinement(saved, pairs, OnlyTheScan())
    before, after = (evaluate_predictions(folder, pairs).overall for folder in (saved, pairs / "partial"))
    assert comparison.before.overall == before and comparison.after.overall == pytest.approx(after, rel=1e-5)
    overall = next(line for line in str(comparison).splitlines() if line.startswith("overall "))
    assert overall.split()[2:4] == [f"{before['cd_l1']:.3f}", f"{after['cd_l1']:.3f}"]
    report = json.loads(json.dumps(comparison.to_dict()))
    assert report["change"]["cd_l1"]["mean"] == pytest.approx(after["cd_l1"] / before["cd_l1"] - 1, rel=1e-3)
