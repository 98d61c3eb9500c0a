import pytest
import torch

from sumi_refiner.metrics import chamfer_l1, chamfer_l2, f_score
from tests.ops.cases import clouds

each_metric = pytest.mark.parametrize("metric", [chamfer_l1, chamfer_l2, f_score])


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
