"""Every setting of a training run, and the presets. The command's options are made from these fields."""

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any


def _setting(
    default: Any, about: str, *, choices: tuple[str, ...] = (), within: tuple[float, float] | None = None
) -> Any:
    return field(default=default, metadata={"about": about, "choices": choices, "within": within})


_COUNT, _NOT_NEGATIVE = (1, math.inf), (0, math.inf)
_LENGTHS = ("max_steps", "epochs", "max_seconds")


@dataclass(frozen=True)
class Settings:
    """A run's settings. `model_args` are arguments of `SUMICompletion`, or with predictions of `SUMIRefiner`.

    `host_rate_share` is the share of the learning rate that a patched host's own weights get. The command
    trains no host, so it has no such option.
    """

    max_steps: int | None = _setting(None, "Optimiser steps; overrides the epochs.", within=_COUNT)
    epochs: int | None = _setting(None, "Passes over the training split.", within=_COUNT)
    max_seconds: float | None = _setting(
        None, "Seconds of training, validation aside, instead of steps or epochs.", within=(0.001, math.inf)
    )
    batch_size: int = _setting(16, "Samples per step, over all processes together.", within=_COUNT)
    start_from: str | None = _setting(None, "Fine-tune this model folder, or 'bundled'.")
    predictions: str | None = _setting(
        None, "A folder of a network's saved clouds for DATA's scans: train a refiner of them."
    )
    optimizer: str = _setting("adamw", "The optimiser.", choices=("adamw", "muon"))
    learning_rate: float = _setting(2e-4, "The rate after the warm-up.", within=_NOT_NEGATIVE)
    host_rate_share: float = _setting(1.0, "", within=_NOT_NEGATIVE)
    weight_decay: float = _setting(5e-4, "Decoupled weight decay.", within=_NOT_NEGATIVE)
    warmup_steps: int = _setting(0, "Steps over which the rate rises from zero.", within=_NOT_NEGATIVE)
    decay_share: float = _setting(
        0.5, "The last share of the steps, over which the rate falls to zero.", within=(0, 1)
    )
    clip_norm: float = _setting(
        0.0, "The largest norm of the gradient; 0 does not clip.", within=_NOT_NEGATIVE
    )
    average_decay: float = _setting(
        0.0,
        "Validate and save a moving average of the weights, with this decay; 0 is off.",
        within=(0, 0.999999),
    )
    precision: str = _setting(
        "fp32", "Autocast type of training steps, on a CPU too.", choices=("fp32", "bf16", "fp16")
    )
    seed: int = _setting(
        0, "Decides the first weights, the order of the data and all noise.", within=(0, 2**32 - 1)
    )
    scan_points: int = _setting(2048, "Rows of a partial cloud of own data or PCN.", within=_COUNT)
    target_points: int | None = _setting(
        None, "Points of a target of own data; on MVP, the density.", within=_COUNT
    )
    up: str = _setting("y", "The axis that points up in own data.", choices=("x", "y", "z", "-x", "-y", "-z"))
    augment: bool = _setting(True, "Vary own shapes and their scans; mirror PCN's.")
    turn: bool = _setting(True, "Give own shapes a random heading.")
    val_every: int | None = _setting(None, "Steps between validations; an epoch if not set.", within=_COUNT)
    val_samples: int = _setting(800, "The most samples that a validation scores.", within=_COUNT)
    save_seconds: float = _setting(
        120.0, "Seconds between checkpoints, besides one at each validation.", within=_NOT_NEGATIVE
    )
    workers: int | None = _setting(
        None, "Loader processes; if not set, none on a CPU and up to 8 per GPU.", within=_NOT_NEGATIVE
    )
    model_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, rules = getattr(self, setting.name), setting.metadata
            if rules.get("choices") and value not in rules["choices"]:
                raise ValueError(
                    f"{setting.name} must be one of {', '.join(rules['choices'])}, got {value!r}"
                )
            if rules.get("within") and value is not None:
                low, high = rules["within"]
                if not (low <= value <= high and math.isfinite(value)):
                    allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                    raise ValueError(f"{setting.name} must be {allowed}, got {value}")
        if (self.max_steps is None and self.epochs is None) == (self.max_seconds is None):
            raise ValueError("set max_steps or epochs, or else max_seconds")

    def changed(self, changes: dict[str, Any]) -> "Settings":
        """Return a copy with `changes`. Model arguments are merged; a length replaces any other."""
        current = asdict(self)
        unknown = changes.keys() - current.keys()
        if unknown:
            raise ValueError(f"unknown setting {', '.join(sorted(unknown))}; there are: {', '.join(current)}")
        if changes.keys() & set(_LENGTHS):
            current |= dict.fromkeys(_LENGTHS)
        return Settings(**current | changes | {"model_args": self.model_args | changes.get("model_args", {})})

    def steps(self, epoch_size: int) -> int | None:
        """Return the length of a run on a training split of `epoch_size` samples, unless that is a time."""
        return self.max_steps or math.ceil((self.epochs or 0) * epoch_size / self.batch_size) or None

    def rate_factor(self, step: int, steps: int | None, seconds: float = 0.0) -> float:
        """Return the share of the learning rate at `step`, from 0: a rise, a plateau and a linear fall.

        The fall ends at `steps`, or without them when `seconds` reach `max_seconds`.
        """
        rise = (step + 1) / self.warmup_steps if self.warmup_steps else 1.0
        done, length = (step, steps) if steps else (seconds, self.max_seconds or 0)
        fall = (length - done) / (self.decay_share * length) if self.decay_share else 1.0
        return min(rise, 1.0, fall)


# What a resumed run may be given anew. The rest decides what its checkpoint means.
RESUME_MAY_CHANGE = (
    *_LENGTHS,
    "learning_rate",
    "decay_share",
    "val_every",
    "save_seconds",
    "workers",
)

_OWN_DATA: dict[str, Any] = {
    "optimizer": "muon",
    "weight_decay": 0.02,
    "clip_norm": 1.0,
    "batch_size": 8,
    "target_points": 8192,
    "val_samples": 128,
}
# The paper gives the batch size and the epochs. The rates and weight decay are those of SymmCompletion,
# the network that it builds on.
_BENCHMARKS = {
    "pcn": Settings(epochs=350, warmup_steps=30_000, decay_share=0.95),
    "shapenet": Settings(epochs=350, warmup_steps=45_000, decay_share=0.95),
    "mvp": Settings(epochs=40, learning_rate=4e-4, weight_decay=0.0, warmup_steps=7_500, decay_share=0.95),
}
PRESETS = {
    "finetune": Settings(
        max_steps=1000, start_from="bundled", learning_rate=3e-4, warmup_steps=20, val_every=100, **_OWN_DATA
    ),
    "refiner": Settings(
        max_steps=1000,
        start_from="bundled",
        learning_rate=1e-3,
        host_rate_share=0.1,
        warmup_steps=20,
        val_every=100,
        **_OWN_DATA,
    ),
    "scratch": Settings(
        max_steps=50_000,
        learning_rate=2e-3,
        warmup_steps=200,
        val_every=1000,
        model_args={"coarse_points": 512, "fine_points": 1024, "dense_points": 8192},
        **_OWN_DATA,
    ),
    "tiny": Settings(
        max_steps=20,
        batch_size=4,
        learning_rate=2e-3,
        clip_norm=1.0,
        scan_points=256,
        target_points=512,
        val_every=10,
        val_samples=8,
        workers=0,
        model_args={
            "coarse_points": 64,
            "fine_points": 128,
            "dense_points": 256,
            "width": 32,
            "refiner_width": 32,
            "depth": 1,
        },
    ),
    **_BENCHMARKS,
    **{
        f"{name}-paper": preset.changed({"model_args": {"variant": "paper"}})
        for name, preset in _BENCHMARKS.items()
    },
}


def preset_settings(name: str) -> Settings:
    if name not in PRESETS:
        raise ValueError(f"unknown preset {name!r}; there are: {', '.join(PRESETS)}")
    return PRESETS[name]
