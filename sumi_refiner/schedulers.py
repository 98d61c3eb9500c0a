"""The diffusers schedulers that a refiner can follow: making, checking, saving and starting them."""

import copy
import math
from typing import Any, TypeAlias

import numpy as np
import torch

from sumi_refiner._checks import check_count

try:
    from diffusers import DDIMScheduler, DDPMScheduler
    from diffusers.utils.torch_utils import randn_tensor
except (AttributeError, RuntimeError) as error:
    raise ImportError(
        f"diffusers does not load beside torch {torch.__version__} ({error}). "
        "With torch 2.4 or 2.5, run: pip install 'diffusers<0.41'"
    ) from error

__all__ = ["randn_tensor"]

Scheduler: TypeAlias = DDPMScheduler | DDIMScheduler
MOST_TIMESTEPS = 100_000
# A cloud can start at this many timesteps, evenly spaced up to T - 1.
SEVERITIES = 10

_CLASSES = {kind.__name__: kind for kind in (DDPMScheduler, DDIMScheduler)}
_NOT_AN_IMAGE = "it would clamp coordinates to the range of an image's pixels"
# Each setting's allowed values, and why another cannot be followed.
_SETTINGS: dict[str, tuple[tuple[Any, ...], str]] = {
    "prediction_type": (("sample",), "SUMI predicts x0"),
    "clip_sample": ((False,), _NOT_AN_IMAGE),
    "thresholding": ((False,), _NOT_AN_IMAGE),
    "variance_type": (
        ("fixed_small", "fixed_small_log", "fixed_large"),
        "SUMI predicts no variance, and diffusers takes the root of fixed_large_log's logarithm",
    ),
}


def pure_noise_scheduler(timesteps: int) -> DDPMScheduler:
    """A cosine schedule, at whose noisy end no signal is left."""
    return _ddpm(timesteps, beta_schedule="squaredcos_cap_v2")


def slight_noise_scheduler(timesteps: int, deviation: float) -> DDPMScheduler:
    """A schedule that ends with noise of this standard `deviation` on a whole signal, whatever its length."""
    # Equal betas: smaller ones at the clean end would be lost in the scheduler's float32 tables.
    beta = math.log1p(deviation**2) / timesteps
    return _ddpm(timesteps, beta_start=beta, beta_end=beta)


def _ddpm(timesteps: int, **schedule: Any) -> DDPMScheduler:
    # `from_config` drops a setting that was passed by position.
    return DDPMScheduler(
        num_train_timesteps=timesteps, prediction_type="sample", clip_sample=False, **schedule
    )


def check_scheduler(scheduler: Any) -> None:
    """Refuse, by name, a scheduler or a setting that the reverse loop cannot follow."""
    if not isinstance(scheduler, Scheduler):
        raise ValueError(f"scheduler must be a {' or a '.join(_CLASSES)}, got {type(scheduler).__name__}")
    for name, (allowed, reason) in _SETTINGS.items():
        value = scheduler.config.get(name, allowed[0])
        if value not in allowed:
            raise ValueError(
                f"the scheduler's {name}={value!r} cannot be followed, as {reason}: "
                f"use {' or '.join(map(repr, allowed))}"
            )


def scheduler_config(scheduler: Scheduler) -> dict[str, Any]:
    """The JSON that `scheduler_from_config` rebuilds `scheduler` from."""
    settings = {
        name: value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
        for name, value in scheduler.config.items()
        if not name.startswith("_")
    }
    return {"class": type(scheduler).__name__, **settings}


def scheduler_from_config(config: dict[str, Any]) -> Scheduler:
    settings = dict(config)
    name = settings.pop("class", None)
    if name not in _CLASSES:
        raise ValueError(f"the scheduler must be a {' or a '.join(_CLASSES)}, got {name}")
    check_count("num_train_timesteps", settings.get("num_train_timesteps"), high=MOST_TIMESTEPS)
    return _CLASSES[name].from_config(settings)


def check_savable(scheduler: Scheduler) -> None:
    """Refuse a scheduler that its config would not bring back."""
    check_scheduler(scheduler)
    rebuilt = scheduler_from_config(scheduler_config(scheduler))
    if not torch.equal(rebuilt.alphas_cumprod, scheduler.alphas_cumprod.cpu()):
        raise ValueError(
            "the scheduler's tables no longer match its config, which is all that is saved: "
            "build a new scheduler with the settings, or with trained_betas"
        )


def started(scheduler: Scheduler, steps: int, severity: int) -> tuple[Scheduler, list[int]]:
    """A copy of `scheduler` that is set to run `steps` steps for a cloud of this `severity`, and their t."""
    check_scheduler(scheduler)
    total = scheduler.config["num_train_timesteps"]
    first = max(total * (severity + 1) // SEVERITIES, steps) - 1
    scheduler = copy.copy(scheduler)  # `set_timesteps` changes it, and concurrent calls share it.
    if isinstance(scheduler, DDPMScheduler):
        # None of its own spacings gives every count of steps from the noisy end down to 0.
        scheduler.set_timesteps(timesteps=[first - n * first // max(steps - 1, 1) for n in range(steps)])
    else:
        # DDIM runs only on its own spacing. As for image editing, a later start is the tail of a finer one.
        count = steps if first == total - 1 else (steps - 1) * total // max(first, 1)
        scheduler.set_timesteps(min(max(count, steps), total))
    return scheduler, [t for t in scheduler.timesteps.tolist() if t >= 0][-steps:]
