"""Ablations of either variant: python -m benchmarks.ablations {paper,local} DATA -o FOLDER

DATA is anything that `sumi-refiner train` takes. Every row trains for the same time, once for each seed.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from functools import partial as bind
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from benchmarks.study import DEVICE, add_common_arguments, clock, remembered, sample_scores, train_for
from sumi_refiner import SUMICompletion, metrics, ops
from sumi_refiner.data import open_data
from sumi_refiner.data.splits import Data
from sumi_refiner.diffusion import Sampler
from sumi_refiner.geometry import mirrors
from sumi_refiner.variants import local

STEP_COUNTS = (1, 2, 3, 4, 10, 50, 200)


class Design(NamedTuple):
    """Arguments of `SUMICompletion`, a part that is switched off, and whether to try other step counts."""

    options: dict
    cut: AbstractContextManager = nullcontext()
    swept: bool = False


def paper_designs(coarse: int) -> dict[str, Design]:
    paper = {"variant": "paper"}
    # These two run ten steps: 200 steps of global attention over a dense x_t would take hours on a CPU.
    brief = paper | {"num_inference_steps": 10}
    lengths = (0, 100, 200, 300)
    return {
        **{f"paper, T = {T}": Design(paper | {"num_train_timesteps": T}, swept=T == 200) for T in lengths},
        "paper, at the coarse stage, 10 steps": Design(brief | {"fine_points": coarse}),
        "paper, direct dense output, 10 steps": Design(brief | {"fine_points": 16 * coarse}),
    }


def local_designs(coarse: int) -> dict[str, Design]:
    def zeroed(owner: object, name: str) -> Design:
        """The same network at the same cost, with zeros in place of what one function finds."""
        function = getattr(owner, name)
        return Design({}, mock.patch.object(owner, name, lambda *given: _zeros_like(function(*given))))

    return {
        "local": Design({}, swept=True),
        "T = 0": Design({"num_train_timesteps": 0}),
        "two passes that see no x_t": zeroed(local, "neighbour_offsets"),
        "x_t without noise": zeroed(Sampler, "noise"),
        "no cells": zeroed(local, "claimed_cells"),
        "no mirror images": Design({}, mock.patch.object(local, "mirror_to_fit", _unmirrored)),
        "paper, T = 200": Design({"variant": "paper"}),
    }


def _zeros_like(found: Tensor | mirrors.Cells) -> Tensor | mirrors.Cells:
    return torch.zeros_like(found) if isinstance(found, Tensor) else found._make(map(torch.zeros_like, found))


def _unmirrored(surface: mirrors.Surface, prediction: Tensor) -> mirrors.Mirrored:
    # Mirrors with no normal reflect nothing, so every image is the scan itself.
    return mirrors.mirror(surface, prediction.new_zeros(len(prediction), 3, 3), prediction[:, :1])


@torch.no_grad()
def score_with_leak(model: SUMICompletion, pair: tuple[np.ndarray, ...]) -> float:
    """CD-L1 x 1000 when x_t is the clean target. A network that gains nothing is not reading x_t."""
    partial, target = (torch.from_numpy(cloud)[None].to(DEVICE) for cloud in pair)
    clean = ops.gather_rows(target, ops.farthest_points(target, model.config["fine_points"]))
    step = model.fine.denoiser.step

    def leaking_step(state, _, time):
        # A clean x_t means t = 0 to the paper's variant. The local one goes by t to tell its steps apart.
        return step(state, state.layout.frame.enter(clean), time * (model.fine.variant == "local"))

    with mock.patch.object(model.fine.denoiser, "step", leaking_step):
        return 1000 * metrics.chamfer_l1(model(partial, num_inference_steps=2).dense, target).item()


def run(arguments: argparse.Namespace, data: Data, name: str, design: Design, seed: int) -> dict:
    """Train and score one row. The point counts keep the paper's ratios: 1 to 2 to 16."""
    coarse = arguments.coarse_points
    sizes = {"coarse_points": coarse, "fine_points": 2 * coarse, "dense_points": 16 * coarse}
    widths = {"width": arguments.width, "depth": 3, "refiner_width": 64}
    torch.manual_seed(seed)
    model = SUMICompletion(**(sizes | widths | design.options)).to(DEVICE)

    rate = arguments.paper_rate if model.fine.variant == "paper" else arguments.rate
    settings = {"learning_rate": rate, "precision": arguments.precision, "seed": seed}
    result = {"samples": train_for(arguments.seconds, model, data, arguments.output / name, **settings)}
    model.eval()

    result["test"] = np.mean(sample_scores(model, data.test))
    if design.swept:
        result["leak"] = np.mean([score_with_leak(model, pair) for pair in data.val])
        for steps in STEP_COUNTS:
            result[str(steps)] = np.mean(sample_scores(model, data.val, num_inference_steps=steps))
    cloud = torch.from_numpy(data.test[0][0])[None].to(DEVICE)
    with torch.no_grad():
        start, calls = clock(), 0
        while clock() - start < 0.3:
            model(cloud).dense.cpu()
            calls += 1
        result["ms"] = 1000 * (clock() - start) / calls
    return result | {"parameters": sum(map(torch.numel, model.parameters()))}


def print_tables(results: dict[str, list[dict]]) -> None:
    def cell(runs: list[dict], key: str) -> str:
        values = [result[key] for result in runs]
        return f"{np.mean(values):.2f} ± {np.std(values, ddof=len(values) > 1):.2f}"

    def means(runs: list[dict]) -> list[str]:
        return [
            f"{np.mean([result[key] for result in runs]):,.0f}" for key in ("parameters", "samples", "ms")
        ]

    table = bind(tabulate, tablefmt="github", disable_numparse=True)
    rows = [[name, *means(runs), cell(runs, "test")] for name, runs in results.items()]
    print(table(rows, ["", "parameters", "samples", "ms per cloud", "test CD-L1"]), end="\n\n")
    keys = [*map(str, STEP_COUNTS), "leak"]
    rows = [[name, *(cell(runs, key) for key in keys)] for name, runs in results.items() if "leak" in runs[0]]
    print(table(rows, ["validation CD-L1 by steps", *keys]))


def main() -> None:
    studies = {"paper": paper_designs, "local": local_designs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("study", choices=studies)
    add_common_arguments(parser)
    parser.add_argument("--seconds", type=float, default=30, help="of training, for each row and seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coarse-points", type=int, default=128, help="1024 is the paper's size")
    parser.add_argument("--width", type=int, default=96, help="of LSTNet")
    parser.add_argument("--rate", type=float, default=5e-3, help="the local variant's learning rate")
    parser.add_argument("--paper-rate", type=float, default=5e-3, help="the paper variant's")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    data = open_data(
        arguments.data, target_points=max(2048, 16 * arguments.coarse_points), turn=False, views=1
    )

    designs = studies[arguments.study](arguments.coarse_points)
    results: dict[str, list[dict]] = {name: [] for name in designs}
    for seed in range(arguments.seeds):
        for name, design in designs.items():
            title = f"{name}, seed {seed}"
            with design.cut:
                compute = bind(run, arguments, data, title, design, seed)
                results[name].append(remembered(arguments.output / f"{title}.json", compute))
    print_tables(results)


if __name__ == "__main__":
    main()
