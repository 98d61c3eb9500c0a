"""The network beside the paper's variant, and at larger sizes: python -m benchmarks.network"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from benchmarks.hosts import inference, untrained
from benchmarks.timing import Row, compare, print_table
from sumi_refiner import SUMICompletion

MOST_GROWTH = 12  # Of the time, for ten times the points.


def active(*sizes: int, **options: str) -> SUMICompletion:
    """A new model's last layers are zero, and would agree with anything."""
    torch.manual_seed(0)
    model = SUMICompletion(*sizes, **options)
    for weight in model.parameters():
        if not weight.any():
            nn.init.normal_(weight, std=0.005)
    return model.eval()


def growth_row(*sizes: int) -> Row:
    """Time a network with these coarse, fine and dense counts beside the default."""
    work = f"SUMICompletion{sizes}, one cloud"
    ours, theirs = inference(active(*sizes), "cpu"), inference(active(), "cpu")
    row = compare(work, ours, "SUMICompletion()", theirs, rounds=5)
    return replace(row, note=f"{row.seconds / row.peer_seconds:.1f}x the time, of at most {MOST_GROWTH}x")


def cpu_rows() -> Iterator[Row]:
    model, paper = active(), active(variant="paper")
    ours, theirs = inference(model, "cpu"), inference(paper, "cpu")
    row = compare(
        "SUMICompletion(), one cloud", ours, "paper variant, 200 steps", theirs, target=50, rounds=1
    )
    yield replace(row, note=untrained(model, paper))
    yield growth_row(1024, 2048, 163840)
    yield growth_row(10240, 20480, 163840)


if __name__ == "__main__":
    print_table(cpu_rows())
