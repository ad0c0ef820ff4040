"""E57, through libE57Format. All scans of a file are read, each moved to its place by its pose."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcrobust._core.checks import require
from pcrobust._core.storage import FileFault
from pcrobust.data.scan import XYZ, Fields, Scan, check_count, holds, narrowed

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_STATES = ("cartesianInvalidState", "sphericalInvalidState")
_OUR_NAMES = {"colorRed": "red", "colorGreen": "green", "colorBlue": "blue"}
_OUR_NAMES |= {"nor:normalX": "nx", "nor:normalY": "ny", "nor:normalZ": "nz"}
_STANDARD = ("intensity", "timeStamp", "rowIndex", "columnIndex", "returnIndex", "returnCount")
_EXTENSIONS = {"nor": "http://www.libe57.org/E57_NOR_surface_normals.txt", "pcrobust": "urn:pcrobust:fields"}


@dataclass
class E57(Scan):
    source: Path  # its tree of headers and images is copied from there

    def write(self, path: Path, keep: np.ndarray) -> None:
        pye57 = require("pye57", "files")
        with pye57.E57(str(self.source)) as source:
            old, new = source.image_file, pye57.libe57.ImageFile(str(path), "w")
            for index in range(old.extensionsCount()):
                new.extensionsAdd(old.extensionsPrefix(index), old.extensionsUri(index))
            tables: list[Any] = []
            blobs: list[Any] = []
            for name in pye57.utils.get_fields(source.root):
                node, more_tables, more_blobs = pye57.utils.copy_node(source.root[name], new)
                new.root().set(name, node)
                tables, blobs = tables + more_tables, blobs + more_blobs
            # A row that is marked as invalid can still hold a direction, so it stays.
            ends = np.cumsum([scan["points"].childCount() for scan in _scans(source)])
            kept = np.split(keep | ~self.located, ends[:-1])
            for pair in tables:
                _write_table(new, pair["out"], _selected(pair["in"].pathName(), _read_table(old, pair["in"]), kept))
            for pair in blobs:
                pair["out"].write(pair["in"].read_buffer(), 0, pair["in"].byteCount())
            new.close()


def _scans(file: Any) -> list[Any]:
    return [file.data3d[index] for index in range(file.scan_count)]


def _selected(path: str, columns: Fields, kept: list[np.ndarray]) -> Fields:
    _, group, *place = path.split("/")
    if group != "data3D":
        return columns
    keep = kept[int(place[0])]
    if place[1:] == ["points"]:
        return {name: values[keep] for name, values in columns.items()}
    if {"startPointIndex", "pointCount"} <= set(columns):  # the lines of a grid
        before, starts = np.append(0, keep.cumsum()), columns["startPointIndex"]
        counts = before[starts + columns["pointCount"]] - before[starts]
        return columns | {"startPointIndex": before[starts], "pointCount": counts}
    return columns


def _buffers(file: Any, columns: Fields) -> Any:
    library = require("pye57", "files").libe57
    buffers = library.VectorSourceDestBuffer()
    for name, values in columns.items():
        buffers.append(library.SourceDestBuffer(file, name, values, len(values), True, True))
    return buffers


def _read_table(file: Any, table: Any) -> Fields:
    pye57 = require("pye57", "files")
    library, columns = pye57.libe57, {}
    prototype = library.StructureNode(table.prototype())
    for name in pye57.utils.get_fields(prototype):
        node = prototype[name]
        if isinstance(node, library.FloatNode | library.IntegerNode | library.ScaledIntegerNode):
            single = isinstance(node, library.FloatNode) and node.precision() == library.E57_SINGLE
            dtype = "q" if isinstance(node, library.IntegerNode) else "f" if single else "d"
            columns[name] = np.empty(table.childCount(), dtype)
    if table.childCount():
        reader = table.reader(_buffers(file, columns))
        reader.read()
        reader.close()
    return columns


def _write_table(file: Any, table: Any, columns: Fields) -> None:
    columns = {name: values.astype("d" if values.dtype.kind == "f" else "q") for name, values in columns.items()}
    if count := len(next(iter(columns.values()))):
        writer = table.writer(_buffers(file, columns))
        writer.write(count)
        writer.close()


def _scan_fields(file: Any, scan: Any) -> Fields:
    from scipy.spatial.transform import Rotation

    columns = _read_table(file, scan["points"])
    if set(_CARTESIAN) <= set(columns):
        xyz = np.stack([columns.pop(name) for name in _CARTESIAN], 1, dtype=np.float64)
    elif set(_SPHERICAL) <= set(columns):
        spherical = np.stack([columns.pop(name) for name in _SPHERICAL], 1, dtype=np.float64)
        xyz = require("pye57", "files").utils.convert_spherical_to_cartesian(spherical)
    else:
        raise FileFault(f"a scan has no coordinates among {list(columns)}")
    fields = {_OUR_NAMES.get(name, name.removeprefix("pcrobust:")): values for name, values in columns.items()}
    if scan.isDefined("pose/rotation"):
        turn = Rotation.from_quat([scan["pose"]["rotation"][part].value() for part in "xyzw"]).as_matrix()
        xyz = xyz @ turn.T
        if {"nx", "ny", "nz"} <= set(fields):
            fields |= dict(zip(("nx", "ny", "nz"), turn @ np.stack([fields[name] for name in ("nx", "ny", "nz")])))
    if scan.isDefined("pose/translation"):
        xyz += [scan["pose"]["translation"][axis].value() for axis in XYZ]
    for state in _STATES:
        if state in fields:
            xyz[fields.pop(state) != 0] = np.nan
    return dict(zip(XYZ, xyz.T)) | fields


def read(path: Path) -> E57:
    with require("pye57", "files").E57(str(path)) as file:
        if not check_count(sum(scan["points"].childCount() for scan in _scans(file))):
            raise FileFault("it holds no points")
        parts = [_scan_fields(file.image_file, scan) for scan in _scans(file)]
    names = dict.fromkeys(name for part in parts for name in part)
    fields = {
        name: np.concatenate([part[name] if name in part else np.full(len(part["x"]), np.nan) for part in parts])
        for name in names
    }
    return E57(fields, path)


def create(path: Path, fields: Fields) -> Fields:
    """pye57's own writer would round the coordinates to float32."""
    pye57, fields = require("pye57", "files"), narrowed(fields)
    library = pye57.libe57
    names = dict(zip(XYZ, _CARTESIAN)) | {ours: theirs for theirs, ours in _OUR_NAMES.items()}
    columns = {names.get(name, name if name in _STANDARD else f"pcrobust:{name}"): own for name, own in fields.items()}
    with pye57.E57(str(path), "w") as file:
        image = file.image_file
        for prefix, address in _EXTENSIONS.items():
            image.extensionsAdd(prefix, address)
        prototype, scan = library.StructureNode(image), library.StructureNode(image)
        for name, values in columns.items():
            if values.dtype.kind != "f" and holds(np.int64, values):
                limits = np.iinfo(values.dtype if values.itemsize < 8 else np.int64)
                prototype.set(name, library.IntegerNode(image, 0, limits.min, limits.max))
            else:
                precision = library.E57_SINGLE if values.dtype == np.float32 else library.E57_DOUBLE
                prototype.set(name, library.FloatNode(image, 0, precision))
        table = library.CompressedVectorNode(image, prototype, library.VectorNode(image, True))
        scan.set("guid", library.StringNode(image, f"{{{uuid.uuid4()}}}"))
        scan.set("points", table)
        file.data3d.append(scan)
        _write_table(image, table, columns)
    return fields
