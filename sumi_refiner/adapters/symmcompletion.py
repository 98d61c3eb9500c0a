"""SymmCompletion, of github.com/HKUST-SAIL/SymmCompletion. F_k and F_s are the paper's own."""

import math
from typing import Any

import torch
from torch import nn

from .guarded_loss import guard_loss, restore_loss
from .host import HostAdapter, HostClouds, HostSizes


class SymmCompletionAdapter(HostAdapter):
    """It returns [coarse, fine, dense]; with `include_input`, dense ends with the untouched input."""

    known_by = ("lstnet", "local_encoder", "sgformer_1", "up_factors", "loss_func")
    taps = ("lstnet", "local_encoder")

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
        keypoint_features, symmetry_features = tapped["lstnet"][2].mT, tapped["local_encoder"].mT
        # The coarse cloud is the mapped points, then the keypoints.
        coarse_features = torch.cat([symmetry_features, keypoint_features], dim=1)
        return HostClouds(result[-1], result[0], keypoint_features, symmetry_features, coarse_features)

    def attach(self, host: nn.Module) -> None:
        guard_loss(host)
        # It keeps its last result, graph and all, which makes it impossible to copy.
        vars(host).pop("pred_dense_point", None)

    def detach(self, host: nn.Module) -> None:
        restore_loss(host)


def _input_width(layers: nn.Module) -> int:
    return next(layers.parameters()).shape[1]
