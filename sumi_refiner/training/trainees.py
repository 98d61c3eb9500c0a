"""What the trainer must know of each kind of model: its loss, its files, and which weights are a host's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sumi_refiner.adapters.patching import Wrapper
from sumi_refiner.adapters.results import clouds_in
from sumi_refiner.adapters.staged import FineStageHost
from sumi_refiner.data.batches import Batch
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.model import SUMICompletion
from sumi_refiner.refiner import SUMIRefiner
from sumi_refiner.training.run import HOST_FILE, MODEL_FILE, write_tensors


class Trainee(nn.Module):
    """Any module that maps scans to clouds. `forward` returns the loss, so DDP sees every weight in it."""

    # Whether training starts from a result that is worth keeping until it is beaten.
    starts_useful = False

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model

    def forward(self, batch: Batch, generators: list[torch.Generator]) -> Tensor:
        return self._loss(self.model(batch.partial), batch.target)

    def save(self, folder: Path) -> None:
        write_tensors(folder / MODEL_FILE, self.model.state_dict())

    def trains_in(self, folder: Path) -> None:
        """From now on, the record in `folder` says what the model and its parts have learned from."""
        for module in self.model.modules():
            if module is self.model or hasattr(module, "source_folder"):
                module.source_folder = folder

    def is_host_weight(self, name: str) -> bool:
        return False

    def _loss(self, output: Any, target: Tensor) -> Tensor:
        if hasattr(self.model, "get_loss"):
            return _total(self.model.get_loss(output, target))
        clouds = [cloud for _, cloud in clouds_in(output) if cloud.requires_grad]
        if not clouds:
            raise ValueError(
                f"{type(self.model).__name__} has no get_loss, and returns no (B, N, 3) cloud that depends "
                "on a weight that trains"
            )
        return torch.stack([chamfer_l1(cloud, target) for cloud in clouds]).sum(dim=0).mean()


class Network(Trainee):
    """A network with the `forward`, `loss` and `save_pretrained` of `SUMICompletion`."""

    def forward(self, batch: Batch, generators: list[torch.Generator]) -> Tensor:
        details = {"details": True} if isinstance(self.model, SUMICompletion) else {}
        clouds = self.model(batch.partial, target=batch.target, generator=generators, **details)
        return self.model.loss(clouds, batch.target)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)


class Refiner(Network):
    """A refiner alone, on samples that carry a prediction."""

    starts_useful = True

    def forward(self, batch: Batch, generators: list[torch.Generator]) -> Tensor:
        refinement = self.model(batch.prediction, partial=batch.partial, generator=generators, details=True)
        return self.model.loss(refinement, batch.target)


class Patched(Trainee):
    """A patched host. Its folder is a saved refiner, with the host's weights beside it if they train."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.starts_useful = not isinstance(model, FineStageHost)

    def forward(self, batch: Batch, generators: list[torch.Generator]) -> Tensor:
        if self.model.freeze_host:
            return self.model.refiner_loss(batch.partial, batch.target, generators)
        return self._loss(self.model(batch.partial, generator=generators), batch.target)

    def save(self, folder: Path) -> None:
        self.model.fine.save_pretrained(folder)
        if self.model.freeze_host:
            return
        if isinstance(self.model, Wrapper):
            weights = self.model.host.state_dict()
        else:
            weights = {
                name: value for name, value in self.model.state_dict().items() if self.is_host_weight(name)
            }
        write_tensors(folder / HOST_FILE, weights)

    def is_host_weight(self, name: str) -> bool:
        return not name.startswith("fine.")


def is_patched(model: object) -> bool:
    return hasattr(model, "fine") and hasattr(model, "freeze_host")


def trainee_for(model: nn.Module, has_predictions: bool) -> Trainee:
    """Recognise the kind of `model`, and check that the data suits it."""
    if has_predictions:
        if hasattr(model, "fine") or not hasattr(model, "loss"):
            raise ValueError(f"samples with predictions train a refiner alone, not a {type(model).__name__}")
        return Refiner(model)
    if isinstance(model, SUMIRefiner):
        raise ValueError("a refiner alone learns from another network's clouds: pass predictions=FOLDER")
    if is_patched(model):
        return Patched(model)
    return Network(model) if hasattr(model, "loss") and hasattr(model, "save_pretrained") else Trainee(model)


def _total(losses: Any) -> Tensor:
    """What the hosts' own runners back-propagate."""
    if isinstance(losses, Tensor):
        return losses.mean()
    if isinstance(losses, Mapping) or len(losses) not in (2, 3, 5):
        raise ValueError(
            "get_loss must return the loss, two losses to add as in PoinTr, or three or five that start "
            "with their total as in ODGNet and SymmCompletion; "
            f"got a {type(losses).__name__} of {len(losses)}"
        )
    return losses[0] + losses[1] if len(losses) == 2 else losses[0]
