"""What every variant is given, and the calls that it answers."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from sumi_refiner.diffusion import Sampler
from sumi_refiner.geometry.surface import Surface
from sumi_refiner.metrics import chamfer_l1
from sumi_refiner.ops.clouds import Batch
from sumi_refiner.schedulers import Scheduler

State = TypeVar("State")


class Sizes(NamedTuple):
    """The settings of `SUMIRefiner` that shape a variant's layers. `noisy` is false when T is 0."""

    width: int
    up_factor: int
    group_size: int
    keypoint_dim: int | None
    symmetry_dim: int | None
    coarse_dim: int | None
    noisy: bool
    as_published: bool


class Inputs(NamedTuple):
    """The checked arguments of `SUMIRefiner.forward`, in the caller's frame."""

    coarse: Tensor
    initial: Tensor | None
    keypoint_features: Tensor | None
    symmetry_features: Tensor | None
    coarse_features: Tensor | None
    partial: Batch | Surface | None
    target: Any


class Variant(nn.Module, ABC, Generic[State]):
    """One design of the denoiser. All that a call knows is in its state: nothing is kept on the module."""

    WIDTH: ClassVar[int]
    # The default step count. None is every timestep.
    STEPS: ClassVar[int | None] = 2
    # Whether it makes `up_factor` points of each coarse point, or else moves those of a finished cloud.
    UPSAMPLES: ClassVar[bool] = True
    # Whether the bundled weights are its own. It then suits any host, and their features are optional.
    COMES_TRAINED: ClassVar[bool] = False
    READS_COARSE_FEATURES: ClassVar[bool] = True
    TRAINS_ON_TARGET: ClassVar[bool] = False
    # Whether it is the paper's design, and so can be built `as_published`.
    PUBLISHED: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()

    @staticmethod
    @abstractmethod
    def default_scheduler(timesteps: int) -> Scheduler: ...

    @abstractmethod
    def prepare(self, inputs: Inputs, steps: int) -> State:
        """Do, once, the work that does not depend on x_t."""

    @abstractmethod
    def step(self, state: State, x_t: Tensor | None, time: Tensor | None) -> tuple[Tensor, State]:
        """Predict x0 from x_t, both (B, M, 3), at `time` t / T (B,). When T is 0, both may be None."""

    @abstractmethod
    def sample(self, state: State, sampler: Sampler) -> State:
        """Hand `step` to the sampler, with where the reverse process starts."""

    @abstractmethod
    def points(self, state: State) -> Tensor:
        """The (B, N, 3) cloud of the latest step, in the caller's frame and row order."""

    def loss(self, state: State, points: Tensor, target: Tensor) -> Tensor:
        """What to minimise, (B,), for the `points` of the last `state` and a (B, M, 3) `target`."""
        return chamfer_l1(points, target)
