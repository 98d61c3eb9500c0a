"""What the accuracy studies share: training on a time budget, scores by sample, and paired intervals."""

import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from sumi_refiner.data.batches import Draw, load_batches, training_draws
from sumi_refiner.data.splits import Split
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.training.muon import Muon

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH = 8
# Time on this process's CPU does not depend on what else the machine is doing.
clock = time.perf_counter if DEVICE.type == "cuda" else time.process_time


def fit(
    loss: Callable[[Tensor, Tensor], Tensor],
    rates: Iterable[tuple[nn.Module, float]],
    split: Split,
    seconds: float,
    seed: int,
    batch_size: int = BATCH,
) -> int:
    """Minimise `loss(partial, target)` with Muon in bf16 for `seconds`, and return the samples seen.

    Each module of `rates` has its own peak learning rate, which warms up and then falls to zero.
    """
    torch.set_flush_denormal(True)
    optimizers = [(Muon(module, rate, weight_decay=0.02), rate) for module, rate in rates]
    groups = [(group, rate) for optimizer, rate in optimizers for group in optimizer.param_groups]
    weights = [weight for group, _ in groups for weight in group["params"]]
    draws = training_draws(len(split), batch_size, seed, range(10**9))
    for step, batch in enumerate(load_batches(split, draws, 0, DEVICE)):
        if step < 2:  # The first step loads and compiles kernels, which is not training.
            start = clock()
        left = 1 - (clock() - start) / seconds
        if left <= 0:
            break
        for group, rate in groups:
            group["lr"] = rate * min((step + 1) / 20, 1, left / 0.6)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            value = loss(batch.partial, batch.target)
        value.backward()
        nn.utils.clip_grad_norm_(weights, 1.0, error_if_nonfinite=True, foreach=True)
        for optimizer, _ in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return step * batch_size


@torch.no_grad()
def sample_scores(predict: Callable[[Tensor, Tensor], Tensor], split: Split) -> list[float]:
    """CD-L1 x 1000 of `predict(partial, target)` for each sample. Only a leak test reads the target."""
    rows = iter(range(len(split)))
    draws = iter(lambda: [Draw(row) for row in itertools.islice(rows, BATCH)], [])
    batches = load_batches(split, draws, 0, DEVICE)
    scores = [chamfer_l1(predict(batch.partial, batch.target), batch.target) for batch in batches]
    return (1000 * torch.cat(scores)).tolist()


def paired_change(scores: Sequence[float], baseline: Sequence[float], split: Split) -> str:
    """The change of the mean from `baseline`, with a 95% bootstrap interval that resamples whole shapes."""
    shapes = np.unique([label.shape for label in split.labels], return_inverse=True)[1]
    ours, theirs = np.bincount(shapes, scores), np.bincount(shapes, baseline)
    picks = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    low, high = np.quantile(ours[picks].sum(1) / theirs[picks].sum(1) - 1, [0.025, 0.975])
    return f"{ours.sum() / theirs.sum() - 1:+.1%} ({low:+.1%} to {high:+.1%})"


def remembered(path: Path, compute: Callable[[], dict]) -> dict:
    """Compute a result once, so that an interrupted study goes on where it stopped."""
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
