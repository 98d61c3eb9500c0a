"""Replaying a whole completion, reverse loop included, as one CUDA graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

__all__ = ["capture"]


def capture(module: nn.Module, *inputs: Tensor | None, **options: Any) -> Callable[..., Any]:
    """Record `module(*inputs, **options)` once, and return a function that replays it on new tensors.

    The function takes the same tensors, in the same places and shapes; other options keep their recorded
    values. Record under `torch.autocast` to replay in that precision. It reads the module's weights as they
    are at each replay, and serves one thread at a time.
    """
    recorded = _tensors(inputs, options)
    if module.training or options.get("generator") is not None:
        raise ValueError("capture needs a module in eval mode and no generator: a replay repeats its noise")
    if not recorded or not all(tensor.is_cuda for tensor in recorded.values()):
        raise ValueError("capture needs example inputs, all on a CUDA device")
    inputs, options = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), (inputs, options))
    recorded = _tensors(inputs, options)

    graph = torch.cuda.CUDAGraph()
    # Autocast frees its cached weights when the caller's block ends, but the graph would go on reading them.
    precision = torch.autocast(
        "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
    )
    with torch.cuda.device(next(iter(recorded.values())).device), torch.no_grad(), precision:
        # Kernels compile and libraries allocate on their first calls, which a graph cannot hold.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):
                module(*inputs, **options)
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.graph(graph, stream=side):
            output = module(*inputs, **options)

    def replay(*new_inputs: Tensor | None, **new_options: Tensor) -> Any:
        given = _tensors(new_inputs, new_options)
        came, expected = ({key: tuple(t.shape) for key, t in found.items()} for found in (given, recorded))
        if came != expected:
            raise ValueError(f"this {type(module).__name__} was captured for shapes {expected}, got {came}")
        with torch.no_grad():
            for key, tensor in given.items():
                recorded[key].copy_(tensor)
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, output)

    return replay


def _tensors(inputs: tuple[Any, ...], options: dict[str, Any]) -> dict[int | str, Tensor]:
    arguments: list[tuple[int | str, Any]] = [*enumerate(inputs), *options.items()]
    return {key: value for key, value in arguments if isinstance(value, Tensor)}
