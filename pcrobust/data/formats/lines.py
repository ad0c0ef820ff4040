"""What the text formats share: each point has lines of its own, which are copied word for word."""

import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pcrobust._core.storage import FileFault
from pcrobust.data.scan import Scan


def decode(content: bytes) -> tuple[str, str]:
    """The text and its encoding. Bytes of a legacy code page pass through as they are."""
    encoding = json.detect_encoding(content)
    return content.decode(encoding, "surrogateescape"), encoding


def as_utf8(content: bytes) -> bytes:
    """For formats that may be text or binary, of which only the first can have another encoding."""
    return content if json.detect_encoding(content) == "utf-8" else decode(content)[0].encode()


def split_lines(text: str) -> list[str]:
    """With their own line ends."""
    return io.StringIO(text, newline="").readlines()


def number_rows(lines: list[str], rows: list[int], dtype: np.dtype | type = float, skip: int = 0) -> np.ndarray:
    """The lines numbered `rows` as a table, without their first `skip` words."""
    cells = [lines[row].partition("#")[0].replace(",", ".").lstrip()[skip:] for row in rows]
    try:
        return np.loadtxt(cells, dtype, ndmin=1 if np.dtype(dtype).names else 2)
    except ValueError as error:
        width = len(cells[0].split())
        odd = (row for row, line in zip(rows, cells) if len(line.split()) != width or re.search("[^-+.\\deE\\s]", line))
        row = next(odd, rows[0])
        raise FileFault(f"line {row + 1} is {lines[row].strip()!r:.80}, which is not a whole point") from error


@dataclass
class Lines(Scan):
    lines: list[str]
    encoding: str
    rows: list[list[int]]  # the line of each point, and further such lists where a point has several
    counts: dict[int, slice] = field(default_factory=dict)  # lines that say how many of some points there are

    def write(self, path: Path, keep: np.ndarray) -> None:
        lines, wanted = list(self.lines), np.ones(len(self.lines), bool)
        for rows in self.rows:
            wanted[rows] = keep
        for line, points in self.counts.items():
            lines[line] = re.sub(rf"(?<!\d){len(keep[points])}(?!\d)", str(keep[points].sum()), lines[line], count=1)
        text = "".join(line for line, kept in zip(lines, wanted.tolist()) if kept)
        path.write_bytes(text.encode(self.encoding, "surrogateescape"))
