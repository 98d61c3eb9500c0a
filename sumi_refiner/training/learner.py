"""A model with its optimiser and moving average: one training step, and the state that a checkpoint holds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from sumi_refiner.data.batches import Batch
from sumi_refiner.training.muon import Muon
from sumi_refiner.training.settings import Settings
from sumi_refiner.training.trainees import Trainee

_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def start_accelerator() -> Accelerator:
    """Join the process group of torchrun or `accelerate launch`, if there is one, and pick the device.

    Precision is not accelerate's to handle: it could be set once per process, and would rebind `forward`.
    """
    return Accelerator(
        cpu=not torch.cuda.is_available(),
        mixed_precision="no",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )


class Learner:
    """Trains `trainee.model` in place. A patched host's own weights have an optimiser and a rate apart."""

    def __init__(self, trainee: Trainee, settings: Settings, accelerator: Accelerator) -> None:
        self.trainee, self._settings, self._accelerator = trainee, settings, accelerator
        if not any(weight.requires_grad for weight in trainee.parameters()):
            raise ValueError(f"{type(trainee.model).__name__} has no weight that requires a gradient")
        self._parallel = accelerator.prepare_model(trainee.train())
        trained = {name: weight for name, weight in trainee.model.named_parameters() if weight.requires_grad}
        self._names, self._weights = list(trained), list(trained.values())

        self._optimizers: dict[str, torch.optim.Optimizer] = {}
        for key, of_host, share in (
            ("optimizer", False, 1),
            ("host_optimizer", True, settings.host_rate_share),
        ):
            if weights := [trained[name] for name in trained if trainee.is_host_weight(name) == of_host]:
                self._optimizers[key] = _optimizer(weights, settings, share * settings.learning_rate)
        self._scaler = torch.amp.GradScaler(accelerator.device.type, enabled=settings.precision == "fp16")
        self._average: Any = None
        if settings.average_decay:
            from diffusers.training_utils import EMAModel  # It takes seconds to import.

            self._average = EMAModel(self._weights, settings.average_decay, foreach=True)

    def step(self, batches: list[Batch], step: int, rate_factor: float) -> dict[str, float] | None:
        """Learn from `batches` together, and return the loss and the gradient's norm, over all processes.

        If either is not finite, no process changes a weight, and the result is None.
        """
        for optimizer in self._optimizers.values():
            optimizer.zero_grad()
        loss = self._backward(batches)
        for optimizer in self._optimizers.values():
            self._scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(
            self._weights, self._settings.clip_norm or math.inf, foreach=True
        )
        figures = {"loss": self._accelerator.reduce(loss, "mean").item(), "gradient_norm": norm.item()}

        finite = all(map(math.isfinite, figures.values()))
        if finite:
            for optimizer in self._optimizers.values():
                for group in optimizer.param_groups:
                    group["lr"] = optimizer.defaults["lr"] * rate_factor
                optimizer.step()
            if self._average is not None:
                # Its decay is at most (1 + step) / (10 + step), except that it takes exactly 0 for "off".
                self._average.optimization_step = max(step, 1e-9)
                self._average.step(self._weights)
        self._scaler.update()
        return figures if finite else None

    def _backward(self, batches: list[Batch]) -> Tensor:
        """Accumulate the gradient of the mean loss over the samples of `batches`, and return that loss."""
        dtype = _AUTOCAST[self._settings.precision]
        samples = sum(len(batch.draws) for batch in batches)
        losses = []
        for batch in batches:
            generators = [draw.noise_generator() for draw in batch.draws]
            # Dropout, in a model that has it, draws from the global generator.
            seed = generators[0].initial_seed() + 1
            # `torch.manual_seed` formats a stack trace for each kind of device that is absent.
            torch.default_generator.manual_seed(seed)
            if self._accelerator.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            # Processes differ in their number of batches, so they exchange gradients after the last alone.
            with nullcontext() if batch is batches[-1] else self._accelerator.no_sync(self._parallel):
                with torch.autocast(self._accelerator.device.type, dtype, enabled=dtype is not None):
                    loss = self._parallel(batch, generators) * (len(batch.draws) / samples)
                self._scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Give the model the weights to validate and save: the moving average, if that is on."""
        if self._average is None:
            yield
            return
        self._average.store(self._weights)
        self._average.copy_to(self._weights)
        try:
            yield
        finally:
            self._average.restore(self._weights)

    def state(self) -> dict[str, Tensor]:
        """Return everything that the next step depends on, by name."""
        groups = {"model": self.trainee.model.state_dict()}
        if self._average is not None:
            groups["average"] = dict(zip(self._names, self._average.shadow_params, strict=True))
        for key, optimizer in self._optimizers.items():
            for index, state in optimizer.state_dict()["state"].items():
                groups[f"{key}.{index}"] = state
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
            self.trainee.model.load_state_dict(groups.pop("model"))
            if self._average is not None:
                average = groups.pop("average")
                for name, kept in zip(self._names, self._average.shadow_params, strict=True):
                    kept.copy_(average[name])
        except (RuntimeError, KeyError) as error:
            raise ValueError(f"the checkpoint is of another model: {error}") from error
        self._scaler.load_state_dict({name: value.item() for name, value in groups.pop("scaler", {}).items()})

        moments: dict[str, dict[int, Any]] = defaultdict(dict)
        for group, state in groups.items():
            key, _, index = group.partition(".")
            moments[key][int(index)] = state
        if moments and moments.keys() != self._optimizers.keys():
            raise ValueError("the run began with another freeze_host, and cannot resume with this one")
        for key, optimizer in self._optimizers.items():
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments[key]})


def _optimizer(weights: list[nn.Parameter], settings: Settings, rate: float) -> torch.optim.Optimizer:
    if settings.optimizer == "muon":
        return Muon(nn.ParameterList(weights), rate, settings.weight_decay)
    return torch.optim.AdamW(weights, rate, weight_decay=settings.weight_decay, foreach=True)
