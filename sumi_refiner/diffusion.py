"""Noising and the reverse loop, as a diffusers `DDPMScheduler` decides them."""

import copy
import functools
import math
from collections.abc import Callable, Hashable
from typing import Protocol, TypeVar

import torch
from torch import Tensor

try:
    from diffusers import DDPMScheduler
    from diffusers.utils.torch_utils import randn_tensor
except (AttributeError, RuntimeError) as error:
    raise ImportError(
        f"diffusers does not load beside torch {torch.__version__} ({error}). "
        "With torch 2.4 or 2.5, run: pip install 'diffusers<0.41'"
    ) from error

Generators = torch.Generator | list[torch.Generator]
Plan = tuple[tuple[float, float, float, float], ...]
# The noise-to-signal ratio at the noisy end of the light schedule, whatever its length.
LIGHT_NOISE = 0.05


class HasPoints(Protocol):
    @property
    def points(self) -> Tensor: ...


PredictionT = TypeVar("PredictionT", bound=HasPoints)


def make_scheduler(num_train_timesteps: int, *, light: bool) -> DDPMScheduler:
    """A schedule that ends in pure noise or, if `light`, in a little."""
    # Equal betas: smaller ones at the clean end would be lost in the scheduler's float32 tables.
    beta = math.log1p(LIGHT_NOISE**2) / num_train_timesteps
    options = {"beta_start": beta, "beta_end": beta} if light else {"beta_schedule": "squaredcos_cap_v2"}
    return DDPMScheduler(num_train_timesteps, prediction_type="sample", clip_sample=False, **options)


def timesteps(num_train_timesteps: int, count: int) -> list[int]:
    """Exactly `count` distinct timesteps, from the noisiest down to 0.

    None of the scheduler's own spacings does that for every count.
    """
    last = num_train_timesteps - 1
    return [last - step * last // max(count - 1, 1) for step in range(count)]


def draw_noise(count: int, like: Tensor, generator: Generators | None) -> Tensor:
    """(count, B, M, 3) Gaussian noise for clouds `like` (B, M, 3), from one generator or one a cloud."""
    shape = (len(like), count, *like.shape[1:])
    return randn_tensor(shape, generator, like.device, like.dtype).transpose(0, 1)


def fixed_noise(count: int, like: Tensor) -> Tensor:
    """(count, B, M, 3) Gaussian noise that is the same for every cloud, call and device.

    It is a hash of each element's index. With no generator there is no state to share between threads, to
    break a compiled graph or to advance inside a captured one.
    """
    state = torch.arange(1, count * like.shape[1] * 3 + 1, device=like.device)
    for _ in range(3):
        state = ((state ^ (state >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    uniform = ((state >> 9).to(like.dtype) + 0.5) / 2**23
    noise = math.sqrt(2) * torch.erfinv(2 * uniform - 1)
    return noise.view(count, 1, -1, 3).expand(-1, len(like), -1, -1)


def add_noise(scheduler: DDPMScheduler, clean: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """x_t (B, M, 3) for one timestep a cloud, `t` (B,)."""
    # The scheduler moves its own tables to the data's device, and DataParallel's replicas share it.
    return copy.copy(scheduler).add_noise(clean, noise, t)


def reverse_loop(
    scheduler: DDPMScheduler,
    denoise: Callable[[Tensor, Tensor], PredictionT],
    noise: Tensor,
    start: Tensor | None = None,
) -> PredictionT:
    """Run one reverse step for each of the (steps, B, M, 3) `noise` draws, and return the last prediction.

    Args:
        denoise: maps x_t (B, M, 3) and t / T (B,) to a prediction of the clean cloud.
        start: the (B, M, 3) cloud to noise for the first step. Without it the loop starts from pure noise.
    """
    plan = _plan(scheduler, len(noise))
    x_t = noise[0]
    for step, (time, clean_weight, sample_weight, noise_weight) in enumerate(plan):
        if step or start is not None:
            x_t = clean_weight * start.detach() + sample_weight * x_t + noise_weight * noise[step]  # type: ignore[union-attr]
        prediction = denoise(x_t, x_t.new_full((len(x_t),), time))
        start = prediction.points
    return prediction


# Older compilers cannot treat a scheduler as a constant, so there the graph breaks around this function.
@torch.compiler.assume_constant_result if torch.__version__ >= "2.13" else torch.compiler.disable
def _plan(scheduler: DDPMScheduler, steps: int) -> Plan:
    """For each step, t / T and the weights of x0, the previous x_t and fresh noise that make its x_t.

    The loop then runs on plain numbers: no device is waited for, and a CUDA graph can hold it.
    """
    # A user may change the scheduler in place, so all that it goes by is part of the cache's key.
    state = scheduler.step, scheduler.add_noise, str(scheduler.config), *scheduler.alphas_cumprod.tolist()
    return _probed_plan(scheduler, steps, state)


@functools.lru_cache(maxsize=16)
def _probed_plan(scheduler: DDPMScheduler, steps: int, state: Hashable) -> Plan:
    """The scheduler's `step` is linear in x0, x_t and the noise, so unit vectors read its weights off."""
    scheduler = copy.copy(scheduler)  # `set_timesteps` changes it, and concurrent calls share it.
    total = scheduler.config["num_train_timesteps"]
    times = timesteps(total, steps)
    scheduler.set_timesteps(timesteps=times)
    with torch.device("cpu"):
        clean, sample, third = torch.eye(3, dtype=torch.float64)
        signal, _, spread = scheduler.add_noise(clean, third, torch.tensor(times[:1])).tolist()
        weights = [(signal, 0.0, spread)]
        drawn = torch.randn(3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        for t in times[:-1]:
            stepped = scheduler.step(
                clean[None], t, sample[None], torch.Generator().manual_seed(0)
            ).prev_sample[0]
            deviation = stepped[2] / drawn[2]
            weights.append((*(stepped - deviation * drawn)[:2].tolist(), deviation.item()))
    return tuple((t / total, *row) for t, row in zip(times, weights, strict=True))
