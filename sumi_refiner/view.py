"""Pictures of a completion, and of several methods' side by side (the `view` extra)."""

import html
import os
import warnings
from collections.abc import Mapping, Sequence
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

__all__ = ["figure", "grid", "show"]

MEASURED_COLOUR = (58, 123, 213)
LIBRARIES = {".png": "matplotlib", ".html": "plotly"}
AZIMUTH, ELEVATION = 50.0, 25.0  # of the camera of `grid`

_DOUBTFUL_COLOUR = (150, 40, 170)
_TRUTH_COLOUR = (150, 160, 165)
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
    confidence: ArrayLike | None = None,
) -> "RotatableFigure | None":
    """Draw (N, 3) measured and (M, 3) generated points, which turn purple as their (M,) `confidence` falls.

    With no `path`, return a figure to rotate, which a notebook displays. A .html path gets that figure as one
    page that needs no network, and a .png path gets views from several sides.
    """
    title = _text(title)
    if path is None:
        return _rotatable(measured, generated, title, up, confidence)
    suffix = Path(path).suffix.lower()
    if suffix not in LIBRARIES:
        raise ValueError(f"cannot write {path}: end a picture's name in .png or .html")
    if suffix == ".png":
        _save(figure(measured, generated, title=title, up=up, confidence=confidence), path)
        return None
    plot = _rotatable(measured, generated, title, up, confidence).to_html(
        full_html=False, include_plotlyjs=True, config={"displayModeBar": False, "responsive": True}
    )
    with atomic_path(path) as temporary:
        temporary.write_text(_PAGE.format(title=html.escape(title), plot=plot), encoding="utf-8")
    return None


def figure(
    measured: ArrayLike,
    generated: ArrayLike,
    *,
    title: str = "",
    up: Up = "y",
    confidence: ArrayLike | None = None,
) -> "Figure":
    """A matplotlib figure from several sides: the scan in the upper row, its completion in the lower."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    clouds, labels = _framed([("measured", measured), ("generated", generated)], up)
    chances = _drawn_confidence(generated, confidence)
    paint = (
        GENERATED_COLOUR
        if chances is None
        else _DOUBTFUL_COLOUR + chances[:, None] * np.subtract(GENERATED_COLOUR, _DOUBTFUL_COLOUR)
    )
    picture = Figure(figsize=(3 * len(_SIDES), 6.5), dpi=120, facecolor="white", layout="constrained")
    rows = picture.subplots(2, len(_SIDES), subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
    cameras = [_camera(*side) for side in _SIDES]
    reach = max(np.abs(np.concatenate(clouds) @ camera[:, :2]).max() for camera in cameras) * 1.05 or 1.0
    for axes, name, shown in zip(rows, ["scan", "completed"], [clouds[:1], clouds], strict=True):
        axes[0].set_ylabel(name, fontsize=13)
        for axis, camera in zip(axes, cameras, strict=True):
            axis.imshow(
                _render([cloud @ camera / reach for cloud in shown], [MEASURED_COLOUR, paint][: len(shown)])
            )
    colours = np.array([MEASURED_COLOUR, GENERATED_COLOUR]) / 255
    handles = [Patch(color=colour, label=label) for colour, label in zip(colours, labels, strict=True)]
    if chances is not None:
        handles.append(Patch(color="#" + bytes(_DOUBTFUL_COLOUR).hex(), label="low confidence"))
    picture.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False, fontsize=12)
    if title:
        picture.suptitle(title, fontsize=14, parse_math=False)
    return picture


def grid(
    methods: Mapping[str, Sequence[ArrayLike]],
    path: str | os.PathLike[str] | None = None,
    *,
    scans: Sequence[ArrayLike],
    truths: Sequence[ArrayLike] | None = None,
    names: Sequence[str] | None = None,
    up: Up = "y",
    azimuth: float = AZIMUTH,
    elevation: float = ELEVATION,
) -> "Figure":
    """Draw a row for each shape, and a column for its scan, each method and its truth, under one camera.

    A row has one scale, at which none of its points is cut off. The figure is returned, and written to a .png
    or .pdf `path`.

    Args:
        methods: by name, an (N, 3) cloud for each shape. So are `scans` and `truths`.
        names: a label for each row.
        azimuth, elevation: the camera's degrees round the `up` axis and above the horizon.
    """
    from matplotlib.figure import Figure

    if path is not None:
        check_grid_path(path)
    if not np.isfinite([azimuth, elevation]).all():
        raise ValueError(f"azimuth and elevation must be finite degrees, got {azimuth} and {elevation}")
    columns = [("Input", scans, MEASURED_COLOUR)]
    columns += [(_text(name), clouds, GENERATED_COLOUR) for name, clouds in methods.items()]
    columns += [] if truths is None else [("Ground truth", truths, _TRUTH_COLOUR)]
    counts = [(title, len(clouds)) for title, clouds, _ in columns] + (
        [("names", len(names))] if names else []
    )
    if not len(scans) or any(count != len(scans) for _, count in counts):
        found = ", ".join(f"{count} in {title}" for title, count in counts)
        raise ValueError(f"each column needs a cloud for each of at least one shape, got {found}")

    size = (1.6 * len(columns) + 0.2, 1.6 * len(scans) + 0.3)
    picture = Figure(figsize=size, dpi=250, facecolor="white", layout="constrained")
    blank = {"xticks": [], "yticks": [], "frame_on": False}
    panels = picture.subplots(len(scans), len(columns), squeeze=False, subplot_kw=blank)
    camera = _camera(azimuth, elevation)
    for row, axes in enumerate(panels):
        seen = [
            cloud @ camera for cloud in _framed([(title, clouds[row]) for title, clouds, _ in columns], up)[0]
        ]
        box = Box.around(np.concatenate(seen) * [1, 1, 0])
        zoom = 1.9 / (box.size or 1.0)
        for axis, cloud, (_, _, colour) in zip(axes, seen, columns, strict=True):
            # Depth is not enlarged: that of a shape seen end on would reach behind the background.
            placed = (cloud - box.centre) * [zoom, zoom, 1]
            axis.imshow(_render([placed], [colour]), interpolation="none")
        if names:
            axes[0].set_ylabel(_text(names[row]), fontsize=_fitting(names[row], 9), parse_math=False)
    font = min(_fitting(title, 12) for title, _, _ in columns)
    for axis, (title, _, _) in zip(panels[0], columns, strict=True):
        axis.set_title(title, fontsize=font, parse_math=False)
    if path is not None:
        _save(picture, path)
    return picture


def check_grid_path(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in (".png", ".pdf"):
        raise ValueError(f"cannot write {path}: end a figure's name in .png or .pdf")


def _fitting(label: str, most: float) -> float:
    """The font size at which `label` is no longer than a panel of `grid`."""
    return min(most, 175 / max(len(label), 1))


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()  # a file's name may hold bytes that are not text


def _save(picture: "Figure", path: str | os.PathLike[str]) -> None:
    from matplotlib import rc_context

    # Publishers refuse the Type 3 fonts that are matplotlib's default.
    with atomic_path(path) as temporary, warnings.catch_warnings(), rc_context({"pdf.fonttype": 42}):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture.savefig(temporary, dpi="figure")


def _framed(named: Sequence[tuple[str, ArrayLike]], up: Up) -> tuple[list[np.ndarray], list[str]]:
    """The clouds thinned, with y up, inside the cube from -1 to 1; and a label for each."""
    clouds, labels = [], []
    for name, points in named:
        cloud = as_points(points, name).astype(np.float64, copy=False)
        labels.append(f"{name} ({len(cloud):,} points)")
        clouds.append(cloud[_drawn_rows(cloud)] @ upright(up))
    together = np.concatenate(clouds)
    if not len(together):
        raise ValueError("there is no finite point to draw")
    box = Box.around(together)
    return [2 * box._replace(size=box.size or 1.0).enter(cloud) for cloud in clouds], labels


def _drawn_rows(cloud: np.ndarray) -> np.ndarray:
    rows = np.random.default_rng(0).choice(len(cloud), min(len(cloud), _MOST_DRAWN), replace=False)
    return rows[np.isfinite(cloud[rows]).all(axis=1)]


def _drawn_confidence(generated: ArrayLike, confidence: ArrayLike | None) -> np.ndarray | None:
    if confidence is None:
        return None
    cloud, chances = as_points(generated, "generated"), np.asarray(confidence, np.float32)
    if chances.shape != (len(cloud),) or not ((chances >= 0) & (chances <= 1)).all():
        raise ValueError(
            f"confidence must be {len(cloud):,} values from 0 to 1, one for each generated point"
        )
    return chances[_drawn_rows(cloud)]


def _camera(azimuth: float, elevation: float) -> np.ndarray:
    """The (3, 3) matrix whose columns point right, down and at the viewer."""
    return camera_axes(*np.radians([azimuth, elevation])).T * [1, -1, 1]


def _render(clouds: list[np.ndarray], colours: Sequence[ArrayLike]) -> np.ndarray:
    """Draw clouds in camera coordinates as shaded beads, (H, W, 3). The first shows where they coincide.

    A cloud has one colour, or one for each point.
    """
    radius = 3
    down, across = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1)
    inside = down**2 + across**2 <= radius**2 + 1
    down, across = down[inside], across[inside]
    bulge = np.sqrt(radius**2 + 1 - down**2 - across**2) * 2 / _PIXELS

    # One layer of nearness for each cloud, over a white one that is behind everything.
    layers = np.full((len(clouds) + 1, _PIXELS * _PIXELS), -3.0)
    paint = np.ones((*layers.shape, 3), np.float32)
    for layer, painted, cloud, colour in zip(layers[1:], paint[1:], clouds, colours, strict=True):
        column, row = np.rint((cloud[:, :2].T + 1) / 2 * (_PIXELS - 1)).astype(int)[..., None]
        pixels = (row + down).clip(0, _PIXELS - 1) * _PIXELS + (column + across).clip(0, _PIXELS - 1)
        np.maximum.at(layer, pixels.ravel(), (cloud[:, 2:] + bulge).ravel())
        point, place = np.nonzero(layer[pixels] == cloud[:, 2:] + bulge)
        painted[pixels[point, place]] = np.broadcast_to(colour, cloud.shape)[point] / 255
    nearness = layers.max(axis=0).reshape(_PIXELS, _PIXELS)
    layers[1, layers[1] > -3] += 0.04  # where both lie on one surface, show what was measured
    kind = layers.argmax(axis=0).reshape(_PIXELS, _PIXELS)

    # Eye-dome lighting: a pixel darkens where its neighbours are nearer, which draws edges and slopes.
    shifts = [(step * sign, axis) for step in (1, 3, 7) for sign in (1, -1) for axis in (0, 1)]
    shadow = np.mean([(np.roll(nearness, *shift) - nearness).clip(0, 0.12) for shift in shifts], axis=0)
    light = np.where(kind == 0, 1, np.exp(-12 * shadow) * (0.95 + 0.12 * nearness))
    shown = paint[kind, np.arange(kind.size).reshape(kind.shape)]
    return (shown * light[..., None]).clip(0, 1)


def _rotatable(
    measured: ArrayLike, generated: ArrayLike, title: str, up: Up, confidence: ArrayLike | None
) -> "RotatableFigure":
    from plotly import graph_objects

    picture = graph_objects.Figure()
    clouds, labels = _framed([("measured", measured), ("generated", generated)], up)
    for cloud, label, colour in zip(clouds, labels, (MEASURED_COLOUR, GENERATED_COLOUR), strict=True):
        # plotly turns its scenes about z. It cannot light points, so they are outlined and shaded by height.
        x, y, z = (cloud @ upright("z").T).astype(np.float32).T
        shades = [f"rgb{tuple(round(channel * share) for channel in colour)}" for share in (0.55, 1)]
        marker = {"size": 2.5, "color": z, "colorscale": shades, "cmin": -1.5, "cmax": 0.8}
        marker["line"] = {"width": 1, "color": shades[0]}
        if colour is GENERATED_COLOUR and (chances := _drawn_confidence(generated, confidence)) is not None:
            scale, bar = [f"rgb{_DOUBTFUL_COLOUR}", shades[1]], {"title": "confidence", "len": 0.5}
            marker |= {"color": chances, "colorscale": scale, "cmin": 0, "cmax": 1, "colorbar": bar}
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
