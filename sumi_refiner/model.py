"""A whole network after the paper's plan: our own LSTNet, SUMI and a light upsampler."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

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
from sumi_refiner.refiner import MOST_CHANNELS, SUMIRefiner
from sumi_refiner.schedulers import Scheduler
from sumi_refiner.variants import VARIANTS
from sumi_refiner.variants.upsampling import Upsampling

SYMMETRY_WIDTH = 64
MOST_COARSE_POINTS, MOST_POINTS, MOST_LAYERS = 2**14, 2**21, 256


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
        anchors: the most keypoints that attention reads, which keeps the time linear. None reads them all.
        variant, refiner_width, num_train_timesteps, num_inference_steps, scheduler, as_published: as for
            `SUMIRefiner`.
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
        anchors: int | None = 256,
        num_train_timesteps: int | None = None,
        num_inference_steps: int | None = None,
        scheduler: Scheduler | dict[str, Any] | None = None,
        as_published: bool | None = None,
    ) -> None:
        super().__init__()
        width, depth = 256 if width is None else width, 6 if depth is None else depth
        check_multiple("coarse_points", coarse_points, IMAGES + 1, high=MOST_COARSE_POINTS)
        check_multiple("fine_points", fine_points, coarse_points, "coarse_points", high=MOST_POINTS)
        check_multiple("dense_points", dense_points, fine_points, "fine_points", high=MOST_POINTS)
        check_choice("frame", frame, ("data", "scan"))
        check_choice("variant", variant, tuple(name for name, design in VARIANTS.items() if design.UPSAMPLES))
        check_multiple("width", width, 8, high=MOST_CHANNELS)
        check_count("depth", depth, high=MOST_LAYERS)
        if anchors is not None:
            check_count("anchors", anchors)

        by_point = VARIANTS[variant].READS_COARSE_FEATURES
        self.coarse = LSTNet(coarse_points // (IMAGES + 1), width, depth, SYMMETRY_WIDTH, anchors)
        self.point_features = nn.Linear(width, (IMAGES + 1) * SYMMETRY_WIDTH) if by_point else None
        self.fine = SUMIRefiner(
            width,
            SYMMETRY_WIDTH,
            fine_points // coarse_points,
            variant=variant,
            coarse_dim=SYMMETRY_WIDTH if by_point else None,
            width=refiner_width,
            num_train_timesteps=num_train_timesteps,
            num_inference_steps=num_inference_steps,
            scheduler=scheduler,
            as_published=as_published,
        )
        children, denoiser = dense_points // fine_points, cast(Upsampling, self.fine.denoiser)
        # Children that start apart each get a gradient of their own from the first step.
        self.child_offsets = nn.Parameter(torch.randn(children, 3) * denoiser.RADIUS / 40)
        self.upsampler = Upsampler(denoiser.feature_width, children, denoiser.TANGENT_PLANES)

        self.frame = frame
        self._sizes = {
            "coarse_points": coarse_points,
            "fine_points": fine_points,
            "dense_points": dense_points,
            "width": width,
            "depth": depth,
            "anchors": anchors,
        }

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON, with the refiner's settings as they are now."""
        fine = self.fine.config
        shared = ("variant", "num_train_timesteps", "num_inference_steps", "scheduler", "as_published")
        own = {"frame": self.frame, "refiner_width": fine["width"]}
        return self._sizes | own | {name: fine[name] for name in shared}

    def forward(
        self,
        partial: Any,
        *,
        target: Tensor | None = None,
        num_inference_steps: int | None = None,
        generator: Generators | None = None,
        callback: Callable[[Tensor], None] | None = None,
    ) -> Completion:
        """Complete `partial`, (B, N, 3) or `Pointclouds`, in its own frame. (0, 0, 0) rows are padding.

        The other arguments are those of `SUMIRefiner.forward`. `callback` gets each step's fine cloud.
        """
        partial, lengths = ops.as_padded(partial)
        check_rows("partial", partial, "B", "N", 3)
        surface = measure_surface(partial, lengths)
        frame = scan_frame(surface) if self.frame == "scan" else None
        if frame is not None:
            surface = frame.enter_surface(surface)
            if target is not None and self.training and self.fine.denoiser.TRAINS_ON_TARGET:
                target = frame.enter(target)

        coarse = self.coarse(surface)
        point_features = None
        if self.point_features is not None:
            point_features = rearrange(
                self.point_features(coarse.keypoint_features), "b k (n c) -> b (n k) c", n=IMAGES + 1
            )
        fine = self.fine(
            coarse.points,
            coarse.keypoint_features[:, : self.coarse.anchors],
            coarse.symmetry_features,
            coarse_features=point_features,
            target=target,
            partial=surface,
            num_inference_steps=num_inference_steps,
            generator=generator,
            callback=callback
            if callback is None or frame is None
            else lambda fine: callback(frame.leave(fine)),
            details=True,
        )
        offsets = self.child_offsets.to(fine.points.dtype).expand(*fine.points.shape[:2], -1, -1)
        offsets = offsets + self.upsampler(fine.state.prediction, offsets)
        dense = (fine.points[:, :, None] + offsets * fine.state.layout.frame.scale[..., None]).flatten(1, 2)

        levels = coarse.points, fine.points, dense
        return Completion(*(levels if frame is None else map(frame.leave, levels)))

    @staticmethod
    def loss(clouds: Sequence[Tensor], target: Tensor) -> Tensor:
        """Eq. 6: the sum of every level's CD-L1 from `target` (B, M, 3), averaged over the batch."""
        return torch.stack([chamfer_l1(cloud, target) for cloud in clouds]).sum(dim=0).mean()
