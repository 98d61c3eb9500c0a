"""Published networks' own predictions, from the project page of SIMECO (Wang, Chen and Zhu).

The page, github.com/sime-completion/sime-completion.github.io at commit 5a1f679, shows six shapes of PCN's
test set as meshes of small spheres. They are ShapeNet's, for non-commercial research. Reading needs DracoPy.
"""

import json
from pathlib import Path

import numpy as np
import trimesh

from benchmarks.universal.samples import Sample

PREFIXES = {
    "SIMECO": "equiv",
    "AdaPoinTr": "ada",
    "ESCAPE": "escape",
    "EquivPCN": "equivpcn",
    "SCARP": "scarp",
}


def published_cases(page: Path, cache: Path) -> dict[str, list[Sample]]:
    """The (scan, truth, prediction) of each shape, by network."""

    def cloud(folder: Path, stem: str) -> np.ndarray:
        saved = cache / folder.name / f"{stem}.npy"
        if not saved.exists():
            saved.parent.mkdir(parents=True, exist_ok=True)
            np.save(saved, _centres(folder / f"{stem}_draco.glb"))
        return np.load(saved)

    shapes = sorted(path for path in page.glob("static/data/*/*") if path.is_dir())
    if not shapes:
        raise SystemExit(f"{page} is not a checkout of SIMECO's project page")
    return {
        name: [
            tuple(cloud(shape, stem) for stem in ("00", shape.name, f"{prefix}_{shape.name}"))
            for shape in shapes
        ]
        for name, prefix in PREFIXES.items()
    }


def _centres(file: Path) -> np.ndarray:
    import DracoPy

    # A GLB file is a header of 12 bytes, then a JSON and a binary chunk, each after 8 bytes of its own.
    content = file.read_bytes()
    binary = 28 + int.from_bytes(content[12:16], "little")
    size = json.loads(content[20 : binary - 8])["bufferViews"][0]["byteLength"]
    mesh = DracoPy.decode(content[binary : binary + size])
    vertices = np.asarray(mesh.points)
    labels = trimesh.graph.connected_component_labels(
        trimesh.geometry.faces_to_edges(mesh.faces), len(vertices)
    )
    sizes = np.bincount(labels)
    centres = np.zeros((len(sizes), 3))
    np.add.at(centres, labels, vertices / sizes[labels, None])
    # Compression welds a few spheres together and splits slivers off others. Neither has a sphere's radius.
    radii = np.bincount(labels, np.linalg.norm(vertices - centres[labels], axis=1)) / sizes
    spheres = (2 * sizes >= np.median(sizes)) & np.isclose(radii, np.median(radii), rtol=0.1)
    return centres[spheres].astype(np.float32)
