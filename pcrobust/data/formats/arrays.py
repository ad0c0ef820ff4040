"""NumPy's NPY and NPZ."""

import io
import math
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from pcrobust._core.checks import MAX_BYTES, MAX_CHANNELS
from pcrobust._core.layouts import is_channels_first
from pcrobust._core.storage import FileFault
from pcrobust.data.scan import (
    Fields,
    Scan,
    check_count,
    find_axes,
    holds,
    numbered_fields,
    scalar_fields,
    xyz_first,
)

_CLOUD_NAMES = ("points", "xyz", "vertices", "pos", "coord", "coords", "data")
_REFERENCES = re.compile(r"faces?|triangles|edges|edge_index|neighbou?rs", re.IGNORECASE)


@dataclass
class Npy(Scan):
    array: np.ndarray

    def write(self, path: Path, keep: np.ndarray) -> None:
        path.write_bytes(_saved(_selected(self.array, keep)))


@dataclass
class Npz(Scan):
    members: list[tuple[zipfile.ZipInfo, bytes]]

    def write(self, path: Path, keep: np.ndarray) -> None:
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in self.members:
                if not keep.all() and member.filename.endswith(".npy"):
                    shape, dtype = _header(io.BytesIO(content))
                    if _REFERENCES.fullmatch(member.filename[:-4]) or (dtype.hasobject and len(keep) in shape):
                        raise FileFault(f"{member.filename[:-4]!r} cannot follow its points; write another format")
                    content = _saved(_selected(np.load(io.BytesIO(content)), keep)) if len(keep) in shape else content
                archive.writestr(member.filename, content, member.compress_type)


def _saved(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _selected(array: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Along each axis of N points. The three coordinates of a cloud of three points are no such axis."""
    axes = [axis for axis, size in enumerate(array.shape) if size == len(keep)]
    for axis in axes if len(keep) > 16 else axes[:1]:
        array = array.compress(keep, axis)
    return array


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    shape, _, dtype = (npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0)(file)
    check_count(max(shape, default=0))
    if math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise FileFault(f"it declares an array of shape {shape}, and the limit is {MAX_BYTES:,} bytes")
    return shape, dtype


def _load(content: bytes) -> np.ndarray | None:
    """`None` for Python objects, which only unpickling could read."""
    shape, dtype = _header(file := io.BytesIO(content))
    if not dtype.hasobject and len(content) - file.tell() < math.prod(shape) * dtype.itemsize:
        raise FileFault("it is cut short")
    return None if dtype.hasobject else np.load(io.BytesIO(content))


def _cloud(array: np.ndarray) -> Fields:
    if array.dtype.names:
        rows = array[0] if array.ndim == 2 and len(array) == 1 else array
        return xyz_first(scalar_fields((name, rows[name]) for name in array.dtype.names))
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2:
        raise FileFault(f"it has shape {array.shape}, and one cloud has shape (N, C); for a batch use numpy.load")
    return numbered_fields(array.T if array.shape[1] > 16 and is_channels_first(array.shape) else array)


def read_npy(path: Path) -> Npy:
    if (array := _load(path.read_bytes())) is None:
        raise FileFault("it holds Python objects, which only unpickling could read; save an array of numbers")
    return Npy(_cloud(array), array)


def read_npz(path: Path) -> Npz:
    with zipfile.ZipFile(path) as archive:
        if (size := sum(member.file_size for member in archive.infolist())) > MAX_BYTES:
            raise FileFault(f"it unpacks to {size:,} bytes, and the limit is {MAX_BYTES:,}")
        members = [(member, archive.read(member)) for member in archive.infolist()]
    loaded = {member.filename[:-4]: _load(content) for member, content in members if member.filename.endswith(".npy")}
    arrays = {name: array for name, array in loaded.items() if array is not None}
    if axes := find_axes(list(arrays)):
        fields = _cloud(np.stack([arrays.pop(name).squeeze() for name in axes], -1))
    else:
        found = [name for name in arrays if name.lower() in _CLOUD_NAMES]
        found = found or [name for name, array in arrays.items() if array.ndim > 1 or array.dtype.names]
        if len(found) != 1:
            raise FileFault(f"it is unclear which of {list(loaded)} holds the cloud; name that array 'points'")
        fields = _cloud(arrays.pop(found[0]))
    count, extras = len(fields["x"]), []
    for name, array in arrays.items():
        if count in array.shape and array.size <= count * MAX_CHANNELS:
            extras.append((name, np.moveaxis(array, array.shape.index(count), 0).reshape(count, -1)))
    return Npz(scalar_fields([*fields.items(), *extras]), members)


def _is_exact(fields: Fields) -> bool:
    return all(holds(np.result_type(np.float32, *fields.values()), values) for values in fields.values())


def create_npy(path: Path, fields: Fields) -> Fields:
    if not _is_exact(fields):
        raise FileFault("one array would round its 64-bit integers; write .npz, .pcd, .las or .csv")
    path.write_bytes(_saved(points := Scan(fields).points()))
    return numbered_fields(points)


def create_npz(path: Path, fields: Fields) -> Fields:
    """One array of `points`, or one for each field where that would round some."""
    arrays = {"points": Scan(fields).points()} if _is_exact(fields) else fields
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", _saved(array))
    return fields if arrays is fields else numbered_fields(arrays["points"])
