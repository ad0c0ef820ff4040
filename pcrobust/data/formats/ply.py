"""PLY. trimesh fails on files that PCL and RealSense write, and plyfile's licence does not suit ours."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pcrobust._core.storage import FileFault
from pcrobust.data.formats.lines import as_utf8
from pcrobust.data.formats.meshes import Mesh
from pcrobust.data.scan import XYZ, Fields, Scan, as_records, check_count, holds, narrowed, scalar_fields, xyz_first

_TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
_TYPES |= {"double": "f8"}
_PLACES_AHEAD = 2**16
_NAMES = {np.dtype(code): name for name, code in _TYPES.items()}


class _Property(NamedTuple):
    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None  # of a list


class _Element(NamedTuple):
    name: str
    rows: int
    properties: list[_Property]


class _Body:
    """What follows the header, addressed by byte, or by word in a text file."""

    def __init__(self, content: bytes, encoding: str) -> None:
        self.content, self.is_big_endian = content, encoding == "binary_big_endian"
        try:
            self.words = np.fromstring(content.replace(b",", b"."), sep=" ") if encoding == "ascii" else None
        except ValueError as error:
            raise FileFault("it has something other than numbers below its header") from error

    def __len__(self) -> int:
        return len(self.content if self.words is None else self.words)

    def size(self, dtype: np.dtype) -> int:
        return dtype.itemsize if self.words is None else 1

    def read(self, places: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """A place past the end gives the last value."""
        places = np.minimum(places, last := len(self) - self.size(dtype))
        if self.words is not None:
            values = self.words[places]
            return values.astype(dtype) if dtype.kind == "f" or holds(dtype, values) else values
        return np.ndarray(last + 1, self._stored(dtype), self.content, strides=(1,))[places].astype(dtype)

    def _stored(self, dtype: np.dtype) -> np.dtype:
        return dtype.newbyteorder(">" if self.is_big_endian else "<")

    def overwrite(self, copy: bytearray, place: int, dtype: np.dtype, value: int) -> None:
        """In a copy of the content that is unchanged up to there."""
        start, stop = self.bytes_at(np.array([place, place + self.size(dtype)]))
        text = re.sub(rb"\S+", b"%d" % value, self.content[start:stop])
        copy[start:stop] = np.array(value, self._stored(dtype)).tobytes() if self.words is None else text

    def bytes_at(self, places: np.ndarray) -> np.ndarray:
        if self.words is None:
            return places
        blank = np.frombuffer(b" " + self.content, np.uint8) <= ord(" ")
        return np.append(np.flatnonzero(blank[:-1] & ~blank[1:]), len(self.content))[places]


@dataclass
class Ply(Scan):
    header: bytes
    body: _Body
    starts: np.ndarray  # of each vertex in the body, and then the end of the last
    dependents: list[str]  # elements that refer to vertices by number
    viewport: list[tuple[int, np.dtype]]  # where PCL's camera, after the vertices, repeats their columns and rows

    def write(self, path: Path, keep: np.ndarray) -> None:
        if keep.all():
            path.write_bytes(self.header + self.body.content)
            return
        if self.dependents:
            raise FileFault(f"its {self.dependents[0]!r} element refers to points by number; write another format")
        header, content, count = self.header, bytearray(self.body.content), int(keep.sum())
        for entry, value in (
            (rb"element\s+vertex", count),
            (rb"obj_info\s+num_cols", count),
            (rb"obj_info\s+num_rows", 1),
        ):
            header = re.sub(rb"(?i)([\r\n]\s*%s\s+)\d+" % entry, rb"\g<1>%d" % value, header, count=1)
        for (place, dtype), value in zip(reversed(self.viewport), (1, count)):
            self.body.overwrite(content, place, dtype, value)
        starts, wanted = self.body.bytes_at(self.starts), np.ones(len(content), bool)
        wanted[starts[0] : starts[-1]] = np.repeat(keep, np.diff(starts))
        path.write_bytes(header + np.frombuffer(content, np.uint8)[wanted].tobytes())


def _parse_header(header: bytes) -> tuple[str, list[_Element]]:
    encoding, elements = "", []
    for line in header.decode(errors="replace").splitlines():
        keyword, *words = line.split() or [""]
        try:
            if keyword.lower() == "format":
                encoding = words[0].lower()
            elif keyword.lower() == "element":
                elements.append(_Element(words[0].lower(), int(words[1]), []))
            elif keyword.lower() == "property":
                is_list = words[0].lower() == "list"
                types = [np.dtype(_TYPES.get(word.lower(), word)) for word in (words[1:3] if is_list else words[:1])]
                name = " ".join(words[3 if is_list else 1 :])
                elements[-1].properties.append(_Property(name, types[-1], types[0] if is_list else None))
        except (IndexError, TypeError, ValueError) as error:
            raise FileFault(f"its header has the line {line!r:.80}, which is not PLY") from error
    if encoding not in ("ascii", "binary_little_endian", "binary_big_endian"):
        raise FileFault("its header names no PLY format")
    return encoding, elements


def _row_ends(body: _Body, element: _Element, places: np.ndarray) -> np.ndarray:
    for _, dtype, length_dtype in element.properties:
        if length_dtype is None:
            places = places + body.size(dtype)
        else:
            lengths = np.nan_to_num(body.read(places, length_dtype)).astype(np.int64).clip(0, len(body))
            places = places + body.size(length_dtype) + lengths * body.size(dtype)
    return places


def _row_starts(body: _Body, element: _Element, start: int) -> np.ndarray:
    """Where each row starts, and the last one ends."""
    rows, fault = element.rows, FileFault(f"it is cut short, or its {element.name} rows are not as declared")
    if rows <= 0 or not element.properties:
        return np.array([start])
    if rows > len(body) - start:
        raise fault
    starts = start + (_row_ends(body, element, np.array([start])) - start) * np.arange(rows + 1)
    if (_row_ends(body, element, starts[:-1]) != starts[1:]).any():  # lists of several lengths are walked one by one
        first, ends = start, np.empty(0, np.int64)
        for row in range(1, rows + 1):
            if start - first >= len(ends):
                first, ends = start, _row_ends(body, element, np.arange(start, start + min(rows, _PLACES_AHEAD)))
            starts[row] = start = ends.item(start - first)
    if starts[-1] > len(body):
        raise fault
    return starts


def _values(body: _Body, element: _Element, starts: np.ndarray) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """For each property its name, all of its values in one row, and how many of them each row has."""
    found, places = [], starts[:-1]
    for name, dtype, length_dtype in element.properties:
        lengths, inside = np.broadcast_to(1, len(places)), places
        if length_dtype is not None:
            lengths, places = body.read(places, length_dtype).astype(np.int64), places + body.size(length_dtype)
            firsts = np.repeat(places - body.size(dtype) * (lengths.cumsum() - lengths), lengths)
            inside = firsts + body.size(dtype) * np.arange(lengths.sum())
        found.append((name, body.read(inside, dtype), lengths))
        places = places + lengths * body.size(dtype)
    return found


def read(path: Path) -> Ply | Mesh:
    content = as_utf8(path.read_bytes())
    # A binary body may start with a line feed, so a header ends as its first line does.
    first = re.match(rb"(?i)\s*ply[ \t]*(\r\n|\n|\r)", content)
    last = first and re.search(rb"(?i)[\r\n]\s*end_header[ \t]*(\r?\n|%s)" % first[1], content)
    if not last:
        raise FileFault("it has no whole header, from 'ply' to 'end_header'")
    header = content[: last.end()]
    encoding, elements = _parse_header(header)
    vertex = next((element for element in elements if element.name == "vertex"), None)
    if vertex is None or not check_count(vertex.rows):
        raise FileFault("it holds no vertices")
    body, starts, end = _Body(content[len(header) :], encoding), {}, 0
    for element in elements:
        starts[element.name] = _row_starts(body, element, end)
        end = int(starts[element.name][-1])
    if body.content[end:].strip(b"\0 \r\n") if body.words is None else end < len(body):
        raise FileFault("it holds more than its header declares, so its rows cannot be trusted")
    even = [(name, values) for name, values, lengths in _values(body, vertex, starts["vertex"]) if not np.ptp(lengths)]
    fields = xyz_first(scalar_fields((name, values.reshape(vertex.rows, -1)) for name, values in even))
    dependents = [e for e in elements if e.rows and e is not vertex and any(map(_is_reference, e.properties))]
    for element in dependents:
        if element.name == "face":
            found = zip(element.properties, _values(body, element, starts["face"]))
            _, corners, lengths = next(values for own, values in found if _is_reference(own))
            return Mesh.of_polygons(np.stack([fields[axis] for axis in XYZ], 1), corners, lengths)
    return Ply(
        fields,
        header,
        body,
        starts["vertex"],
        [element.name for element in dependents],
        _viewport(body, elements, starts),
    )


def _viewport(body: _Body, elements: list[_Element], starts: dict[str, np.ndarray]) -> list[tuple[int, np.dtype]]:
    """PCL's reader trusts these two numbers over that of the vertices."""
    found = []
    for element in elements:
        if element.name == "camera" and element.rows == 1 and starts["camera"][0] >= starts["vertex"][-1]:
            for index, own in enumerate(element.properties):
                if own.name in ("viewportx", "viewporty"):
                    before = element._replace(properties=element.properties[:index])
                    found.append((int(_row_ends(body, before, starts["camera"][0])), own.dtype))
    size = math.prod(body.read(np.array(place), dtype).item() for place, dtype in found)
    return found if size == len(starts["vertex"]) - 1 else []


def _is_reference(own: _Property) -> bool:
    return own.name.lower().startswith("vert") and own.dtype.kind in "iu"


def create(path: Path, fields: Fields) -> Fields:
    fields = narrowed(fields)
    for name, values in fields.items():
        if values.dtype.newbyteorder("=") not in _NAMES:  # PLY has no 64-bit integers
            dtype = next((dtype for dtype in ("i4", "u4", "f8") if holds(dtype, values)), None)
            if dtype is None:
                raise FileFault(f"PLY cannot hold the 64-bit integers of {name!r}; write .pcd, .las, .npz or .csv")
            fields[name] = values.astype(dtype)
    rows = as_records(fields)
    properties = "".join(f"property {_NAMES[rows.dtype[name]]} {name}\n" for name in fields)
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(rows)}\n{properties}end_header\n"
    path.write_bytes(header.encode() + rows.tobytes())
    return fields
