"""Small runs, and as a script the programs that the tests start in other processes."""

import itertools
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from sumi_refiner import SUMICompletion
from sumi_refiner.training import evaluate, train
from sumi_refiner.training.settings import PRESETS
from tests.networks import VARIANTS, disturbed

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


def table(data):
    return str(evaluate(small_model(), data, views=1, scan_points=128, target_points=512))


def die_while_saving(data, run):
    """Be killed with the fourth checkpoint written but not yet renamed."""
    calls = itertools.count(1)
    os.fsync = lambda _: next(calls) == 4 and os.kill(os.getpid(), signal.SIGKILL)
    train(data, run, **KILLED)


def one_of_two(data, folder):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
    for variant in VARIANTS:
        save_file(first_gradients(data, folder / variant, variant), folder / f"{variant}{rank}")
    (folder / f"table{rank}").write_text(table(data))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
