"""Use SUMI inside AdaPoinTr or SymmCompletion without editing or compiling them."""

from .extensions import install_extensions

__all__ = ["install_extensions"]
