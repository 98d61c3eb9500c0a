"""The light upsampler from fine points to dense ones."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner.nn.attention import Linear, zero_linear


class Prediction(NamedTuple):
    """x0 (B, M, 3), its `features` (B, M, width), and the `normals` (B, V, 3, M) of nearby tangent planes."""

    points: Tensor
    features: Tensor
    normals: Tensor | None = None


class Upsampler(nn.Module):
    """Places `children` dense points around each fine point, and flattens them onto the planes near it."""

    def __init__(self, width: int, children: int, planes: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(Linear(width + 3 * children, 2 * width), nn.GELU())
        self.head = zero_linear(2 * width, 3 * children + 1 + planes)

    def forward(self, parents: Prediction, offsets: Tensor) -> Tensor:
        """How to change the children's `offsets` (B, M, children, 3) from their parents: zero when new."""
        children = offsets.shape[2]
        inputs = torch.cat([parents.features, offsets.flatten(2).to(parents.features.dtype)], dim=2)
        output = self.head(self.hidden(inputs)).mT.to(offsets.dtype).contiguous()
        shift, stretch, flatten = output.tensor_split((3 * children, 3 * children + 1), dim=1)

        offsets = rearrange(offsets, "b m children xyz -> b xyz children m").contiguous()
        change = 0.5 * shift.unflatten(1, (3, children)) + stretch[:, None] * offsets
        if parents.normals is not None:
            normals = parents.normals
            squash = ((flatten[:, :, None] * normals)[:, :, :, None] * normals[:, :, None]).sum(dim=1)
            change = change - (squash[:, :, :, None] * (offsets + change)[:, None]).sum(dim=2)
        return rearrange(change, "b xyz children m -> b m children xyz")
