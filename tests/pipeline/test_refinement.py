"""`refine`, with the bundled weights."""

import numpy as np
import pytest
import torch

from sumi_refiner import SUMIRefiner, refine
from sumi_refiner.metrics import chamfer_l1, f_score
from sumi_refiner.ops import farthest_points
from sumi_refiner.weights import BUNDLED_REFINER
from tests.networks import blurred_box, random_cloud, turned

PREDICTION, SCAN, TRUTH = blurred_box()


def error(cloud, truth=TRUTH):
    return chamfer_l1(torch.as_tensor(cloud)[None].float(), truth[None]).item()


@pytest.fixture(scope="module")
def refined():
    return refine(PREDICTION, SCAN)


@pytest.mark.parametrize("count", [1000, 8192, 100_000])
def test_it_gains_at_any_size(count):
    prediction, scan, truth = blurred_box(count)
    result = refine(prediction, scan)
    assert result.shape == prediction.shape
    assert error(result, truth) < 0.85 * error(prediction, truth)
    assert f_score(result[None], truth[None]) > f_score(prediction[None], truth[None])


@pytest.mark.parametrize("count, even", [(8192, False), (2048, False), (2048, True), (1024, True)])
def test_a_cloud_that_is_right_comes_back_as_it_is(count, even):
    right = TRUTH[farthest_points(TRUTH[None], count)[0]] if even else TRUTH[:count]
    noisy = SCAN + 0.003 * torch.randn(SCAN.shape, generator=torch.Generator().manual_seed(0))
    for scan in (SCAN, noisy, right[right[:, 0] > 0]):
        assert torch.equal(refine(right, scan), right)


def test_a_cloud_that_is_right_but_for_its_place_or_a_hole_is_refined():
    for spoilt in (TRUTH + 0.04, TRUTH[(TRUTH - SCAN[0]).norm(dim=1) > 0.3]):
        assert error(refine(spoilt, SCAN)) < error(spoilt)


def test_a_prediction_that_is_mostly_one_clump_is_refined():
    clumped = torch.cat([PREDICTION[:200], PREDICTION[200:] / 100])
    assert error(refine(clumped, SCAN)) < 0.7 * error(clumped)


def test_the_weights_fit_their_budget():
    assert sum(path.stat().st_size for path in BUNDLED_REFINER.iterdir()) < 3e6


@pytest.mark.parametrize("seed", range(3))
def test_pose_units_and_offset_do_not_matter(seed, refined):
    pose = (turned(0, 1.0 + seed) @ turned(1, 2.0 * seed)).double()
    scale, offset = 10.0 ** (4 * seed - 4), 10.0 ** (4 * seed)
    result = refine(*(cloud.double() @ pose * scale + offset for cloud in (PREDICTION, SCAN)))
    assert error((result - offset) / scale @ pose.T) == pytest.approx(error(refined), rel=0.02)


def test_row_order_and_padding_do_not_matter(refined):
    rows, filler = (
        torch.randperm(len(PREDICTION)),
        torch.tensor([[0.0, 0, 0], [torch.nan, 1, 1]]).repeat(9, 1),
    )
    assert torch.equal(refine(PREDICTION[rows], SCAN.flip(0)), refined[rows])
    assert error(refine(PREDICTION, torch.cat([filler, SCAN]))) == pytest.approx(error(refined), rel=0.01)


def test_measured_points_and_padding_stay_exactly():
    fixed = torch.cat([SCAN[:500], SCAN[:3], torch.zeros(700, 3), torch.full((2, 3), torch.inf)])
    result = refine(torch.cat([fixed, PREDICTION]), SCAN)
    assert torch.equal(result[: len(fixed)], fixed)
    assert error(result[len(fixed) :]) < 0.9 * error(PREDICTION)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, ">f4"])
def test_an_array_comes_back_as_it_came_with_its_other_columns(dtype, refined):
    given = np.c_[PREDICTION.numpy(), np.arange(len(PREDICTION))].astype(dtype)[::-1]
    kept, result = given.copy(), refine(given, SCAN.numpy())
    assert (result.shape, result.itemsize) == (given.shape, given.itemsize)
    assert (given == kept).all() and (result[:, 3] == given[:, 3]).all()
    assert error(result[:, :3].copy()) == pytest.approx(error(refined), rel=0.03)


def test_batches_may_be_padded_or_ragged(refined):
    other, scan, _ = blurred_box(seed=1)
    expected = torch.stack([refined, refine(other, scan[:300])])
    scans = torch.nn.utils.rnn.pad_sequence([SCAN, scan[:300]], batch_first=True)
    padded = refine(torch.stack([PREDICTION, other]), scans)
    assert list(map(error, padded)) == pytest.approx(list(map(error, expected)), rel=0.01)
    assert np.array_equal(refine(np.stack([PREDICTION, other]), [SCAN, scan[:300].numpy()]), expected)
    assert [len(cloud) for cloud in refine([PREDICTION, other[:999]], scans)] == [2048, 999]


@pytest.mark.parametrize(
    ("prediction", "scan", "message"),
    [
        (PREDICTION, SCAN * 1000, "different frames or units"),
        (PREDICTION, SCAN / 1000, "different frames or units"),
        (PREDICTION + 2, SCAN, "different frames or units"),
        (PREDICTION * 0 + 1, SCAN, "prediction is degenerate: its points coincide"),
        (
            PREDICTION,
            SCAN[:, :1] * torch.tensor([1.0, 2, 3]),
            "scan is degenerate: its points lie on one line",
        ),
        (PREDICTION * torch.nan, SCAN, "prediction has 0 finite points"),
        (PREDICTION, SCAN * 0, "scan has 0 finite points"),
    ],
)
def test_a_bad_pair_is_named_and_spoils_no_other(prediction, scan, message, refined):
    with pytest.raises(ValueError, match=message):
        refine(prediction, scan)
    predictions, scans = torch.stack([prediction, PREDICTION]), torch.stack([scan, SCAN])
    with pytest.warns(UserWarning, match=f"cloud 0 .*{message}"):
        result = refine(predictions, scans)
    torch.testing.assert_close(result, torch.stack([prediction, refined]), equal_nan=True, atol=0, rtol=0)
    with torch.no_grad():
        in_module = SUMIRefiner.from_pretrained()(predictions, partial=scans)[1]
    assert error(in_module) == pytest.approx(error(refined), rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PREDICTION.T, SCAN), {}, "channels-first"),
        ((PREDICTION[None], SCAN), {}, "partial must be one too"),
        ((PREDICTION[None], [SCAN, SCAN]), {}, "1 predictions, but 2 scans"),
        ((PREDICTION[:1].expand(1_000_001, 3), SCAN), {}, "limit is 1,000,000"),
        ((PREDICTION, SCAN), {"model": SUMIRefiner()}, "needs a universal refiner"),
        ((PREDICTION, SCAN), {"steps": 0}, "1 to 200"),
    ],
)
def test_misuse_is_explained(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        refine(*arguments, **options)


def test_a_worse_cloud_starts_at_a_later_timestep_and_a_batch_changes_neither():
    refiner, times = SUMIRefiner.from_pretrained(), []
    refiner.denoiser.head.register_forward_pre_hook(
        lambda _, inputs: times.append((200 * inputs[-1]).tolist())
    )
    right = blurred_box(seed=1)[2]
    clouds = torch.stack([right, right * 0.7 + 0.1 * random_cloud(len(right), batch=1)[0]])
    with torch.no_grad():
        for rows in ([0, 1], [1]):
            refiner(clouds[rows], partial=SCAN.expand(len(rows), -1, -1))
    (good, bad), last, alone, _ = times
    assert good == pytest.approx(19) and bad > 60
    assert last == [0, 0] and alone == [bad]


def test_many_steps_settle_on_the_surface():
    prediction, scan, truth = blurred_box()
    few, many = (chamfer_l1(refine(prediction, scan, steps=n)[None], truth[None]) for n in (2, 200))
    assert many < 1.02 * few
