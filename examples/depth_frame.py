"""From a depth frame of a table to a watertight mesh of each object on it.

    pip install open3d
    python examples/depth_frame.py FRAME.pcd -o meshes

The frame is in metres, in the camera's frame. Open3D splits it and makes the meshes.
"""

import argparse
from pathlib import Path

import numpy as np
import open3d as o3d

from sumi_refiner import CompletedScan, complete_scans, io


def objects_on_table(frame: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Split (N, 3) points into the objects that stand on the largest plane, and give that plane's normal."""
    frame = frame[np.linalg.norm(frame, axis=1) < 1.5]  # Further away is background.
    o3d.utility.random.seed(0)
    plane, on_plane = cloud_of(frame).segment_plane(distance_threshold=0.004, ransac_n=3, num_iterations=1000)
    plane = np.sign(plane[3]) * plane  # The camera is above the table.
    above = frame[frame @ plane[:3] + plane[3] > 0.008]
    # The near and far walls of an open pot are seen apart, so the reach is generous.
    cells, members = np.unique(np.round(above / 0.005), axis=0, return_inverse=True)
    labels = np.array(cloud_of(0.005 * cells).cluster_dbscan(eps=0.02, min_points=15))[members.ravel()]
    parts = [above[labels == label] for label in range(labels.max() + 1)]
    low, high = np.quantile(frame[on_plane], [0.01, 0.99], axis=0)

    def stands_on_table(part: np.ndarray) -> bool:
        heights = part @ plane[:3] + plane[3]
        foot = part.mean(axis=0) - heights.mean() * plane[:3]
        return len(part) > 800 and heights.min() < 0.02 and bool(((low < foot) & (foot < high)).all())

    return list(filter(stands_on_table, parts)), plane[:3]


def watertight_mesh(result: CompletedScan) -> o3d.geometry.TriangleMesh:
    mesh, size = poisson_mesh(result.points, result.normals), np.ptp(result.points, axis=0).max()
    # A cup's wall is too thin to show two sides, so Poisson tears it, or takes it for a solid and adds a lid.
    if mesh is not None:
        probes = np.array(mesh.sample_points_uniformly(4000).points)
        invented = distances(probes, result.points) > 0.06 * size
        on_top = (probes - result.points.mean(axis=0)) @ result.up > 0
        if (invented & on_top).mean() < 0.03:
            return mesh
    return skin_mesh(result.points, size / 60)


def skin_mesh(points: np.ndarray, cell: float) -> o3d.geometry.TriangleMesh:
    """The surface that lies 1.2 cells from the points."""
    low, counts = points.min(axis=0) - 3 * cell, (np.ptp(points, axis=0) / cell).astype(int) + 7
    places = np.indices(counts).T  # By z, y and x, as Open3D has volumes.
    volume = distances(low + cell * places.reshape(-1, 3), points).reshape(places.shape[:3]) / cell
    mesh = o3d.t.geometry.TriangleMesh.create_isosurfaces(o3d.core.Tensor(-volume), [-1.2]).to_legacy()
    return largest_piece(mesh).filter_smooth_taubin(10).scale(cell, np.zeros(3)).translate(low)


def poisson_mesh(points: np.ndarray, normals: np.ndarray) -> o3d.geometry.TriangleMesh | None:
    """A closed mesh, if one can be had."""
    cloud = cloud_of(points)
    cloud.normals = o3d.utility.Vector3dVector(normals.astype(np.float64))
    for depth in (6, 5, 4):  # Where a wall is thinner than its cells, Poisson's mesh can pinch or tear.
        mesh, _ = o3d.geometry.TriangleMesh.create_from_point_cloud_poisson(cloud, depth=depth, scale=1.4)
        if largest_piece(mesh).is_edge_manifold(allow_boundary_edges=False):
            return mesh
    return None


def largest_piece(mesh: o3d.geometry.TriangleMesh) -> o3d.geometry.TriangleMesh:
    pieces, _, areas = map(np.array, mesh.cluster_connected_triangles())
    mesh.remove_triangles_by_mask(pieces != areas.argmax())
    return mesh.remove_unreferenced_vertices()


def distances(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.array(cloud_of(queries).compute_point_cloud_distance(cloud_of(points)))


def cloud_of(points: np.ndarray) -> o3d.geometry.PointCloud:
    return o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("frame", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder")
    arguments = parser.parse_args()

    scans, up = objects_on_table(io.read_points(arguments.frame))
    arguments.output.mkdir(parents=True)
    for number, result in enumerate(complete_scans(scans, up=up, sensor=(0, 0, 0))):
        path = arguments.output / f"object-{number}.ply"
        o3d.io.write_triangle_mesh(str(path), watertight_mesh(result))
        print(f"wrote {path}", *result.notes, sep="; ")


if __name__ == "__main__":
    main()
