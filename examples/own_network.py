"""Put SUMI in a small network of your own and train both: python examples/own_network.py [STEPS]"""

import sys

import practice
import torch
from torch import Tensor, nn

from sumi_refiner import SUMIRefiner
from sumi_refiner.training import evaluate, train


class Completion(nn.Module):
    """A PointNet guesses 128 coarse points, and SUMI makes 1,024 fine ones of them."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64))
        self.decoder = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128 * 3))
        self.fine = SUMIRefiner(keypoint_dim=64, up_factor=8, variant="local")

    def forward(self, partial: Tensor) -> tuple[Tensor, Tensor]:
        features = self.encoder(partial)
        coarse = self.decoder(features.amax(1)).unflatten(1, (128, 3))
        return coarse, self.fine(coarse, features, partial=partial)


torch.manual_seed(0)
model = Completion().to(practice.DEVICE)
data = practice.load_data(scan_points=256, target_points=1024)
print(f"untrained: CD-L1 {practice.score(model, data):.3f}")

# With no get_loss, the loss is the sum of both clouds' CD-L1.
steps = int(sys.argv[1]) if sys.argv[1:] else 150
train(
    data,
    practice.temporary_folder(),
    model=model,
    preset="tiny",
    max_steps=steps,
    val_every=50,
    progress=True,
)
coarse = evaluate(lambda partial: model(partial.to(practice.DEVICE))[0].cpu(), data.val)
print(f"coarse: CD-L1 {coarse.overall['cd_l1']:.3f}")
print(f"with SUMI: CD-L1 {practice.score(model, data):.3f}")
