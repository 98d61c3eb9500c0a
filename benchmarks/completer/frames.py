"""Complete and mesh the objects of real depth frames: python -m benchmarks.completer.frames FRAME...

`complete` gets no options. It needs Open3D. Look at the picture: these frames have no true shapes.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.completer.pictures import draw_results
from examples.depth_frame import objects_on_table, watertight_mesh
from sumi_refiner import complete_scans, io


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("frames", type=Path, nargs="+")
    parser.add_argument("--model", type=Path, help="the bundled one by default")
    parser.add_argument("--picture", type=Path, required=True)
    arguments = parser.parse_args()

    titles, results, surfaces = [], [], []
    for path in arguments.frames:
        scans, up = objects_on_table(io.read_points(path))
        for result in complete_scans(scans, model=arguments.model):
            mesh = watertight_mesh(result)
            corners = np.asarray(mesh.vertices)[np.asarray(mesh.triangles)]
            titles.append(f"{1000 * np.linalg.det(corners).sum() / 6:.2f} L")
            tilt = np.degrees(np.arccos(np.clip(result.up @ up, -1, 1)))
            print(
                f"{path.name}: {titles[-1]}; up is {tilt:.0f} degrees from the table's",
                *result.notes,
                sep="; ",
            )
            results.append(result)
            surfaces.append(np.asarray(mesh.sample_points_uniformly(60_000).points))
    draw_results(arguments.picture, titles, results, surfaces)


if __name__ == "__main__":
    main()
