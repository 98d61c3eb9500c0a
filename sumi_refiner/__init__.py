"""SUMI: a diffusion module that refines the output of point cloud completion networks."""

__version__ = "0.1.0"
