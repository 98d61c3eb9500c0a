"""The reverse loop, which a diffusers scheduler steps."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sumi_refiner.ops.fusion import fused, row_count, row_numbers
from sumi_refiner.schedulers import SEVERITIES, Scheduler, randn_tensor, started

Generators = torch.Generator | list[torch.Generator]
State = TypeVar("State")
# For each step: t / T, and the weights of x0, the previous x_t and fresh noise that make its x_t.
Plan = Sequence[Sequence[float]]
MOST_FUSED_STEPS = 8  # A kernel holds its plans as constants, and longer ones would take long to compile.


class Sampler(NamedTuple):
    """How one call of a refiner samples. With no `generator`, training draws from the global one."""

    scheduler: Scheduler | None
    steps: int
    generator: Generators | None = None
    training: bool = False
    after_step: Callable[[Any], None] | None = None

    def noise(self, count: int, like: Tensor) -> Tensor:
        """(count, B, M, 3) Gaussian noise for clouds `like` (B, M, 3)."""
        if self.generator is None and not self.training:
            return fixed_noise(count, like)
        shape = (len(like), count, *like.shape[1:])
        return randn_tensor(shape, self.generator, like.device, like.dtype).transpose(0, 1)

    def reverse(
        self,
        step: Callable[[State, Tensor | None, Tensor | None], tuple[Tensor, State]],
        state: State,
        start: Tensor,
        *,
        from_pure_noise: bool = False,
        severity: Tensor | None = None,
    ) -> State:
        """Run the reverse process, and return the state after its last step.

        Args:
            step: maps the state, x_t (B, M, 3) and t / T (B,) to x0 and the next state. With no scheduler
                it is called once, with None for both.
            start: (B, M, 3), noised to make the first x_t. If `from_pure_noise`, only its shape counts.
            severity: (B,) whole numbers below `SEVERITIES`, which start each cloud at a timestep of its own.
                The highest, which is the default, starts at T - 1.
        """
        if self.scheduler is None:
            return self.reported(step(state, None, None)[1])
        noise = self.noise(self.steps, start)
        # Tracing cannot follow the scheduler's branches, and another device should not have to report back
        # each cloud's severity, nor be sent the scheduler's tables.
        planned = torch.compiler.is_compiling() or not start.is_cpu
        chain = (PlannedChain if planned else SchedulerChain)(self.scheduler, self.steps, severity, start)

        x_t = noise[0] if from_pure_noise else chain.add_noise(start, noise[0])
        for index in range(self.steps):
            x_0, state = step(state, x_t, chain.time(index))
            self.reported(state)
            if index + 1 < self.steps:
                x_t = chain.step(index, x_0, x_t, noise[index + 1])
        return state

    def reported(self, state: State) -> State:
        """Show `state` to the caller's callback, and return it."""
        if self.after_step is not None:
            self.after_step(state)
        return state


class SchedulerChain:
    """The scheduler's own calls for one run of the loop, on clouds `like` (B, M, 3)."""

    def __init__(self, scheduler: Scheduler, steps: int, severity: Tensor | None, like: Tensor) -> None:
        # `step` takes one timestep, so clouds that start at different ones are stepped one by one.
        severities = [SEVERITIES - 1] if severity is None else severity.tolist()
        self._runs = [started(scheduler, steps, each) for each in severities]
        self._total, self._like = scheduler.config["num_train_timesteps"], like

    def time(self, index: int) -> Tensor:
        """t / T (B,) at step `index`."""
        times = [self._like.new_full((1,), timesteps[index] / self._total) for _, timesteps in self._runs]
        return torch.cat(times).expand(len(self._like))

    def add_noise(self, x_0: Tensor, noise: Tensor) -> Tensor:
        return torch.cat(
            [
                add_noise(scheduler, clean, draw, torch.tensor(timesteps[:1]))
                for (scheduler, timesteps), clean, draw in self._shares(x_0, noise)
            ]
        )

    def step(self, index: int, x_0: Tensor, x_t: Tensor, noise: Tensor) -> Tensor:
        stepped = []
        for (scheduler, timesteps), predicted, sample, draw in self._shares(x_0, x_t, noise):
            with _GivenNoise(draw):
                stepped.append(scheduler.step(predicted, timesteps[index], sample).prev_sample)
        return torch.cat(stepped)

    def _shares(self, *clouds: Tensor) -> Any:
        return zip(self._runs, *(cloud.chunk(len(self._runs)) for cloud in clouds), strict=True)


class PlannedChain:
    """`SchedulerChain` as sums with fixed weights. Every supported scheduler is linear, so they are equal."""

    def __init__(self, scheduler: Scheduler, steps: int, severity: Tensor | None, like: Tensor) -> None:
        plans = _plans(scheduler, steps, severity is not None)
        self._weights = (
            _filled_in(like.detach(), severity, plans=plans)
            if steps <= MOST_FUSED_STEPS
            else _weights(like, severity, plans=plans)
        )

    def time(self, index: int) -> Tensor:
        return self._weights[:, index, 0]

    def add_noise(self, x_0: Tensor, noise: Tensor) -> Tensor:
        return _mixed(self._weights[:, 0], x_0, None, noise)

    def step(self, index: int, x_0: Tensor, x_t: Tensor, noise: Tensor) -> Tensor:
        return _mixed(self._weights[:, index + 1], x_0, x_t, noise)


def _weights(like: Tensor, severity: Tensor | None, *, plans: tuple[Plan, ...]) -> Tensor:
    """Each cloud's plan (B, steps, 4). It is filled in on the device: a graph cannot copy from the host."""
    numbers = [like.new_full((), number) for plan in plans for step in plan for number in step]
    weights = torch.stack(numbers).view(len(plans), -1, 4)
    return weights.expand(len(like), -1, -1) if severity is None else weights.index_select(0, severity)


_filled_in = fused("bm., b -> b..")(_weights)


@fused("b., bn., bn., bn. -> bn.")
def _mixed(weights: Tensor, x_0: Tensor, x_t: Tensor | None, noise: Tensor) -> Tensor:
    _, of_x_0, of_x_t, of_noise = weights[:, None].split(1, dim=2)
    return (of_x_0 * x_0 if x_t is None else of_x_0 * x_0 + of_x_t * x_t) + of_noise * noise


def add_noise(scheduler: Scheduler, x_0: Tensor, noise: Tensor, t: Tensor) -> Tensor:
    """x_t (B, M, 3) for timesteps `t`, (B,) or (1,)."""
    # The scheduler moves its own tables to the data's device, and DataParallel's replicas share it.
    return copy.copy(scheduler).add_noise(x_0, noise, t)


def fixed_noise(count: int, like: Tensor) -> Tensor:
    """(count, B, M, 3) Gaussian noise that is the same for every cloud, call and device.

    It is a hash of each element's index. With no generator there is no state to share between threads, to
    break a compiled graph or to advance inside a captured one.
    """
    return _hashed(like.detach()[:1].expand(count, -1, -1))[:, None].expand(-1, len(like), -1, -1)


@fused("sn. -> sn.")
def _hashed(like: Tensor) -> Tensor:
    rows = row_numbers(like, 0, "s")[:, None] * row_count(like, 1) + row_numbers(like, 1)
    state = 3 * rows[..., None] + torch.arange(1, 4, device=like.device)
    for _ in range(3):
        state = ((state ^ (state >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    uniform = ((state >> 9).int().to(like.dtype) + 0.5) / 2**23
    return math.sqrt(2) * torch.erfinv(2 * uniform - 1)


class _GivenNoise(TorchFunctionMode):
    """Answers this thread's `torch.randn` with `noise`: DDPM's `step` cannot be handed any."""

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.noise = noise

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.noise if function is torch.randn else function(*args, **(kwargs or {}))


# Older compilers cannot treat a scheduler as a constant, so there the graph breaks around this function.
@torch.compiler.assume_constant_result if torch.__version__ >= "2.13" else torch.compiler.disable
def _plans(scheduler: Scheduler, steps: int, by_severity: bool) -> tuple[Plan, ...]:
    def look_up() -> tuple[Plan, ...]:
        # A user may change the scheduler in place, so all that it goes by is part of the cache's key.
        key = scheduler.step, scheduler.add_noise, str(scheduler.config), *scheduler.alphas_cumprod.tolist()
        severities = range(SEVERITIES) if by_severity else [SEVERITIES - 1]
        return tuple(_plan(scheduler, steps, severity, key) for severity in severities)

    with ThreadPoolExecutor(1) as other_thread:  # While exporting, this one's tensors have no values.
        return other_thread.submit(look_up).result()


@functools.lru_cache(maxsize=8 * SEVERITIES)
def _plan(scheduler: Scheduler, steps: int, severity: int, key: Hashable) -> Plan:
    """Step unit vectors in place of x0, x_t and the noise, and the result is their weights."""
    x_0, x_t, noise = torch.eye(3, dtype=torch.float64, device="cpu")[:, None]
    chain = SchedulerChain(scheduler, steps, torch.tensor([severity], device="cpu"), x_0)
    weights = [chain.add_noise(x_0, noise), *(chain.step(n, x_0, x_t, noise) for n in range(steps - 1))]
    return tuple((chain.time(n).item(), *row[0].tolist()) for n, row in enumerate(weights))
