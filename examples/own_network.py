"""Put SUMI in a small network of your own and train both: python examples/own_network.py [STEPS]"""

import sys

import practice
import torch
from torch import Tensor, nn

from sumi_refiner import SUMIRefiner


class Completion(nn.Module):
    """A PointNet guesses 128 coarse points, and SUMI makes 1,024 fine ones of them."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64))
        self.decoder = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128 * 3))
        self.fine = SUMIRefiner(keypoint_dim=64, up_factor=8)

    def forward(self, partial: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(partial)
        coarse = self.decoder(features.amax(1)).unflatten(1, (128, 3))
        return coarse, self.fine(coarse, features, partial=partial)


torch.manual_seed(0)
model = Completion().to(practice.DEVICE)
scans = practice.generated_scans(scan_points=256, target_points=1024)
print(f"untrained: CD-L1 {practice.score(model, scans):.3f}")
practice.train(model, scans, steps=int(sys.argv[1]) if sys.argv[1:] else 150, batch=4, levels=slice(None))
print(f"coarse: CD-L1 {practice.score(model, scans, level=0):.3f}")
print(f"with SUMI: CD-L1 {practice.score(model, scans):.3f}")
