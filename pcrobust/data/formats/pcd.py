"""PCL's format, in its three encodings. pypcd4 scrambles compressed vector fields, so only LZF comes from a library."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pcrobust._core.checks import require
from pcrobust._core.storage import FileFault
from pcrobust.data.formats.lines import as_utf8, number_rows, split_lines
from pcrobust.data.scan import (
    COLOURS,
    Fields,
    Scan,
    as_records,
    check_count,
    cut_short,
    find_axes,
    narrowed,
    scalar_fields,
    xyz_first,
)

_PADDING = "_"


@dataclass
class Pcd(Scan):
    header: str
    records: np.ndarray
    lines: list[str]  # of the records, in a text file

    def write(self, path: Path, keep: np.ndarray) -> None:
        entries, header, records, lines = _entries(self.header), self.header, self.records, list(self.lines)
        if int(entries.get("HEIGHT", ["1"])[0]) > 1:  # a depth camera's grid stays, with NaN where a point was
            records, removed = records.copy(), ~keep & self.located
            for name in find_axes(entries["FIELDS"]) or ():
                column = entries["FIELDS"].index(name)
                records[f"f{column}"][removed] = np.nan
                word = sum(records.dtype[earlier].shape[0] for earlier in range(column))
                for row in np.flatnonzero(removed) if lines else ():
                    lines[row] = re.sub(rf"^(\s*(?:\S+\s+){{{word}}})\S+", r"\1nan", lines[row])
        else:
            records, lines = records[keep], [line for line, kept in zip(lines, keep) if kept]
            header = re.sub(r"(?i)((?:^|[\r\n])\s*(?:WIDTH|POINTS)\s+)\d+", rf"\g<1>{len(records)}", header)
        if lines:
            body = "".join(lines).encode("latin-1")
        else:
            body = _compressed(records) if entries["DATA"][0].lower() == "binary_compressed" else records.tobytes()
        path.write_bytes(header.encode("latin-1") + body)


def _entries(header: str) -> dict[str, list[str]]:
    return {words[0].upper(): words[1:] for words in map(str.split, split_lines(header)) if words}


def _compressed(records: np.ndarray) -> bytes:
    columns = b"".join(records[name].tobytes() for name in records.dtype.names or ())
    packed = require("lzf", "files", "python-neo-lzf").compress(columns, 2 * len(columns) + 16)
    return struct.pack("<II", len(packed), len(columns)) + packed


def _decompressed(body: bytes, dtype: np.dtype, count: int) -> np.ndarray:
    """Compressed files store one field after the other."""
    if len(body) < 8 or len(body) < 8 + (sizes := struct.unpack_from("<II", body))[0]:
        raise FileFault("it is cut short")
    if sizes[1] != count * dtype.itemsize:
        raise FileFault(f"its data has {sizes[1]:,} bytes, and its header declares {count * dtype.itemsize:,}")
    columns = require("lzf", "files", "python-neo-lzf").decompress(body[8 : 8 + sizes[0]], sizes[1])
    records = np.empty(count, dtype)
    for name, (field, offset, *_) in (dtype.fields or {}).items():
        records[name] = np.ndarray((count, *field.shape), field.base, columns, offset * count)
    return records


def read(path: Path) -> Pcd:
    content = as_utf8(path.read_bytes())
    last = re.search(rb"(?i)[\r\n][ \t]*DATA[ \t]+(ascii|binary|binary_compressed)[ \t]*(\r\n?|\n)", content)
    if not last:
        raise FileFault("it has no whole header, from FIELDS to DATA")
    header, body, lines = content[: last.end()].decode("latin-1"), content[last.end() :], []
    entries = _entries(header)
    try:
        names, encoding = entries["FIELDS"], entries["DATA"][0].lower()
        layout = zip(entries["TYPE"], entries["SIZE"], entries.get("COUNT", ["1"] * len(names)), names, strict=True)
        dtype = np.dtype([("", f"<{kind.lower()}{size}", (int(count),)) for kind, size, count, _ in layout])
        count = (
            int(entries["POINTS"][0]) if "POINTS" in entries else int(entries["WIDTH"][0]) * int(entries["HEIGHT"][0])
        )
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise FileFault("its header lacks one of FIELDS, SIZE, TYPE and POINTS, or they disagree") from error
    if not check_count(count):
        raise FileFault("it holds no points")
    if encoding == "ascii":
        text = split_lines(content.decode("latin-1"))
        rows = [row for row in range(len(split_lines(header)), len(text)) if text[row].strip("\0 \t\r\n")]
        if len(rows) != count:
            raise cut_short(len(rows), count) if len(rows) < count else FileFault("it has more rows than POINTS says")
        records, lines = number_rows(text, rows, dtype), [text[row] for row in rows]
    elif encoding == "binary_compressed":
        records = _decompressed(body, dtype, count)
    elif len(body) < count * dtype.itemsize:
        raise cut_short(len(body) // dtype.itemsize, count)
    else:
        records = np.frombuffer(body, dtype, count)
    fields = [field for column, name in enumerate(names) for field in _unpacked(name, records[f"f{column}"])]
    return Pcd(xyz_first(scalar_fields(fields)), header, records, lines)


def _unpacked(name: str, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """PCL packs a colour into one number."""
    if name.lower() in ("rgb", "rgba") and values[0].nbytes == 4:
        return list(zip(COLOURS[: len(name)], np.ascontiguousarray(values).view(np.uint8)[:, [2, 1, 0, 3]].T))
    return [] if name == _PADDING else [(name, values)]


def create(path: Path, fields: Fields) -> Fields:
    stored = fields = narrowed(fields)
    colours = [name for name in COLOURS if name in fields and fields[name].dtype == np.uint8]
    if colours[:3] == list(COLOURS[:3]):
        packed = np.bitwise_or.reduce([fields[name].astype("u4") << bit for name, bit in zip(colours, (16, 8, 0, 24))])
        colour = ("rgba", packed) if "alpha" in colours else ("rgb", packed.view(np.float32))
        stored = dict(colour if item[0] == "red" else item for item in fields.items() if item[0] not in colours[1:])
    records = as_records(stored)
    entries: dict[str, list[Any]] = {
        "VERSION": ["0.7"],
        "FIELDS": list(stored),
        "SIZE": [values.itemsize for values in stored.values()],
        "TYPE": [values.dtype.kind.upper() for values in stored.values()],
        "COUNT": [1] * len(stored),
        "WIDTH": [len(records)],
        "HEIGHT": [1],
        "VIEWPOINT": [0, 0, 0, 1, 0, 0, 0],
        "POINTS": [len(records)],
        "DATA": ["binary"],
    }
    header = "".join(" ".join(map(str, [key, *words])) + "\n" for key, words in entries.items())
    path.write_bytes(header.encode() + records.tobytes())
    return fields
