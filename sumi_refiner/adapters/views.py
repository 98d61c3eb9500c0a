"""Read or replace a host's inner tensors while its own `forward` runs, leaving no hook or state on the host.

Each call works on a throwaway view that shares the host's weights, so threads and replicas cannot mix up
their features, and whatever `forward` stores on `self` is dropped with the view.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn


def tapped_view(host: nn.Module, taps: Sequence[str], outputs: dict[str, Any]) -> Any:
    """A view of `host` whose submodules at the dotted names `taps` put what they return into `outputs`."""
    return hooked_view(host, {tap: functools.partial(_keep, outputs, tap) for tap in taps})


def hooked_view(host: nn.Module, hooks: Mapping[str, Callable[[Any], Any]]) -> Any:
    """A view of `host` in which each named submodule returns what its hook makes of its output."""
    view = _view_of(host)
    for path, hook in hooks.items():
        module = view
        for name in path.split("."):
            module._modules[name] = module = _view_of(module._modules[name])
        module._forward_hooks = OrderedDict(module._forward_hooks)
        module._forward_hooks[path, len(module._forward_hooks)] = functools.partial(_on_output, hook)
    return view


def replaying_view(host: nn.Module, outputs: Mapping[str, Any]) -> Any:
    """A view of `host` in which the named children do not run, but return these `outputs`."""
    view = _view_of(host)
    view._modules.update({name: _Replay(output) for name, output in outputs.items()})
    return view


class _Replay(nn.Module):
    def __init__(self, output: Any) -> None:
        super().__init__()
        self.output = output

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.output


def _view_of(module: Any) -> Any:
    view = object.__new__(type(module))
    # `Module.compile` binds its compiled call to the original, which would bypass the view.
    vars(view).update(vars(module), _compiled_call_impl=None, _modules=module._modules.copy())
    return view


def _on_output(hook: Callable[[Any], Any], module: nn.Module, inputs: Any, output: Any) -> Any:
    return hook(output)


def _keep(outputs: dict[str, Any], tap: str, output: Any) -> Any:
    outputs[tap] = output
    return output
