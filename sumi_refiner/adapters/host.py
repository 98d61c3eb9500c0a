"""`HostAdapter`, which says where a host keeps its clouds and features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .results import as_rows, find_dense, is_cloud, no_cloud, with_cloud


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

    As it is, it takes the first tensor given to `forward` for the scan, and refines the largest other cloud
    that `forward` returns, alone or in sequences and dicts. Either may be (B, N, 3) or (B, 3, N). An adapter
    keeps no state.
    """

    # Dotted names of the submodules whose outputs `read` needs.
    taps: Sequence[str] = ()
    # For a host that uses its dense cloud inside `forward`: the submodule that makes it. `read` and `write`
    # then get that module's output, and the host goes on with the refined cloud.
    dense_from: str | None = None
    _scan: Tensor | None = None

    def sizes(self, host: nn.Module) -> HostSizes:
        return HostSizes()

    def scan(self, *args: Any, **kwargs: Any) -> Tensor:
        """The (B, P, 3) measured points, from the arguments of the host's `forward`."""
        first = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if first is None or not is_cloud(first):
            raise no_cloud("the first tensor given to forward must be", first, "scan")
        return as_rows(first)

    def read(self, result: Any, tapped: dict[str, Any]) -> HostClouds:
        """Find the clouds in the `result` of `forward`, and in the output of each of `taps`."""
        return HostClouds(find_dense(result, self._scan)[1])

    def write(self, result: Any, refined: Tensor) -> Any:
        """`result` with the (B, N, 3) `refined` cloud in the dense one's place."""
        return with_cloud(result, find_dense(result, self._scan)[0], refined)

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

    def _given(self, scan: Tensor) -> "HostAdapter":
        """A copy for one call, which can tell a host's prediction from the `scan` that it hands back."""
        adapter = object.__new__(type(self))
        vars(adapter).update(vars(self), _scan=scan)
        return adapter
