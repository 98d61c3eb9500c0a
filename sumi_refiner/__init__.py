"""SUMI: a diffusion module that refines the output of point cloud completion networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sumi_refiner.model import SUMICompletion
    from sumi_refiner.pipeline import CompletedScan, complete, complete_scans
    from sumi_refiner.pipeline.refinement import refine
    from sumi_refiner.refiner import SUMIRefiner

__version__ = "0.2.0"
__all__ = ["CompletedScan", "SUMICompletion", "SUMIRefiner", "complete", "complete_scans", "refine"]

_HOMES = {
    "SUMICompletion": "model",
    "SUMIRefiner": "refiner",
    "CompletedScan": "pipeline",
    "complete": "pipeline",
    "complete_scans": "pipeline",
    "refine": "pipeline.refinement",
}
_SUBMODULES = ("adapters", "io", "metrics", "ops", "view")


def __getattr__(name: str) -> Any:
    """Import on first use: reading a file or asking for help should not wait seconds for torch."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
