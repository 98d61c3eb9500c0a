"""Training and evaluation, on the benchmarks and on a user's own shapes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sumi_refiner.evaluation.calls import compare, evaluate, evaluate_predictions, evaluate_refinement
    from sumi_refiner.evaluation.figure import draw
    from sumi_refiner.training.trainer import train

__all__ = ["compare", "draw", "evaluate", "evaluate_predictions", "evaluate_refinement", "train"]

_HOMES = dict.fromkeys(__all__, "evaluation.calls") | {
    "draw": "evaluation.figure",
    "train": "training.trainer",
}


def __getattr__(name: str) -> Any:
    """Import on first use: the command reads the settings for its help without waiting for torch."""
    if name in _HOMES:
        return getattr(import_module(f"sumi_refiner.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
