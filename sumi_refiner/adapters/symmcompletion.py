"""SymmCompletion, of github.com/HKUST-SAIL/SymmCompletion. F_k and F_s are the paper's own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .guarded_loss import guard_loss, restore_loss
from .host import HostClouds, HostSizes
from .staged import Handed, StagedAdapter
from .views import replaying_view


class SymmCompletionAdapter(StagedAdapter):
    """It returns [coarse, fine, dense]; with `include_input`, dense ends with the untouched input."""

    known_by = ("lstnet", "local_encoder", "sgformer_1", "up_factors", "loss_func")
    taps = ("lstnet", "local_encoder")
    fine_stage = ("sgformer_1", "sgformer_2")

    def sizes(self, host: Any) -> HostSizes:
        symmetry_dim = _input_width(host.sgformer_1.expand_dim_3)
        return HostSizes(
            coarse_points=2 * host.lstnet.sa_module_1.npoint,  # the keypoints and their images
            up_factor=math.prod(host.up_factors),
            keypoint_dim=_input_width(host.sgformer_1.expand_dim_2),
            symmetry_dim=symmetry_dim,
            coarse_dim=symmetry_dim,
        )

    def read(self, result: Any, tapped: dict[str, Any]) -> HostClouds:
        clouds = _clouds(result[0], tapped["lstnet"][2], tapped["local_encoder"])
        return clouds._replace(dense=result[-1])

    def run_coarse(self, host: Any, scan: Tensor) -> Handed:
        coarse, mapped, keypoint_features = host.lstnet(scan.mT.contiguous())
        return coarse.mT.contiguous(), keypoint_features, host.local_encoder(mapped)

    def read_coarse(self, host: Any, handed: Handed) -> HostClouds:
        return _clouds(*handed)

    def run_fine(self, host: Any, scan: Tensor, handed: Handed, coarse: Tensor) -> Any:
        outputs = {"lstnet": (coarse.mT.contiguous(), None, handed[1]), "local_encoder": handed[2]}
        return self.run(replaying_view(host, outputs), scan)

    def assemble(self, host: Any, scan: Tensor, coarse: Tensor, fine: Tensor, dense: Tensor) -> Any:
        return [coarse, fine, torch.cat([dense, scan], dim=1) if host.include_input else dense]

    def attach(self, host: nn.Module) -> None:
        guard_loss(host)
        # It keeps its last result, graph and all, which makes it impossible to copy.
        vars(host).pop("pred_dense_point", None)

    def detach(self, host: nn.Module) -> None:
        restore_loss(host)


def _clouds(coarse: Tensor, keypoint_features: Tensor, symmetry_features: Tensor) -> HostClouds:
    """`coarse` (B, N, 3) is the mapped points, then the keypoints. The features are (B, C, N / 2)."""
    by_point = torch.cat([symmetry_features.mT, keypoint_features.mT], dim=1)
    return HostClouds(coarse, coarse, keypoint_features.mT, symmetry_features.mT, by_point)


def _input_width(layers: nn.Module) -> int:
    return next(layers.parameters()).shape[1]
