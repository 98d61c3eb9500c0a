import pytest
import torch

from sumi_refiner import SUMIRefiner
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.variants import universal
from tests.networks import blurred_box, disturbed, random_cloud, refiner_inputs, small_refiner

PREDICTION, SCAN, TRUTH = (cloud[None] for cloud in blurred_box(1024))


def test_a_new_one_changes_nothing_and_passes_the_gradient_back():
    prediction = (PREDICTION + 100).requires_grad_()
    refined = SUMIRefiner(variant="universal", width=16).eval()(prediction, partial=SCAN + 100)
    assert torch.equal(refined, prediction)
    refined.sum().backward()
    assert torch.equal(prediction.grad, torch.ones_like(prediction))


@pytest.mark.parametrize("total", [0, 200])
def test_every_weight_gets_a_gradient(total):
    refiner = disturbed(small_refiner("universal", coarse_dim=4, num_train_timesteps=total))
    coarse, *features, scan = refiner_inputs()
    given = {"coarse_features": random_cloud(48, channels=4), "initial": random_cloud(200) / 2}
    refiner.loss(refiner(coarse, *features, partial=scan, details=True, **given), random_cloud(99)).backward()
    for name, weight in refiner.named_parameters():
        assert weight.grad.isfinite().all() and weight.grad.any(), name


def test_it_learns():
    torch.manual_seed(0)
    refiner = SUMIRefiner(variant="universal", width=16)
    optimizer = torch.optim.Adam(refiner.parameters(), 1e-2)
    for _ in range(20):
        optimizer.zero_grad()
        refiner.loss(refiner(PREDICTION, partial=SCAN, details=True), TRUTH).backward()
        optimizer.step()
    assert chamfer_l1(refiner.eval()(PREDICTION, partial=SCAN), TRUTH) < 0.9 * chamfer_l1(PREDICTION, TRUTH)


def test_a_points_harm_is_what_the_distance_falls_by_without_it(monkeypatch):
    monkeypatch.setattr(universal, "LASTING_SHARE", 1)
    monkeypatch.setattr(universal, "FAR", torch.inf)
    points, target = random_cloud(300, batch=1), random_cloud(400, 1, batch=1)
    distance, harm = universal._relative_chamfer(points, torch.tensor([300]), target, torch.ones(1))
    without = chamfer_l1(
        points.expand(300, -1, -1)[~torch.eye(300, dtype=bool)].view(300, -1, 3), target.expand(300, -1, -1)
    )
    torch.testing.assert_close(distance, chamfer_l1(points, target))
    torch.testing.assert_close(harm[0] - harm.mean(), without.mean() - without, atol=2e-6, rtol=0)


def test_piling_points_on_a_measured_one_earns_nothing():
    target = random_cloud(200, batch=1)
    piled = target[:, :1].expand(-1, 50, -1) + 1e-5 * random_cloud(50, 1, batch=1)
    _, harm = universal._relative_chamfer(
        torch.cat([target[:, :100], piled], 1), torch.tensor([150]), target, torch.ones(1)
    )
    assert harm[0, 100:].median() > 1e-5


def test_a_cloud_that_is_not_expected_to_gain_is_left_alone_outside_training():
    refiner = SUMIRefiner.from_pretrained()
    with torch.no_grad():
        refiner.denoiser.nodes.error_head.bias[1] = -100
        assert torch.equal(refiner(PREDICTION, partial=SCAN), PREDICTION)
        assert not torch.equal(refiner.train()(PREDICTION, partial=SCAN), PREDICTION)


def test_a_cloud_that_misses_its_scan_is_never_left_alone_however_the_scan_is_padded():
    refiner, padded = SUMIRefiner.from_pretrained(), torch.cat([SCAN, torch.zeros(1, 1000, 3)], dim=1)
    clouds = torch.cat([PREDICTION, PREDICTION - 0.1])
    with torch.no_grad():
        refiner.denoiser.nodes.error_head.bias[1] = -100
        on_scan, astray = refiner(clouds, partial=padded.expand(2, -1, -1))
    assert torch.equal(on_scan, clouds[0])
    assert chamfer_l1(astray[None], TRUTH) < 0.8 * chamfer_l1(clouds[1:], TRUTH)


def test_it_names_what_it_needs():
    with pytest.raises(ValueError, match="pass partial="):
        SUMIRefiner(variant="universal")(PREDICTION)
    with pytest.raises(ValueError, match="leave out up_factor"):
        SUMIRefiner(variant="universal", up_factor=2)
