"""Turning a cloud upright, and a camera's axes."""

import numpy as np


def upright(up: str) -> np.ndarray:
    """The (3, 3) rotation for which `points @ rotation` has the signed axis `up` along +y."""
    if up.lower() not in [sign + axis for sign in ("", "+", "-") for axis in "xyz"]:
        raise ValueError(f"up must be one of x, y, z, -x, -y and -z, got {up!r}")
    axis = "xyz".index(up[-1].lower())
    vertical = np.eye(3)[axis] * (-1 if up[0] == "-" else 1)
    across = np.eye(3)[1 if axis == 0 else 0]
    return np.stack([across, vertical, np.cross(across, vertical)], axis=1)


def camera_axes(azimuth: float, elevation: float) -> np.ndarray:
    """The (3, 3) rows right, up and back of a camera that faces the origin. Angles are in radians."""
    level = np.cos(elevation)
    back = np.array([level * np.sin(azimuth), np.sin(elevation), level * np.cos(azimuth)])
    right = np.array([np.cos(azimuth), 0, -np.sin(azimuth)])
    return np.stack([right, np.cross(back, right), back])
