"""Small runs, and as a script the programs that the tests start in other processes."""

import itertools
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from sumi_refiner import SUMICompletion
from sumi_refiner.data.own import SHAPES
from sumi_refiner.data.splits import Data, Label, Split
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.training import evaluate, train
from sumi_refiner.training.settings import PRESETS
from tests.networks import UPSAMPLING, disturbed

QUICK = {"preset": "tiny", "batch_size": 2, "scan_points": 128, "val_samples": 2}
KILLED = QUICK | {
    "max_steps": 6,
    "val_every": 4,
    "save_seconds": 0,
    "optimizer": "muon",
    "average_decay": 0.9,
}


def small_model(**arguments):
    torch.manual_seed(0)
    return disturbed(SUMICompletion(**PRESETS["tiny"].model_args | {"num_train_timesteps": 4} | arguments))


def saved_tensors(run):
    files = ("model.safetensors", "last/model.safetensors", "checkpoint.safetensors")
    return {file: load_file(run / file) for file in files}


def first_gradients(data, run, variant):
    model = small_model(variant=variant)
    train(data, run, model=model, **QUICK | {"batch_size": 4, "max_steps": 1, "clip_norm": 0})
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


class Nudge(torch.nn.Module):
    """The least that has a refiner's calls. Its second layer takes part only for clouds of 40 points."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.seldom = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)

    def forward(self, prediction, *, partial, generator=None, details=False):
        points = prediction + self.always(partial.mean(1, keepdim=True))
        points = points + self.seldom(prediction) if prediction.shape[1] == 40 else points
        return SimpleNamespace(points=points) if details else points

    def loss(self, refinement, target):
        return chamfer_l1(refinement.points, target).mean()

    def save_pretrained(self, folder):
        folder.mkdir(exist_ok=True)
        save_file(self.state_dict(), folder / "model.safetensors")


class Ragged(Split):
    """Six samples with predictions, in three sets of point counts."""

    def __init__(self, name):
        super().__init__(SHAPES, name, [Label(f"{name}{row}", "any", f"{name}{row}") for row in range(6)])

    def _load(self, index, rng):
        counts = [(10, 30, 20), (10, 30, 20), (10, 30, 20), (10, 30, 20), (12, 50, 20), (10, 30, 40)][index]
        return tuple(np.random.default_rng([index, count]).random((count, 3), np.float32) for count in counts)


def ragged_data():
    return Data(Path("ragged"), SHAPES, {name: lambda name=name: Ragged(name) for name in ("train", "val")})


def ragged_gradients(run):
    model = Nudge()
    train(ragged_data(), run, model=model, batch_size=6, max_steps=2, learning_rate=0, clip_norm=0)
    return {name: weight.grad for name, weight in model.named_parameters()}


def table(data):
    return str(evaluate(small_model(), data, views=1, scan_points=128, target_points=512))


def die_while_saving(data, run):
    """Be killed with the checkpoint of step 5 written but not yet renamed."""
    calls = itertools.count(1)
    os.fsync = lambda _: next(calls) == 6 and os.kill(os.getpid(), signal.SIGKILL)
    train(data, run, **KILLED)


def one_of_two(data, folder):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    for variant in UPSAMPLING:
        save_file(first_gradients(data, folder / variant, variant), folder / f"{variant}{rank}")
    save_file(ragged_gradients(folder / "ragged"), folder / f"ragged{rank}")
    (folder / f"table{rank}").write_text(table(data))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
