"""`HostAdapter`, which says where a host keeps its clouds and features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class HostSizes(NamedTuple):
    """What a refiner must know of a host before it runs. Leave out what the host lacks.

    The variants that upsample need `coarse_points` and `up_factor`. The rest are the widths of the features.
    """

    coarse_points: int | None = None
    up_factor: int | None = None
    keypoint_dim: int | None = None
    symmetry_dim: int | None = None
    coarse_dim: int | None = None


class HostClouds(NamedTuple):
    """The `dense` cloud (B, N, 3) to refine, and whatever else `HostSizes` promised, all channels-last."""

    dense: Tensor
    coarse: Tensor | None = None
    keypoint_features: Tensor | None = None
    symmetry_features: Tensor | None = None
    coarse_features: Tensor | None = None


class HostAdapter:
    """Connects `patch` to a network. Subclass it, and override what differs for yours.

    As it is, it takes the first tensor given to `forward` for the scan, and refines the tensor that `forward`
    returns, or the last of a sequence. Either may be (B, N, 3) or (B, 3, N). An adapter keeps no state.
    """

    # Dotted names of the submodules whose outputs `read` needs.
    taps: Sequence[str] = ()

    def sizes(self, host: nn.Module) -> HostSizes:
        return HostSizes()

    def scan(self, *args: Any, **kwargs: Any) -> Tensor:
        """The (B, P, 3) measured points, from the arguments of the host's `forward`."""
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        return _as_rows(first, "the first tensor given to forward", "scan")

    def read(self, result: Any, tapped: dict[str, Any]) -> HostClouds:
        """Find the clouds in the `result` of `forward`, and in the output of each of `taps`."""
        return HostClouds(_as_rows(_last(result), "what forward returns last", "read and write"))

    def write(self, result: Any, refined: Tensor) -> Any:
        """`result` with the (B, N, 3) `refined` cloud in the dense one's place."""
        refined = refined if _last(result).shape[2] == 3 else refined.mT
        return refined if isinstance(result, Tensor) else like(result, [*result[:-1], refined])

    def run(self, host: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the host's own `forward`."""
        return host.host_class.forward(host, *args, **kwargs)

    def loss(self, host: Any, result: Any, *args: Any, **kwargs: Any) -> Any:
        """Call the host's own `get_loss`, if it has one, with the refined cloud in `result`."""
        return host.host_class.get_loss(host, result, *args, **kwargs)

    def attach(self, host: nn.Module) -> None:
        """Make any repair that the host needs to train with a refiner."""

    def detach(self, host: nn.Module) -> None:
        """Undo `attach`."""


def like(sequence: Sequence[Any], items: list[Any]) -> Sequence[Any]:
    """`items` in the kind of `sequence` that the host returns."""
    if hasattr(sequence, "_make"):
        return sequence._make(items)
    return items if isinstance(sequence, list) else tuple(items)


def _last(result: Any) -> Any:
    return result[-1] if isinstance(result, list | tuple) and result else result


def _as_rows(value: Any, what: str, methods: str) -> Tensor:
    if isinstance(value, Tensor) and value.ndim == 3 and 3 in value.shape[1:]:
        return value if value.shape[2] == 3 else value.mT
    came = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ValueError(
        f"{what} must be a (B, N, 3) cloud, but is {came}: "
        f"give patch(model, adapter=...) a HostAdapter with its own {methods}"
    )
