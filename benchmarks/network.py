"""The network beside the paper's variant, at larger sizes and on a GPU: python -m benchmarks.network"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial as bind

import torch
from torch import nn

from benchmarks.hosts import inference, scans, untrained
from benchmarks.timing import Row, Work, compare, measure, print_table
from sumi_refiner import SUMICompletion
from sumi_refiner.graphs import capture
from sumi_refiner.metrics import chamfer_l1

GPU_BATCH = 64
MOST_GROWTH = 12  # Of the time, for ten times the points.


def active(*sizes: int, **options: str) -> SUMICompletion:
    """A new model's last layers are zero, and would agree with anything."""
    torch.manual_seed(0)
    model = SUMICompletion(*sizes, **options)
    for weight in model.parameters():
        if not weight.any():
            nn.init.normal_(weight, std=0.005)
    return model.eval()


def captured(model: SUMICompletion, batch: int) -> Work:
    """A bf16 CUDA graph of `model`, checked against its eager float32 result."""
    partial = scans(batch, "cuda")[0]
    with torch.autocast("cuda", torch.bfloat16):
        replay = capture(model.cuda(), partial)
    with torch.no_grad():
        difference = chamfer_l1(replay(partial).dense, model(partial).dense).max()
    if not difference < 2e-3:
        raise AssertionError(f"the graph's result is {difference:.4f} from the eager one")
    return bind(replay, partial)


def gpu_rows() -> Iterator[Row]:
    paper = active(variant="paper")
    work, peer = "paper variant, 200 steps, one cloud, bf16 graph", "the same in eager float32"
    row = compare(work, captured(paper, 1), peer, inference(paper, "cuda"), target=5, device="cuda", rounds=3)
    yield replace(row, note=untrained(paper))
    model = active()
    for batch in (1, GPU_BATCH):
        (seconds,) = measure(captured(model, batch), device="cuda")
        note = f"{batch / seconds:,.0f} clouds a second; {untrained(model)}"
        yield Row(f"SUMICompletion(), batch {batch}, bf16 graph", seconds, note=note, device="cuda")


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
    print_table(gpu_rows() if torch.cuda.is_available() else cpu_rows())
