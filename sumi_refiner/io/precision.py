"""Which type holds a file's numbers without losing any precision that they had."""

from dataclasses import replace

import numpy as np

from sumi_refiner.io.cloud import Cloud

FLOAT64_NOTE = "its coordinates are float64, since float32 would lose precision; PCL may not load them"

_BLOCK = 2**14  # rows: small enough for the cache, and most failures show in the first
_NEGLIGIBLE = 1e-4  # of the cloud's size, for a computed point


def holds(dtype: np.dtype | type, values: np.ndarray, *, decimal: bool = False) -> bool:
    """Whether `dtype` stores `values` exactly or, if they were read as `decimal`, to their last digit."""
    with np.errstate(all="ignore"):
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            stored = block.astype(dtype)
            if np.array_equal(stored, block, equal_nan=True) and (
                block.dtype.kind == "f" or np.array_equal(stored.astype(block.dtype), block)
            ):
                continue
            if not decimal or stored.dtype.kind != "f" or block.dtype.kind != "f":
                return False
            # Rounding to the first decimal place coarser than the error must bring the value back.
            steps = block / 10 ** np.ceil(np.log10(2 * np.abs(stored - block)))
            if (np.abs(steps - np.rint(steps)) > 2e-15 * np.abs(steps)).any() or np.isinf(stored).any():
                return False
    return True


def narrowed(values: np.ndarray, dtypes: tuple, *, decimal: bool = False) -> np.ndarray:
    """`values` in the first of `dtypes` that holds them, or as they are."""
    return next((values.astype(dtype) for dtype in dtypes if holds(dtype, values, decimal=decimal)), values)


def coordinate_type(cloud: Cloud) -> type:
    """float32, unless that costs a measured point some precision or visibly moves a generated one."""
    if cloud.generated is None:
        fits = holds(np.float32, cloud.points, decimal=cloud.decimal)
    else:
        measured = np.compress(~cloud.generated, cloud.points, axis=0)
        fits = holds(np.float32, measured, decimal=cloud.decimal) and _fine_enough(
            cloud.points[cloud.generated]
        )
    return np.float32 if fits else np.float64


def moved(cloud: Cloud, points: np.ndarray) -> Cloud:
    """The cloud with its rows at the computed (N, 3) `points`, which get no more precision than it had."""
    if coordinate_type(cloud) is np.float32 and _fine_enough(points):
        points = np.where(points == cloud.points, cloud.points, points.astype(np.float32))
    return replace(cloud, points=points.astype(np.float64, copy=False))


def _fine_enough(points: np.ndarray) -> bool:
    """Whether rounding computed (N, 3) points to float32 is negligible beside their extent."""
    if not len(points):
        return True
    by_axis = np.ascontiguousarray(points.T)
    error = np.abs(by_axis.astype(np.float32) - by_axis).max()
    return bool(error <= _NEGLIGIBLE * np.ptp(by_axis, axis=1).max())
