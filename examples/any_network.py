"""Improve a network that knows nothing of SUMI, with no training: python examples/any_network.py [STEPS]

STEPS first train the network, which stands in for yours. A fifth as many then fine-tune the refiner.
"""

import sys

import practice
import torch
from torch import Tensor, nn

from sumi_refiner.adapters import patch
from sumi_refiner.training import train


class PointNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 128))
        self.decoder = nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2048 * 3))

    def forward(self, partial: Tensor) -> Tensor:
        return self.decoder(self.encoder(partial).amax(1)).unflatten(1, (2048, 3))


torch.manual_seed(0)
steps = int(sys.argv[1]) if sys.argv[1:] else 300
model, data = PointNet(), practice.load_data(scan_points=1024, target_points=2048)
train(data, practice.temporary_folder(), model=model, preset="tiny", max_steps=steps, val_every=steps)
print(f"the network: CD-L1 {practice.score(model, data):.3f}")

model = patch(model, freeze_host=True)
print(f"patched, with no training: CD-L1 {practice.score(model, data):.3f}")

practice.fine_tune(model, data, steps=max(1, steps // 5), batch=4)
