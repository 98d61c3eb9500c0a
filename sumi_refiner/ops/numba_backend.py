"""The CPU back end."""

from sumi_refiner.ops.torch_backend import farthest_points, knn

__all__ = ["farthest_points", "knn"]
