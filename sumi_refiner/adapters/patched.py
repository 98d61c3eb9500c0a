"""What `patch` mixes in before a host's class."""

import logging
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sumi_refiner._pretrained import current_name
from sumi_refiner.diffusion import Generators
from sumi_refiner.geometry.surface import fill_padding
from sumi_refiner.refiner import Refinement, SUMIRefiner

from .host import HostAdapter, HostClouds
from .results import like
from .views import hooked_view, tapped_view

logger = logging.getLogger(__name__)


class PatchedHost(nn.Module):
    """Runs the host unchanged, then refines its dense cloud with `fine`.

    It shares one namespace with the host, so a name that a host might use too begins with `_sumi`.
    """

    host_class: ClassVar[Any]
    _sumi_stage: ClassVar[str] = "dense"

    fine: SUMIRefiner
    _sumi_adapter: HostAdapter
    # Names of the parameters that freezing switched off, or None while the host trains.
    _frozen_names: list[str] | None

    def forward(
        self,
        *args: Any,
        num_inference_steps: int | None = None,
        generator: Generators | None = None,
        callback: Callable[[Tensor], None] | None = None,
        **kwargs: Any,
    ) -> Any:
        """The host's result, with its dense cloud refined. The three named options go to the refiner.

        While a refiner that needs the ground truth trains, the last cloud is still the host's, and a tuple
        before it carries what `get_loss` needs to refine it.
        """
        options = {"num_inference_steps": num_inference_steps, "generator": generator, "callback": callback}
        return self._sumi_forward(args, kwargs, options)

    def _sumi_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
        if self._sumi_adapter.dense_from is not None:
            return self._sumi_run(args, kwargs, lambda *found: self._with_refined(*found, **options))
        result, clouds, partial = self.run_host(*args, **kwargs)
        if self.training and self.fine.denoiser.TRAINS_ON_TARGET and hasattr(self, "get_loss"):
            deferred = (*clouds[1:], partial, anchor(self.fine, partial))
            return like(result, [*result[:-1], deferred, result[-1]])
        return self._with_refined(result, clouds, partial, **options)

    def run_host(self, *args: Any, **kwargs: Any) -> tuple[Any, HostClouds, Tensor]:
        """The host's own result, the clouds in it, and the scan."""
        found: list[Any] = []

        def note(output: Any, clouds: HostClouds, partial: Tensor) -> Any:
            found.extend([clouds, partial])
            return output

        return self._sumi_run(args, kwargs, note), found[0], found[1]

    def _sumi_run(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], change: Callable[[Any, HostClouds, Tensor], Any]
    ) -> Any:
        """Run the host, and put the output that holds its dense cloud through `change`."""
        partial = self._sumi_adapter.scan(*args, **kwargs).clone()  # The host may change its input in place.
        adapter = self._sumi_adapter._given(partial)
        tapped: dict[str, Any] = {}

        def changed(output: Any) -> Any:
            return change(output, adapter.read(output, tapped), partial)

        host = tapped_view(self, adapter.taps, tapped) if adapter.taps else self
        if adapter.dense_from is None:
            return changed(adapter.run(host, *args, **kwargs))
        return adapter.run(hooked_view(host, {adapter.dense_from: changed}), *args, **kwargs)

    def refiner_loss(self, partial: Tensor, target: Tensor, generator: Generators | None = None) -> Tensor:
        """The refiner's own loss, which reaches all of its weights. The host takes no gradient."""
        with torch.no_grad():
            _, clouds, scan = self.run_host(partial)
        return self.fine.loss(
            self._sumi_refine(clouds, scan, target=target, generator=generator, details=True), target
        )

    def _sumi_get_loss(self, ret: Any, gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The host's own `get_loss`, with the refined cloud in the dense cloud's place."""
        if self.fine.denoiser.TRAINS_ON_TARGET and isinstance(ret[-2], tuple):
            *others, partial, _anchor = ret[-2]
            clouds = HostClouds(ret[-1], *others)
            ret = self._with_refined(like(ret, [*ret[:-2], ret[-1]]), clouds, partial, target=gt)
        return self._sumi_adapter.loss(self, ret, gt, *args, **kwargs)

    def _with_refined(self, result: Any, clouds: HostClouds, partial: Tensor, **options: Any) -> Any:
        refined: Any = self._sumi_refine(clouds, partial, **options)
        appended = clouds.dense[:, refined.shape[1] :]
        return self._sumi_adapter._given(partial).write(result, torch.cat([refined, appended], dim=1))

    def _sumi_refine(self, clouds: HostClouds, partial: Tensor, **options: Any) -> Refinement:
        fine, (dense, coarse, *features) = self.fine, clouds
        widths = fine.sizes.keypoint_dim, fine.sizes.symmetry_dim, fine.sizes.coarse_dim
        keypoint, symmetry, by_coarse = (
            rows if width else None for rows, width in zip(features, widths, strict=True)
        )
        if coarse is not None and fine.denoiser.UPSAMPLES:
            dense = dense[:, : coarse.shape[1] * fine.up_factor]  # Any further rows are appended input.
        return fine(
            dense if coarse is None else coarse,
            keypoint,
            symmetry,
            coarse_features=by_coarse,
            partial=fill_padding(partial),
            initial=dense,
            **options,
        )

    def _take_place(self) -> None:
        """Make way for the refiner in the host."""

    def _give_place_back(self) -> None:
        """Undo `_take_place`."""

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
        """Let a stock checkpoint pass a strict loader, and name the cause where a refiner's does not fit."""
        start = f"{prefix}fine."
        stored = {current_name(name.removeprefix(start)) for name in state_dict if name.startswith(start)}
        if not stored and all(prefix + name in state_dict for name in self._host_parameters()):
            state_dict.update(self._refiner_for_new_host().state_dict(prefix=start))
        elif len(stored - self.fine.state_dict().keys()) > len(stored) / 2:
            raise RuntimeError(
                f"The checkpoint's refiner is not of this model's variant, {self.fine.variant!r}. Patch with "
                'the options that it was trained with: patch(model, variant="local") if it named no variant '
                'and comes from sumi-refiner 0.1, or else variant="paper" or variant="universal".'
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _refiner_for_new_host(self) -> SUMIRefiner:
        if self.fine.denoiser.COMES_TRAINED:
            return self.fine
        logger.warning(
            "The checkpoint has no refiner weights, so SUMI starts as the identity: "
            "until it is trained, every score is that of the stock %s%s.",
            self.host_class.__name__,
            "'s coarse stage" if self._sumi_stage == "fine" else "",
        )
        return SUMIRefiner(**self.fine.config).to(next(self.fine.parameters()))


def anchor(module: nn.Module, like: Tensor) -> Tensor:
    """A (1,) zero that depends on every weight of `module`.

    DDP takes a weight that `forward`'s result does not depend on for unused, and then fails when `get_loss`
    gives it a gradient.
    """
    first_values = [weight.flatten()[:1] for weight in module.parameters()]
    return torch.cat([like.new_zeros(1), *first_values]).sum(0, keepdim=True) * 0
