"""A whole network after the paper's plan: our own LSTNet, SUMI and a light upsampler."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from einops import rearrange
from torch import Tensor, nn

from sumi_refiner import ops
from sumi_refiner._checks import check_choice, check_count, check_multiple, check_rows
from sumi_refiner._pretrained import Pretrained
from sumi_refiner.diffusion import Generators, Sampler
from sumi_refiner.geometry.frame import Frame, scan_frame
from sumi_refiner.geometry.patches import shuffled_scan
from sumi_refiner.geometry.surface import Surface, measure_surface
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.nn.alternatives import CODE_WIDTH, DRAWS, Alternatives
from sumi_refiner.nn.lstnet import IMAGES, CoarseShape, LSTNet
from sumi_refiner.nn.surface_head import Guess, SurfaceHead
from sumi_refiner.nn.up_finder import UpFinder
from sumi_refiner.nn.upsampler import Upsampler
from sumi_refiner.refiner import MOST_CHANNELS, Refinement, SUMIRefiner
from sumi_refiner.schedulers import Scheduler
from sumi_refiner.surface_loss import Workings, surface_loss
from sumi_refiner.variants import VARIANTS
from sumi_refiner.variants.upsampling import Upsampling

SYMMETRY_WIDTH = 64
MOST_COARSE_POINTS, MOST_POINTS, MOST_LAYERS = 2**14, 2**21, 256
# A surface head trains on this many points, and in this share of the clouds on an alternative.
TRAINED_POINTS, SAMPLED_SHARE = 1024, 0.06
SWELLING = 1.2  # The spread of what a sample adds to the logits of being solid.


class Completion(NamedTuple):
    """The three levels of a completion, each (B, n, 3)."""

    coarse: Tensor
    fine: Tensor
    dense: Tensor


class Detailed(NamedTuple):
    """A `completion`, and with a surface head the `workings` that `loss` and `complete` read."""

    completion: Completion
    workings: Workings | None


class SUMICompletion(Pretrained):
    """Completes partial clouds. The default point counts are the paper's.

    Args:
        coarse_points, fine_points, dense_points: a multiple of 4, and each a multiple of the one before.
        frame: "data" trusts the clouds to be posed and scaled as in training, as a benchmark's are. "scan"
            finds position, size, heading and tilt from each scan, which needs only y to be roughly up.
        surface: end in a surface head in place of the upsampler. It gives crisp points with a confidence,
            and alternative shapes. It needs `frame="scan"`.
        finds_up: carry an `up_finder`, by which `complete` turns a scan upright. Training leaves it as it is.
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
        surface: bool = False,
        finds_up: bool = False,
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
        if finds_up and not surface:
            raise ValueError("finds_up=True needs surface=True")
        if surface and frame != "scan":
            raise ValueError(f'surface=True needs frame="scan", got {frame!r}')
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
        if surface:
            self.alternatives = Alternatives(width)
            self.surface_head = SurfaceHead(denoiser.feature_width, width)
        else:
            # Children that start apart each get a gradient of their own from the first step.
            self.child_offsets = nn.Parameter(torch.randn(children, 3) * denoiser.RADIUS / 40)
            self.upsampler = Upsampler(denoiser.feature_width, children, denoiser.TANGENT_PLANES)
        self.up_finder = UpFinder().requires_grad_(False) if finds_up else None

        self.frame, self.surface = frame, surface
        self._sizes: dict[str, Any] = {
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
        own = {
            "frame": self.frame,
            "surface": self.surface,
            "finds_up": self.up_finder is not None,
            "refiner_width": fine["width"],
        }
        return self._sizes | own | {name: fine[name] for name in shared}

    def forward(
        self,
        partial: Any,
        *,
        target: Tensor | None = None,
        num_inference_steps: int | None = None,
        generator: Generators | None = None,
        callback: Callable[[Tensor], None] | None = None,
        sample: bool = False,
        details: bool = False,
    ) -> Any:
        """Complete `partial`, (B, N, 3) or `Pointclouds`, in its own frame. (0, 0, 0) rows are padding.

        `sample` lets the noise pick one of the shapes that the scan allows, and needs a surface head.
        `details` returns a `Detailed`, which `loss` takes, in place of its `Completion`. The other arguments
        are those of `SUMIRefiner.forward`; `callback` gets each step's fine cloud.
        """
        if sample and not self.surface:
            raise ValueError("this model has one shape for each scan: sampling needs one with surface=True")
        partial, lengths = ops.as_padded(partial)
        check_rows("partial", partial, "B", "N", 3)
        surface = measure_surface(partial, lengths)
        frame = scan_frame(surface) if self.frame == "scan" else None
        if frame is not None:
            surface = frame.enter_surface(surface)
            if target is not None and self.training and self.fine.denoiser.TRAINS_ON_TARGET:
                target = frame.enter(target)
        coarse = self.coarse(surface)

        def refined(points: Tensor) -> Refinement:
            return self.fine(
                points,
                coarse.keypoint_features[:, : self.coarse.anchors],
                coarse.symmetry_features,
                coarse_features=self._point_features(coarse),
                target=target,
                partial=surface,
                num_inference_steps=num_inference_steps,
                generator=generator,
                callback=callback
                if callback is None or frame is None
                else lambda fine: callback(frame.leave(fine)),
                details=True,
            )

        if self.surface and frame is not None:
            scan, scan_lengths = shuffled_scan(partial, lengths)
            sampler = Sampler(None, 1, generator, self.training)
            levels, workings = self._landed(
                coarse, refined, frame, surface, frame.enter(scan), scan_lengths, sampler, sample
            )
        else:
            levels, workings = self._upsampled(coarse, refined(coarse.points)), None
        completion = Completion(*(levels if frame is None else map(frame.leave, levels)))
        return Detailed(completion, workings) if details else completion

    @staticmethod
    def loss(clouds: Sequence[Tensor] | Detailed, target: Tensor) -> Tensor:
        """Eq. 6: the sum of every level's CD-L1 from `target` (B, M, 3), averaged over the batch.

        For the details of a model with a surface head it is that head's own loss.
        """
        if isinstance(clouds, Detailed):
            if clouds.workings is not None:
                return surface_loss(clouds.workings, target).mean()
            clouds = clouds.completion
        return torch.stack([chamfer_l1(cloud, target) for cloud in clouds]).sum(dim=0).mean()

    def _point_features(self, coarse: CoarseShape) -> Tensor | None:
        if self.point_features is None:
            return None
        return rearrange(
            self.point_features(coarse.keypoint_features), "b k (n c) -> b (n k) c", n=IMAGES + 1
        )

    def _upsampled(self, coarse: CoarseShape, fine: Refinement) -> Completion:
        offsets = self.child_offsets.to(fine.points.dtype).expand(*fine.points.shape[:2], -1, -1)
        offsets = offsets + self.upsampler(fine.state.prediction, offsets)
        dense = (fine.points[:, :, None] + offsets * fine.state.layout.frame.scale[..., None]).flatten(1, 2)
        return Completion(coarse.points, fine.points, dense)

    def _landed(
        self,
        coarse: CoarseShape,
        refined: Callable[[Tensor], Refinement],
        frame: Frame,
        surface: Surface,
        scan: Tensor,
        scan_lengths: Tensor,
        sampler: Sampler,
        sample: bool,
    ) -> tuple[Completion, Workings]:
        points, features = coarse.points, coarse.keypoint_features
        draws, sampled, swelling = points[:, None], None, points.new_zeros(len(points))
        if sample or self.training:
            noise = sampler.noise(DRAWS + 1, points[:, : CODE_WIDTH // 3]).transpose(0, 1).flatten(2)
            moves = self.alternatives(features, points[:, -features.shape[1] :], noise[:, 1:])
            draws = torch.cat([draws, draws.detach() + moves], dim=1)
            sampled = (torch.special.ndtr(noise[:, 0, 0]) < SAMPLED_SHARE) | sample
            points = points + moves[:, 0].detach() * sampled[:, None, None]
            swelling = SWELLING * noise[:, 0, 1] * sampled
        fine = refined(points)

        guess = Guess(fine.points, fine.state.prediction.features, features)
        total = self._sizes["dense_points"]
        count = min(total // 2, TRAINED_POINTS) if self.training else total // 2
        landed = self.surface_head(guess, scan, surface, count, swelling)

        # The dense cloud is of the whole object: the scan, and the points that are likely enough.
        measured = ops.gather_rows(scan, torch.arange(total, device=scan.device) % scan_lengths[:, None])
        likely = landed.points.where(landed.logits[..., 1:] > 0, measured[:, -count:])
        dense = torch.cat([measured[:, :-count], likely], dim=1)
        workings = Workings(frame, scan, scan_lengths, draws, sampled, fine.points, landed)
        return Completion(points, fine.points, dense), workings
