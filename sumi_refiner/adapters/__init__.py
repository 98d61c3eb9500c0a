"""Use SUMI inside any completion network, without editing or compiling it."""

from .host import HostAdapter, HostClouds, HostSizes
from .launching.extensions import install_extensions
from .patching import patch, register_models, unpatch

__all__ = [
    "HostAdapter",
    "HostClouds",
    "HostSizes",
    "install_extensions",
    "patch",
    "register_models",
    "unpatch",
]
