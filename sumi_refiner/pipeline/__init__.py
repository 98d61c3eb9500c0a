"""A scan in its own frame -> its completion in that frame."""

from sumi_refiner.pipeline.completion import complete, generate, load_model
from sumi_refiner.pipeline.scan import Scan, prepare

__all__ = ["Scan", "complete", "generate", "load_model", "prepare"]
