"""What the variants that upsample share: their frame, their groups of output rows, and their result."""

from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.frame import Frame, spread_frame
from sumi_refiner.geometry.order import children_in_order
from sumi_refiner.nn.upsampler import Prediction, Upsampler
from sumi_refiner.variants.base import Inputs, Sizes, Variant


class Layout(NamedTuple):
    """The caller's `initial` (B, R, 3), and its rows as (B, M, group_size, 3) `groups` in `frame`.

    `start` (B, M, 3) holds the groups' centres, which are what is diffused. `order` (B, R) is the row of
    `initial` behind each row of the groups, or None where they are the same.
    """

    frame: Frame
    initial: Tensor
    groups: Tensor
    start: Tensor
    order: Tensor | None


class HasPrediction(Protocol):
    @property
    def layout(self) -> Layout: ...

    @property
    def prediction(self) -> Prediction: ...


State = TypeVar("State", bound=HasPrediction)


class Upsampling(Variant[State]):
    """Diffuses `split` points for each coarse point, and each takes a group of output rows along."""

    # The root-mean-square radius of the coarse cloud in the variant's frame.
    RADIUS: ClassVar[float]
    # How many tangent planes a prediction has for each point.
    TANGENT_PLANES: ClassVar[int]

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.up_factor, self.group_size = sizes.up_factor, sizes.group_size
        self.split = sizes.up_factor // sizes.group_size
        self.feature_width = sizes.width  # Of a prediction's features, unless `build` says otherwise.
        self.build(sizes)
        # Last, since a stored run lists its optimiser's state in the order of the weights.
        self.group_upsampler = (
            Upsampler(self.feature_width, self.group_size, self.TANGENT_PLANES)
            if self.group_size > 1
            else None
        )

    def build(self, sizes: Sizes) -> Any:
        """Make the variant's own layers."""
        raise NotImplementedError

    def lay_out(self, inputs: Inputs) -> Layout:
        coarse, initial, order = inputs.coarse, inputs.initial, None
        frame = spread_frame(coarse, self.RADIUS)
        if initial is None:
            initial = coarse.repeat_interleave(self.up_factor, dim=1)
            rows = frame.enter(initial.detach())
        else:
            rows = frame.enter(initial.detach().to(coarse.dtype))
            order = children_in_order(frame.enter(coarse.detach()), rows)
            rows = ops.gather_rows(rows, order)
        groups = rows.unflatten(1, (-1, self.group_size))
        return Layout(frame, initial, groups, groups.mean(dim=2), order)

    def diffused_points(self, state: State) -> Tensor:
        """x_f (B, M, 3): the points that the groups follow, in the caller's frame."""
        frame, initial, groups, start, order = state.layout
        rows = initial if order is None else ops.gather_rows(initial, order)
        return rows.reshape_as(groups).mean(dim=2) + (state.prediction.points - start) * frame.scale

    def points(self, state: State) -> Tensor:
        frame, initial, groups, start, order = state.layout
        moves = (state.prediction.points - start)[:, :, None]
        if self.group_upsampler is not None:
            moves = moves + self.group_upsampler(state.prediction, groups - start[:, :, None])
        moves = moves.flatten(1, 2)
        if order is not None:
            moves = torch.zeros_like(moves).scatter(1, order[..., None].expand_as(moves), moves)
        return initial + moves * frame.scale
