"""Use SUMI inside AdaPoinTr or SymmCompletion without editing or compiling them."""

from .launching.extensions import install_extensions
from .patching import patch, register_models, unpatch

__all__ = ["install_extensions", "patch", "register_models", "unpatch"]
