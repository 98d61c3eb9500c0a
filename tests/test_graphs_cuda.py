import pytest
import torch

from sumi_refiner import SUMIRefiner
from sumi_refiner.graphs import capture
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.ops import dispatch
from tests.networks import (
    UPSAMPLING,
    blurred_box,
    box_corner,
    disturbed,
    host_tensors,
    random_cloud,
    small_model,
    small_refiner,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_what_cannot_be_captured_is_refused():
    with pytest.raises(ValueError, match="eval mode"):
        capture(small_model(), random_cloud(50))
    with pytest.raises(ValueError, match="CUDA"):
        capture(small_model().eval(), random_cloud(50))


@needs_cuda
@pytest.mark.parametrize("variant", UPSAMPLING)
def test_the_card_agrees_with_the_cpu_and_a_replay_with_both(variant):
    model, scan = disturbed(small_model(variant, frame="scan", num_inference_steps=5)).eval(), box_corner()
    on_cpu = model(scan).dense
    replay = capture(model.cuda(), box_corner(seed=1).cuda())
    eager, replayed = model(scan.cuda()).dense, replay(scan.cuda()).dense
    torch.testing.assert_close(replayed, eager, atol=1e-5, rtol=0)
    assert chamfer_l1(replayed.cpu(), on_cpu) < 1e-3
    with pytest.raises(ValueError, match="captured for shapes"):
        replay(scan[:, :10].cuda())


@needs_cuda
@pytest.mark.parametrize("with_triton", [True, False])
def test_the_bundled_refiner_replays_on_a_new_pair(with_triton, monkeypatch):
    if not with_triton:
        monkeypatch.setattr(dispatch, "_fastest_on_cuda", lambda device: "numba")
    refiner = SUMIRefiner.from_pretrained().cuda()
    (example, example_scan, _), (prediction, scan, truth) = (
        [cloud[None].cuda() for cloud in blurred_box(seed=seed)] for seed in (0, 1)
    )
    replay = capture(refiner, example, partial=example_scan[:, :800])
    with torch.no_grad():
        eager = chamfer_l1(refiner(prediction, partial=scan[:, :800]), truth)
    replayed = chamfer_l1(replay(prediction, partial=scan[:, :800]), truth)
    assert replayed < 0.9 * chamfer_l1(prediction, truth)
    torch.testing.assert_close(replayed, eager, rtol=0.03, atol=0)


@needs_cuda
def test_keyword_tensors_are_replayed_under_autocast():
    refiner, inputs = disturbed(small_refiner()).eval().cuda(), [tensor.cuda() for tensor in host_tensors()]
    first, second = random_cloud(60, 1).cuda(), random_cloud(60, 2).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        expected = refiner(*inputs, partial=second)
        replay = capture(refiner, *inputs, partial=first)
    torch.testing.assert_close(replay(*inputs, partial=second), expected, atol=1e-3, rtol=0)


@needs_cuda
@pytest.mark.parametrize("variant", UPSAMPLING)
def test_a_mixed_precision_training_step(variant):
    model, target = disturbed(small_model(variant)).cuda(), box_corner().cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model.loss(model(target[:, :300], target=target, generator=[torch.Generator()]), target)
    loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
