"""SUMI, the module that refines another network's coarse shape."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sumi_refiner import ops, schedulers
from sumi_refiner._checks import check_choice, check_count, check_multiple, check_rows
from sumi_refiner._pretrained import Pretrained, current_name
from sumi_refiner.diffusion import Generators, Sampler
from sumi_refiner.geometry.surface import Surface, as_coordinates
from sumi_refiner.ops.clouds import Batch
from sumi_refiner.schedulers import Scheduler
from sumi_refiner.variants import VARIANTS
from sumi_refiner.variants.base import Inputs, Sizes
from sumi_refiner.weights import BUNDLED_REFINER

DEFAULT_TIMESTEPS = 200
MOST_UNROLLED_STEPS = 4
MOST_CHANNELS = 2**14


class Refinement(NamedTuple):
    """The refined `points` (B, N, 3), and the variant's `state` after its last step."""

    points: Tensor
    state: Any


class SUMIRefiner(Pretrained):
    """Refines a network's cloud by diffusion.

    Args:
        keypoint_dim, symmetry_dim: the widths of the host's F_k and F_s. Leave out what the host lacks.
        up_factor: output points for each coarse point: by default 2, and 1 for "universal".
        variant: "local", which upsamples from a host's features; "paper", the method as published; or
            "universal", which refines any finished cloud and comes trained, from `from_pretrained()`.
        coarse_dim: the width of the host's features for each coarse point, if it has such.
        width: the feature width, a multiple of 4. Each variant has its own default.
        group_size: output rows that one diffused point takes along; it divides `up_factor`.
            With 8, a dense cloud of 16,384 points costs little more than 2,048 do.
        num_train_timesteps: T, by default the scheduler's or 200. With 0 there is one pass.
        num_inference_steps: the default step count: 2, and T for the paper's variant.
        scheduler: a diffusers `DDPMScheduler` or `DDIMScheduler` in place of the variant's own.
        as_published: for the paper's variant, where it is the default: the head is one linear layer, and
            T = 0 keeps every layer. With False the head has a hidden layer, and T = 0 no encoder of x_t.
    """

    KIND = "SUMIRefiner"

    def __init__(
        self,
        keypoint_dim: int | None = None,
        symmetry_dim: int | None = None,
        up_factor: int | None = None,
        *,
        variant: str = "local",
        coarse_dim: int | None = None,
        width: int | None = None,
        group_size: int | None = None,
        num_train_timesteps: int | None = None,
        num_inference_steps: int | None = None,
        scheduler: Scheduler | dict[str, Any] | None = None,
        as_published: bool | None = None,
    ) -> None:
        super().__init__()
        check_choice("variant", variant, tuple(VARIANTS))
        design = VARIANTS[variant]
        width = design.WIDTH if width is None else width
        up_factor = (2 if design.UPSAMPLES else 1) if up_factor is None else up_factor
        group_size = 1 if group_size is None else group_size
        host_widths = {"keypoint_dim": keypoint_dim, "symmetry_dim": symmetry_dim, "coarse_dim": coarse_dim}
        for name, value in host_widths.items():
            if value is not None:
                check_count(name, value, high=MOST_CHANNELS)
        check_count("group_size", group_size)
        check_multiple("up_factor", up_factor, group_size, "group_size", high=MOST_CHANNELS)
        check_multiple("width", width, 4, high=MOST_CHANNELS)
        if up_factor > 1 and not design.UPSAMPLES:
            raise ValueError(f"variant={variant!r} returns as many points as came: leave out up_factor")
        as_published = design.PUBLISHED if as_published is None else as_published
        if not isinstance(as_published, bool):
            raise ValueError(f"as_published must be True or False, got {as_published!r}")
        if as_published and not design.PUBLISHED:
            raise ValueError(f"variant={variant!r} is not the paper's design: leave out as_published")

        self.scheduler = _chosen_scheduler(scheduler, num_train_timesteps, design.default_scheduler)
        if num_inference_steps is None:
            num_inference_steps = min(design.STEPS or self._most_steps, self._most_steps)
        check_count("num_inference_steps", num_inference_steps, high=self._most_steps)

        self.variant, self.up_factor, self.group_size = variant, up_factor, group_size
        self.num_inference_steps = num_inference_steps
        noisy = self.scheduler is not None
        self.sizes = Sizes(
            width, up_factor, group_size, keypoint_dim, symmetry_dim, coarse_dim, noisy, as_published
        )
        self.denoiser = design(self.sizes)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "scheduler" and hasattr(self, "sizes"):
            if not self.sizes.noisy:
                raise ValueError("this refiner has num_train_timesteps=0, so it cannot take a scheduler")
            schedulers.check_scheduler(value)
        super().__setattr__(name, value)

    @property
    def config(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON, with the scheduler as it is now."""
        sizes = {name: value for name, value in self.sizes._asdict().items() if name != "noisy"}
        return sizes | {
            "variant": self.variant,
            "num_train_timesteps": 0 if self.scheduler is None else self._most_steps,
            "num_inference_steps": self.num_inference_steps,
            "scheduler": None if self.scheduler is None else schedulers.scheduler_config(self.scheduler),
        }

    @property
    def _most_steps(self) -> int:
        return 1 if self.scheduler is None else self.scheduler.config["num_train_timesteps"]

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, folder: str | os.PathLike[str] = BUNDLED_REFINER, **hub_options: Any
    ) -> "SUMIRefiner":
        """Load a folder, a repository of the Hugging Face Hub or, by default, the bundled refiner."""
        return super().from_pretrained(folder, **hub_options)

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
        callback: Callable[[Tensor], None] | None = None,
        details: bool = False,
    ) -> Any:
        """Refine `coarse` (B, N, 3) to (B, N * up_factor, 3). The children of a point are adjacent rows.

        Args:
            keypoint_features, symmetry_features: (B, K, keypoint_dim) and (B, S, symmetry_dim).
            coarse_features: (B, N, coarse_dim). The paper's variant does not read them.
            target: (B, M, 3) or `Pointclouds`. Only the paper's variant reads it, in training, to make x_t.
            partial: the measured points, (B, P, 3) or `Pointclouds`; (0, 0, 0) rows are padding. The paper's
                variant does not read them, and the universal one needs them.
            initial: the host's own prediction, in any row order, which the result keeps. It has
                N * up_factor rows, or for the universal variant any number.
            num_inference_steps: 1 to T.
            generator: one, or one for each cloud. Without it, eval uses the same noise for every cloud.
            callback: called after each step with the cloud that would be returned if it were the last.
            details: return a `Refinement`, which `loss` takes, in place of its points.
        """
        coarse = _equal_clouds("coarse", coarse)
        check_rows("coarse", coarse, "B", "N", 3)
        batch, count, _ = coarse.shape
        features = keypoint_features, symmetry_features, coarse_features
        if not self.denoiser.COMES_TRAINED or any(rows is not None for rows in features):
            self._check_features("keypoint", keypoint_features, batch, "K")
            self._check_features("symmetry", symmetry_features, batch, "S")
            self._check_features("coarse", coarse_features, batch, count)
        if initial is not None:
            initial = _equal_clouds("initial", initial)
            rows = count * self.up_factor if self.denoiser.UPSAMPLES else "R"
            check_rows("initial", initial, batch, rows, 3)
        if partial is not None and not isinstance(partial, Surface):
            partial = Batch(*ops.as_padded(partial))
            check_rows("partial", partial.points, batch, "P", 3)
        steps = self.num_inference_steps if num_inference_steps is None else num_inference_steps
        check_count("num_inference_steps", steps, high=self._most_steps)
        if isinstance(generator, list) and len(generator) != batch:
            raise ValueError(f"generator must be one, or a list of {batch}, got a list of {len(generator)}")

        denoiser = self.denoiser
        steps = min(steps, MOST_UNROLLED_STEPS) if self.training else steps
        after_step = None if callback is None else lambda state: callback(denoiser.points(state))
        state = denoiser.prepare(Inputs(as_coordinates(coarse), initial, *features, partial, target), steps)
        state = denoiser.sample(state, Sampler(self.scheduler, steps, generator, self.training, after_step))
        points = denoiser.points(state)
        return Refinement(points, state) if details else points

    def loss(self, refinement: Refinement, target: Tensor) -> Tensor:
        """The scalar to minimise for a (B, M, 3) `target`: CD-L1, and whatever else the variant learns by."""
        return self.denoiser.loss(refinement.state, refinement.points, target).mean()

    def _check_savable(self) -> None:
        if self.scheduler is not None:
            schedulers.check_savable(self.scheduler)
            check_count("num_inference_steps", self.num_inference_steps, high=self._most_steps)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in [name for name in state_dict if name.startswith(prefix)]:
            state_dict[prefix + current_name(name.removeprefix(prefix))] = state_dict.pop(name)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _check_features(self, kind: str, features: Tensor | None, batch: int, rows: int | str) -> None:
        width = getattr(self.sizes, f"{kind}_dim")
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


def _chosen_scheduler(
    scheduler: Scheduler | dict[str, Any] | None, timesteps: int | None, default: Callable[[int], Scheduler]
) -> Scheduler | None:
    if scheduler is None:
        timesteps = DEFAULT_TIMESTEPS if timesteps is None else timesteps
        check_count("num_train_timesteps", timesteps, low=0, high=schedulers.MOST_TIMESTEPS)
        return default(timesteps) if timesteps else None
    chosen: Scheduler = (
        schedulers.scheduler_from_config(scheduler) if isinstance(scheduler, dict) else scheduler
    )
    schedulers.check_scheduler(chosen)
    if timesteps not in (None, own := chosen.config["num_train_timesteps"]):
        raise ValueError(f"num_train_timesteps is {timesteps}, but the scheduler has {own}: leave it out")
    return chosen
