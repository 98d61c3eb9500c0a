"""SymmCompletion, of github.com/HKUST-SAIL/SymmCompletion. F_k and F_s are the paper's own."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .host import HostOutput, PatchedHost, Sizes
from .views import Tap, view_of


class SymmCompletionAdapter(PatchedHost):
    """Returns [coarse, fine, dense]; with `include_input`, dense ends with the untouched input."""

    host_attributes = ("lstnet", "local_encoder", "sgformer_1", "up_factors")

    lstnet: nn.Module
    local_encoder: nn.Module

    @staticmethod
    def read_sizes(host: Any) -> Sizes:
        return Sizes(
            coarse_points=2 * host.lstnet.sa_module_1.npoint,  # the keypoints and their images
            up_factor=math.prod(host.up_factors),
            keypoint_dim=_input_width(host.sgformer_1.expand_dim_2),
            symmetry_dim=_input_width(host.sgformer_1.expand_dim_3),
        )

    def run_host(self, partial: Tensor) -> HostOutput:
        lstnet, encoder = Tap(self.lstnet), Tap(self.local_encoder)
        clouds = self.host_class.forward(view_of(self, lstnet=lstnet, local_encoder=encoder), partial)
        keypoint_features, symmetry_features = lstnet.output[2].mT, encoder.output.mT
        # The coarse cloud is the mapped points, then the keypoints.
        coarse_features = torch.cat([symmetry_features, keypoint_features], dim=1)
        return HostOutput(clouds, keypoint_features, symmetry_features, coarse_features)


def _input_width(layers: nn.Module) -> int:
    return next(layers.parameters()).shape[1]
