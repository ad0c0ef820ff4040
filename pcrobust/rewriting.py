"""Removing points from a file, and keeping everything else that its format lets us keep."""

import re
from pathlib import Path

import numpy as np

from pcrobust._storage import atomic
from pcrobust.readers import TEXT_SUFFIXES, Scan
from pcrobust.text_files import data_lines
from pcrobust.writers import write_points


def rewrite(source: Path, target: Path, scan: Scan, keep: np.ndarray) -> None:
    """Write the points of `scan`, which was read from `source`, that are marked in `keep`."""
    rows = scan.finite.copy()
    rows[rows] = keep
    suffix = source.suffix.lower() if source.suffix.lower() == target.suffix.lower() else None
    if suffix in TEXT_SUFFIXES:
        _copy_lines(source, target, rows)
    elif suffix != ".npz" or not _copy_arrays(source, target, rows):
        write_points(target, scan.points[keep], names=scan.names, like=source)


def _copy_lines(source: Path, target: Path, rows: np.ndarray) -> None:
    """Word for word, so that text columns, long integers and the header survive."""
    lines, numbers = data_lines(source)
    holds_point = np.zeros(len(lines), bool)
    holds_point[numbers] = True
    wanted = ~holds_point
    wanted[numbers] = rows
    counts = [i for i in np.flatnonzero(~holds_point).tolist() if re.fullmatch(r"\s*\d+\s*", lines[i])]
    for start, stop in zip(counts, [*counts[1:], len(lines)]):  # PTS and CloudCompare state how many points follow
        if int(lines[start]) == holds_point[start:stop].sum():
            lines[start] = str((holds_point & wanted)[start:stop].sum())
    with atomic(target) as partial:
        partial.write_text("\n".join(line for line, kept in zip(lines, wanted) if kept), "utf-8")


def _copy_arrays(source: Path, target: Path, rows: np.ndarray) -> bool:
    with np.load(source) as archive:
        arrays = dict(archive)
    per_point = {name: values[rows] for name, values in arrays.items() if values.shape[:1] == rows.shape}
    if per_point:
        with atomic(target) as partial, partial.open("wb") as file:
            np.savez(file, **(arrays | per_point))
    return bool(per_point)
