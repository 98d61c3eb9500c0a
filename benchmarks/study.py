"""What the accuracy studies share: the trainer's settings for a time budget, and results that are kept."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sumi_refiner.data.splits import Data, Split
from sumi_refiner.training import evaluate, train

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 8
# Time on this process's CPU does not depend on what else the machine is doing.
clock = time.perf_counter if DEVICE.type == "cuda" else time.process_time
# The rate falls to zero, so the last weights are the result and one short validation is enough.
SCHEDULE = {"warmup_steps": 20, "decay_share": 0.6, "val_every": 10**9, "val_samples": BATCH}


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="finished runs here are not repeated"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of training")


def train_for(
    seconds: float, model: nn.Module, data: Data, run: Path, batch_size: int = BATCH, **settings: Any
) -> int:
    """Train `model` in place with Muon, or go on with an interrupted `run`, and return the samples seen."""
    settings |= SCHEDULE | {"batch_size": batch_size, "max_seconds": seconds}
    return (
        batch_size
        * train(data, run, preset="scratch", model=model, resume=True, clock=clock, **settings).step
    )


def sample_scores(model: nn.Module, split: Split, **options: Any) -> list[float]:
    """CD-L1 x 1000 of each sample."""
    return evaluate(model, split, **options).per_sample["cd_l1"].tolist()


def remembered(path: Path, compute: Callable[[], dict]) -> dict:
    """Compute a result once, so that an interrupted study goes on where it stopped."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
