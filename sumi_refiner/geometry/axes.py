"""Turning a cloud upright, and a camera's axes."""

from collections.abc import Sequence

import numpy as np

Vector = str | Sequence[float] | np.ndarray
Up = Vector


def upright(up: Up) -> np.ndarray:
    """The (3, 3) rotation for which `points @ rotation` has `up`, a signed axis or a vector, along +y."""
    vertical = _direction(up)
    across = np.eye(3)[1 if np.abs(vertical).argmax() == 0 else 0]
    across = across - (across @ vertical) * vertical
    across /= np.linalg.norm(across)
    return np.stack([across, vertical, np.cross(across, vertical)], axis=1)


def camera_axes(azimuth: float, elevation: float) -> np.ndarray:
    """The (3, 3) rows right, up and back of a camera that faces the origin. Angles are in radians."""
    level = np.cos(elevation)
    back = np.array([level * np.sin(azimuth), np.sin(elevation), level * np.cos(azimuth)])
    right = np.array([np.cos(azimuth), 0, -np.sin(azimuth)])
    return np.stack([right, np.cross(back, right), back])


def position(name: str, place: Vector) -> np.ndarray:
    """The (3,) point for "0,1.5,2" or three numbers."""
    vector = _numbers(place)
    if len(vector) != 3 or not np.isfinite(vector).all():
        raise ValueError(f"{name} must be three numbers, x, y and z, got {place!r}")
    return vector


def _numbers(vector: Vector) -> np.ndarray:
    try:
        return np.array([float(part) for part in (vector.split(",") if isinstance(vector, str) else vector)])
    except (TypeError, ValueError):
        return np.empty(0)


def _direction(up: Up) -> np.ndarray:
    """The (3,) unit vector for "z", "-y", "0,0,1" or three numbers."""
    if isinstance(up, str) and up.lower() in [sign + axis for sign in ("", "+", "-") for axis in "xyz"]:
        return np.eye(3)["xyz".index(up[-1].lower())] * (-1 if up[0] == "-" else 1)
    vector = _numbers(up)
    if len(vector) != 3 or not 0 < (length := np.hypot.reduce(vector)) < np.inf:
        raise ValueError(
            f"up must be one of x, y, z, -x, -y and -z, or a vector of three numbers, got {up!r}"
        )
    return vector / length
