"""Pictures of a completion, with measured and generated points told apart (the `view` extra)."""

import html
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from sumi_refiner._atomic import atomic_path
from sumi_refiner.geometry.axes import Up, camera_axes, upright
from sumi_refiner.geometry.box import Box
from sumi_refiner.io import as_points
from sumi_refiner.io.cloud import GENERATED_COLOUR

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from plotly.graph_objects import Figure as RotatableFigure

MEASURED_COLOUR = (58, 123, 213)
LIBRARIES = {".png": "matplotlib", ".html": "plotly"}

_MOST_DRAWN = 50_000  # points of each kind
_SIDES = ((30, 20), (120, 20), (210, 20), (30, 80))  # degrees round the object and above the horizon
_PIXELS = 440
_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
</head>
<body style="margin: 0; height: 100vh; overflow: hidden">{plot}</body>
</html>
"""


def show(
    measured: ArrayLike,
    generated: ArrayLike,
    path: str | os.PathLike[str] | None = None,
    *,
    title: str = "",
    up: Up = "y",
) -> "RotatableFigure | None":
    """Draw (N, 3) measured and (M, 3) generated points.

    With no `path`, return a figure to rotate, which a notebook displays. A .html path gets that figure as one
    page that needs no network, and a .png path gets views from several sides.
    """
    title = title.encode(errors="replace").decode()  # a file's name may hold bytes that are not text
    if path is None:
        return _rotatable(measured, generated, title, up)
    suffix = Path(path).suffix.lower()
    if suffix not in LIBRARIES:
        raise ValueError(f"cannot write {path}: end a picture's name in .png or .html")
    with atomic_path(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if suffix == ".png":
            figure(measured, generated, title=title, up=up).savefig(temporary, dpi="figure")
        else:
            plot = _rotatable(measured, generated, title, up).to_html(
                full_html=False, include_plotlyjs=True, config={"displayModeBar": False, "responsive": True}
            )
            temporary.write_text(_PAGE.format(title=html.escape(title), plot=plot), encoding="utf-8")
    return None


def figure(measured: ArrayLike, generated: ArrayLike, *, title: str = "", up: Up = "y") -> "Figure":
    """A matplotlib figure from several sides: the scan in the upper row, its completion in the lower."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    clouds, labels = _framed(measured, generated, up)
    picture = Figure(figsize=(3 * len(_SIDES), 6.5), dpi=120, facecolor="white", layout="constrained")
    rows = picture.subplots(2, len(_SIDES), subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    cameras = [_camera(*side) for side in _SIDES]
    reach = max(np.abs(np.concatenate(clouds) @ camera[:, :2]).max() for camera in cameras) * 1.05 or 1.0
    for axes, name, shown in zip(rows, ["scan", "completed"], [clouds[:1], clouds], strict=True):
        axes[0].set_ylabel(name, fontsize=13)
        for axis, camera in zip(axes, cameras, strict=True):
            axis.imshow(_render([cloud @ camera / reach for cloud in shown]))
    colours = np.array([MEASURED_COLOUR, GENERATED_COLOUR]) / 255
    handles = [Patch(color=colour, label=label) for colour, label in zip(colours, labels, strict=True)]
    picture.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False, fontsize=12)
    if title:
        picture.suptitle(title, fontsize=14, parse_math=False)
    return picture


def _framed(measured: ArrayLike, generated: ArrayLike, up: Up) -> tuple[list[np.ndarray], list[str]]:
    """Both clouds thinned, with y up, inside the cube from -1 to 1; and a label for each."""
    clouds, labels = [], []
    for name, points in (("measured", measured), ("generated", generated)):
        cloud = as_points(points, name).astype(np.float64, copy=False)
        labels.append(f"{name} ({len(cloud):,} points)")
        cloud = cloud[
            np.random.default_rng(0).choice(len(cloud), min(len(cloud), _MOST_DRAWN), replace=False)
        ]
        clouds.append(cloud[np.isfinite(cloud).all(axis=1)] @ upright(up))
    both = np.concatenate(clouds)
    if not len(both):
        raise ValueError("there is no finite point to draw")
    box = Box.around(both)
    return [2 * box._replace(size=box.size or 1.0).enter(cloud) for cloud in clouds], labels


def _camera(azimuth: float, elevation: float) -> np.ndarray:
    """The (3, 3) matrix whose columns point right, down and at the viewer."""
    return camera_axes(*np.radians([azimuth, elevation])).T * [1, -1, 1]


def _render(clouds: list[np.ndarray]) -> np.ndarray:
    """Draw measured and perhaps generated points, in camera coordinates, as shaded beads: (H, W, 3)."""
    radius = 3
    down, across = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    inside = down**2 + across**2 <= radius**2 + 1
    down, across = down[inside], across[inside]
    bulge = np.sqrt(radius**2 + 1 - down**2 - across**2) * 2 / _PIXELS

    # One layer of nearness for each cloud, over a white one that is behind everything.
    layers = np.full((len(clouds) + 1, _PIXELS * _PIXELS), -3.0)
    for layer, cloud in zip(layers[1:], clouds, strict=True):
        column, row = np.rint((cloud[:, :2].T + 1) / 2 * (_PIXELS - 1)).astype(int)[..., None]
        pixels = (row + down).clip(0, _PIXELS - 1) * _PIXELS + (column + across).clip(0, _PIXELS - 1)
        np.maximum.at(layer, pixels.ravel(), (cloud[:, 2:] + bulge).ravel())
    nearness = layers.max(axis=0).reshape(_PIXELS, _PIXELS)
    layers[1, layers[1] > -3] += 0.04  # where both lie on one surface, show what was measured
    kind = layers.argmax(axis=0).reshape(_PIXELS, _PIXELS)

    # Eye-dome lighting: a pixel darkens where its neighbours are nearer, which draws edges and slopes.
    shifts = [(step * sign, axis) for step in (1, 3, 7) for sign in (1, -1) for axis in (0, 1)]
    shadow = np.mean([(np.roll(nearness, *shift) - nearness).clip(0, 0.12) for shift in shifts], axis=0)
    light = np.where(kind == 0, 1, np.exp(-12 * shadow) * (0.95 + 0.12 * nearness))
    palette = np.array([(255, 255, 255), MEASURED_COLOUR, GENERATED_COLOUR]) / 255
    return (palette[kind] * light[..., None]).clip(0, 1)


def _rotatable(measured: ArrayLike, generated: ArrayLike, title: str, up: Up) -> "RotatableFigure":
    from plotly import graph_objects

    picture = graph_objects.Figure()
    clouds, labels = _framed(measured, generated, up)
    for cloud, label, colour in zip(clouds, labels, (MEASURED_COLOUR, GENERATED_COLOUR), strict=True):
        # plotly turns its scenes about z. It cannot light points, so they are outlined and shaded by height.
        x, y, z = (cloud @ upright("z").T).astype(np.float32).T
        shades = [f"rgb{tuple(round(channel * share) for channel in colour)}" for share in (0.55, 1)]
        marker = {"size": 2.5, "color": z, "colorscale": shades, "cmin": -1.5, "cmax": 0.8}
        marker["line"] = {"width": 1, "color": shades[0]}
        picture.add_scatter3d(
            x=x, y=y, z=z, mode="markers", marker=marker, hoverinfo="skip", name=label, legendgroup=label,
            showlegend=False,
        )  # fmt: skip
        # A colour scale has no swatch, so an empty trace of the same group stands in the legend.
        picture.add_scatter3d(
            x=[None], y=[None], z=[None], mode="markers", marker={"size": 8, "color": shades[1]}, name=label,
            legendgroup=label,
        )  # fmt: skip
    axis = {"visible": False, "range": [-1.05, 1.05]}
    # plotly reads a title as HTML, and what is between dollar signs as TeX.
    plain_title = html.escape(title, quote=False).replace("$", "&#36;")
    hint = "Drag to turn, scroll to zoom, and click a name to hide its points."
    return picture.update_layout(
        template="none",
        title={"text": plain_title, "x": 0.5},
        margin={"l": 0, "r": 0, "t": 50, "b": 0},
        legend={"x": 0.01, "y": 0.99},
        annotations=[{"text": hint, "showarrow": False, "x": 0.5, "y": 0.01, "font": {"color": "#666"}}],
        scene={
            **dict.fromkeys(["xaxis", "yaxis", "zaxis"], axis),
            "aspectmode": "cube",
            "dragmode": "turntable",
            "camera": {"eye": {"x": 0.8, "y": -1.35, "z": 0.6}},
        },
    )
