"""A small 3D U-Net over an object's box, which also looks along its axes and at its mirror images.

Volumes are (B, S, S, S, C), with the channels last, where a CPU convolves fastest.
"""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from sumi_refiner._precision import is_autocasting

SIDE = 16
WIDTHS = 32, 80, 128
IMAGES = 5


class Convolution(nn.Conv3d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        volume = functional.silu(input).movedim(4, 1)
        # torch takes a lone volume of this size for too small for oneDNN, which is twice as fast.
        if _suits_one_dnn(volume):
            ones = (1, 1, 1)
            return torch.mkldnn_convolution(volume, self.weight, self.bias, ones, ones, ones, 1).movedim(1, 4)
        return super().forward(volume).movedim(1, 4)


def _suits_one_dnn(volume: Tensor) -> bool:
    if torch.compiler.is_compiling() or not volume.is_cpu or is_autocasting(volume):
        return False
    return volume.dtype == torch.float32 and torch.backends.mkldnn.is_available()


class Symmetries(nn.Module):
    """Shows each cell its mirror images, the means of its three rows, and that of its ring about the y axis.

    That is how most made things repeat themselves, and it is too far for a few convolutions to carry.
    """

    def __init__(self, side: int, width: int, shown: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.show = nn.Linear(width, 2 * shown)
        self.read = nn.Linear((IMAGES + 4) * shown + width, 3 * width // 2)
        self.output = nn.Linear(3 * width // 2, width)

        cells = torch.arange(side**3).view(side, side, side)
        images = cells.flip(0), cells.flip(2), cells.flip(0, 2), cells.flip(1), cells.transpose(0, 2)
        middles = torch.arange(side) - (side - 1) / 2
        radii = torch.hypot(middles[:, None], middles).flatten()
        rings = (-4 * (radii[:, None] - radii).square()).softmax(dim=1)
        self.images: Tensor
        self.rings: Tensor
        self.register_buffer("images", torch.stack(images, dim=3).flatten(), persistent=False)
        self.register_buffer("rings", rings.where(rings > 1e-6, 0), persistent=False)

    def forward(self, volume: Tensor) -> Tensor:
        normalised = self.norm(volume)
        mirrored, pooled = self.show(normalised).chunk(2, dim=4)
        pooled = pooled.relu()
        images = mirrored.flatten(1, 3).index_select(1, self.images).view(*volume.shape[:4], -1)
        rows = [pooled.mean(dim=axis, keepdim=True).expand_as(pooled) for axis in (1, 2, 3)]
        rings = self.rings @ rearrange(pooled, "b x y z c -> b (x z) (y c)")
        rings = rearrange(rings, "b (x z) (y c) -> b x y z c", x=volume.shape[1], y=volume.shape[1])
        return self.output(functional.silu(self.read(torch.cat([normalised, images, *rows, rings], dim=4))))


class Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = input + layer(input)
        return input


class Level(nn.Module):
    """Works on a volume of half the side, and returns what to add to the one that it was given."""

    def __init__(self, outer: int, width: int, *layers: nn.Module) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(8 * outer, width), nn.Linear(width, 8 * outer)
        self.layers = Residual(*layers)
        self.norm = nn.LayerNorm(width)

    def forward(self, volume: Tensor) -> Tensor:
        return doubled(self.up(self.norm(self.layers(self.down(halved(volume))))))


def volume_network(outputs: int) -> nn.Sequential:
    """From (B, SIDE, SIDE, SIDE, WIDTHS[0]) to as many cells with `outputs` channels."""
    fine, middle, coarse = WIDTHS
    inner = Level(middle, coarse, Convolution(coarse, coarse), Convolution(coarse, coarse))
    outer = Level(
        fine,
        middle,
        Convolution(middle, middle),
        inner,
        Symmetries(SIDE // 2, middle, 16),
        Convolution(middle, middle),
        Convolution(middle, middle),
    )
    body = Residual(
        Symmetries(SIDE, fine, 12),
        Convolution(fine, fine),
        outer,
        Convolution(fine, fine),
        Symmetries(SIDE, fine, 8),
        Convolution(fine, fine),
    )
    return nn.Sequential(body, Convolution(fine, outputs), nn.LayerNorm(outputs))


def halved(volume: Tensor) -> Tensor:
    """Gather each block of eight cells into the channels of one."""
    return rearrange(volume, "b (x i) (y j) (z k) c -> b x y z (i j k c)", i=2, j=2, k=2)


def doubled(volume: Tensor) -> Tensor:
    """Undo `halved`."""
    return rearrange(volume, "b x y z (i j k c) -> b (x i) (y j) (z k) c", i=2, j=2, k=2)
