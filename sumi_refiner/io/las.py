"""LAS and LAZ files, through laspy (the `las` extra)."""

import copy
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from sumi_refiner.io._fields import (
    DEEP_COLOURS,
    MARK,
    canonical_names,
    not_kept,
    numeric_columns,
    with_attributes,
)
from sumi_refiner.io.cloud import (
    AXES,
    CHANNELS,
    Cloud,
    as_colours,
    check_limit,
    check_whole,
    damaged,
    undercounted,
)
from sumi_refiner.io.precision import holds

_CHUNK = 1_000_000
_SHORTEST_RECORD = 54  # bytes
_LARGEST_STEP = 2**31 - 1  # a coordinate is stored as an int32 number of steps from an offset
_LONGEST_NAME = 32
_WKT_RECORD = 2112
_HOLDS = ["colours", DEEP_COLOURS, MARK, "the coordinate system"]


def read(path: Path) -> Cloud:
    import laspy

    _check_record_counts(path)
    try:
        with laspy.open(path) as reader:
            header = reader.header
            if not header.are_points_compressed:
                _check_point_count(header, path.stat().st_size)
            check_limit(header.point_count)
            # In chunks, because a compressed file's size says little about its true count.
            chunks = [chunk.array.view(np.uint8) for chunk in reader.chunk_iterator(_CHUNK)]
    except (laspy.LaspyException, RuntimeError, struct.error, UnicodeError, OverflowError) as error:
        raise damaged(f"not a whole LAS or LAZ file: {error}") from error
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # lazrs gives up with this, and does not export it
            raise
        raise ValueError(f"its compression is not supported ({error}); convert it to .las") from error
    if not chunks:
        return Cloud(np.empty((0, 3)))
    array = (chunks[0] if len(chunks) == 1 else np.concatenate(chunks)).view(header.point_format.dtype())
    chunks.clear()
    record = laspy.ScaleAwarePointRecord(array, header.point_format, header.scales, header.offsets)

    # A point format has room for many values, and leaves at zero those that the scanner had none for.
    names = [dimension.name for dimension in header.point_format.dimensions][3:]
    extra = set(header.point_format.extra_dimension_names)
    columns = {name: values for name in names if (values := np.asarray(record[name])).any() or name in extra}
    coloured = [columns.pop(name, None) is not None for name in CHANNELS if name not in extra]
    marks = columns.pop("synthetic", None)
    cloud = with_attributes(np.stack([record.x, record.y, record.z], axis=1), list(columns.items()))
    colours = (
        as_colours(np.stack([record[name] for name in CHANNELS], axis=1)) if any(coloured) else cloud.colours
    )
    generated = cloud.generated if marks is None else marks.astype(bool)
    return replace(cloud, colours=colours, generated=generated, las_header=header, decimal=True)


def write(path: Path, cloud: Cloud) -> list[str]:
    import laspy

    if not np.isfinite(cloud.points).all():
        raise ValueError("LAS cannot store NaN or infinite coordinates; drop those rows or write PLY")
    header, fields, lost = _header_for(cloud)
    header.scales, header.offsets = _grid(cloud)
    data = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud.points), header=header))
    data.X, data.Y, data.Z = np.rint((cloud.points - header.offsets) / header.scales).astype(np.int32).T
    for name, values in fields.items():
        dimension = header.point_format.dimension_by_name(name)
        if dimension.scales is not None and dimension.dtype.base.kind != "f":
            limits = np.iinfo(dimension.dtype.base)  # a generated point's zero may lie outside
            steps = np.rint((values - dimension.offsets) / dimension.scales)
            data.points.array[name] = steps.clip(limits.min, limits.max)
        else:
            data[name] = values
    # The specification counts returns from 1.
    data.return_number = returns = np.maximum(np.asarray(data.return_number), 1)
    data.number_of_returns = np.maximum(np.asarray(data.number_of_returns), returns)
    if cloud.colours is not None and CHANNELS[0] in header.point_format.standard_dimension_names:
        # Some scanners leave their 8-bit colours unscaled, and those go back as they came.
        widen = cloud.colours.itemsize == 1 and cloud.las_header is None
        data.red, data.green, data.blue = cloud.colours.T * np.uint16(257 if widen else 1)
    elif cloud.colours is not None:
        lost.append("colours")
    if cloud.generated is not None:
        data.synthetic = cloud.generated
    compress = path.suffix.lower() == ".laz"
    try:
        # Scanners leave other bytes in the header's ASCII, and those go back as they came.
        with laspy.open(path, "w", header=header, do_compress=compress, encoding_errors="ignore") as writer:
            writer.write_points(data.points)
            if header.evlrs:
                writer.write_evlrs(header.evlrs)
    except (laspy.LaspyException, UnicodeError) as error:
        raise ValueError(f"the input's header cannot be written again ({error}); write a .ply") from error
    except RuntimeError as error:  # lazrs wraps a failed write in its own error
        raise OSError(str(error)) from error
    return not_kept(cloud, _HOLDS, lost)


def _header_for(cloud: Cloud) -> tuple[Any, dict[str, np.ndarray], list[str]]:
    """The source's header or a new one; each field by its dimension there; and the fields that have none."""
    import laspy

    header = copy.deepcopy(cloud.las_header)
    known = [] if header is None else list(header.point_format.dimension_names)
    dimensions = dict(zip(canonical_names(known), known, strict=True))
    fields = {dimensions[name]: values for name, values in cloud.fields.items() if name in dimensions}
    others = {name: values for name, values in cloud.fields.items() if name not in dimensions}
    columns, lost = numeric_columns(Cloud(cloud.points, cloud.colours, fields=others))
    columns = {
        name: values
        for name, values in columns.items()
        if name not in AXES and (cloud.colours is None or name not in CHANNELS)
    }
    if header is None:
        # Version 1.2 is read everywhere, but has no extra dimensions.
        version, plain, coloured = ("1.4", 6, 7) if columns else ("1.2", 0, 2)
        header = laspy.LasHeader(point_format=plain if cloud.colours is None else coloured, version=version)
    if header.version.minor < 2:  # laspy does not write 1.0
        header.version = laspy.header.Version(1, 2)
    for name, values in columns.items():
        standard = {dimension.name: dimension for dimension in header.point_format.standard_dimensions}
        dimension = standard.get(name.lower().removeprefix("scalar_"))  # CloudCompare's prefix
        if dimension is not None and dimension.name not in fields and _fits(dimension, values):
            fields[dimension.name] = values.astype(dimension.dtype or np.uint8)
            continue
        name = (f"extra_{name}" if name in header.point_format.dimension_names else name)[:_LONGEST_NAME]
        if name in header.point_format.dimension_names:
            lost.append(name)
            continue
        fields[name] = values.astype(np.float32) if values.dtype == np.float16 else values
        header.add_extra_dim(laspy.ExtraBytesParams(name, fields[name].dtype.newbyteorder("=")))

    for records in (header.vlrs, header.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]  # an index of the old order
    if header.point_format.id >= 6:  # these formats must give their coordinate system as WKT
        header.global_encoding.wkt = True
        texts = {r.user_id: r for r in [*header.vlrs, *(header.evlrs or [])] if r.record_id == _WKT_RECORD}
        if "liblas" in texts and "LASF_Projection" not in texts:
            header.vlrs.append(
                laspy.VLR("LASF_Projection", _WKT_RECORD, "", texts["liblas"].record_data_bytes())
            )
    return header, fields, lost


def _fits(dimension: Any, values: np.ndarray) -> bool:
    in_range = dimension.dtype is not None or values.max() <= dimension.max
    return in_range and holds(dimension.dtype or np.uint8, values)


def _check_point_count(header: Any, file_size: int) -> None:
    """The points of an uncompressed file end where its later records start."""
    waveforms = header.start_of_waveform_data_packet_record
    later = [header.start_of_first_evlr * bool(header.number_of_evlrs), waveforms]
    end = min([file_size, *(start for start in later if start >= header.offset_to_point_data)])
    held = (end - header.offset_to_point_data) // header.point_format.size
    check_whole(header.point_count, held)
    if held > header.point_count and (end - header.offset_to_point_data) % header.point_format.size == 0:
        raise undercounted(header.point_count)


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
