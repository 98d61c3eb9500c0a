"""SUMI between a host's coarse and fine stages, or in place of the fine one, as the paper has it.

    stage="fine"     coarse stage -> SUMI -> light upsampler
    stage="coarse"   coarse stage -> SUMI -> the host's fine stage

SUMI trains on the noised ground truth, so in training all that follows the coarse stage runs in `get_loss`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from sumi_refiner.diffusion import Generators, fixed_noise
from sumi_refiner.geometry.frame import spread_frame
from sumi_refiner.geometry.surface import as_coordinates
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.variants.upsampling import Upsampling

from .host import HostAdapter, HostClouds
from .patched import PatchedHost, anchor
from .results import with_cloud

# How far apart the light upsampler's points start, as a share of the coarse cloud's radius.
CHILD_SPREAD = 1 / 40
# What a coarse stage hands on: batch-first tensors, which DataParallel can gather and DDP can trace.
Handed = tuple[Tensor, ...]


class StagedAdapter(HostAdapter, ABC):
    """The adapter of a host whose two stages can be run apart, and whose result ends with the dense cloud."""

    # The submodules that only its fine stage uses.
    fine_stage: Sequence[str]

    def write(self, result: Any, refined: Tensor) -> Any:
        return with_cloud(result, (-1,), refined)

    @abstractmethod
    def run_coarse(self, host: Any, scan: Tensor) -> Handed: ...

    @abstractmethod
    def read_coarse(self, host: Any, handed: Handed) -> HostClouds:
        """The coarse cloud, as both `dense` and `coarse`, and the features."""

    @abstractmethod
    def run_fine(self, host: Any, scan: Tensor, handed: Handed, coarse: Tensor) -> Any:
        """The host's result, when its own fine stage starts from this (B, N, 3) `coarse` cloud."""

    @abstractmethod
    def assemble(self, host: Any, scan: Tensor, coarse: Tensor, fine: Tensor, dense: Tensor) -> Any:
        """The host's result, from levels that its own fine stage did not make."""


class StagedHost(PatchedHost):
    _sumi_adapter: StagedAdapter

    def _sumi_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]) -> Any:
        adapter = self._sumi_adapter
        scan = adapter.scan(*args, **kwargs)
        handed = adapter.run_coarse(self, scan)
        if not self.training:
            return self._sumi_finish(handed, scan, **options)[0]
        coarse = adapter.read_coarse(self, handed).dense
        return coarse, (*handed, scan, anchor(self, scan)), coarse

    def _sumi_get_loss(self, ret: Any, gt: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The host's losses. In training, the level that its result has no place for joins the first."""
        if not isinstance(ret[-2], tuple):
            return self._sumi_adapter.loss(self, ret, gt, *args, **kwargs)
        *handed, scan, _anchor = ret[-2]
        result, levels = self._sumi_finish(tuple(handed), scan, target=gt)
        first, *others = self._sumi_adapter.loss(self, result, gt, *args, **kwargs)
        left_out = [level for level in levels if all(level is not cloud for cloud in result)]
        return first + sum(chamfer_l1(level, gt).mean() for level in left_out), *others

    def refiner_loss(self, partial: Tensor, target: Tensor, generator: Generators | None = None) -> Tensor:
        """The last two terms of Eq. 6. The coarse stage takes no gradient."""
        with torch.no_grad():
            handed = self._sumi_adapter.run_coarse(self, partial)
        result, (_, fine) = self._sumi_finish(handed, partial, target=target, generator=generator)
        return (chamfer_l1(fine, target) + chamfer_l1(result[-1], target)).mean()

    @abstractmethod
    def _sumi_finish(self, handed: Handed, scan: Tensor, **options: Any) -> tuple[Any, tuple[Tensor, Tensor]]:
        """The host's result, and the clouds before and after SUMI: P_c and x_f."""


class CoarseStageHost(StagedHost):
    """SUMI moves the coarse points, and the host's fine stage goes on from them."""

    _sumi_stage = "coarse"

    def _sumi_finish(self, handed: Handed, scan: Tensor, **options: Any) -> tuple[Any, tuple[Tensor, Tensor]]:
        clouds = self._sumi_adapter.read_coarse(self, handed)
        moved: Any = self._sumi_refine(clouds, scan, **options)
        result = self._sumi_adapter.run_fine(self, scan, handed, moved)
        return result, (clouds.dense, result[0])


class FineStageHost(StagedHost):
    """SUMI and its light upsampler take the place of the host's fine stage, which is put aside."""

    _sumi_stage = "fine"

    # Every submodule's name in the host's order, with those that are put aside. A dict hides them from torch.
    _sumi_aside: dict[str, nn.Module | None]

    def _sumi_finish(self, handed: Handed, scan: Tensor, **options: Any) -> tuple[Any, tuple[Tensor, Tensor]]:
        clouds = self._sumi_adapter.read_coarse(self, handed)
        coarse, start = clouds.dense, self._children_of(clouds.dense)
        dense, state = self._sumi_refine(clouds._replace(dense=start), scan, details=True, **options)
        fine = cast(Upsampling, self.fine.denoiser).diffused_points(state)
        return self._sumi_adapter.assemble(self, scan, coarse, fine, dense), (coarse, fine)

    def _children_of(self, coarse: Tensor) -> Tensor:
        """(B, N * up_factor, 3). A group's points start apart, so that each gets a gradient of its own."""
        coarse = as_coordinates(coarse)
        pattern = fixed_noise(1, coarse.new_empty(1, self.fine.group_size, 3))[0]
        offsets = (pattern - pattern.mean(dim=1, keepdim=True)) * spread_frame(coarse, 1 / CHILD_SPREAD).scale
        groups = coarse.repeat_interleave(self.fine.up_factor // self.fine.group_size, dim=1)
        return (groups[:, :, None] + offsets[:, None]).flatten(1, 2)

    def _take_place(self) -> None:
        replaced = self._sumi_adapter.fine_stage
        names = [name for name in self._modules if name != "fine"]
        self._sumi_aside = {name: self._modules.pop(name) if name in replaced else None for name in names}

    def _give_place_back(self) -> None:
        weight = next(self.parameters())
        for name, module in vars(self).pop("_sumi_aside").items():
            self._modules[name] = (
                self._modules.pop(name) if module is None else module.to(weight).train(self.training)
            )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """A stock checkpoint's fine stage goes to the modules that `unpatch` brings back."""
        for name, module in self._sumi_aside.items():
            start = f"{prefix}{name}."
            keys = [key for key in state_dict if key.startswith(start)]
            if module is not None and keys:
                module.load_state_dict({key.removeprefix(start): state_dict.pop(key) for key in keys})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
