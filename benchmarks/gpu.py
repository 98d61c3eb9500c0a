"""The timings on a card: python -m benchmarks.gpu [GROUP ...] [--rehearse]

A graph is checked against the eager float32 result before it is timed. A rehearsal runs the same code on the
CPU, at small sizes and with no graphs, and its figures mean nothing.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial as bind
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks import hosts, network, operators
from benchmarks.timing import Row, Work, compare, measure, print_table
from sumi_refiner import SUMICompletion, SUMIRefiner, complete, metrics, refine
from sumi_refiner.graphs import capture
from sumi_refiner.ops import dispatch
from sumi_refiner.weights import BUNDLED


class Setting(NamedTuple):
    """Where to run, and the sizes: clouds in a batch, points in a prediction, and the paper's steps."""

    device: str
    batch: int
    points: int
    paper_steps: int
    rounds: int

    def row(self, work: str, function: Work, note: str = "", clouds: int = 1) -> Row:
        (seconds,) = measure(function, device=self.device, rounds=self.rounds)
        notes = [f"{clouds / seconds:,.0f} clouds a second" if clouds > 1 else "", note]
        return Row(work, seconds, note="; ".join(filter(None, notes)), device=self.device)

    def clouds(self, batch: int) -> tuple[Tensor, Tensor, Tensor]:
        """Blurred copies of some shapes, (batch, points, 3), with the scans and the shapes themselves."""
        partial, target = hosts.scans(batch, self.device)
        target = target[:, :: target.shape[1] // self.points].contiguous()
        blur = torch.randn(target.shape, generator=torch.Generator().manual_seed(0))
        return target + 0.01 * blur.to(self.device), partial, target


CARD = Setting("cuda", batch=64, points=16384, paper_steps=200, rounds=7)
REHEARSAL = Setting("cpu", batch=2, points=1024, paper_steps=1, rounds=1)
# What is aimed for on an H100, for one cloud and for a batch.
REFINE_AIMS, COMPLETION_AIMS = (
    (f"aim on an H100: {ms} ms", "aim on an H100: 1,000 a second") for ms in (2, 5)
)


def captured(module: nn.Module, truth: Tensor, *inputs: Tensor, **options: Any) -> Work:
    """A bf16 graph of `module`. Rounding changes which points are drawn, so it is checked by its score."""
    eager = torch.no_grad()(bind(module, *inputs, **options))
    if not truth.is_cuda:
        work = eager
    else:
        with torch.autocast("cuda", torch.bfloat16):
            replay = capture(module, *inputs, **options)
        tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
        work = bind(replay, *inputs, **tensors)
    scores = (metrics.chamfer_l1(getattr(out, "dense", out), truth).mean() for out in (work(), eager()))
    torch.testing.assert_close(*scores, rtol=0.1, atol=0)
    return work


def refine_rows(setting: Setting) -> Iterator[Row]:
    refiner = SUMIRefiner.from_pretrained().to(setting.device)
    for batch, aim in zip((1, setting.batch), REFINE_AIMS, strict=True):
        prediction, partial, truth = setting.clouds(batch)
        size = f"{setting.points:,} points, batch {batch}"
        yield setting.row(f"refine, {size}", bind(refine, prediction, partial), aim, batch)
        graph = captured(refiner, truth, prediction, partial=partial)
        yield setting.row(f"the bundled refiner as a bf16 graph, {size}", graph, aim, batch)


def completion_rows(setting: Setting) -> Iterator[Row]:
    model = SUMICompletion.from_pretrained(BUNDLED).to(setting.device)
    scan = setting.clouds(1)[1][0].cpu().numpy()
    yield setting.row("complete, from an array to an array", bind(complete, scan, model=model))
    for batch, aim in zip((1, setting.batch), COMPLETION_AIMS, strict=True):
        _, partial, truth = setting.clouds(batch)
        yield setting.row(
            f"the bundled model, batch {batch}", torch.no_grad()(bind(model, partial)), aim, batch
        )
        graph = captured(model, truth, partial)
        yield setting.row(f"the bundled model as a bf16 graph, batch {batch}", graph, aim, batch)


def operator_rows(setting: Setting) -> Iterator[Row]:
    sizes = [pair for pair in operators.SIZES if max(pair) <= setting.points] or [(256, 256)]
    yield from operators.gpu_rows(setting.device, min(setting.batch, operators.GPU_BATCH), sizes)
    size, batch = setting.points // 8, min(setting.batch, 8)
    pair = (cloud.to(setting.device) for cloud in operators.cloud_pair(size, size, "near", batch))
    yield setting.row(f"EMD of {size:,} points, batch {batch}", bind(metrics.emd, *pair))


def rows_without_triton(setting: Setting) -> Iterator[Row]:
    """What a user of Windows gets, which should be no slower than leaving the card alone."""

    def works(device: str) -> dict[str, Work]:
        prediction, partial, truth = (cloud.to(device) for cloud in setting.clouds(min(setting.batch, 16)))
        model = SUMICompletion.from_pretrained(BUNDLED).to(device)
        return {
            "refine, one cloud": bind(refine, prediction[0], partial[0]),
            "the bundled model, one cloud": torch.no_grad()(bind(model, partial[:1])),
            f"Chamfer distance, batch {len(truth)}": bind(metrics.chamfer_l1, prediction, truth),
        }

    on_cpu, options = works("cpu"), {"target": 1, "device": setting.device, "rounds": setting.rounds}
    with mock.patch.object(dispatch, "_fastest_on_cuda", lambda device: "numba"):
        for name, work in works(setting.device).items():
            yield compare(f"{name}, without Triton", work, "the CPU", on_cpu[name], **options)


def training_rows(setting: Setting) -> Iterator[Row]:
    batch = min(setting.batch, hosts.TRAINING_BATCH)
    prediction, partial, truth = setting.clouds(batch)
    refiner, model = SUMIRefiner.from_pretrained(), SUMICompletion()
    refined = bind(refiner, prediction, partial=partial, details=True)
    for name, module, loss in [
        ("the refiner", refiner, lambda: refiner.loss(refined(), truth)),
        ("SUMICompletion()", model, lambda: model.loss(model(partial), truth)),
    ]:
        step = bind(_step, loss, torch.optim.AdamW(module.to(setting.device).train().parameters(), 1e-4))
        row = setting.row(f"{name}, training step of {batch}", step, clouds=batch)
        yield replace(row, note=f"{row.note}; {hosts.peak_gigabytes(step):.1f} GB") if truth.is_cuda else row


def _step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def paper_rows(setting: Setting) -> Iterator[Row]:
    model, steps = network.active(variant="paper").to(setting.device), setting.paper_steps
    _, partial, truth = setting.clouds(1)
    yield compare(
        f"the paper's variant as a bf16 graph, {steps} steps, one cloud",
        captured(model, truth, partial, num_inference_steps=steps),
        "the same in eager float32",
        torch.no_grad()(bind(model, partial, num_inference_steps=steps)),
        target=5,
        note=hosts.untrained(model),
        device=setting.device,
        rounds=min(setting.rounds, 3),
    )


# In the order of their importance: a check that runs out of time leaves out the last.
GROUPS: dict[str, Callable[[Setting], Iterator[Row]]] = {
    "refine": refine_rows,
    "completion": completion_rows,
    "operators": operator_rows,
    "without-triton": rows_without_triton,
    "training": training_rows,
    "hosts": lambda setting: hosts.rows(setting.device),
    "paper": paper_rows,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no group {min(unknown)}")
    chosen = REHEARSAL if arguments.rehearse else CARD
    print_table(row for group in arguments.groups or GROUPS for row in GROUPS[group](chosen))
