import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import DDPMScheduler

from sumi_refiner import SUMIRefiner
from sumi_refiner.metrics import chamfer_l1
from tests.networks import (
    EXPORT_OPTIONS,
    UPSAMPLING,
    VARIANTS,
    box_corner,
    disturbed,
    host_tensors,
    random_cloud,
    refiner_inputs,
    small_refiner,
)

every_variant = pytest.mark.parametrize("variant", VARIANTS)
upsampling_variants = pytest.mark.parametrize("variant", UPSAMPLING)


def call(refiner, inputs, **options):
    """Call with `refiner_inputs`."""
    return refiner(*inputs[:-1], partial=inputs[-1], **options)


@upsampling_variants
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("group_size", [1, 2])
def test_a_new_refiner_returns_initial_and_passes_its_gradient_back(variant, training, group_size):
    refiner = small_refiner(variant, up_factor=4, group_size=group_size).train(training)
    initial = (random_cloud(96) + 100).requires_grad_()
    refined = refiner(*host_tensors(), initial=initial, partial=random_cloud(50))
    assert torch.equal(refined, initial)
    refined.sum().backward()
    assert torch.equal(initial.grad, torch.ones_like(initial))


@upsampling_variants
def test_children_are_adjacent_rows_and_the_scheduler_is_real(variant):
    refiner, (coarse, *features) = small_refiner(variant, up_factor=3), host_tensors()
    assert torch.equal(refiner(coarse, *features), coarse.repeat_interleave(3, dim=1))
    assert isinstance(refiner.scheduler, DDPMScheduler)
    assert refiner.scheduler.config.prediction_type == "sample"
    assert not refiner.scheduler.config.clip_sample


@upsampling_variants
@pytest.mark.parametrize("total", [0, 200])
@pytest.mark.parametrize("has_features", [False, True])
def test_every_weight_gets_a_gradient_whatever_is_given(variant, total, has_features):
    widths = {"coarse_dim": 4} if has_features else {"keypoint_dim": None, "symmetry_dim": None}
    refiner = disturbed(
        small_refiner(variant, num_train_timesteps=total, up_factor=4, group_size=2, **widths)
    )
    inputs = host_tensors()[: 3 if has_features else 1]
    required = {"coarse_features": random_cloud(24, channels=4)} if has_features else {}
    optional = {"target": random_cloud(30, 3), "partial": random_cloud(40, 4), "initial": random_cloud(96, 5)}
    for count in (0, 1, 3):
        for given in itertools.combinations(optional.items(), count):
            refiner.zero_grad()
            chamfer_l1(refiner(*inputs, **required, **dict(given)), optional["target"]).sum().backward()
            for name, weight in refiner.named_parameters():
                assert weight.grad is not None, name
                assert weight.grad.isfinite().all(), name
                assert weight.grad.any(), name


@upsampling_variants
@pytest.mark.parametrize("sees_target", [False, True])
def test_it_learns(variant, sees_target):
    target = box_corner(300)
    coarse = target[:, :48] * 0.6 + 0.1
    refiner = small_refiner(variant, keypoint_dim=None, symmetry_dim=None)
    optimizer = torch.optim.Adam(refiner.parameters(), 3e-3)
    before = chamfer_l1(refiner.eval()(coarse), target)
    refiner.train()
    for _ in range(60):
        optimizer.zero_grad()
        chamfer_l1(refiner(coarse, target=target if sees_target else None), target).sum().backward()
        optimizer.step()
    assert chamfer_l1(refiner.eval()(coarse), target) < 0.6 * before


@every_variant
def test_eval_never_reads_the_target(variant):
    refiner = disturbed(small_refiner(variant)).eval()
    poisoned = torch.full((2, 48, 3), torch.nan)
    assert torch.equal(call(refiner, refiner_inputs(), target=poisoned), call(refiner, refiner_inputs()))


@pytest.mark.parametrize("count", [5, 48, 200])
def test_the_paper_variant_trains_on_the_noised_target_of_any_size(count):
    refiner, seen = small_refiner("paper"), []
    refiner.denoiser.noisy_encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for shift in (0, 1000):
        refiner(
            *host_tensors(), target=random_cloud(count) + shift, generator=torch.Generator().manual_seed(0)
        )
    assert seen[0].shape == (2, 48, 3)
    assert (seen[1] - seen[0]).min() > 1


@every_variant
def test_eval_is_repeatable_in_any_batch_and_leaves_the_global_generator_alone(variant):
    refiner, (*inputs, partial) = disturbed(small_refiner(variant)).eval(), refiner_inputs(3)
    state = torch.get_rng_state()
    together = refiner(*inputs, partial=partial)
    alone = refiner(*(tensor[2:] for tensor in inputs), partial=partial[2:])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(together, refiner(*inputs, partial=partial))
    torch.testing.assert_close(together[2:], alone, atol=1e-5, rtol=0)


@every_variant
@pytest.mark.parametrize("training", [False, True])
def test_generators_decide_the_noise_cloud_by_cloud(variant, training):
    refiner, inputs = disturbed(small_refiner(variant)).train(training), refiner_inputs()

    def sample(rows, seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        return call(refiner, [tensor[rows] for tensor in inputs], generator=generators)

    both = sample([0, 1], [3, 4])
    torch.testing.assert_close(both[1:], sample([1], [4]), atol=1e-5, rtol=0)
    assert not torch.equal(both, sample([0, 1], [3, 5]))


@every_variant
@pytest.mark.parametrize("steps", [1, 29, 200])
def test_it_runs_exactly_the_steps_asked_for(variant, steps):
    refiner, calls = disturbed(small_refiner(variant)).eval(), []
    refiner.denoiser.head.register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        result = call(refiner, refiner_inputs(1), num_inference_steps=steps)
    # Each of the universal variant's steps moves in full, so random weights wander off.
    assert result.abs().max() < (torch.inf if variant == "universal" else 3)
    assert len(calls) == steps


def test_the_result_follows_the_units_and_ignores_padding():
    refiner, (coarse, *features), partial = (
        disturbed(small_refiner()).eval(),
        host_tensors(),
        random_cloud(60, 7),
    )
    plain = refiner(coarse, *features, partial=partial)
    scaled = refiner(coarse * 1024, *features, partial=partial * 1024)
    padded = refiner(
        coarse, *features, partial=torch.cat([torch.zeros(2, 9, 3), partial, partial * 0], dim=1)
    )
    torch.testing.assert_close(scaled / 1024, plain, atol=1e-5, rtol=0)
    torch.testing.assert_close(padded, plain, atol=1e-5, rtol=0)
    assert (refiner(coarse, *features, partial=partial + 0.1) - plain).abs().max() > 1e-3


@every_variant
@pytest.mark.parametrize("coarse", [torch.ones(1, 1, 3), torch.zeros(1, 5, 3), random_cloud(2, batch=1)])
def test_degenerate_clouds_give_finite_results_and_gradients(variant, coarse):
    refiner = disturbed(small_refiner(variant, keypoint_dim=None, symmetry_dim=None))
    refinement = refiner(coarse, partial=coarse, details=True)
    assert refinement.points.isfinite().all()
    (refinement.points.sum() + refiner.loss(refinement, coarse)).backward()
    assert all(weight.grad.isfinite().all() for weight in refiner.parameters())


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions_keep_coordinates_wide(variant, dtype):
    refiner, inputs = (
        disturbed(small_refiner(variant)).eval(),
        [t.to(dtype).float() for t in refiner_inputs()],
    )
    plain = call(refiner, inputs)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float64):
        mixed = call(refiner, inputs)
    converted = call(refiner.to(dtype), [tensor.to(dtype) for tensor in inputs])
    assert mixed.dtype == torch.float32
    assert converted.dtype == torch.promote_types(dtype, torch.float32)
    assert chamfer_l1(mixed, plain).max() < 0.01
    assert chamfer_l1(converted.float(), plain).max() < 0.01


@every_variant
def test_copies_and_concurrent_calls_agree(variant):
    refiner, inputs = disturbed(small_refiner(variant)).eval(), refiner_inputs()
    expected = {steps: call(refiner, inputs, num_inference_steps=steps) for steps in (4, 7)}
    for twin in (copy.deepcopy(refiner), pickle.loads(pickle.dumps(refiner))):
        assert torch.equal(call(twin, inputs, num_inference_steps=4), expected[4])
    with ThreadPoolExecutor(4) as pool:
        counts = [4, 7] * 4
        results = pool.map(lambda steps: call(refiner, inputs, num_inference_steps=steps), counts)
        for steps, result in zip(counts, results, strict=True):
            torch.testing.assert_close(result, expected[steps], atol=1e-5, rtol=0)


@every_variant
@pytest.mark.usefixtures("unfused")
def test_it_compiles_and_trains_compiled(variant):
    refiner, inputs = disturbed(small_refiner(variant)).eval(), refiner_inputs()
    compiled = torch.compile(refiner, backend="eager", fullgraph=torch.__version__ >= "2.13")
    torch.testing.assert_close(call(compiled, inputs), call(refiner, inputs))
    refiner.train()
    refiner.loss(call(compiled, inputs, target=inputs[0], details=True), inputs[0]).backward()
    assert all(weight.grad is not None for weight in refiner.parameters())


@every_variant
@pytest.mark.usefixtures("unfused")
def test_it_exports_with_default_arguments(variant):
    refiner, (*inputs, partial) = disturbed(small_refiner(variant)).eval(), refiner_inputs()
    exported = torch.export.export(refiner, tuple(inputs), {"partial": partial}, **EXPORT_OPTIONS).module()
    other = partial.flip(0) * 0.9
    torch.testing.assert_close(exported(*inputs, partial=other), refiner(*inputs, partial=other))


@every_variant
def test_the_callback_sees_each_steps_prediction(variant):
    refiner, seen = disturbed(small_refiner(variant)).eval(), []
    result = call(refiner, refiner_inputs(), num_inference_steps=3, callback=seen.append)
    assert [torch.equal(cloud, result) for cloud in seen] == [False, False, True]


@upsampling_variants
def test_tiled_children_give_the_result_of_adjacent_ones(variant):
    refiner, (coarse, *features, partial) = (
        disturbed(small_refiner(variant, up_factor=8, group_size=4)).eval(),
        refiner_inputs(),
    )
    adjacent = coarse.repeat_interleave(8, dim=1) + 0.1 * random_cloud(384, 3)
    tiled = torch.arange(384).view(48, 8).T.flatten()
    mixed = torch.stack([adjacent[0], adjacent[1, tiled]])
    expected, result = (
        refiner(coarse, *features, partial=partial, initial=rows) for rows in (adjacent, mixed)
    )
    torch.testing.assert_close(result, torch.stack([expected[0], expected[1, tiled]]))


def test_shuffled_children_are_grouped_with_their_neighbours_and_keep_their_rows():
    refiner = small_refiner(up_factor=8, group_size=4, keypoint_dim=None, symmetry_dim=None)
    coarse = random_cloud(200)
    shuffled = (coarse.repeat_interleave(8, dim=1) + 0.02 * random_cloud(1600, 3))[:, torch.randperm(1600)]
    refinement = refiner(coarse, initial=shuffled, details=True)
    layout = refinement.state.layout
    gaps = (layout.frame.leave(layout.start) - coarse.repeat_interleave(2, dim=1)).norm(dim=2)
    assert gaps.median() < 0.02
    assert torch.equal(refinement.points, shuffled)


@pytest.mark.parametrize("row", [0, 5])
def test_a_row_of_the_scan_that_is_not_finite_is_padding(row):
    refiner, (*inputs, partial) = disturbed(small_refiner()).eval(), refiner_inputs()
    broken, padded = partial.clone(), partial.clone()
    broken[0, row, 1], padded[0, row] = torch.nan, 0
    assert torch.equal(refiner(*inputs, partial=broken), refiner(*inputs, partial=padded))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coarse": torch.zeros(2, 3, 24)}, r"coarse .*\(B, N, 3\), got \(2, 3, 24\).*channels-first"),
        ({"coarse": torch.zeros(2, 24, 3, dtype=torch.int64)}, "coarse .*int64"),
        ({"keypoint_features": torch.zeros(2, 7, 5)}, r"keypoint_features .*\(2, K, 6\), got \(2, 7, 5\)"),
        ({"symmetry_features": None}, "symmetry_features .*got NoneType"),
        ({"coarse_features": torch.zeros(2, 24, 8)}, "coarse_dim=8"),
        ({"initial": torch.zeros(2, 47, 3)}, r"initial .*\(2, 48, 3\), got \(2, 47, 3\)"),
        ({"partial": torch.zeros(1, 47, 3)}, r"partial .*\(2, P, 3\), got \(1, 47, 3\)"),
        ({"generator": [torch.Generator()]}, "generator .*list of 2"),
        *[({"num_inference_steps": bad}, "num_inference_steps .*1 to 200") for bad in (0, 201, 2.0, True)],
    ],
)
def test_a_wrong_argument_is_named(change, message):
    arguments = dict(zip(("coarse", "keypoint_features", "symmetry_features"), host_tensors(), strict=True))
    with pytest.raises(ValueError, match=message):
        small_refiner()(**(arguments | change))


@pytest.mark.parametrize(
    "options",
    [{"variant": "best"}, {"up_factor": 0}, {"group_size": 3}, {"width": 30}, {"num_train_timesteps": -1}],
)
def test_a_wrong_setting_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SUMIRefiner(**options)
