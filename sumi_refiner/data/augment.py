"""More shapes from few: stretched, warped, combined and generated ones."""

from collections.abc import Sequence

import numpy as np

from sumi_refiner.geometry.shape import Shape, unit_shape

GENERATED_SHARE = 0.2
COMBINED_SHARE = 0.08
STRETCHED_SHARE = 0.8
WARPED_SHARE = 0.5


def varied_shape(shapes: Sequence[Shape], index: int, rng: np.random.Generator) -> Shape:
    """A random relative of `shapes[index]` or, now and then, a generated shape. It has unit size."""
    kind = rng.random()
    shape = _generated(rng) if kind < GENERATED_SHARE else shapes[index]
    if kind > 1 - COMBINED_SHARE:
        shape = _stacked(shape, shapes[int(rng.integers(len(shapes)))], rng)
    factors = np.exp(rng.uniform(-0.35, 0.35, 3)) if rng.random() < STRETCHED_SHARE else np.ones(3)
    if rng.random() < 0.5:
        factors[2] = factors[0]  # Round things stay round.
    factors[0] *= rng.choice([-1, 1])
    vertices = _warped(shape.vertices, rng) if rng.random() < WARPED_SHARE else shape.vertices
    return unit_shape(vertices * factors, shape.triangles)


def _warped(vertices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Stretch the slices of a shape of unit size unevenly, which changes the proportions of its parts.

    Faces that are square to the axes stay so, and so do the upright mirrors.
    """
    warped = vertices.copy()
    for axis in (1,) if rng.random() < 0.5 else (0, 1, 2):
        lengths = np.exp(rng.uniform(-0.6, 0.6, 6))
        lengths = lengths if axis == 1 else np.r_[lengths[:3], lengths[2::-1]]
        knots = np.linspace(vertices[:, axis].min(), vertices[:, axis].max(), 7)
        moved = knots[0] + np.r_[0, lengths.cumsum() / lengths.sum()] * np.ptp(knots)
        warped[:, axis] = np.interp(vertices[:, axis], knots, moved)
    return warped


def revolved(radii: np.ndarray, heights: np.ndarray, sides: int) -> Shape:
    """Turn a profile of (R,) radii and heights about the y axis, in `sides` flat facets."""
    angles = (np.arange(sides) + 0.5) * 2 * np.pi / sides
    x, z = np.outer(radii, np.cos(angles)), np.outer(radii, np.sin(angles))
    vertices = np.stack([x, np.broadcast_to(heights[:, None], x.shape), z], axis=-1).reshape(-1, 3)
    lower = np.arange((len(radii) - 1) * sides).reshape(-1, sides)
    beside = np.roll(lower, -1, axis=1)
    triangles = np.stack([lower, beside, beside + sides, lower, beside + sides, lower + sides], axis=-1)
    return Shape(vertices.astype(np.float32), triangles.reshape(-1, 3).astype(np.int32))


def block(size: Sequence[float], centre: Sequence[float], sides: int = 4) -> Shape:
    """A box, or with more `sides` an upright cylinder, that fills `size` about `centre`."""
    prism = unit_shape(*revolved(np.array([0, 1, 1, 0]), np.array([0, 0, 1, 1]), sides))
    vertices = prism.vertices / np.ptp(prism.vertices, axis=0) * size + centre
    return Shape(vertices.astype(np.float32), prism.triangles)


def joined(parts: Sequence[Shape]) -> Shape:
    """One mesh of unit size made of the meshes in `parts`."""
    starts = np.cumsum([0] + [len(part.vertices) for part in parts])
    triangles = [np.add(part.triangles, start) for part, start in zip(parts, starts, strict=False)]  # type: ignore[arg-type]
    return unit_shape(np.concatenate([part.vertices for part in parts]), np.concatenate(triangles))


def _stacked(base: Shape, top: Shape, rng: np.random.Generator) -> Shape:
    if base.triangles is None or top.triangles is None:
        return base
    vertices = top.vertices * rng.uniform(0.3, 0.9)
    vertices[:, 1] += base.vertices[:, 1].max() - vertices[:, 1].min()
    return joined([base, Shape(vertices, top.triangles)])


def _generated(rng: np.random.Generator) -> Shape:
    return (_vessel, _furniture, _carton, _can, _mug, _tub, _pebble)[rng.integers(7)](rng)


def _vessel(rng: np.random.Generator) -> Shape:
    """A bottle, vase or bowl."""
    knots = rng.integers(2, 6)
    levels = np.linspace(0, 1, 12)
    radii = np.interp(levels, np.linspace(0, 1, knots), rng.uniform(0.25, 1, knots))
    heights = levels * np.exp(rng.uniform(-0.5, 1.7))
    radii, heights = np.r_[0, radii], np.r_[0, heights]
    if rng.random() < 0.3:  # Open at the top, with an inner wall.
        radii, heights = np.r_[radii, 0.92 * radii[::-1]], np.r_[heights, np.maximum(heights[::-1], 0.05)]
    else:
        radii, heights = np.r_[radii, 0], np.r_[heights, heights[-1]]
    return unit_shape(*revolved(radii, heights, 24))


def _can(rng: np.random.Generator) -> Shape:
    """A cylinder or, with a shoulder and a neck, a bottle."""
    height, foot = np.exp(rng.uniform(-0.3, 2)), rng.uniform(0.8, 1)
    shoulder, neck, mouth = 0.97, 0.99, rng.uniform(0.85, 1)
    if rng.random() < 0.5:
        shoulder, mouth = rng.uniform(0.45, 0.8), rng.uniform(0.25, 0.7)
        neck = rng.uniform(shoulder + 0.05, 0.95)
    radii, levels = np.array([0, foot, 1, 1, mouth, mouth, 0]), np.array([0, 0, 0.03, shoulder, neck, 1, 1])
    return unit_shape(*revolved(radii, levels * height, 32))


def _mug(rng: np.random.Generator) -> Shape:
    """An open cup with a handle."""
    height, foot, wall = rng.uniform(1.5, 3), rng.choice([1, rng.uniform(0.65, 1)]), rng.uniform(0.05, 0.12)
    radii, levels = np.array([0, foot, 1, 1 - wall, foot - wall, 0]), np.array([0, 0, 1, 1, 0.05, 0.05])
    turn, thickness = np.linspace(0, 2 * np.pi, 7), rng.uniform(0.06, 0.13)
    ring = revolved(
        height * rng.uniform(0.22, 0.34) + thickness * np.cos(turn), 1.5 * thickness * np.sin(turn), 20
    )
    assert ring.triangles is not None
    half = ring.triangles[(ring.vertices[ring.triangles, 0] > -0.15).all(axis=1)]
    # The vertices of the other half are used by no face, and lie within the cup's box.
    handle = Shape(ring.vertices[:, [0, 2, 1]] + np.array([(1 + foot) / 2, height / 2, 0]), half)
    return joined([revolved(radii, levels * height, 32), handle])


def _tub(rng: np.random.Generator) -> Shape:
    """A bin, crate or pot, round or square, that is open or has a lid."""
    foot, wall, lip = rng.uniform(0.7, 1), rng.uniform(0.02, 0.12), rng.choice([0, rng.uniform(0.03, 0.12)])
    radii, levels = [0, foot, 1, 1 + lip, 1 + lip, 1 - wall], [0, 0, 0.94, 0.94, 1, 1]
    inside = ([foot - wall, 0], [wall / 2] * 2) if rng.random() < 0.6 else ([0], [rng.uniform(1, 1.15)])
    heights = np.array(levels + inside[1]) * np.exp(rng.uniform(-0.4, 1.2))
    return unit_shape(*revolved(np.array(radii + inside[0]), heights, int(rng.choice([4, 4, 32]))))


def _pebble(rng: np.random.Generator) -> Shape:
    """Something between a ball and a rounded box, a little lumpy, as fruit and cushions are."""
    turn = np.linspace(0, np.pi, 17)
    ball = revolved(np.sin(turn), -np.cos(turn), 32)
    vertices = ball.vertices / np.linalg.norm(
        ball.vertices, 2 * 5 ** rng.random() ** 2, axis=1, keepdims=True
    )
    lumps = np.sin(vertices @ rng.normal(0, 1.5, (3, 4)) + rng.uniform(0, 2 * np.pi, 4)).mean(axis=1)
    vertices = vertices * (1 + 0.15 * rng.random() ** 2 * lumps[:, None])
    return unit_shape(vertices * np.exp(rng.uniform(-0.8, 0.8, 3) * rng.random()), ball.triangles)


def _carton(rng: np.random.Generator) -> Shape:
    """A box whose top is flat, bevelled or gabled."""
    shoulder, taper = rng.uniform(0.7, 1), rng.uniform(0.1, 1)
    shape = revolved(np.array([0, 1, 1, 1, 0]), np.array([0, 0, shoulder, 1, 1]), 4)
    shape.vertices[12:16] *= [1, 1, taper] if rng.random() < 0.5 else [taper, 1, taper]
    return unit_shape(shape.vertices * np.exp(rng.uniform(-0.7, 0.7, 3)) * [1, 2, 1], shape.triangles)


def _furniture(rng: np.random.Generator) -> Shape:
    """A slab on four legs: a table, or with a back and arms a seat."""
    width, depth, height = rng.uniform(0.4, 1.2), rng.uniform(0.35, 0.7), rng.uniform(0.1, 0.7)
    slab, leg, sides = rng.uniform(0.02, 0.15), rng.uniform(0.025, 0.08), int(rng.choice([4, 12]))
    inset, top = leg / 2 + rng.uniform(0, 0.06), height + slab
    parts = [block((width, slab, depth), (0, height + slab / 2, 0))]
    for x in (-1, 1):
        for z in (-1, 1):
            foot = (x * (width / 2 - inset), height / 2, z * (depth / 2 - inset))
            parts.append(block((leg, height, leg), foot, sides))
    if rng.random() < 0.6:
        back, thickness = rng.uniform(0.2, 0.6), rng.uniform(0.03, 0.12)
        parts.append(block((width, back, thickness), (0, top + back / 2, (thickness - depth) / 2)))
        if rng.random() < 0.4:
            for x in (-1, 1):
                parts.append(
                    block((thickness, back / 2, depth), (x * (width - thickness) / 2, top + back / 4, 0))
                )
    return joined(parts)
