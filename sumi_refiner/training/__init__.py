"""Training and evaluation, on the benchmarks and on a user's own shapes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sumi_refiner.training.evaluation import evaluate, evaluate_predictions
    from sumi_refiner.training.trainer import train

__all__ = ["evaluate", "evaluate_predictions", "train"]

_HOMES = {"evaluate": "evaluation", "evaluate_predictions": "evaluation", "train": "trainer"}


def __getattr__(name: str) -> Any:
    """Import on first use: the command reads the settings for its help without waiting for torch."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
