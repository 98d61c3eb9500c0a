import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from sumi_refiner.metrics import chamfer_l1, chamfer_l2, dcd, emd, f_score
from tests.ops.cases import clouds

each_metric = pytest.mark.parametrize("metric", [chamfer_l1, chamfer_l2, f_score, dcd, emd])


def on_x_axis(*positions):
    return torch.tensor([[[x, 0.0, 0.0] for x in positions]])


def test_l1_averages_the_directions_and_l2_adds_them():
    assert chamfer_l1(on_x_axis(0), on_x_axis(3)).tolist() == [3]
    assert chamfer_l2(on_x_axis(0), on_x_axis(3)).tolist() == [18]
    assert chamfer_l1(on_x_axis(0), on_x_axis(1, 5)).tolist() == [(1 + 3) / 2]
    assert chamfer_l2(on_x_axis(0), on_x_axis(1, 5)).tolist() == [1 + 13]


def test_l1_is_euclidean():
    assert chamfer_l1(on_x_axis(0), torch.tensor([[[3.0, 4.0, 0.0]]])).item() == 5


def test_f_score_is_a_harmonic_mean_at_an_unsquared_distance():
    precision, recall = 1 / 2, 1 / 4
    score = f_score(on_x_axis(0.009, 1.011), on_x_axis(0, 1, 2, 3))
    assert score.item() == pytest.approx(2 * precision * recall / (precision + recall))


def test_f_score_threshold_is_strict():
    assert f_score(on_x_axis(0), on_x_axis(0.5), 0.5).item() == 0
    assert f_score(on_x_axis(0), on_x_axis(0.5), 0.51).item() == 1


@pytest.mark.parametrize("threshold", [0, -1, float("nan")])
def test_f_score_threshold_must_be_positive(threshold):
    with pytest.raises(ValueError, match="threshold"):
        f_score(on_x_axis(0), on_x_axis(0), threshold)


@each_metric
def test_a_padded_cloud_scores_as_it_does_alone(metric):
    prediction, target = (0.05 * cloud for cloud in clouds("scattered", 60, 80)[:2])
    prediction[0, 30:], target[0, 50:] = 0, torch.nan
    scores = metric(
        prediction, target, prediction_lengths=torch.tensor([30, 60]), target_lengths=torch.tensor([50, 80])
    )
    alone = [metric(prediction[:1, :30], target[:1, :50]), metric(prediction[1:], target[1:])]
    torch.testing.assert_close(scores, torch.cat(alone), rtol=1e-5, atol=0)


@pytest.mark.parametrize("shared", [20, 50])
def test_points_shared_with_the_target_have_finite_gradients(shared):
    prediction, target, *_ = clouds("scattered", 50, 50)
    prediction[:, :shared] = target[:, :shared]
    score = chamfer_l1(prediction.requires_grad_(), target)
    score.sum().backward()
    assert (score > 0).all() if shared < 50 else (score == 0).all()
    assert prediction.grad.isfinite().all()


@each_metric
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_non_finite_coordinate_is_never_hidden(metric, side, value):
    pair = clouds("scattered", 50, 70)[:2]
    pair[side][0, 9, 2] = value
    assert metric(*pair).isfinite().tolist() == [False, True]


@each_metric
def test_an_empty_cloud_has_no_score(metric):
    scores = metric(*clouds("scattered", 5, 7)[:2], target_lengths=torch.tensor([7, 0]))
    assert scores.isnan().tolist() == [False, True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_training_step_under_autocast(dtype):
    points, target, *_ = clouds("scattered", 200, 300)
    weights = torch.eye(3, requires_grad=True)
    with torch.autocast("cpu", dtype):
        loss = chamfer_l1(points @ weights, target).mean()
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(chamfer_l1(points, target).mean().item(), rel=0.01)
    assert weights.grad.isfinite().all()


def test_errors_name_the_argument():
    with pytest.raises(ValueError, match="target must have shape"):
        chamfer_l1(torch.rand(1, 5, 3), torch.rand(1, 3, 5))


def test_dcd_charges_points_that_share_their_nearest():
    assert dcd(on_x_axis(0, 1), on_x_axis(1, 0)).item() == 0
    assert dcd(on_x_axis(0), on_x_axis(9)).item() == 1
    assert dcd(on_x_axis(0), on_x_axis(0.03)).item() == pytest.approx(1 - np.exp(-0.9))
    assert dcd(on_x_axis(0, 0, 0, 1), on_x_axis(0, 1, 1, 1)).item() == pytest.approx(0.5)
    with pytest.raises(ValueError, match="alpha"):
        dcd(on_x_axis(0), on_x_axis(0), 0)


def test_dcd_of_unequal_clouds_matches_a_plain_reference():
    prediction, target, *_ = clouds("scattered", 40, 70)

    def costs(distances):
        nearest, ratio = distances.argmin(axis=1), len(distances) / distances.shape[1]
        return 1 - ratio * np.exp(-30 * distances.min(axis=1) ** 2) / np.bincount(nearest)[nearest]

    expected = [(costs(each).mean() + costs(each.T).mean()) / 2 for each in map(cdist, prediction, target)]
    assert dcd(prediction, target, 30).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("metric", [dcd, emd])
def test_gradients_are_the_slopes_of_the_score_and_ignore_padding(metric):
    target = on_x_axis(0, 1, 2, 3).double()
    prediction = target.flip(1) + 0.02 * clouds("scattered", 4, 4)[0][:1]
    prediction = torch.cat([prediction, torch.full((1, 1, 3), torch.nan)], dim=1)
    pair = prediction.requires_grad_(), target.requires_grad_()
    assert torch.autograd.gradcheck(lambda *pair: metric(*pair, prediction_lengths=torch.tensor([4])), pair)


def test_emd_moves_every_point_once_and_repeats_the_smaller_cloud():
    assert emd(on_x_axis(0, 0, 0, 8), on_x_axis(8, 8, 8, 0)).item() == 4
    assert emd(on_x_axis(0), on_x_axis(1, 5)).item() == emd(on_x_axis(1, 5), on_x_axis(0)).item() == 3
    assert emd(on_x_axis(0, 8), on_x_axis(8, 0, 8, 0)).item() == 0
    assert emd(on_x_axis(2, 2), on_x_axis(2, 2)).item() == 0
    with pytest.raises(ValueError, match="numba or torch"):
        emd(on_x_axis(0), on_x_axis(0), backend="triton")


@pytest.mark.parametrize(
    "change",
    [
        lambda cloud, _: cloud,
        lambda cloud, _: cloud**4,
        lambda cloud, _: (3 * cloud).round() / 3,
        lambda cloud, _: 0 * cloud,
        lambda cloud, _: cloud + 3,
        lambda cloud, _: cloud.index_fill(1, torch.tensor(0), 30),
        lambda cloud, target: target.flip(1) + 1e-3 * cloud,
    ],
    ids=["even", "clumped", "ties", "collapsed", "far", "stray", "close"],
)
@pytest.mark.parametrize(("backend", "size"), [("torch", 41), ("numba", 2), ("numba", 17), ("numba", 300)])
def test_emd_is_at_most_one_percent_above_the_exact_assignment(change, backend, size):
    prediction, target, *_ = clouds("scattered", size, size)
    prediction = change(prediction, target)
    exact = np.array([costs[linear_sum_assignment(costs)].mean() for costs in map(cdist, prediction, target)])
    excess = emd(prediction, target, backend=backend).numpy() / exact - 1
    assert (excess > -1e-5).all() and (excess <= 0.01).all()


def test_emd_of_a_large_cloud_on_a_line_is_that_of_sorting():
    prediction, target = (
        cloud[:1] * torch.tensor([1, 0, 0]) for cloud in clouds("scattered", 4500, 4500)[:2]
    )
    exact = (prediction.sort(1).values ** 2 - target.sort(1).values).norm(dim=2).mean()
    assert -1e-5 < emd(prediction**2, target) / exact - 1 <= 0.01


def test_emd_keeps_the_precision_of_float64():
    prediction, target, *_ = clouds("float64", 50, 50)
    expected = emd(1e9 * (prediction - 1), 1e9 * (target - 1)) / 1e9
    torch.testing.assert_close(emd(prediction, target), expected, rtol=0.01, atol=0)
