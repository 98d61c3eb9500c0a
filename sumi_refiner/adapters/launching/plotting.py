"""Two calls that the hosts draw their validation pictures with, and numpy and matplotlib have removed."""

import importlib.util
from typing import Any

import numpy as np


def restore_plotting_calls() -> None:
    """Bring back the binary mode of `numpy.fromstring` and `FigureCanvasAgg.tostring_rgb`, process-wide."""
    from_text = np.fromstring

    def fromstring(string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> np.ndarray:
        if sep:
            return from_text(string, dtype, count, sep=sep)
        return np.frombuffer(string, dtype, count).copy()

    np.fromstring = fromstring  # type: ignore[assignment]

    if importlib.util.find_spec("matplotlib"):
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        FigureCanvasAgg.tostring_rgb = _tostring_rgb  # type: ignore[attr-defined]


def _tostring_rgb(canvas: Any) -> bytes:
    return np.asarray(canvas.buffer_rgba())[..., :3].tobytes()
