"""A model with its optimiser and moving average: one training step, and the state that a checkpoint holds."""

import copy
import math
from collections import defaultdict
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor

from sumi_refiner.data.batches import Batch
from sumi_refiner.training.muon import Muon
from sumi_refiner.training.settings import Settings

_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def start_accelerator() -> Accelerator:
    """Join the process group of torchrun or `accelerate launch`, if there is one, and pick the device.

    Precision is not accelerate's to handle: it could be set only once a process, and would rebind `forward`.
    """
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision="no",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )


class Learner:
    """Trains `model` in place. `result` is what to validate and save: the moving average, if that is on."""

    def __init__(self, model: Any, settings: Settings, accelerator: Accelerator) -> None:
        self.model, self._settings, self._accelerator = model, settings, accelerator
        self._parallel = accelerator.prepare_model(model.train())
        self.result = copy.deepcopy(model).requires_grad_(False) if settings.average_decay else model
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = (
            Muon(model, settings.learning_rate, settings.weight_decay)
            if settings.optimizer == "muon"
            else torch.optim.AdamW(
                self._weights, settings.learning_rate, weight_decay=settings.weight_decay, foreach=True
            )
        )
        self._full_rates = [group["lr"] for group in self._optimizer.param_groups]
        self._scaler = torch.amp.GradScaler(accelerator.device.type, enabled=settings.precision == "fp16")

    def step(self, batch: Batch, step: int, rate_factor: float) -> dict[str, float] | None:
        """Learn from `batch`, and return the loss and the gradient's norm, over all processes.

        If either is not finite, no process changes a weight, and the result is None.
        """
        self._optimizer.zero_grad()
        dtype = _AUTOCAST[self._settings.precision]
        generators = [draw.noise_generator() for draw in batch.draws]
        # Dropout, in a model that has it, draws from the global generator.
        torch.manual_seed(generators[0].initial_seed() + 1)
        with torch.autocast(self._accelerator.device.type, dtype, enabled=dtype is not None):
            clouds = self._parallel(batch.partial, target=batch.target, generator=generators)
            loss = self.model.loss(clouds, batch.target)
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(
            self._weights, self._settings.clip_norm or math.inf, foreach=True
        )
        figures = {
            "loss": self._accelerator.reduce(loss.detach(), "mean").item(),
            "gradient_norm": norm.item(),
        }

        finite = all(map(math.isfinite, figures.values()))
        if finite:
            for group, rate in zip(self._optimizer.param_groups, self._full_rates, strict=True):
                group["lr"] = rate * rate_factor
            self._optimizer.step()
            if self.result is not self.model:
                self._update_average(step)
        self._scaler.update()
        return figures if finite else None

    @torch.no_grad()
    def _update_average(self, step: int) -> None:
        # A short memory at first, or the untrained weights would linger.
        decay = min(self._settings.average_decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.result.parameters()), list(self.model.parameters()), 1 - decay)
        for kept, current in zip(self.result.buffers(), self.model.buffers(), strict=True):
            kept.copy_(current)

    def state(self) -> dict[str, Tensor]:
        """Return everything that the next step depends on, by name."""
        groups = {"model": self.model.state_dict()}
        if self.result is not self.model:
            groups["average"] = self.result.state_dict()
        for index, state in self._optimizer.state_dict()["state"].items():
            groups[f"optimizer.{index}"] = state
        groups["scaler"] = {
            name: torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
            for name, value in self._scaler.state_dict().items()
        }
        return {
            f"{group}/{name}": tensor for group, state in groups.items() for name, tensor in state.items()
        }

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor
        try:
            self.model.load_state_dict(groups.pop("model"))
        except RuntimeError as error:
            raise ValueError(f"the checkpoint is of another model: {error}") from error
        if self.result is not self.model:
            self.result.load_state_dict(groups.pop("average"))
        self._scaler.load_state_dict({name: value.item() for name, value in groups.pop("scaler", {}).items()})
        moments = {int(group.removeprefix("optimizer.")): state for group, state in groups.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
