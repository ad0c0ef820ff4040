"""Reading one cloud from a file."""

import io
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pcrobust._arguments import is_channels_first
from pcrobust._checks import MAX_POINTS, check_int, require
from pcrobust._random import resolve_seed
from pcrobust._storage import PathLike, reading
from pcrobust.meshes import MESH_SUFFIXES, columns, load_geometry, sample_surface
from pcrobust.text_files import read_text

TEXT_SUFFIXES = (".xyz", ".pts", ".asc", ".txt", ".csv", ".tsv")
MAX_BYTES = 4 * 2**30

Table = tuple[np.ndarray, list[str] | None]


class Scan(NamedTuple):
    points: np.ndarray
    names: list[str] | None  # of the channels
    finite: np.ndarray  # which of the file's rows these are


def _pcd(path: Path) -> Table:
    content = path.read_bytes()
    if re.search(rb"(?m)^DATA ascii", content[:4096]):  # pypcd4 takes every space for a separator
        content = re.sub(rb"[ \t]+", b" ", re.sub(rb"(?m)^[ \t]+|[ \t\r]+$", b"", content))
    cloud = require("pypcd4", "files").PointCloud.from_fileobj(io.BytesIO(content))
    data: Any = np.atleast_1d(cloud.pc_data)
    if len(data) != cloud.metadata.points:
        raise ValueError(f"it is truncated, with {len(data)} of {cloud.metadata.points} points")
    fields: dict[str, np.ndarray] = {}
    for name in data.dtype.names:
        if name in ("rgb", "rgba") and data[name].itemsize == 4:  # four bytes packed into one number
            packed = np.ascontiguousarray(data[name]).view(np.uint8).reshape(-1, 4)
            fields |= dict(zip(("red", "green", "blue", "alpha")[: len(name)], packed[:, [2, 1, 0, 3]].T))
        elif not name.startswith(("_", "#")):  # padding
            fields[name] = data[name]
    return columns(fields)


def _las(path: Path) -> Table:
    with require("laspy", "files").open(path) as file:
        check_int(file.header.point_count, "its point count", 1, MAX_POINTS)
        cloud = file.read()
        if len(cloud.points) != (declared := file.header.point_count):
            raise ValueError(f"it is truncated, with {len(cloud.points)} of {declared} points")
    names = ["x", "y", "z", *list(cloud.point_format.dimension_names)[3:]]
    return columns({name: np.asarray(cloud[name]) for name in names})


def _array(values: np.ndarray) -> Table:
    if values.dtype.names:
        return columns({name: values[name].ravel() for name in values.dtype.names})
    values = values[0] if values.ndim == 3 and len(values) == 1 else values
    if values.ndim != 2:
        raise ValueError(f"it has shape {values.shape}, and one cloud has shape (N, C); for a batch use numpy.load")
    return (values.T if values.shape[1] > 16 and is_channels_first(values.shape) else values), None


def _npz(path: Path) -> Table:
    with np.load(path) as archive:
        arrays = dict(archive)
    if {"x", "y", "z"} <= set(arrays):
        return columns({name: values for name, values in arrays.items() if values.shape == arrays["x"].shape})
    named = [name for name in arrays if name.lower() in ("points", "xyz", "vertices", "pos", "coords", "data")]
    found = named or [name for name, values in arrays.items() if values.ndim > 1 or values.dtype.names]
    if len(found) != 1:
        raise ValueError(f"it is unclear which of {list(arrays)} holds the cloud; name that array 'points'")
    values, names = _array(arrays.pop(found[0]))
    extras = [a for a in arrays.values() if a.ndim in (1, 2) and len(a) == len(values) and a.dtype.kind in "fiub"]
    return (np.column_stack([values, *extras]), None) if extras else (values, names)


def _sweep(path: Path) -> Table:
    names = ["x", "y", "z", "intensity", "ring"][
        : 5 if path.name.lower().endswith(".pcd.bin") else 4
    ]  # nuScenes, KITTI
    if path.stat().st_size % (4 * len(names)):
        raise ValueError(
            f"its size is not a whole number of points of {len(names)} float32 values, as a KITTI sweep's is"
        )
    return np.fromfile(path, "<f4").reshape(-1, len(names)), names


_READERS: dict[str, Callable[[Path], Table]] = {
    **dict.fromkeys(MESH_SUFFIXES, load_geometry),
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
    ".pcd": _pcd,
    ".las": _las,
    ".laz": _las,
    ".npy": lambda path: _array(np.load(path)),
    ".npz": _npz,
    ".bin": _sweep,
}
SUFFIXES = tuple(_READERS)


def read_scan(path: PathLike, samples: int = 1024, seed: int | None = 0) -> Scan:
    path, samples = Path(path).expanduser(), check_int(samples, "samples", 1, MAX_POINTS)
    with reading(path, "points"):
        if path.suffix.lower() not in _READERS:
            raise ValueError(f"its name must end in one of {' '.join(SUFFIXES)}")
        if not 0 < path.stat().st_size <= MAX_BYTES:
            raise ValueError(f"it has {path.stat().st_size:,} bytes, and must have between 1 and {MAX_BYTES:,}")
        found = _READERS[path.suffix.lower()](path)
        values, names = (
            found if isinstance(found, tuple) else (sample_surface(found, samples, resolve_seed(seed))[0], None)
        )
        if values.dtype.kind not in "fiu" or values.shape[1] < 3:
            raise ValueError(f"it has {values.shape[1]} columns of {values.dtype}, and needs numbers for x, y and z")
        finite: Any = np.isfinite(values[:, :3]).all(1)
        values = values[finite].astype(np.result_type(np.float32, values), copy=False)
        if not len(values):
            raise ValueError("it holds no point with finite coordinates")
    return Scan(values, names, finite)


def read_points(path: PathLike, *, samples: int = 1024, seed: int | None = 0) -> np.ndarray:
    """Read a cloud as an (N,C) array, xyz first, with its order, duplicates, other channels and full precision.

    It reads PLY, OFF, OBJ, STL, GLB, PCD, LAS, LAZ, NPY, NPZ, KITTI `.bin`, and XYZ, PTS, ASC, TXT and CSV tables. Rows
    whose coordinates are not finite are dropped. A mesh gives `samples` points, uniform by area.
    """
    return read_scan(path, samples, seed).points
