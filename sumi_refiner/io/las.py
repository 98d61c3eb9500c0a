"""LAS and LAZ files, through laspy (the `las` extra)."""

import struct
from pathlib import Path

import numpy as np

from sumi_refiner.io.cloud import Cloud, as_colours, check_limit, check_whole, damaged

_CHUNK = 1_000_000
_SHORTEST_RECORD = 54  # bytes
_LARGEST_STEP = 2**31 - 1  # a coordinate is stored as an int32 number of steps from an offset


def read(path: Path) -> Cloud:
    import laspy

    _check_record_counts(path)
    points, colours = [np.empty((0, 3))], []
    try:
        with laspy.open(path) as reader:
            header = reader.header
            if not header.are_points_compressed:
                body = path.stat().st_size - header.offset_to_point_data
                check_whole(header.point_count, body // header.point_format.size)
            check_limit(header.point_count)
            # In chunks, because a compressed file's size says little about its true count.
            for chunk in reader.chunk_iterator(_CHUNK):
                points.append(np.stack([chunk.x, chunk.y, chunk.z], axis=1))
                if "red" in header.point_format.dimension_names:
                    colours.append(np.stack([chunk.red, chunk.green, chunk.blue], axis=1))
    except (laspy.LaspyException, RuntimeError, struct.error, UnicodeError, OverflowError) as error:
        raise damaged(f"not a whole LAS or LAZ file: {error}") from error
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # lazrs gives up with this, and does not export it
            raise
        raise ValueError(f"its compression is not supported ({error}); convert it to .las") from error
    # Most point formats have room for a colour, and leave it black when the scanner had none.
    coloured = any(chunk.any() for chunk in colours)
    return Cloud(
        np.concatenate(points), as_colours(np.concatenate(colours)) if coloured else None, las_header=header
    )


def write(path: Path, cloud: Cloud) -> None:
    import laspy

    if not np.isfinite(cloud.points).all():
        raise ValueError("LAS cannot store NaN or infinite coordinates; drop those rows or write PLY")
    source = cloud.las_header
    header = laspy.LasHeader(point_format=0 if cloud.colours is None else 2, version="1.2")
    if source is not None:
        if source.point_format.id >= 6 or source.global_encoding.wkt:
            header = laspy.LasHeader(point_format=6 if cloud.colours is None else 7, version="1.4")
            header.global_encoding.wkt = source.global_encoding.wkt
        records = [*source.vlrs, *(source.evlrs or [])]
        header.vlrs.extend(record for record in records if record.user_id == "LASF_Projection")
    header.scales, header.offsets = _grid(cloud)
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud.points), header=header))
    data.X, data.Y, data.Z = np.rint((cloud.points - header.offsets) / header.scales).astype(np.int32).T
    if cloud.colours is not None:
        data.red, data.green, data.blue = cloud.colours.T * np.uint16(
            257 if cloud.colours.itemsize == 1 else 1
        )
    if cloud.generated is not None:
        data.synthetic = cloud.generated
    with path.open("wb+") as stream:
        data.write(stream, do_compress=path.suffix.lower() == ".laz")


def _check_record_counts(path: Path) -> None:
    """laspy builds as many metadata records as the header claims, even billions past the file's end."""
    with path.open("rb") as stream:
        header = stream.read(247)
    if not header.startswith(b"LASF"):
        raise ValueError("it is not a LAS or LAZ file, which starts with 'LASF'; check its extension")
    records = int.from_bytes(header[100:104], "little")
    if header[25:26] >= b"\x04":  # from version 1.4, more may follow the points
        records += int.from_bytes(header[243:247], "little")
    check_whole(records, min(path.stat().st_size // _SHORTEST_RECORD, 2**16), "metadata records")


def _grid(cloud: Cloud) -> tuple[np.ndarray, np.ndarray]:
    """The (3,) steps and offsets: the source's, on which its points are exact, or the finest decimal ones."""
    box = np.stack([cloud.points.min(axis=0), cloud.points.max(axis=0)])
    source = cloud.las_header
    if source is not None and (np.abs(box - source.offsets) < _LARGEST_STEP * source.scales).all():
        return source.scales, source.offsets
    extent = np.ptp(box, axis=0).max() or 1.0
    offsets = np.round(box.mean(axis=0), 2 - int(np.floor(np.log10(extent))))
    reach = max(np.abs(box - offsets).max(), extent / 2)
    return np.full(3, 10.0 ** np.ceil(np.log10(reach / _LARGEST_STEP))), offsets
