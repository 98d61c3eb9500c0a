import copy
from itertools import pairwise

import pytest
import torch

from sumi_refiner import diffusion
from sumi_refiner.nn.denoiser import Prediction
from tests.networks import random_cloud


def test_every_step_count_gives_that_many_steps_from_the_noisy_end():
    for total, count in [(200, count) for count in range(1, 201)] + [(1000, 53), (1, 1)]:
        times = diffusion.timesteps(total, count)
        assert len(times) == count
        assert times[0] == total - 1
        assert times[-1] >= 0
        assert all(earlier > later for earlier, later in pairwise(times))


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 29, 200])
def test_a_perfect_denoiser_is_led_to_the_clean_cloud(light, steps):
    scheduler, clean, seen = diffusion.make_scheduler(200, light=light), 3 * random_cloud(500), []

    def denoise(x_t, time):
        seen.append(x_t)
        return Prediction(clean, time)

    noise = diffusion.fixed_noise(steps, clean)
    result = diffusion.reverse_loop(scheduler, denoise, noise, clean if light else None)
    assert torch.equal(result.points, clean)
    assert len(seen) == steps
    # Every x_t has the distribution that training gives it.
    for x_t, t in zip(seen, diffusion.timesteps(200, steps), strict=True):
        signal = scheduler.alphas_cumprod[t]
        assert (x_t - signal.sqrt() * clean).std() == pytest.approx((1 - signal).sqrt().item(), rel=0.1)


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("steps", [2, 7, 200])
def test_the_loop_gives_the_schedulers_own_result(light, steps):
    scheduler, start = diffusion.make_scheduler(200, light=light), random_cloud(20)
    generator = torch.Generator().manual_seed(5)
    noise = torch.stack([torch.randn(start.shape, generator=generator) for _ in range(steps)])

    def denoise(x_t, time):
        return Prediction(x_t.sin() * (1 - time[:, None, None] / 2), time)

    plain = copy.deepcopy(scheduler)
    plain.set_timesteps(timesteps=diffusion.timesteps(200, steps))
    x_t = torch.randn(start.shape, generator=generator.manual_seed(5))
    if light:
        x_t = plain.add_noise(start, x_t, plain.timesteps[:1])
    for t in plain.timesteps:
        x_t = plain.step(denoise(x_t, (t / 200).expand(2)).points, t, x_t, generator).prev_sample

    ours = diffusion.reverse_loop(scheduler, denoise, noise, start if light else None)
    torch.testing.assert_close(ours.points, x_t, atol=1e-4, rtol=0)
    assert scheduler.num_inference_steps is None


@pytest.mark.parametrize("total", [1, 100, 300])
def test_the_light_schedule_ends_at_one_noise_level_and_the_full_one_in_pure_noise(total):
    signal = diffusion.make_scheduler(total, light=True).alphas_cumprod[-1]
    assert 0.4 * diffusion.LIGHT_NOISE < ((1 - signal) / signal).sqrt() < 1.05 * diffusion.LIGHT_NOISE
    assert diffusion.make_scheduler(total, light=False).alphas_cumprod[-1] < 2e-3


def test_fixed_noise_is_standard_normal_and_uncorrelated():
    noise = diffusion.fixed_noise(4, torch.empty(1, 20000, 3))[:, 0]
    assert abs(noise.mean()) < 0.01
    assert noise.std() == pytest.approx(1, abs=0.01)
    assert noise.pow(4).mean() == pytest.approx(3, abs=0.1)
    columns = torch.cat([noise[0], noise[1], noise[0].roll(1, 0)], dim=1)
    torch.testing.assert_close(columns.T.corrcoef(), torch.eye(9), atol=0.03, rtol=0)


def test_a_scheduler_that_is_changed_in_place_is_obeyed():
    scheduler, start, seen = diffusion.make_scheduler(200, light=True), random_cloud(20), []

    def denoise(x_t, time):
        seen.append(x_t)
        return Prediction(start, time)

    for signal in (0.64, 0.36):
        scheduler.alphas_cumprod[-1] = signal
        diffusion.reverse_loop(scheduler, denoise, torch.zeros(1, *start.shape), start)
    torch.testing.assert_close(seen, [0.8 * start, 0.6 * start])
