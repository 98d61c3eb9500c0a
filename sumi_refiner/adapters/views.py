"""Read a host's inner tensors while its own `forward` runs, leaving no hook or state on the host.

Each call works on a throwaway view that shares the host's weights, so threads and replicas cannot mix up
their features, and whatever `forward` stores on `self` is dropped with the view.
"""

from typing import Any

from torch import nn


def view_of(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy of `module` in which `attributes` hide the attributes and submodules of their names."""
    view = object.__new__(type(module))
    # `Module.compile` binds its compiled call to the original, which would bypass the view.
    vars(view).update(vars(module), _compiled_call_impl=None, **attributes)
    return view


class Tap:
    """Takes a submodule's place in a view, and keeps what that submodule returns."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.output: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.output = self.module(*args, **kwargs)
        return self.output
