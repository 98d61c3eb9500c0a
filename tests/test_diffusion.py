import copy
import json

import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, DPMSolverMultistepScheduler
from torch.testing import assert_close

from sumi_refiner import SUMICompletion, SUMIRefiner, diffusion, schedulers
from sumi_refiner.ops.clouds import Batch
from sumi_refiner.variants.base import Inputs
from tests.networks import VARIANTS, disturbed, random_cloud, refiner_inputs, small_model, small_refiner

SCHEDULERS = {
    "DDPM": (DDPMScheduler, {}),
    "DDPM, large variance": (DDPMScheduler, {"variance_type": "fixed_large"}),
    "DDPM, log variance": (DDPMScheduler, {"variance_type": "fixed_small_log"}),
    "DDIM": (DDIMScheduler, {}),
    "DDIM, trailing": (DDIMScheduler, {"timestep_spacing": "trailing"}),
}
each_scheduler = pytest.mark.parametrize("name", SCHEDULERS)


def like(scheduler, name):
    kind, changes = SCHEDULERS[name]
    return kind.from_config(scheduler.config, **changes)


@each_scheduler
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("steps", [2, 5])
@torch.no_grad()
def test_the_loop_is_a_plain_diffusers_loop(name, variant, steps):
    refiner, (coarse, *features, partial) = disturbed(small_refiner(variant)).eval(), refiner_inputs(1)
    refiner.scheduler = like(refiner.scheduler, name)
    ours = refiner(
        coarse,
        *features,
        partial=partial,
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(5),
    )
    assert refiner.scheduler.num_inference_steps is None

    denoiser, generator = refiner.denoiser, torch.Generator().manual_seed(5)
    state = denoiser.prepare(Inputs(coarse, None, *features, None, Batch(partial, None), None), steps)
    scheduler, first = copy.deepcopy(refiner.scheduler), 199
    if variant == "universal":
        first = 20 * (state.severity.item() + 1) - 1
    if "DDPM" in name:
        scheduler.set_timesteps(timesteps=[first - n * first // (steps - 1) for n in range(steps)])
    else:
        scheduler.set_timesteps(max(steps, (steps - 1) * 200 // first))
    timesteps = scheduler.timesteps[scheduler.timesteps >= 0][-steps:]

    start = state.x_0 if variant == "universal" else state.prediction.points
    x_t = torch.randn(start.shape, generator=generator)
    if variant != "paper":
        x_t = scheduler.add_noise(start, x_t, timesteps[:1])
    for t in timesteps:
        x_0, state = denoiser.step(state, x_t, t[None] / 200)
        x_t = scheduler.step(x_0, t, x_t, generator=generator).prev_sample
    assert_close(ours, denoiser.points(state), atol=1e-5, rtol=0)


@each_scheduler
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("severity", [None, torch.tensor([0, 6])])
def test_the_plan_for_tracing_equals_the_schedulers_own_calls(name, variant, severity):
    scheduler, (x_0, x_t, noise) = like(small_refiner(variant).scheduler, name), random_cloud(27).chunk(3, 1)
    results = []
    for kind in (diffusion.SchedulerChain, diffusion.PlannedChain):
        chain = kind(scheduler, 4, severity, x_0)
        steps = [chain.step(index, x_0, x_t, noise) for index in range(3)]
        results.append([chain.add_noise(x_0, noise), *steps, *map(chain.time, range(4))])
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_every_step_count_gives_that_many_steps_from_the_noisy_end():
    scheduler = schedulers.pure_noise_scheduler(200)
    for count in range(1, 201):
        times = schedulers.started(scheduler, count, schedulers.SEVERITIES - 1)[1]
        assert times == sorted(set(times), reverse=True)
        assert (len(times), times[0], times[-1]) == (count, 199, 0 if count > 1 else 199)


@each_scheduler
@pytest.mark.parametrize("steps", [2, 29, 200])
def test_a_more_severe_cloud_starts_no_earlier_and_all_get_their_steps(name, steps):
    scheduler = like(schedulers.pure_noise_scheduler(200), name)
    runs = [schedulers.started(scheduler, steps, severity)[1] for severity in range(schedulers.SEVERITIES)]
    firsts = [times[0] for times in runs]
    assert {len(times) for times in runs} == {steps}
    assert firsts == sorted(firsts)
    assert firsts[0] < firsts[-1] or steps == 200


@pytest.mark.parametrize("from_pure_noise", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 29, 200])
def test_with_a_perfect_denoiser_every_x_t_has_the_noise_of_its_timestep(from_pure_noise, steps):
    scheduler, clean = small_refiner("paper" if from_pure_noise else "local").scheduler, 3 * random_cloud(500)
    seen = diffusion.Sampler(scheduler, steps).reverse(
        lambda seen, x_t, time: (clean, [*seen, (x_t, time)]), [], clean, from_pure_noise=from_pure_noise
    )
    assert len(seen) == steps
    for x_t, time in seen:
        signal = scheduler.alphas_cumprod[round(200 * time[0].item())]
        assert (x_t - signal.sqrt() * clean).std() == pytest.approx((1 - signal).sqrt().item(), rel=0.1)


@pytest.mark.parametrize("total", [1, 100, 300])
def test_the_schedules_end_at_their_noise_level_whatever_their_length(total):
    signal = schedulers.slight_noise_scheduler(total, 0.05).alphas_cumprod[-1]
    assert ((1 - signal) / signal).sqrt() == pytest.approx(0.05, rel=0.02)
    assert schedulers.pure_noise_scheduler(total).alphas_cumprod[-1] < 2e-3


def test_fixed_noise_is_standard_normal_and_uncorrelated():
    noise = diffusion.fixed_noise(4, torch.empty(1, 20000, 3))[:, 0]
    assert abs(noise.mean()) < 0.01
    assert noise.std() == pytest.approx(1, abs=0.01)
    assert noise.pow(4).mean() == pytest.approx(3, abs=0.1)
    columns = torch.cat([noise[0], noise[1], noise[0].roll(1, 0)], dim=1)
    assert_close(columns.T.corrcoef(), torch.eye(9), atol=0.03, rtol=0)


@pytest.mark.parametrize("kind", [diffusion.SchedulerChain, diffusion.PlannedChain])
def test_a_scheduler_that_is_changed_in_place_is_obeyed(kind):
    scheduler, start = small_refiner().scheduler, random_cloud(20)
    for signal in (0.8, 0.6):
        scheduler.alphas_cumprod[-1] = signal**2
        assert_close(kind(scheduler, 1, None, start).add_noise(start, 0 * start), signal * start)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_scheduler_survives_its_own_config(variant):
    scheduler = small_refiner(variant).scheduler
    assert torch.equal(DDPMScheduler.from_config(scheduler.config).alphas_cumprod, scheduler.alphas_cumprod)


@pytest.mark.parametrize("given", ["to the constructor", "afterwards"])
def test_a_scheduler_is_saved_with_the_model(given, tmp_path):
    scheduler = DDIMScheduler(50, beta_end=0.001, prediction_type="sample", clip_sample=False)
    model = disturbed(small_model(scheduler=scheduler if given == "to the constructor" else None)).eval()
    model.fine.scheduler = model.fine.scheduler if given == "to the constructor" else scheduler
    model.save_pretrained(tmp_path)

    loaded = SUMICompletion.from_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["num_train_timesteps"] == 50
    assert type(loaded.fine.scheduler) is DDIMScheduler
    assert torch.equal(loaded(random_cloud(50)).dense, model(random_cloud(50)).dense)
    assert not torch.equal(
        loaded(random_cloud(50)).dense, disturbed(small_model()).eval()(random_cloud(50)).dense
    )


def test_a_change_that_saving_would_lose_is_refused(tmp_path):
    refiner = small_refiner()
    refiner.scheduler.alphas_cumprod[-1] = 0.5
    with pytest.raises(ValueError, match="no longer match its config"):
        refiner.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "change",
    [
        {"prediction_type": "epsilon"},
        {"clip_sample": True},
        {"thresholding": True},
        {"variance_type": "learned"},
        {"variance_type": "fixed_large_log"},
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(change):
    refiner, (coarse, *features, _) = small_refiner(), refiner_inputs()
    wrong = DDPMScheduler.from_config(refiner.scheduler.config, **change)
    refiner.scheduler.register_to_config(**change)
    for misuse in (
        lambda: SUMIRefiner(scheduler=wrong),
        lambda: setattr(refiner, "scheduler", wrong),
        lambda: refiner(coarse, *features),
    ):
        with pytest.raises(ValueError, match=next(iter(change))):
            misuse()


def test_other_schedulers_and_contradictions_are_refused():
    scheduler = small_refiner().scheduler
    with pytest.raises(ValueError, match="got DPMSolverMultistepScheduler"):
        SUMIRefiner(scheduler=DPMSolverMultistepScheduler.from_config(scheduler.config))
    with pytest.raises(ValueError, match="num_train_timesteps is 100, but the scheduler has 200"):
        SUMIRefiner(scheduler=scheduler, num_train_timesteps=100)
    with pytest.raises(ValueError, match="num_train_timesteps=0"):
        SUMIRefiner(num_train_timesteps=0).scheduler = scheduler
