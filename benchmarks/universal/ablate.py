"""What the steps and the noise add: python -m benchmarks.universal.ablate MESHES POOL -o RUNS

New refiners are trained for the same short time, among them one pass that is made wider until it costs as
much as two steps. Then the bundled one is sampled in other ways. All are scored on validation.
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from diffusers import DDIMScheduler
from tabulate import tabulate

from benchmarks.universal.samples import Sample
from benchmarks.universal.scans import as_batch
from benchmarks.universal.train import mixture_data
from sumi_refiner import SUMIRefiner, refine
from sumi_refiner.diffusion import Sampler
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.training import train

DESIGNS = {
    "2 steps": {},
    "2 steps, no noise": {},
    "one pass with no x_t, wider": {"num_train_timesteps": 0, "width": 152},
}


def noise_of(name: str):
    zeros = mock.patch.object(Sampler, "noise", lambda _, count, like: like.new_zeros(count, *like.shape))
    return zeros if "no noise" in name else nullcontext()


def row(name: str, refiner: SUMIRefiner, cases: list[Sample], steps: int | None = None) -> list[str]:
    """The mean of each cloud's relative change in CD-L1, and the CPU time for the largest clouds."""
    changes, seconds = [], []
    for scan, truth, prediction in cases:
        start = time.process_time()
        with noise_of(name):
            refined = refine(prediction, scan, model=refiner, steps=steps)
        seconds += [time.process_time() - start] * (len(prediction) == 16384)
        before, after = (chamfer_l1(as_batch(cloud), as_batch(truth)) for cloud in (prediction, refined))
        changes.append((after / before).item() - 1)
    return [name, f"{np.mean(changes):+.1%}", f"{1000 * np.median(seconds):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("pool", type=Path)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="finished runs here are not repeated"
    )
    parser.add_argument("--seconds", type=float, default=200, help="of training for each design")
    arguments = parser.parse_args()
    data = mixture_data(arguments.meshes, arguments.pool)
    cases, rows = [data.val[index] for index in range(len(data.val))], []

    for name, options in DESIGNS.items():
        torch.manual_seed(0)
        refiner = SUMIRefiner(variant="universal", **options)
        settings = {
            "batch_size": 2,
            "learning_rate": 4e-3,
            "decay_share": 0.7,
            "val_every": 10**9,
            "val_samples": 2,
        }
        with noise_of(name):
            run = arguments.output / name
            train(
                data,
                run,
                model=refiner,
                preset="refiner",
                resume=True,
                clock=time.process_time,
                max_seconds=arguments.seconds,
                **settings,
            )
        rows.append(row(f"new, {name}", refiner, cases))

    bundled = SUMIRefiner.from_pretrained()
    rows += [row(f"bundled, steps={steps}", bundled, cases, steps) for steps in (1, 2, 4, 10)]
    rows.append(row("bundled, no noise", bundled, cases))
    bundled.scheduler = DDIMScheduler.from_config(bundled.scheduler.config)
    rows.append(row("bundled, DDIM", bundled, cases))
    print(tabulate(rows, ["", "CD-L1", "ms for 16,384 points"], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
