"""LAS and LAZ, through laspy."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcrobust._core.checks import require
from pcrobust.data.scan import COLOURS, XYZ, Fields, Scan, check_count, cut_short, holds, scalar_fields


@dataclass
class Las(Scan):
    header: Any
    records: Any

    def write(self, path: Path, keep: np.ndarray) -> None:
        require("laspy", "files").LasData(_without_index(self.header), self.records[keep]).write(path)


def _without_index(header: Any) -> Any:
    """A COPC index points at the bytes of its own file, and would be wrong in any other."""
    header = copy.deepcopy(header)
    for records in (header.vlrs, header.evlrs or []):  # in place, since laspy rebuilds a list that is assigned
        records[:] = [record for record in records if record.user_id != "copc"]
    return header


def _fields(cloud: Any) -> Fields:
    names = [*XYZ, *list(cloud.point_format.dimension_names)[3:]]
    return scalar_fields((name, np.asarray(cloud[name])) for name in names)


def read(path: Path) -> Las:
    with require("laspy", "files").open(path) as file:
        declared, size = check_count(file.header.point_count), file.header.point_format.size
        room = (path.stat().st_size - file.header.offset_to_point_data) // size
        if room < declared and not file.header.are_points_compressed:
            raise cut_short(max(room, 0), declared)
        cloud = file.read()
    return Las(_fields(cloud), cloud.header, cloud.points)


def _sixteen_bits(colours: Fields) -> Fields:
    """The specification multiplies 8-bit colours by 256. Fractions of 1 are spread over the whole range."""
    values = np.array(list(colours.values()), np.float64)
    if holds(np.uint8, values) and (values.max() > 1 or all(own.dtype.kind != "f" for own in colours.values())):
        values = values * 256
    elif values.min() >= 0 and values.max() <= 255:
        values = np.rint(values * (65535 if values.max() <= 1 else 256))
    return dict(zip(colours, values))


def _fits(dimension: Any, values: np.ndarray) -> bool:
    if dimension.is_scaled:
        return True
    if dimension.kind.name == "FloatingPoint":
        return holds(dimension.dtype, values)
    return bool((values % 1 == 0).all() and dimension.min <= values.min() and values.max() <= dimension.max)


def create(path: Path, fields: Fields, like: Path | None = None) -> Fields:
    laspy, xyz = require("laspy", "files"), np.stack([fields[axis] for axis in XYZ], 1, dtype=np.float64)
    colours = {name: fields[name] for name in COLOURS[:3] if name in fields}
    if like is None:  # LAS stores 32-bit integers, so take the finest decimal step that spans the cloud
        header = laspy.LasHeader(point_format=7 if colours else 6, version="1.4")
        header.global_encoding.wkt = True  # which these point formats require
        header.offsets = np.floor(xyz.min(0))
        header.scales = np.full(3, 10.0 ** np.ceil(np.log10(max((xyz - header.offsets).max(), 1) / 2e9)))
    else:
        with laspy.open(like) as source:
            header = _without_index(source.header)
    if colours and (like is None or "red" not in header.point_format.dimension_names):
        fields = fields | _sixteen_bits(colours)
    known, columns = {dimension.name: dimension for dimension in header.point_format.dimensions}, {}
    for name, values in list(fields.items())[3:]:
        if name in known and known[name].num_elements == 1 and _fits(known[name], values):
            is_whole = known[name].kind.name != "FloatingPoint" and not known[name].is_scaled
            columns[name] = values.astype(known[name].dtype or np.uint8) if is_whole else values
        else:
            name = f"{name[:31]}_" if name in known else name[:32]
            columns[name] = values.astype(np.uint8) if values.dtype == bool else values
            header.add_extra_dim(laspy.ExtraBytesParams(name, columns[name].dtype))
    cloud = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(xyz), header=header))
    cloud.x, cloud.y, cloud.z = xyz.T
    for name, values in columns.items():
        cloud[name] = values
    cloud.write(path)
    return _fields(cloud)
