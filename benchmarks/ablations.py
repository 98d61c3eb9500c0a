"""The paper's ablations, and ours: python -m benchmarks.ablations DATA -o FOLDER

DATA is anything that `sumi-refiner train` takes. Every row trains for the same time, once for each seed.
"""

import argparse
from functools import partial as bind
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.study import DEVICE, clock, fit, remembered, sample_scores
from sumi_refiner import SUMICompletion, diffusion, ops
from sumi_refiner.data.layouts import open_data
from sumi_refiner.data.splits import Data
from sumi_refiner.nn.frame import spread_frame

STEP_COUNTS = (1, 2, 3, 4, 10, 50, 200)
SWEPT = ("paper, T = 200", "default")


def designs(coarse: int) -> dict[str, dict]:
    """Each row's changes to the default network, which keeps the paper's ratios: 1 to 2 to 16."""
    paper = {"variant": "paper"}
    # These two run ten steps: 200 steps of global attention over a dense x_t would take hours on a CPU.
    brief = paper | {"num_inference_steps": 10}
    return {
        **{f"paper, T = {T}": paper | {"num_train_timesteps": T} for T in (0, 100, 200, 300)},
        "paper, at the coarse stage, 10 steps": brief | {"fine_points": coarse},
        "paper, direct dense output, 10 steps": brief | {"fine_points": 16 * coarse},
        "default": {},
        "default, T = 0": {"num_train_timesteps": 0},
        "default, T = 0, widened to equal cost": {"num_train_timesteps": 0, "refiner_width": 96},
    }


def with_leak(model: SUMICompletion, partial: Tensor, target: Tensor) -> Tensor:
    """The dense cloud when x_t is the clean target. A network that gains nothing is not reading x_t."""
    coarse = model(partial, num_inference_steps=1).coarse
    clean = ops.gather_rows(target, ops.farthest_points(target, model.config["fine_points"]))
    clean = spread_frame(coarse, model.fine.denoiser.RADIUS).enter(clean)

    def leaking_loop(scheduler, denoise, noise, start=None):
        return [denoise(clean, clean.new_zeros(len(clean))) for _ in noise][-1]

    with mock.patch.object(diffusion, "reverse_loop", leaking_loop):
        return model(partial, num_inference_steps=2).dense


def run(arguments: argparse.Namespace, data: Data, name: str, seed: int) -> dict:
    coarse = arguments.coarse_points
    sizes = {"coarse_points": coarse, "fine_points": 2 * coarse, "dense_points": 16 * coarse}
    widths = {"width": arguments.width, "depth": 3, "refiner_width": 64}
    torch.manual_seed(seed)
    model = SUMICompletion(**(sizes | widths | designs(coarse)[name])).to(DEVICE)

    def loss(partial: Tensor, target: Tensor) -> Tensor:
        return model.loss(model(partial, target=target), target)

    result = {"samples": fit(loss, [(model, arguments.rate)], data.train, arguments.seconds, seed)}
    model.eval()

    def score(predict, split: str = "test") -> float:
        return np.mean(sample_scores(torch.autocast(DEVICE.type, torch.bfloat16)(predict), data.split(split)))

    result["test"] = score(lambda partial, _: model(partial).dense)
    if name in SWEPT:
        result["leak"] = score(bind(with_leak, model), "val")
        for steps in STEP_COUNTS:
            result[str(steps)] = score(lambda x, _, n=steps: model(x, num_inference_steps=n).dense, "val")
    cloud = torch.from_numpy(data.test[0][0])[None].to(DEVICE)
    with torch.no_grad():
        start, calls = clock(), 0
        while clock() - start < 0.3:
            model(cloud).dense.cpu()
            calls += 1
        result["ms"] = 1000 * (clock() - start) / calls
    return result | {"parameters": sum(map(torch.numel, model.parameters()))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="finished runs here are not repeated"
    )
    parser.add_argument("--seconds", type=float, default=30, help="of training, for each row and seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--coarse-points", type=int, default=128, help="1024 is the paper's size")
    parser.add_argument("--width", type=int, default=96, help="of LSTNet")
    parser.add_argument("--rate", type=float, default=5e-3)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    data = open_data(
        arguments.data, target_points=max(2048, 16 * arguments.coarse_points), turn=False, views=1
    )

    results: dict[str, list[dict]] = {name: [] for name in designs(arguments.coarse_points)}
    for seed in range(arguments.seeds):
        for name, runs in results.items():
            path = arguments.output / f"{name}, seed {seed}.json"
            runs.append(remembered(path, bind(run, arguments, data, name, seed)))

    def cell(name: str, key: str) -> str:
        values = [result[key] for result in results[name]]
        return f"{np.mean(values):.2f} ± {np.std(values, ddof=len(values) > 1):.2f}"

    print("| | parameters | samples | ms a cloud | test CD-L1 |\n" + "|---" * 5 + "|")
    for name, runs in results.items():
        means = [
            f"{np.mean([result[key] for result in runs]):,.0f}" for key in ("parameters", "samples", "ms")
        ]
        print(f"| {name} | {' | '.join(means)} | {cell(name, 'test')} |")
    print(f"\n| validation CD-L1 by steps | {' | '.join(SWEPT)} |\n" + "|---" * 3 + "|")
    for key in (*map(str, STEP_COUNTS), "leak"):
        print(f"| {key} | {' | '.join(cell(name, key) for name in SWEPT)} |")


if __name__ == "__main__":
    main()
