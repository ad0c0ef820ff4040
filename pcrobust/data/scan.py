"""The record of a point file, and what the names of its fields mean."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcrobust._core.checks import MAX_POINTS
from pcrobust._core.storage import FileFault

Fields = dict[str, np.ndarray]

XYZ = ("x", "y", "z")
COLOURS = ("red", "green", "blue", "alpha")
_SURVEYED = {"east": "x", "easting": "x", "north": "y", "northing": "y", "elev": "z", "elevation": "z"}
_HEIGHTS = {"height", "alt", "altitude", "depth", "h"}
_POSITION_WORDS = {"p", "point", "points", "pos", "position", "coord", "coords", "coordinate", "xyz", "vertex", "field"}
_UNITS = {"m", "mm", "cm", "km", "ft", "in", "meter", "meters", "metre", "metres"}
_NORMAL_WORDS = {"n", "nor", "norm", "normal", "normals"}


@dataclass
class Scan:
    """A file's numeric `fields`, each with one value a row, and x, y and z first.

    A format's subclass also holds the header and the rows as they were stored. It writes those back, so whatever we do
    not understand survives.
    """

    fields: Fields

    def __len__(self) -> int:
        return len(self.fields["x"])

    @property
    def located(self) -> np.ndarray:
        """The rows that are points. Sensors mark a missing return with NaN."""
        return np.logical_and.reduce([np.isfinite(self.fields[axis]) for axis in XYZ])

    def points(self, names: Iterable[str] | None = None) -> np.ndarray:
        """Some fields of the located rows, or all of them, as one floating-point array."""
        columns = [self.fields[name] for name in names or self.fields]
        values, located = np.stack(columns, 1, dtype=np.result_type(np.float32, *columns)), self.located
        return values if located.all() else values[located]

    def write(self, path: Path, keep: np.ndarray) -> None:
        """Write the file again, in its own format, with only the rows that are marked in `keep`."""
        raise FileFault("this format is only read; choose another, such as .ply")


def check_count(count: int) -> int:
    """Of the points that a header declares, before any are read."""
    if not 0 <= count <= MAX_POINTS:
        raise FileFault(f"it declares {count:,} points, and the limit is {MAX_POINTS:,}; split or subsample it")
    return count


def cut_short(found: int, declared: int, rows: str = "points") -> FileFault:
    return FileFault(f"it is cut short, with {found:,} of {declared:,} {rows}")


def scalar_fields(arrays: Iterable[tuple[str, np.ndarray]]) -> Fields:
    """A field for each column of the numeric arrays, under a name of its own."""
    fields: Fields = {}
    for name, values in arrays:
        if values.dtype.kind in "fiub" and values.ndim <= 2:
            for index, column in enumerate(values.T if values.ndim == 2 else [values]):
                label = name if values.size == len(values) else f"{name}_{index}"
                fields[label if label and label not in fields else f"channel{len(fields)}"] = column
    return fields


def numbered_fields(values: np.ndarray) -> Fields:
    """For (N,C) values without names."""
    if values.shape[1] < 3 or values.dtype.kind not in "fiu":
        raise FileFault(f"it has {values.shape[1]} columns of {values.dtype}, and needs numbers for x, y and z")
    return scalar_fields(zip([*XYZ, *[""] * values.shape[1]], values.T))


def xyz_first(fields: Fields, axes: Sequence[str] | None = None) -> Fields:
    axes = axes or find_axes(list(fields))
    if axes is None:
        raise FileFault(f"it is unclear which of {list(fields)} are the coordinates; name them x, y and z")
    others = [(name, values) for name, values in fields.items() if name not in axes]
    return scalar_fields([*zip(XYZ, (fields[name] for name in axes)), *others])


def _words(name: str) -> list[str]:
    """`Pos.X [m]`, `posX` and `px` all hold the word x."""
    name = re.sub(r"[(\[]\D*?[)\]]", " ", name)
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    glued = r"(p|n|pos|norm|normal|coord)([xyz])|([xyz])(pos|coord)"
    return [part for word in words for part in _parts(re.fullmatch(glued, word)) or [word] if part not in _UNITS]


def _parts(match: re.Match[str] | None) -> list[str]:
    return [part for part in match.groups() if part] if match else []


def axis_of(name: str) -> str | None:
    return next((word for word in _words(name) if word in XYZ), None)


def _vectors(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    """Each three names that differ only in x, y and z, or in 0, 1 and 2, under the words that they share."""
    found: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        words = _words(name)
        if axis := axis_of(name) or next(filter(str.isdigit, words), None):
            words.remove(axis)
            found[tuple(words)].setdefault(axis, name)
    return {
        stem: [named[axis] for axis in axes]
        for stem, named in found.items()
        for axes in ("012", "xyz")
        if set(axes) <= set(named) and (axes == "xyz" or (stem and "3" not in named))
    }


def find_axes(names: Sequence[str]) -> list[str] | None:
    """The names of the coordinates, if they are beyond doubt."""
    vectors = {stem: axes for stem, axes in _vectors(names).items() if not _NORMAL_WORDS & set(stem)}
    positions = [axes for stem, axes in vectors.items() if set(stem) <= _POSITION_WORDS]
    lettered = [axes for axes in vectors.values() if axis_of(axes[0])]
    surveyed: dict[str, str] = {}
    for name in names:
        word = " ".join(_words(name))
        surveyed.setdefault(_SURVEYED.get(word, "z" if word in _HEIGHTS else word), name)
    if () in vectors:
        return vectors[()]
    if set(XYZ) <= set(surveyed):
        return [surveyed[axis] for axis in XYZ]
    return next((found[0] for found in (positions, lettered) if len(found) == 1), None)


def find_normals(names: Sequence[str]) -> list[str] | None:
    return next((axes for stem, axes in _vectors(names).items() if _NORMAL_WORDS & set(stem)), None)


def holds(dtype: Any, values: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        return np.array_equal(cast, values, equal_nan=True) and np.array_equal(cast.astype(values.dtype), values, True)


def narrowed(fields: Fields) -> Fields:
    """Floating-point fields in the types that other programs expect, where that rounds nothing."""
    fields = dict(fields)
    for names, dtype in ((XYZ, np.float32), (COLOURS, np.uint8), *(([name], np.float32) for name in list(fields)[3:])):
        group = {name: fields[name] for name in names if name in fields}
        if all(values.dtype.kind == "f" and holds(dtype, values) for values in group.values()):
            fields |= {name: values.astype(dtype) for name, values in group.items()}
    return {name: values.astype(np.uint8) if values.dtype == bool else values for name, values in fields.items()}


def as_records(fields: Fields) -> np.ndarray:
    """One packed little-endian row a point."""
    dtype = [(name, values.dtype.newbyteorder("<")) for name, values in fields.items()]
    return np.rec.fromarrays(list(fields.values()), dtype)
