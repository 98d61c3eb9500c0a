"""The paper's whole network: LSTNet, SUMI and a light upsampler."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner._checks import check_choice, check_count, check_multiple, check_rows
from sumi_refiner._pretrained import Pretrained
from sumi_refiner.diffusion import Generators
from sumi_refiner.geometry.frame import scan_frame
from sumi_refiner.geometry.surface import measure_surface
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.nn.lstnet import IMAGES, LSTNet
from sumi_refiner.nn.upsampler import Upsampler
from sumi_refiner.refiner import SUMIRefiner

SYMMETRY_WIDTH = 64


class Completion(NamedTuple):
    """The three levels of a completion, each (B, n, 3)."""

    coarse: Tensor
    fine: Tensor
    dense: Tensor


class SUMICompletion(Pretrained):
    """Completes partial clouds. The default point counts are the paper's.

    Args:
        coarse_points, fine_points, dense_points: a multiple of 4, and each a multiple of the one before.
        frame: "data" trusts the clouds to be posed and scaled as in training, as a benchmark's are. "scan"
            finds position, size, heading and tilt from each scan, which needs only y to be roughly up.
        width, depth: of LSTNet's Transformer; the width is a multiple of 8.
        variant, refiner_width, num_train_timesteps, num_inference_steps: as for `SUMIRefiner`.
    """

    KIND = "SUMICompletion"

    def __init__(
        self,
        coarse_points: int = 1024,
        fine_points: int = 2048,
        dense_points: int = 16384,
        *,
        variant: str = "local",
        frame: str = "data",
        width: int | None = None,
        refiner_width: int | None = None,
        depth: int | None = None,
        num_train_timesteps: int = 200,
        num_inference_steps: int | None = None,
    ) -> None:
        super().__init__()
        width, depth = 256 if width is None else width, 6 if depth is None else depth
        check_multiple("coarse_points", coarse_points, IMAGES + 1)
        check_multiple("fine_points", fine_points, coarse_points, "coarse_points")
        check_multiple("dense_points", dense_points, fine_points, "fine_points")
        check_choice("frame", frame, ("data", "scan"))
        check_multiple("width", width, 8)
        check_count("depth", depth)

        local = variant == "local"
        self.coarse = LSTNet(coarse_points // (IMAGES + 1), width, depth, SYMMETRY_WIDTH)
        self.point_features = nn.Linear(width, (IMAGES + 1) * SYMMETRY_WIDTH) if local else None
        self.fine = SUMIRefiner(
            width,
            SYMMETRY_WIDTH,
            fine_points // coarse_points,
            variant=variant,
            coarse_dim=SYMMETRY_WIDTH if local else None,
            width=refiner_width,
            num_train_timesteps=num_train_timesteps,
            num_inference_steps=num_inference_steps,
        )
        children, denoiser = dense_points // fine_points, self.fine.denoiser
        # Children that start apart each get a gradient of their own from the first step.
        self.child_offsets = nn.Parameter(torch.randn(children, 3) * denoiser.RADIUS / 40)
        self.upsampler = Upsampler(self.fine.config["width"], children, denoiser.PLANES)

        self.config = {
            "coarse_points": coarse_points,
            "fine_points": fine_points,
            "dense_points": dense_points,
            "variant": variant,
            "frame": frame,
            "width": width,
            "refiner_width": self.fine.config["width"],
            "depth": depth,
            "num_train_timesteps": num_train_timesteps,
            "num_inference_steps": self.fine.config["num_inference_steps"],
        }

    def forward(
        self,
        partial: Any,
        *,
        target: Tensor | None = None,
        num_inference_steps: int | None = None,
        generator: Generators | None = None,
    ) -> Completion:
        """Complete `partial`, (B, N, 3) or `Pointclouds`, in its own frame. (0, 0, 0) rows are padding.

        The other arguments are those of `SUMIRefiner.forward`.
        """
        partial, lengths = ops.as_padded(partial)
        check_rows("partial", partial, "B", "N", 3)
        surface = measure_surface(partial, lengths)
        frame = scan_frame(surface) if self.config["frame"] == "scan" else None
        if frame is not None:
            surface = frame.enter_surface(surface)
            if target is not None and self.training and self.fine.variant == "paper":
                target = frame.enter(target)

        coarse = self.coarse(surface)
        point_features = None
        if self.point_features is not None:
            point_features = rearrange(
                self.point_features(coarse.keypoint_features), "b k (n c) -> b (n k) c", n=IMAGES + 1
            )
        fine = self.fine.refine(
            coarse.points,
            coarse.keypoint_features,
            coarse.symmetry_features,
            coarse_features=point_features,
            target=target,
            partial=surface,
            num_inference_steps=num_inference_steps,
            generator=generator,
        )
        offsets = self.child_offsets.to(fine.points.dtype).expand(*fine.points.shape[:2], -1, -1)
        offsets = offsets + self.upsampler(fine.prediction, offsets)
        dense = (fine.points[:, :, None] + offsets * fine.frame.scale[..., None]).flatten(1, 2)

        levels = coarse.points, fine.points, dense
        return Completion(*(levels if frame is None else map(frame.leave, levels)))

    @staticmethod
    def loss(clouds: Sequence[Tensor], target: Tensor) -> Tensor:
        """Eq. 6: the sum of every level's CD-L1 from `target` (B, M, 3), averaged over the batch."""
        return torch.stack([chamfer_l1(cloud, target) for cloud in clouds]).sum(dim=0).mean()
