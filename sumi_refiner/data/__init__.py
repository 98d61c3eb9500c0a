"""Benchmarks, folders of shapes and simulated scans."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sumi_refiner.data.layouts import open_data

__all__ = ["open_data"]


def __getattr__(name: str) -> Any:
    """Import on first use: simulating a scan should not wait for torch and every file reader."""
    if name == "open_data":
        return import_module(f"{__name__}.layouts").open_data
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
