import shutil

import h5py
import numpy as np
import pytest
import torch

from benchmarks.small_sets import write_mvp, write_pcn, write_shapenet
from sumi_refiner.data import open_data
from sumi_refiner.evaluation.columns import METRICS, Metric
from sumi_refiner.io import read_points, write_points
from sumi_refiner.training import evaluate, evaluate_predictions
from tests.data.own_files import write_pairs
from tests.training.runs import small_model


def unchanged(partial):
    return partial


def plain_scores(prediction, target):
    distances = np.linalg.norm(prediction[:, None].astype(np.float64) - target, axis=2)
    precision, recall = (distances.min(axis=1) < 0.01).mean(), (distances.min(axis=0) < 0.01).mean()
    real = distances[prediction.any(axis=1)]
    there, back = real.min(axis=1), real.min(axis=0)
    cd_l1, cd_l2 = (there.mean() + back.mean()) / 2, (there**2).mean() + (back**2).mean()
    return 1000 * cd_l1, 1000 * cd_l2, 2 * precision * recall / (precision + recall)


def test_mvp_has_known_scores_and_is_averaged_over_samples(tmp_path):
    labels = np.repeat([0, 0, 15], 26)
    targets = np.array([[[1, 0, 0]], [[1, 0, 0]], [[4, 0, 0]]], dtype=np.float32)
    with h5py.File(tmp_path / "MVP_Test_CP.h5", "w") as file:
        file.update(incomplete_pcds=np.tile(targets[0], (78, 1, 1)), complete_pcds=targets, labels=labels)
    report = evaluate(unchanged, tmp_path).to_dict()
    assert report["categories"]["skateboard"] == {
        "samples": 26,
        "cd_l1": 3000,
        "cd_l2": 180_000,
        "f_score": 0,
    }
    assert (report["cd_l1"], report["cd_l2"], report["f_score"]) == pytest.approx((1000, 60_000, 2 / 3))
    assert report["mean_of_categories"] == {"cd_l1": 1500, "cd_l2": 90_000, "f_score": 0.5}
    assert report["conventions"]["CD-L2"].endswith("x 10000") and "41,600" in report["notes"][0]


def test_pcn_scores_match_a_plain_reference_and_padding_counts_for_the_f_score_only(tmp_path):
    test = open_data(write_pcn(tmp_path, categories=2, points=512), scan_points=100).test
    scores = evaluate(lambda partial: ("coarse", partial), test)
    found = np.stack([scores.per_sample[metric] for metric in ("cd_l1", "cd_l2", "f_score")], axis=1)
    np.testing.assert_allclose(found, [plain_scores(*pair) for pair in test], rtol=1e-5)


def test_shapenet_reports_each_difficulty_as_a_mean_of_categories(tmp_path):
    scores = evaluate(unchanged, write_shapenet(tmp_path, points=128) / "ShapeNet-34")
    by_shape = scores.per_sample["cd_l2"].reshape(3, 3, 8).mean(axis=2)
    expected = (by_shape[:2].mean(axis=0) + by_shape[2]) / 2  # Two airplanes and a chair.
    assert [scores.overall[level] for level in ("cd_s", "cd_m", "cd_h")] == pytest.approx(expected)
    lines = [line.split() for line in str(scores).splitlines()]
    assert lines[2] == ["category", "samples", "CD-S", "CD-M", "CD-H", "CD-L2", "F-score"]
    assert lines[7][:6] == ["overall", "72", *(f"{value:.3f}" for value in [*expected, expected.mean()])]


@pytest.mark.parametrize("variant", ["local", "paper"])
def test_the_table_is_the_same_every_time_and_at_any_batch_size(boxes, variant):
    model = small_model(variant=variant, frame="scan")
    model.coarse.eval()
    options = {"views": 1, "scan_points": 128, "target_points": 512, "num_inference_steps": 3}
    random_state = torch.get_rng_state()
    tables = {str(evaluate(model, boxes, batch_size=size, **options)) for size in (1, 3, 3)}
    assert len(tables) == 1
    assert all(
        words in tables.copy().pop() for words in ("diffusion steps: 3", "dense cloud", "longest side of 1")
    )
    assert model.training and not model.coarse.training and torch.equal(torch.get_rng_state(), random_state)


def test_mvp_is_scored_at_the_models_density(tmp_path):
    write_mvp(tmp_path, scan_points=64)
    assert evaluate(small_model(dense_points=4096), tmp_path, limit=1).points == (64, 4096, 4096)


def test_a_prediction_that_is_not_finite_or_not_a_cloud_is_named(boxes):
    with pytest.raises(ValueError, match="sample box0/0 is not finite"):
        evaluate(lambda partial: partial / 0, boxes)
    with pytest.raises(ValueError, match=r"must return \(8, M, 3\) clouds, got \(8, 3, 2048\)"):
        evaluate(lambda partial: partial.mT, boxes)


def test_saved_predictions_score_as_the_model_that_made_them(tmp_path):
    test = open_data(write_pcn(tmp_path / "pcn", categories=2, points=512)).test
    for label, (partial, _) in zip(test.labels, test, strict=True):
        file = tmp_path / "saved" / f"{label.shape}.npy"
        file.parent.mkdir(parents=True)
        write_points(file, partial)
    assert (
        evaluate_predictions(tmp_path / "saved", tmp_path / "pcn").overall
        == evaluate(unchanged, test).overall
    )
    write_points(file, np.concatenate([read_points(file), [[np.nan] * 3]]))
    with pytest.raises(ValueError, match=f"{label.name} is not finite"):
        evaluate_predictions(tmp_path / "saved", test)
    file.unlink()
    with pytest.raises(ValueError, match=f"lacks a prediction for {label.name}"):
        evaluate_predictions(tmp_path / "saved", test)


def test_predictions_for_own_data_are_in_the_frame_of_its_files(tmp_path):
    pairs = write_pairs(tmp_path / "pairs")
    shutil.copytree(pairs / "complete", tmp_path / "perfect")
    perfect = evaluate_predictions(tmp_path / "perfect", pairs / "complete", up="z").overall
    assert perfect["f_score"] == 1 and perfect["cd_l1"] < 1e-4
    scans = evaluate_predictions(pairs / "partial", pairs).overall
    assert scans["cd_l1"] == pytest.approx(evaluate(unchanged, pairs).overall["cd_l1"], rel=1e-5)


def test_on_own_data_padding_and_repeats_are_no_points(tmp_path):
    pairs = write_pairs(tmp_path / "pairs")
    plain = evaluate_predictions(pairs / "partial", pairs)
    assert plain.conventions["points"] == "60 to 200 out, 300 to 1,000 in the target"
    saved = shutil.copytree(pairs / "partial", tmp_path / "saved")
    for file in saved.rglob("*.ply"):
        write_points(file, np.concatenate([read_points(file), np.zeros((500, 3))]))
    padded = evaluate_predictions(saved, pairs)
    assert (padded.overall, padded.conventions) == (plain.overall, plain.conventions)
    by_model = evaluate(unchanged, pairs)
    assert by_model.overall == pytest.approx(plain.overall, rel=1e-5) and by_model.points == (200, 200, 1000)

    cloud, scan = read_points(pairs / "complete/part0.npy"), read_points(pairs / "partial/part0/left.ply")
    size = np.ptp(cloud, axis=0).max()
    assert [plain.per_sample[name][0] for name in ("cd_l1", "cd_l2", "f_score")] == pytest.approx(
        plain_scores(scan / size, cloud / size), rel=1e-4
    )


@pytest.mark.parametrize("move", [lambda points: points - points.mean(0), lambda points: points * 1000])
def test_a_prediction_in_another_frame_is_refused(tmp_path, move):
    pairs = write_pairs(tmp_path / "pairs")
    file = shutil.copytree(pairs / "partial", tmp_path / "saved") / "part1" / "left.ply"
    write_points(file, move(read_points(file)))
    with pytest.raises(ValueError, match=r"part1/left.*the prediction has .*different frames or units"):
        evaluate_predictions(tmp_path / "saved", pairs)
    with pytest.raises(ValueError, match="scan_points does not apply"):
        evaluate_predictions(pairs / "partial", pairs, scan_points=64)


def test_a_new_metric_is_one_entry(boxes, monkeypatch):
    rows = Metric("Rows", lambda cloud, _: torch.tensor([cloud.shape[1]]), "counted", lambda _: 10)
    monkeypatch.setitem(METRICS, "rows", rows)
    scores = evaluate(unchanged, boxes, scan_points=64, target_points=64, limit=2)
    assert scores.to_dict()["rows"] == 640
    assert all(text in str(scores) for text in ("640.000", "Rows: counted, x 10"))
