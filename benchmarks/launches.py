"""Count the computing operations of a call on the CUDA path, with no card: python -m benchmarks.launches

The tensors are on the meta device, so reading a value back is an error. Each of torch's operations counts
once, unless it only makes a view or reserves memory, and so does each launch of a Triton kernel.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sumi_refiner import SUMICompletion, SUMIRefiner, refine
from sumi_refiner.ops import dispatch, fusion, triton_backend
from sumi_refiner.pipeline import refinement
from sumi_refiner.weights import BUNDLED

_FREE = {"empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view"}
_SEARCHES = {"knn": dispatch._knn, "farthest_points": dispatch._farthest_points}


class _Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        if function.namespace == "sumi_refiner":
            with self:
                return _SEARCHES[name](*args)
        result = function(*args, **(kwargs or {}))
        on_device = any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves(result))
        if on_device and not function.is_view and name not in _FREE:
            self.counts[name] += 1
        return result


def launches(call: Callable[[], object]) -> Counter[str]:
    """The operations of `call` on meta tensors, by name."""
    mode = _Counting()

    def counted(
        name: str, times: int = 1, result: Callable[..., Any] = lambda *_: None
    ) -> Callable[..., Any]:
        def stand_in(*args: Any, **_: Any) -> Any:
            mode.counts[name] += times
            return result(*args)

        return stand_in

    def compile_program(program: Any) -> Callable[..., None]:
        return counted("fused")

    stand_ins = [
        (torch, "is_autocast_enabled", lambda *_: False),  # The meta device has no autocast to ask about.
        (torch, "autocast", lambda *_, **__: nullcontext()),
        (fusion, "_compiler", lambda device: compile_program),
        (dispatch, "load_backend", lambda *_: triton_backend),
        (triton_backend, "_launch", counted("search")),
        # On CUDA it is one kernel, and on the meta device its parts.
        (
            functional,
            "scaled_dot_product_attention",
            counted("attention", result=lambda query, *_: torch.empty_like(query)),
        ),
        # `refine` copies the two clouds, and checks them on the CPU.
        (refinement, "_fault", counted("copy to the host", 2)),
    ]
    with ExitStack() as stack:
        stack.callback(fusion._plan.cache_clear)
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        with torch.no_grad(), mode:
            call()
    return mode.counts


def calls() -> Iterator[tuple[str, Callable[[], object]]]:
    def cloud(count: int, channels: int = 3) -> Tensor:
        return torch.empty(1, count, channels, device="meta")

    universal = SUMIRefiner.from_pretrained().to("meta")
    yield "refine, 16,384 points", lambda: refine(cloud(16384), cloud(2048), model=universal)
    local = SUMIRefiner(128, 128).eval().to("meta")
    yield (
        "the local refiner",
        lambda: local(cloud(1024), cloud(512, 128), cloud(512, 128), partial=cloud(2048)),
    )
    plain = SUMICompletion(512, 1536, 12288, frame="scan", refiner_width=96, depth=7).eval().to("meta")
    yield "the network with an upsampler", lambda: plain(cloud(2048))
    network = SUMICompletion.from_pretrained(BUNDLED).to("meta")
    yield "the bundled network", lambda: network(cloud(2048))


if __name__ == "__main__":
    print(
        tabulate(
            [(name, launches(call).total()) for name, call in calls()], ["one cloud", "operations"], "github"
        )
    )
