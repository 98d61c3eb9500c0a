import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from sumi_refiner import SUMICompletion, diffusion
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.nn import attention
from tests.networks import (
    EXPORT_OPTIONS,
    UPSAMPLING,
    box_corner,
    disturbed,
    random_cloud,
    small_model,
    turned,
)


def test_the_defaults_are_the_papers_size():
    with torch.no_grad():
        clouds = SUMICompletion().eval()(random_cloud(2048, batch=1))
    assert [cloud.shape for cloud in clouds] == [(1, 1024, 3), (1, 2048, 3), (1, 16384, 3)]


def test_ten_times_the_points_take_at_most_ten_times_the_attention(monkeypatch):
    attend, pairs = attention._attend, []

    def counted(query, key, *others):
        pairs[-1] += query.shape[2] * key.shape[2]
        return attend(query, key, *others)

    monkeypatch.setattr(attention, "_attend", counted)
    for count in (1024, 10240):
        pairs.append(0)
        with torch.no_grad():
            SUMICompletion(count, count, count, width=8, depth=1, refiner_width=16)(
                random_cloud(300, batch=1)
            )
    assert 0 < pairs[1] <= 10 * pairs[0]


def test_the_loss_is_equation_6():
    clouds = [torch.full((2, count, 3), 0.0) + torch.tensor([count, 0, 0]) for count in (1, 2, 4)]
    assert SUMICompletion.loss(clouds, torch.zeros(2, 5, 3)) == 1 + 2 + 4


@pytest.mark.parametrize("variant", UPSAMPLING)
@pytest.mark.parametrize("frame", ["data", "scan"])
@pytest.mark.parametrize("count", [1, 5, 3000])
def test_any_number_of_points_trains_every_weight(variant, frame, count):
    model, target = disturbed(small_model(variant, frame=frame)), random_cloud(100, 1)
    model.loss(model(random_cloud(count), target=target), target).backward()
    for name, weight in model.named_parameters():
        assert weight.grad is not None, name
        assert weight.grad.isfinite().all(), name


@pytest.mark.parametrize("variant", UPSAMPLING)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_step_under_autocast_has_nearly_the_float32_loss(variant, dtype):
    model, target, losses = disturbed(small_model(variant, frame="scan")), box_corner(200), []
    for mixed in (False, True):
        with torch.autocast("cpu", dtype, enabled=mixed):
            clouds = model(target[:, :90], target=target, generator=torch.Generator().manual_seed(0))
            losses.append(model.loss(clouds, target))
    losses[1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.02)
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_in_the_scan_frame_the_answer_follows_the_scans_pose():
    model, scan, pose = disturbed(small_model(frame="scan")).eval(), box_corner(), turned(1, torch.pi / 2)
    moved = model(scan @ pose * 8 + 3).dense
    assert chamfer_l1((moved - 3) / 8 @ pose.T, model(scan).dense) < 1e-3


@pytest.mark.parametrize("variant", UPSAMPLING)
def test_no_value_is_read_back_from_the_device(variant, monkeypatch):
    """What a CUDA graph needs. Only the scheduler's tables are read, and they stay on the CPU."""
    model, operations = small_model(variant, frame="scan").eval(), set()
    plans = diffusion._plans(model.fine.scheduler, 2, False)
    monkeypatch.setattr(diffusion, "_plans", lambda *_: plans)
    monkeypatch.setattr(diffusion, "SchedulerChain", diffusion.PlannedChain)

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    scan = box_corner(100)
    with Recorder():
        model(scan)
    assert "knn" in operations
    assert not operations & {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"}


@pytest.mark.parametrize("options", [{"coarse_points": 30}, {"fine_points": 1000}, {"frame": "world"}])
def test_a_wrong_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SUMICompletion(**options)


def test_hooks_on_the_refiner_fire_and_the_callback_gets_the_callers_frame():
    model, calls, seen = disturbed(small_model(frame="scan")).eval(), [], []
    model.fine.register_forward_hook(lambda *_: calls.append(1))
    result = model(random_cloud(50) * 7 + 3, callback=seen.append)
    assert (len(calls), len(seen)) == (1, 2)
    assert torch.equal(seen[-1], result.fine)


@pytest.mark.parametrize("variant", UPSAMPLING)
def test_it_exports_with_default_arguments(variant):
    model = disturbed(small_model(variant)).eval()
    exported = torch.export.export(model, (random_cloud(50),), **EXPORT_OPTIONS).module()
    other = random_cloud(50, 1)
    # The export holds plain torch in place of the fused kernels, and rounds differently.
    torch.testing.assert_close(exported(other)[-1], model(other).dense, atol=1e-4, rtol=0)
