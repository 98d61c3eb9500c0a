"""Normals, colours and confidence for a completed scan."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sumi_refiner import ops
from sumi_refiner.geometry.filling import spread_out
from sumi_refiner.geometry.sight import aligned, outward_normals, plane_normals
from sumi_refiner.io import Cloud
from sumi_refiner.io.cloud import CONFIDENCE, NORMALS, OUR_CONFIDENCE
from sumi_refiner.pipeline.generation import Generated
from sumi_refiner.pipeline.missing import OUTLINE_RADIUS
from sumi_refiner.pipeline.scan import Scan

# A colour fades from the nearest measured one to that of its surroundings over this share of the scan's size.
FADE = 0.015
_CHUNK = 2**20


def completed_cloud(scan: Scan, generated: Generated, *, adding: Collection[str]) -> Cloud:
    """The measured rows as they came, then the generated ones.

    Those get a colour and a normal if the scan has them. `adding` names what the whole cloud gets in any
    case: "normals", "confidence", both or neither. A model with no surface head gives none of them.
    """
    cloud, points = scan.measured, scan.restore(generated.points)
    if generated.confidence is None:
        return cloud.with_generated(points)
    own = dict(cloud.fields)
    new: dict[str, np.ndarray] = {}
    has_normals = set(NORMALS) <= own.keys()
    if has_normals or "normals" in adding:
        guides = _Guides(scan, generated)
        new |= zip(NORMALS, guides.normals(generated.points, generated.points).T, strict=True)
        if not has_normals:
            own |= zip(NORMALS, guides.measured_normals().T, strict=True)
    name = confidence_field(cloud)
    if name in own or CONFIDENCE in adding:
        own.setdefault(name, np.ones(len(cloud.points), np.float32))
        new[name] = generated.confidence
    return replace(cloud, fields=own).with_generated(points, _colours(scan, generated.points), new)


def confidence_field(scan: Cloud) -> str:
    """Where our confidence goes. A scanner's own field of that name is not ours to change."""
    held = scan.fields.get(CONFIDENCE)
    is_ours = held is None or (
        scan.generated is not None and held.dtype.kind == "f" and bool((held[~scan.generated] == 1).all())
    )
    return CONFIDENCE if is_ours else OUR_CONFIDENCE


class _Guides:
    """Outward normals at thin points of the whole object, which say which way any other normal faces."""

    def __init__(self, scan: Scan, generated: Generated) -> None:
        assert generated.outline is not None
        self._scan, detail = scan, torch.from_numpy(scan.detail)
        points = torch.cat([detail[spread_out(detail, OUTLINE_RADIUS)], torch.from_numpy(generated.outline)])
        self._points, self._normals = points, outward_normals(points)

    def normals(self, points: np.ndarray, support: np.ndarray) -> np.ndarray:
        """(M, 3) unit normals in the scan's own frame, at (M, 3) points of a surface with `support`."""
        if not len(points):
            return np.zeros((0, 3), np.float32)
        queries = torch.from_numpy(points)
        normals = self._normals[_nearest(queries, self._points)]
        if len(support) > len(self._points):  # Denser than the guides, it shows finer detail than they do.
            normals = aligned(plane_normals(queries, torch.from_numpy(support), 16), normals)
        return self._scan.turn_back(normals.numpy()).astype(np.float32)

    def measured_normals(self) -> np.ndarray:
        """(N, 3): each measured point takes the normal of the nearest that the scan's detail holds."""
        scan, detail = self._scan, torch.from_numpy(self._scan.detail)
        chunks = np.array_split(scan.measured.points, len(scan.measured.points) // _CHUNK + 1)
        rows = [
            _nearest(torch.from_numpy(scan.enter(part).clip(-1e6, 1e6)).float(), detail) for part in chunks
        ]
        return self.normals(scan.detail, scan.detail)[torch.cat(rows).numpy()]


def _colours(scan: Scan, points: np.ndarray) -> np.ndarray | None:
    """(M, 3) colours for (M, 3) generated points, of the scan's own type."""
    cloud = scan.measured
    if cloud.colours is None or not len(points):
        return None
    if scan.detail_rows is None:
        rows = np.flatnonzero(cloud.evidence() & ~scan.stray)
        sources, colours = scan.enter(cloud.points[rows]).astype(np.float32), cloud.colours[rows]
    else:
        sources, colours = scan.detail, cloud.colours[scan.detail_rows]
    queries, dense = torch.from_numpy(points), torch.from_numpy(sources)
    gaps, nearest = (found[0].numpy() for found in ops.nearest(queries[None], dense[None]))
    # The nearest point is on the scan's rim, where a camera mixes in the background. A median drops that.
    thin = spread_out(dense, FADE)
    around = ops.knn_indices(dense[None, thin], dense[None, thin], min(15, len(thin)))[0]
    typical = np.median(colours[thin[around]], axis=1)[_nearest(queries, dense[thin]).numpy()]
    share = np.exp(-np.square(gaps / FADE))[:, None]
    return np.rint(share * colours[nearest] + (1 - share) * typical).astype(colours.dtype)


def _nearest(queries: Tensor, points: Tensor) -> Tensor:
    return ops.knn_indices(queries[None], points[None], 1)[0, :, 0]
