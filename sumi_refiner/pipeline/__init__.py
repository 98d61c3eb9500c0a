"""A user's clouds in their own frame -> the result in that frame."""

from sumi_refiner.pipeline.completion import complete, generate, load_model
from sumi_refiner.pipeline.scan import Scan, prepare

__all__ = ["Scan", "complete", "generate", "load_model", "prepare"]
