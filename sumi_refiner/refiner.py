"""SUMI, the module that refines another network's coarse shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sumi_refiner import diffusion, ops
from sumi_refiner._checks import check_choice, check_count, check_multiple, check_rows
from sumi_refiner._pretrained import Pretrained
from sumi_refiner.diffusion import Generators
from sumi_refiner.geometry.frame import Frame, spread_frame
from sumi_refiner.geometry.mirrors import CLAIMED_POINTS
from sumi_refiner.geometry.surface import SURFACE_POINTS, Surface, as_coordinates, measure_surface
from sumi_refiner.nn.denoiser import Conditions, Prediction
from sumi_refiner.nn.local_denoiser import LocalDenoiser
from sumi_refiner.nn.paper_denoiser import PaperDenoiser
from sumi_refiner.nn.upsampler import Upsampler

LOCAL_STEPS = 2
MOST_UNROLLED_STEPS = 4


class Refinement(NamedTuple):
    """The refined `points`, and the last `prediction` behind them, whose own points are in `frame`."""

    points: Tensor
    prediction: Prediction
    frame: Frame


class SUMIRefiner(Pretrained):
    """Refines and upsamples a coarse cloud by cross-attention with a noisy one.

    Args:
        keypoint_dim, symmetry_dim: the widths of the host's F_k and F_s. Leave out what the host lacks.
        up_factor: output points for each coarse point.
        variant: "local", or "paper" for the method as published.
        coarse_dim: the width of the host's features for each coarse point, if it has such.
        width: the feature width, a multiple of 4. By default 64, and 256 for the paper's variant.
        group_size: adjacent output rows that one diffused point carries along; it divides `up_factor`.
            With 8, a dense cloud of 16,384 points costs little more than 2,048 do.
        num_train_timesteps: T. With 0 there is one pass and no x_t, the paper's baseline.
        num_inference_steps: the default step count: 2, and T for the paper's variant.
    """

    KIND = "SUMIRefiner"

    def __init__(
        self,
        keypoint_dim: int | None = None,
        symmetry_dim: int | None = None,
        up_factor: int = 2,
        *,
        variant: str = "local",
        coarse_dim: int | None = None,
        width: int | None = None,
        group_size: int | None = None,
        num_train_timesteps: int = 200,
        num_inference_steps: int | None = None,
    ) -> None:
        super().__init__()
        check_choice("variant", variant, ("local", "paper"))
        check_count("num_train_timesteps", num_train_timesteps, low=0)
        local, noisy, most_steps = variant == "local", num_train_timesteps > 0, max(num_train_timesteps, 1)
        width = (64 if local else 256) if width is None else width
        group_size = 1 if group_size is None else group_size
        if num_inference_steps is None:
            num_inference_steps = min(LOCAL_STEPS, most_steps) if local else most_steps
        host_widths = {"keypoint_dim": keypoint_dim, "symmetry_dim": symmetry_dim, "coarse_dim": coarse_dim}
        for name, value in host_widths.items():
            if value is not None:
                check_count(name, value)
        check_count("group_size", group_size)
        check_multiple("up_factor", up_factor, group_size, "group_size")
        check_multiple("width", width, 4)
        check_count("num_inference_steps", num_inference_steps, high=most_steps)

        self.config = host_widths | {
            "up_factor": up_factor,
            "variant": variant,
            "width": width,
            "group_size": group_size,
            "num_train_timesteps": num_train_timesteps,
            "num_inference_steps": num_inference_steps,
        }
        self.variant, self.up_factor, self.group_size = variant, up_factor, group_size
        self.scheduler = diffusion.make_scheduler(num_train_timesteps, light=local) if noisy else None
        split = up_factor // group_size
        self.denoiser: LocalDenoiser | PaperDenoiser = (
            LocalDenoiser(width, split, keypoint_dim, symmetry_dim, coarse_dim, noisy)
            if local
            else PaperDenoiser(width, split, keypoint_dim, symmetry_dim, noisy)
        )
        self.carrier = Upsampler(width, group_size, self.denoiser.PLANES) if group_size > 1 else None

    def forward(
        self,
        coarse: Tensor,
        keypoint_features: Tensor | None = None,
        symmetry_features: Tensor | None = None,
        *,
        coarse_features: Tensor | None = None,
        target: Any = None,
        partial: Any = None,
        initial: Tensor | None = None,
        num_inference_steps: int | None = None,
        generator: Generators | None = None,
    ) -> Tensor:
        """Refine `coarse` (B, N, 3) to (B, N * up_factor, 3). The children of a point are adjacent rows.

        Args:
            keypoint_features, symmetry_features: (B, K, keypoint_dim) and (B, S, symmetry_dim).
            coarse_features: (B, N, coarse_dim). The paper's variant does not read them.
            target: (B, M, 3) or `Pointclouds`. Only the paper's variant reads it, in training, to make x_t.
            partial: the measured points, (B, P, 3) or `Pointclouds`; (0, 0, 0) rows are padding. The paper's
                variant does not read them.
            initial: (B, N * up_factor, 3), the host's own prediction. A new refiner returns it unchanged.
            num_inference_steps: 1 to T.
            generator: one, or one for each cloud. Without it, eval uses the same noise for every cloud.
        """
        return self.refine(
            coarse,
            keypoint_features,
            symmetry_features,
            coarse_features=coarse_features,
            target=target,
            partial=partial,
            initial=initial,
            num_inference_steps=num_inference_steps,
            generator=generator,
        ).points

    def refine(
        self,
        coarse: Tensor,
        keypoint_features: Tensor | None = None,
        symmetry_features: Tensor | None = None,
        *,
        coarse_features: Tensor | None = None,
        target: Any = None,
        partial: Any = None,
        initial: Tensor | None = None,
        num_inference_steps: int | None = None,
        generator: Generators | None = None,
    ) -> Refinement:
        """`forward`, with the features of each point, for a later stage to use."""
        coarse = _equal_clouds("coarse", coarse)
        check_rows("coarse", coarse, "B", "N", 3)
        batch, count, _ = coarse.shape
        self._check_features("keypoint", keypoint_features, batch, "K")
        self._check_features("symmetry", symmetry_features, batch, "S")
        self._check_features("coarse", coarse_features, batch, count)
        steps = self.config["num_inference_steps"] if num_inference_steps is None else num_inference_steps
        check_count("num_inference_steps", steps, high=max(self.config["num_train_timesteps"], 1))
        if isinstance(generator, list) and len(generator) != batch:
            raise ValueError(f"generator must be one, or a list of {batch}, got a list of {len(generator)}")

        coarse = as_coordinates(coarse)
        if initial is None:
            initial = coarse.repeat_interleave(self.up_factor, dim=1)
        initial = _equal_clouds("initial", initial)
        check_rows("initial", initial, batch, count * self.up_factor, 3)
        frame = spread_frame(coarse, self.denoiser.RADIUS)
        groups = frame.enter(initial.detach().to(coarse.dtype)).unflatten(1, (-1, self.group_size))
        start = groups.mean(dim=2)
        surface = self._surface(partial, frame, start.shape[1])
        conditions = Conditions(
            frame.enter(coarse), start, keypoint_features, symmetry_features, coarse_features, surface
        )

        if self.variant == "local":
            prediction = self._run_local(conditions, steps, generator)
        else:
            prediction = self._run_paper(conditions, steps, generator, target, frame)

        moves = (prediction.points - start)[:, :, None]
        if self.carrier is not None:
            moves = moves + self.carrier(prediction, groups - start[:, :, None])
        return Refinement(initial + moves.flatten(1, 2) * frame.scale, prediction, frame)

    def _run_local(self, conditions: Conditions, steps: int, generator: Generators | None) -> Prediction:
        """Training unrolls the loop that eval runs, so that both give the network the same kind of x_t."""
        if self.training:
            steps = min(steps, MOST_UNROLLED_STEPS)
        first, predict = self.denoiser(conditions, steps)
        if self.scheduler is None:
            return predict(None, None)
        return diffusion.reverse_loop(self.scheduler, predict, self._noise(steps, first, generator), first)

    def _run_paper(
        self, conditions: Conditions, steps: int, generator: Generators | None, target: Any, frame: Frame
    ) -> Prediction:
        predict, start = self.denoiser(conditions), conditions.start
        if self.scheduler is None:
            return predict(None, None)
        if not self.training:
            return diffusion.reverse_loop(self.scheduler, predict, self._noise(steps, start, generator))

        noise = self._noise(3, start, generator)
        if target is None:
            clean = diffusion.reverse_loop(self.scheduler, predict, noise[:1]).points.detach()
        else:
            clean = frame.enter(_resampled(target, start))
        # Drawn from the noise, a cloud's timestep follows that cloud's own generator.
        total = self.config["num_train_timesteps"]
        t = (torch.special.ndtr(noise[1, :, 0, 0]) * total).long().clamp(max=total - 1)
        return predict(diffusion.add_noise(self.scheduler, clean, noise[2], t), t / total)

    def _noise(self, count: int, like: Tensor, generator: Generators | None) -> Tensor:
        if generator is None and not self.training:
            return diffusion.fixed_noise(count, like)
        return diffusion.draw_noise(count, like, generator)

    def _surface(self, partial: Any, frame: Frame, fine_points: int) -> Surface | None:
        if partial is None:
            return None
        if isinstance(partial, Surface):
            return frame.enter_surface(partial)
        points, lengths = ops.as_padded(partial)
        check_rows("partial", points, len(frame.centre), "P", 3)
        if self.variant == "paper":
            return None
        # A few fine points gain little from a finer description of the scan, and it is much of their time.
        count = min(max(fine_points, CLAIMED_POINTS), SURFACE_POINTS)
        return frame.enter_surface(measure_surface(points.to(frame.centre.dtype), lengths, count))

    def _check_features(self, kind: str, features: Tensor | None, batch: int, rows: int | str) -> None:
        width = self.config[f"{kind}_dim"]
        if width is not None:
            check_rows(f"{kind}_features", features, batch, rows, width)
        elif features is not None:
            raise ValueError(
                f"{kind}_features of shape {tuple(features.shape)} came, but none were expected: "
                f"build the refiner with {kind}_dim={features.shape[-1]}"
            )


def _equal_clouds(name: str, clouds: Any) -> Tensor:
    """Rows of these clouds pair up with output rows, so `Pointclouds` must not be ragged."""
    if isinstance(clouds, Tensor) or not hasattr(clouds, "points_padded"):
        return clouds
    if not clouds.equisized:
        raise ValueError(f"{name} must hold clouds of one size, got {clouds.num_points_per_cloud().tolist()}")
    return ops.as_padded(clouds)[0]


def _resampled(target: Any, like: Tensor) -> Tensor:
    """An evenly spread subset of `target` with the shape of `like`, which repeats points if it must."""
    points, lengths = ops.as_padded(target)
    check_rows("target", points, len(like), "M", 3)
    order = ops.farthest_points(points, like.shape[1], lengths=lengths)
    distinct = 1 + (order > 0).sum(dim=1, keepdim=True)
    rows = order.gather(1, torch.arange(like.shape[1], device=like.device) % distinct)
    return ops.gather_rows(points.detach(), rows).to(like.dtype)
