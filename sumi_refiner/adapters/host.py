"""What every patched host has in common. A subclass says where one host keeps its tensors."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from sumi_refiner.geometry.surface import fill_padding
from sumi_refiner.refiner import SUMIRefiner

logger = logging.getLogger(__name__)


class Sizes(NamedTuple):
    coarse_points: int
    up_factor: int
    keypoint_dim: int
    symmetry_dim: int


class HostOutput(NamedTuple):
    """A host's own result, coarse cloud first and dense cloud last, with F_k and F_s channels-last."""

    clouds: Sequence[Tensor]
    keypoint_features: Tensor
    symmetry_features: Tensor
    # A row for each coarse point, as wide as F_s.
    coarse_features: Tensor


class PatchedHost(nn.Module):
    """Mixed in before a host's class: runs the host unchanged, then refines its dense cloud with `fine`."""

    # The attributes by which the host is recognised, and the class that this one was mixed into.
    host_attributes: ClassVar[tuple[str, ...]]
    host_class: ClassVar[Any]

    fine: SUMIRefiner
    # Names of the parameters that freezing switched off, or None while the host trains.
    _frozen_names: list[str] | None

    @staticmethod
    def read_sizes(host: Any) -> Sizes:
        raise NotImplementedError

    def run_host(self, partial: Tensor) -> HostOutput:
        raise NotImplementedError

    def host_loss(self, clouds: Sequence[Tensor], gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.host_class.get_loss(self, clouds, gt, *args, **kwargs)

    def forward(self, partial: Tensor, **sampling: Any) -> Sequence[Any]:
        """The host's result for (B, N, 3), its last cloud refined.

        `sampling` (`num_inference_steps`, `generator`) goes to the refiner. While `variant="paper"` trains,
        the last cloud is still the host's, and a tuple before it carries what `get_loss` needs to refine it.
        """
        clouds, *features = self.run_host(partial)
        conditions = (*features, fill_padding(partial))
        if self.training and self.fine.variant == "paper":
            deferred = (*conditions, self._refiner_anchor(partial))
            return _like(clouds, [*clouds[:-1], deferred, clouds[-1]])
        return self._refine(clouds, *conditions, **sampling)

    def get_loss(self, ret: Sequence[Any], gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The host's own loss, with the refined cloud in the dense cloud's place."""
        if not isinstance(ret[-2], Tensor):
            *conditions, _anchor = ret[-2]
            ret = self._refine(_like(ret, [*ret[:-2], ret[-1]]), *conditions, target=gt)
        return self.host_loss(ret, gt, *args, **kwargs)

    def _refine(self, clouds: Sequence[Tensor], *conditions: Tensor, **options: Any) -> Sequence[Tensor]:
        keypoint_features, symmetry_features, coarse_features, partial = conditions
        coarse, dense = clouds[0], clouds[-1]
        predicted = coarse.shape[1] * self.fine.up_factor  # any further rows are appended input
        refined = self.fine(
            coarse,
            keypoint_features,
            symmetry_features,
            coarse_features=coarse_features,
            partial=partial,
            initial=dense[:, :predicted],
            **options,
        )
        return _like(clouds, [*clouds[:-1], torch.cat([refined, dense[:, predicted:]], 1)])

    def _refiner_anchor(self, partial: Tensor) -> Tensor:
        """A (1,) zero that depends on every refiner weight.

        DDP takes a weight that `forward`'s result does not depend on for unused, and then fails when
        `get_loss` gives it a gradient.
        """
        first_values = [weight.flatten()[:1] for weight in self.fine.parameters()]
        return torch.cat([partial.new_zeros(1), *first_values]).sum(0, keepdim=True) * 0

    @property
    def freeze_host(self) -> bool:
        """Whether only the refiner trains: the host takes no gradient and stays in eval mode. Can be set."""
        return self._frozen_names is not None

    @freeze_host.setter
    def freeze_host(self, freeze: bool) -> None:
        weights = self._host_parameters()
        for name in self._frozen_names or []:
            weights[name].requires_grad_(True)
        self._frozen_names = [name for name in weights if weights[name].requires_grad] if freeze else None
        for name in self._frozen_names or []:
            weights[name].requires_grad_(False)
            weights[name].grad = None  # an optimiser would go on applying a gradient left from before
        self.train(self.training)

    def train(self, mode: bool = True) -> "PatchedHost":
        super().train(mode)
        if self.freeze_host:
            for child in self.children():
                child.train(mode and child is self.fine)
        return self

    def _host_parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if not name.startswith("fine.")}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Complete a stock checkpoint with a new refiner's weights, so that it passes a strict loader."""
        has_refiner = any(name.startswith(f"{prefix}fine.") for name in state_dict)
        if not has_refiner and all(prefix + name in state_dict for name in self._host_parameters()):
            fresh = SUMIRefiner(**self.fine.config).to(next(self.fine.parameters()))
            state_dict.update(fresh.state_dict(prefix=f"{prefix}fine."))
            logger.warning(
                "The checkpoint has no refiner weights, so SUMI starts as the identity: "
                "until it is trained, every score is that of the stock %s.",
                self.host_class.__name__,
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _like(clouds: Sequence[Any], items: list[Any]) -> Sequence[Any]:
    """`items` in the kind of sequence that the host returns."""
    return items if isinstance(clouds, list) else tuple(items)
