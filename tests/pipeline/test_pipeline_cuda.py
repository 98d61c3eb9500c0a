"""`refine` and `complete` on a card. Rounding changes which points are drawn, so scores are compared."""

import numpy as np
import pytest
import torch

from benchmarks.hosts import scans
from sumi_refiner import SUMICompletion, complete, io, refine
from sumi_refiner.cli import main
from sumi_refiner.geometry.surface import transform
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.weights import BUNDLED
from tests.networks import blurred_box, random_cloud, turned


def error(cloud, truth):
    return chamfer_l1(torch.as_tensor(cloud)[None].float().cpu(), truth[None]).item()


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def command(card, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("typer.get_app_dir", lambda name: tmp_path / "application")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main([*line.split(), "--device", card])
        assert stop.value.code == 0

    return run


@pytest.mark.parametrize(
    ("count", "dtype", "precision"),
    [
        (2048, torch.float32, None),
        (16384, torch.float32, None),
        (2048, torch.float64, None),
        (2048, torch.float32, torch.bfloat16),
        (2048, torch.float32, torch.float16),
    ],
)
def test_refine_gains_what_it_does_on_the_cpu(card, count, dtype, precision):
    prediction, scan, truth = blurred_box(count)
    with torch.autocast(card, precision, enabled=precision is not None):
        result = refine(prediction.to(card, dtype), scan.to(card, dtype))
    assert (result.device.type, result.dtype, result.shape) == (card, dtype, prediction.shape)
    assert error(result, truth) == pytest.approx(error(refine(prediction, scan), truth), rel=0.05)


def test_tf32_spoils_no_coordinates(card, tf32):
    points, rotation = random_cloud(4096), turned(0, 0.3) @ turned(1, 1.0)
    exact = (points.double() @ rotation.double()).float()
    torch.testing.assert_close(transform(points.to(card), rotation.to(card)).cpu(), exact, atol=1e-6, rtol=0)
    prediction, scan, truth = blurred_box()
    assert error(refine(prediction.to(card), scan.to(card)), truth) < 0.85 * error(prediction, truth)


def test_a_ragged_batch_with_a_bad_cloud_is_refined_the_same_each_time(card):
    predictions, partials, truths = zip(*(blurred_box(seed=seed) for seed in range(3)), strict=True)
    batch, partials = torch.stack(predictions).to(card), [scan.to(card) for scan in partials]
    partials[0] = partials[0] + 100
    with pytest.warns(UserWarning, match="cloud 0"):
        result, again = refine(batch, partials), refine(batch, partials)
    assert torch.equal(result, again) and torch.equal(result[0], batch[0])
    for row in (1, 2):
        assert error(result[row], truths[row]) < 0.85 * error(predictions[row], truths[row])


def test_the_refine_command(command):
    prediction, scan, truth = blurred_box()
    np.save("guess.npy", prediction.numpy())
    io.write_points("scan.ply", scan.numpy())
    command("refine guess.npy scan.ply -o better.npy")
    assert error(np.load("better.npy"), truth) < 0.85 * error(prediction, truth)


def test_complete_and_its_command_score_as_on_the_cpu(command, tmp_path):
    partials, truths = scans(2, "cpu")
    arrays = [scan[scan.any(dim=1)].numpy() for scan in partials]
    on_cpu = SUMICompletion.from_pretrained(BUNDLED)
    expected = [
        error(complete(scan, model=on_cpu), truth) for scan, truth in zip(arrays, truths, strict=True)
    ]
    result = complete(arrays[0])
    assert np.array_equal(result[: len(arrays[0])], arrays[0])
    assert error(result, truths[0]) == pytest.approx(expected[0], rel=0.1)

    (tmp_path / "scans").mkdir()
    for number, scan in enumerate(arrays):
        io.write_points(f"scans/{number}.ply", scan)
    command("complete scans -o whole")
    found = [error(io.read_points(f"whole/{number}.ply"), truths[number]) for number in range(2)]
    assert found == pytest.approx(expected, rel=0.1)
