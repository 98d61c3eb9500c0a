"""A user's clouds in their own frame -> the result in that frame."""

from sumi_refiner.pipeline.attributes import completed_cloud
from sumi_refiner.pipeline.completion import CompletedScan, complete, complete_scans, in_batches, load_model
from sumi_refiner.pipeline.generation import Generated, check_options, doubts, generate
from sumi_refiner.pipeline.scan import Scan, prepare

__all__ = [
    "CompletedScan",
    "Generated",
    "Scan",
    "check_options",
    "complete",
    "complete_scans",
    "completed_cloud",
    "doubts",
    "generate",
    "in_batches",
    "load_model",
    "prepare",
]
