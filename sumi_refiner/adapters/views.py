"""Read a host's inner tensors while its own `forward` runs, leaving no hook or state on the host.

Each call works on a throwaway view that shares the host's weights, so threads and replicas cannot mix up
their features, and whatever `forward` stores on `self` is dropped with the view.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import nn


def tapped_view(host: nn.Module, taps: Sequence[str], outputs: dict[str, Any]) -> nn.Module:
    """A view of `host` whose submodules at the dotted names `taps` put what they return into `outputs`."""
    view = _view_of(host)
    for tap in taps:
        module = view
        for name in tap.split("."):
            module._modules[name] = module = _view_of(module._modules[name])
        module._forward_hooks = OrderedDict(module._forward_hooks)
        module._forward_hooks[tap] = functools.partial(_keep, outputs, tap)
    return view


def _view_of(module: Any) -> Any:
    view = object.__new__(type(module))
    # `Module.compile` binds its compiled call to the original, which would bypass the view.
    vars(view).update(vars(module), _compiled_call_impl=None, _modules=module._modules.copy())
    return view


def _keep(outputs: dict[str, Any], tap: str, module: nn.Module, inputs: Any, output: Any) -> None:
    outputs[tap] = output
