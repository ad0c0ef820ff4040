"""Writing one cloud to a file, without losing precision."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pcrobust._checks import Points, as_batch, require, to_host
from pcrobust._storage import PathLike, atomic
from pcrobust.readers import TEXT_SUFFIXES

SUFFIXES = (".ply", ".pcd", ".las", ".laz", ".npy", ".npz", ".bin", *TEXT_SUFFIXES)
_COLOURS = ("red", "green", "blue", "alpha")


def _holds(dtype: Any, values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(values.astype(dtype), values, equal_nan=True)


def _fields(values: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Each column in the type that other programs expect, or in a wider one if that would round it."""
    fields = {}
    for column, name in enumerate(names):
        alike = (
            range(3)
            if column < 3
            else [i for i, other in enumerate(names) if other in _COLOURS]
            if name in _COLOURS
            else [column]
        )
        together = values[:, alike]
        types = [np.uint8] * (name in _COLOURS) + [np.float32, np.float64]
        fields[name] = values[:, column].astype(next(dtype for dtype in types if _holds(dtype, together)))
    return fields


def _ply(path: Path, fields: dict[str, np.ndarray]) -> None:
    # trimesh would round the coordinates to float32.
    rows = np.rec.fromarrays(list(fields.values()), [(name, v.dtype.newbyteorder("<")) for name, v in fields.items()])
    kinds = {1: "uchar", 4: "float", 8: "double"}
    properties = "".join(f"property {kinds[values.itemsize]} {name}\n" for name, values in fields.items())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(rows)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + rows.tobytes())


def _pcd(path: Path, fields: dict[str, np.ndarray]) -> None:
    colours = [name for name in _COLOURS if name in fields and fields[name].dtype == np.uint8]
    if colours[:3] == list(_COLOURS[:3]):  # PCL packs them into one number
        packed = np.sum(
            [fields[name].astype(np.uint32) << shift for name, shift in zip(colours, (16, 8, 0, 24))], 0, np.uint32
        )
        packed_field: Any = ("rgba", packed) if "alpha" in colours else ("rgb", packed.view(np.float32))
        fields = dict(
            packed_field if item[0] == "red" else item for item in fields.items() if item[0] not in colours[1:]
        )
    types = [values.dtype.type for values in fields.values()]
    require("pypcd4", "files").PointCloud.from_points(list(fields.values()), list(fields), types).save(path)


def _las(path: Path, values: np.ndarray, names: Sequence[str], like: PathLike | None) -> None:
    laspy, xyz = require("laspy", "files"), values[:, :3].astype(np.float64)
    if like is not None and Path(like).suffix.lower() in (".las", ".laz"):
        with laspy.open(like) as source:
            header = source.header
    else:  # LAS stores 32-bit integers, so take the finest decimal step that spans the cloud
        header = laspy.LasHeader(point_format=7 if "red" in names else 6, version="1.4")
        header.offsets = np.floor(xyz.min(0))
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10(max((xyz - header.offsets).max(), 1) / 2e9)))
    known, extras = set(header.point_format.dimension_names), {}
    for name, column in zip(names[3:], values[:, 3:].T):
        dimension = header.point_format.dimension_by_name(name) if name in known else None
        fits = dimension and (dimension.kind.name == "FloatingPoint" or dimension.is_scaled or (
            _holds(np.int64, column) and dimension.min <= column.min() and column.max() <= dimension.max
        ))  # fmt: skip
        if not fits:
            header.add_extra_dim(laspy.ExtraBytesParams(name := f"{name}_" if dimension else name, np.float64))
        extras[name] = column.astype(np.int64) if fits and _holds(np.int64, column) else column
    cloud = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    cloud.x, cloud.y, cloud.z = xyz.T
    for name, column in extras.items():
        cloud[name] = column
    cloud.write(path)


def _text(path: Path, values: np.ndarray, names: Sequence[str], headed: bool) -> None:
    separator = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower(), " ")
    with path.open("w", encoding="utf-8") as file:
        if path.suffix.lower() == ".pts":
            file.write(f"{len(values)}\n")
        elif separator != " " or headed:
            file.write("//" * (separator == " ") + separator.join(names) + "\n")
        for start in range(0, len(values), 65536):  # repr is the shortest text that reads back exactly
            file.writelines(separator.join(map(repr, row)) + "\n" for row in values[start : start + 65536].tolist())


def check_writable(path: PathLike) -> None:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"cannot write {path}: its name must end in one of {' '.join(SUFFIXES)}")


def write_points(
    path: PathLike, points: Points, *, names: Sequence[str] | None = None, like: PathLike | None = None
) -> None:
    """Write one (N,C) cloud as PLY, PCD, LAS, LAZ, NPY, NPZ, KITTI `.bin` or text. The file is replaced atomically.

    Args:
        names: of all C channels.
        like: a LAS or LAZ file whose header, with its grid and coordinate system, a new one should share. Without it,
            a LAS file has a grid of about a billionth of the cloud's extent.
    """
    check_writable(path)
    batch, suffix = as_batch(points), Path(path).suffix.lower()
    if not batch.single:
        raise ValueError(f"points must be one cloud of shape (N, C), got {tuple(points.shape)}; write a file for each")
    values = to_host(batch.points[0])
    if names is not None and len(names) != values.shape[1]:
        raise ValueError(f"names must name all {values.shape[1]} channels, got {list(names)}")
    # Headers split at spaces, and a spreadsheet would run a name that starts with = as a formula.
    given = [re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") for name in names or [""] * values.shape[1]]
    if [name.lower() for name in given[3:6]] == ["r", "g", "b"]:
        given[3:6] = _COLOURS[:3]
    labels = ["x", "y", "z"]
    for column, name in enumerate(given[3:], 3):
        labels.append(name if name and name not in labels else f"channel{column}")
    if suffix == ".bin" and not (values.shape[1] == 4 and _holds(np.float32, values)):
        raise ValueError(f"cannot write {path}: a KITTI sweep holds four float32 channels exactly; use .ply or .npy")
    with atomic(Path(path).expanduser()) as partial:
        if suffix in (".ply", ".pcd"):
            (_ply if suffix == ".ply" else _pcd)(partial, _fields(values, labels))
        elif suffix in (".las", ".laz"):
            _las(partial, values, labels, like)
        elif suffix in TEXT_SUFFIXES:
            _text(partial, values, labels, names is not None and len(labels) > 3)
        elif suffix == ".bin":
            values.astype("<f4").tofile(partial)
        else:
            with partial.open("wb") as file:
                np.save(file, values) if suffix == ".npy" else np.savez(file, points=values)
