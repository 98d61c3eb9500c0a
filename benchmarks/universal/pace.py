"""Training samples a second of processor time: python -m benchmarks.universal.pace MESHES POOL

It takes steps of `train.py`'s recipe from the bundled refiner on one thread, and makes the samples there too.
Samples and noise are seeded, so two versions of the package can be compared in both time and loss.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.universal.train import mixture_data, vary_steps
from sumi_refiner import SUMIRefiner
from sumi_refiner.training import train
from sumi_refiner.training.learner import Learner

BATCH = 4
UNTIMED_STEPS = 10  # They compile kernels.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("meshes", type=Path)
    parser.add_argument("pool", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    refiner, ends, losses, step = SUMIRefiner.from_pretrained(), [], [], Learner.step
    refiner.register_forward_pre_hook(vary_steps, with_kwargs=True)

    def timed_step(*given: Any) -> Any:
        figures = step(*given)
        ends.append(time.process_time())
        losses.append(figures["loss"])
        return figures

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Learner, "step", timed_step):
        data, steps = mixture_data(arguments.meshes, arguments.pool, 2), UNTIMED_STEPS + arguments.steps
        train(
            data,
            folder,
            preset="refiner",
            model=refiner,
            max_steps=steps,
            batch_size=BATCH,
            workers=0,
            progress=False,
        )
    pace = BATCH * arguments.steps / (ends[-1] - ends[UNTIMED_STEPS - 1])
    print(f"{pace:.1f} samples a second, with a mean loss of {np.mean(losses):.4f}")


if __name__ == "__main__":
    main()
