"""The frame in which a cloud's bounding box is centred on the origin, with a longest side of 1."""

from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    """The (3,) float64 `centre` of a bounding box, and its longest side."""

    centre: np.ndarray
    size: float

    @classmethod
    def around(cls, points: np.ndarray) -> "Box":
        """The box of (N, 3) points."""
        by_axis = np.ascontiguousarray(np.transpose(points), dtype=np.float64)  # Several times as fast.
        low, high = by_axis.min(axis=1), by_axis.max(axis=1)
        return cls((low + high) / 2, float((high - low).max()))

    def enter(self, points: np.ndarray) -> np.ndarray:
        """Express (N, 3) points in the box's frame, in float64."""
        return (points - self.centre) / self.size

    def leave(self, points: np.ndarray) -> np.ndarray:
        """Undo `enter`."""
        return points.astype(np.float64) * self.size + self.centre
