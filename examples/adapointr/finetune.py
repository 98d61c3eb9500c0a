"""Score AdaPoinTr as it is, patched with no training, and with the refiner fine-tuned."""

import sys
from pathlib import Path

import torch
import yaml
from easydict import EasyDict

from sumi_refiner.adapters import install_extensions, patch

sys.path.insert(0, str(Path(__file__).parents[1]))
import practice

arguments = practice.host_arguments(__doc__, config="cfgs/PCN_models/AdaPoinTr.yaml")
data = practice.load_data(arguments.data)
torch.manual_seed(0)

# The stock model, with our operators in place of its CUDA extensions.
install_extensions()
sys.path.insert(0, str(arguments.checkout))
from models.AdaPoinTr import AdaPoinTr  # noqa: E402

config = yaml.safe_load((arguments.checkout / arguments.config).read_text())
model = AdaPoinTr(EasyDict(config["model"])).to(practice.DEVICE)
if arguments.checkpoint:
    model.load_state_dict(practice.stock_weights(arguments.checkpoint))
else:
    print("No --checkpoint: the host has random weights, so the scores show little.")
print(f"stock AdaPoinTr: CD-L1 {practice.score(model, data):.3f}")

model = patch(model, freeze_host=True)
print(f"patched, with no training: CD-L1 {practice.score(model, data):.3f}")
if arguments.steps:
    practice.fine_tune(model, data, arguments.steps, arguments.batch, arguments.output)
