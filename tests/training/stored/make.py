"""Writes the runs beside it. Run it with commit 1ac2ab5 on the path: python make.py FOLDER

Each archive has a run stopped at step 2, and what that commit computed from it. Weights that repeat every
four rows and columns go on doing so in training, which lets the archives be small. Scans are not
augmented, since the ways to do so grow.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from sumi_refiner import SUMICompletion
from sumi_refiner.training import train
from tests.data.own_files import write_boxes
from tests.networks import box_corner, disturbed

OPTIMIZERS = {"local": {"optimizer": "muon", "average_decay": 0.9}, "paper": {}}
SIZES = {"width": 8, "refiner_width": 4, "depth": 1, "num_train_timesteps": 4, "frame": "scan"}
SETTINGS = {"batch_size": 2, "scan_points": 128, "val_samples": 2, "decay_share": 0, "learning_rate": 5e-4}

for variant, settings in OPTIMIZERS.items():
    folder = Path(tempfile.mkdtemp())
    data, run = write_boxes(folder / "boxes", 5), folder / "stored" / "run"
    torch.manual_seed(0)
    model = disturbed(SUMICompletion(16, 32, 64, variant=variant, **SIZES))
    for weight in model.parameters():
        for axis, size in enumerate(weight.shape):
            if size >= 32:
                weight.data = weight.data.index_select(axis, torch.arange(size) % 4) / 2
    train(data, run, model=model, preset="tiny", max_steps=2, augment=False, **SETTINGS, **settings)
    shutil.rmtree(run / "logs")
    (run / "run.json").write_text((run / "run.json").read_text().replace(str(folder), ""))

    resumed = shutil.copytree(run, folder / "resumed")
    with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.float):  # Or rounding would hide a fault.
        progress = train(data, resumed, resume=True, max_steps=4)
    expected = load_file(resumed / "last" / "model.safetensors")
    expected["output"] = SUMICompletion.from_pretrained(run)(box_corner()).dense.detach()
    save_file(expected, run.parent / "expected.safetensors")
    (run.parent / "history.json").write_text(json.dumps(progress.history))
    shutil.make_archive(str(Path(sys.argv[1]) / variant), "xztar", run.parent, owner="root", group="root")
    shutil.rmtree(folder)
