"""Points in text tables, as scanners, CloudCompare, ROS, pandas and spreadsheets save them."""

import csv
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pcrobust._core.storage import FileFault
from pcrobust.data.formats.lines import Lines, decode, split_lines
from pcrobust.data.scan import Fields, axis_of, check_count, find_axes, numbered_fields, scalar_fields, xyz_first

SUFFIXES = (".xyz", ".pts", ".asc", ".txt", ".csv", ".tsv")

_LINES_TO_SEARCH = 200
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_MISSING = re.compile(r"(#?N/?A|null|None|-)?", re.IGNORECASE)
_INDEX_NAMES = re.compile(r"|index|id|point|unnamed: \d+", re.IGNORECASE)
_COMMENT = re.compile(r"[ \t]*(#(?!N/A|[A-Z/0]+[!?])|//)[ \t]*")  # but not a spreadsheet's #DIV/0!


@dataclass
class Table(Lines):
    guessed: bool = False  # whether a header gives the three columns other names than those of coordinates


def read(path: Path) -> Table:
    text, encoding = decode(path.read_bytes())
    lines = split_lines(text)
    check_count(max(len(lines) - _LINES_TO_SEARCH, 0))
    top = [_plain(line) for line in lines[:_LINES_TO_SEARCH]]
    start, separator = _first_row(top)
    width = len(_split(top[start], separator))
    while start and _is_damaged_row(top[start - 1], separator, width):  # it must not pass for a title
        start -= 1
    header = _header(top[:start], separator, width)
    body = _standardise(_plain("".join(lines[start:])), separator, path.suffix.lower() == ".pts").split("\n")
    blank, repeated = f' \t"\x1a{separator or ""}', header and start and top[start - 1]  # joined files repeat it
    rows = [row for row, line in enumerate(body, start) if line.strip(blank) and line + "\n" != repeated]
    # One odd cell does not make a column text, which would shift the coordinates. It is an error on its line.
    cells = [row for line in top[start:] if len(row := _split(line, separator)) == width]
    axes = find_axes(header) or []
    columns = [
        column
        for column, values in enumerate(zip(*cells))
        if any(map(_NUMBER.fullmatch, values)) or (header and header[column] in axes)
    ]
    values = _parse([body[row - start] for row in rows], rows, separator, columns, width)
    fields, guessed = _fields(values, [header[column] for column in columns] if header else [])
    return Table(fields, lines, encoding, [rows], _counts(lines, rows), guessed)


def _fields(columns: list[np.ndarray], names: list[str]) -> tuple[Fields, bool]:
    """The coordinates are never guessed where another column could be one."""
    if names and len(names) > 3 and _INDEX_NAMES.fullmatch(names[0]):
        columns, names = columns[1:], names[1:]
    if find_axes(names):
        return xyz_first(scalar_fields(zip(names, columns))), False
    is_numbered = len({re.sub(r"\d+", "", name) for name in names}) <= 1  # 0, 1, 2 or V1, V2, V3
    if (len(columns) > 3 and not is_numbered) or any(map(axis_of, names)):
        raise FileFault(f"it is unclear which of {names} are the coordinates; name them x, y and z")
    if len(columns) > 3 and _counts_the_rows(columns):
        raise FileFault("its first column counts up, so it may be a time, an index or x; add a header such as id,x,y,z")
    return dict(zip(numbered_fields(np.empty((0, len(columns)))), columns)), not is_numbered


def _counts_the_rows(columns: list[np.ndarray]) -> bool:
    first, steps = columns[0], np.diff(columns[0])
    if len(first) < 5 or not np.nanmin(first) >= 0:
        return False
    whole = [bool((column.round() == column).all()) for column in columns[:4]]
    is_index = whole[0] and not any(whole[1:]) and len(np.unique(first)) == len(first)
    return is_index or bool(steps.min() > 0 and steps.std() < steps.mean() / 2)


def _counts(lines: list[str], rows: list[int]) -> dict[int, slice]:
    """PTS and CloudCompare state how many points follow, on a line of its own."""
    others = np.setdiff1d(np.arange(len(lines)), rows, assume_unique=True).tolist()
    stated = [line for line in others if re.fullmatch(r"\s*\d+\s*", lines[line])]
    firsts = np.searchsorted(rows, [*stated, len(lines)]).tolist()
    return {line: slice(start, stop) for line, start, stop in zip(stated, firsts, firsts[1:])}


def _plain(text: str) -> str:
    """With the line ends, spaces and minus signs that a parser knows."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else text.translate({0x2212: "-", 0xA0: " ", 0xDCA0: " ", 0xFEFF: None})


def _split(line: str, separator: str | None) -> list[str]:
    line = line.strip("\n")
    if separator is None:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]
    return [
        cell.strip().strip('"') for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]


def _first_row(lines: list[str]) -> tuple[int, str | None]:
    """The first line with three numbers, and its separator. Spaces come before commas, which may be decimal."""
    for index, line in enumerate(lines):
        for separator in () if _COMMENT.match(line) else (";", "\t", "|", None, ","):
            cells = _split(line, separator)
            numbers = [cell for cell in cells if _NUMBER.fullmatch(cell) and not cell.endswith(",")]
            words = [cell for cell in cells if cell and cell not in numbers]
            is_headed = index > 0 and find_axes(_split(lines[index - 1], separator))
            if len(numbers) >= 3 and (len(words) < len(numbers) or is_headed) and not _is_pandas(cells, lines[index:]):
                return index, separator
    raise FileFault(f"none of its first {_LINES_TO_SEARCH} lines holds three numbers, for x, y and z")


def _is_pandas(cells: list[str], lines: list[str]) -> bool:
    """pandas heads unnamed columns 0, 1, 2. That is no point if the next row has decimals."""
    numbers = [str(number) for number in range(len(cells))]
    return cells in (numbers, ["", *numbers[:-1]]) and len(lines) > 1 and bool(re.search(r"\d\.\d", lines[1]))


def _is_damaged_row(line: str, separator: str | None, width: int) -> bool:
    cells = _split(line, separator)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return len(cells) == width < 2 * numbers and not _COMMENT.match(line) and not _is_pandas(cells, ["", "0.0"])


def _header(lines: list[str], separator: str | None, width: int) -> list[str]:
    """The nearest line above the data that names the coordinates, or else the last one, if it has a name a column."""
    found = []
    for line in filter(str.strip, reversed(lines)):
        line = _COMMENT.sub("", line, count=1) if _COMMENT.match(line) else line
        names = _split(re.sub(r"\s+(?=[(\[])", "", line) if separator is None else line, separator)
        if separator is None and len(names) > width and find_axes(names) == names[:3]:
            return names[:width]  # CloudCompare writes names with spaces in them
        if len(names) == width - 1 and find_axes(names):  # R and pandas give an index no name
            names = [*names, ""] if separator and line.rstrip().endswith(separator) else ["", *names]
        if len(names) == width and find_axes(names):
            return names
        found += [names] if any(names) else []
    return found[0] if found and len(found[0]) == width and all(found[0][1:-1]) else []


def _standardise(body: str, separator: str | None, counted: bool) -> str:
    """Decimal points, and blank lines for rows without data, so that line numbers stay."""
    if "#" in body or "//" in body:
        body = re.sub(rf"(?m)^{_COMMENT.pattern}.*", "", body)
    if counted:  # a PTS file gives each scan's size on a line of its own
        body = re.sub(r"(?m)^[ \t]*\d+[ \t]*$", "", body)
    if separator == ",":
        return re.sub(r'"([-+\d]+),([-+\deE]+)"', r"\1.\2", body) if '"' in body else body
    if "," in body and re.search(r"\d,\d", body) and (mixed := re.search(r"(?<!\S)[-+\d,]*\d\.\d+(?![\w.:])", body)):
        raise FileFault(f"it has both commas and points in numbers, as in {mixed[0]}; use no thousands separators")
    return body.replace(",", ".")


def _parse(
    lines: list[str], rows: list[int], separator: str | None, columns: list[int], width: int
) -> list[np.ndarray]:
    def load(wanted: list[int] | None, dtype: type = float) -> np.ndarray:
        return np.loadtxt(lines, dtype, None, separator, usecols=wanted, quotechar='"', ndmin=2)

    try:
        values = list(load(None if len(columns) == width else columns).T)
    except ValueError:  # empty cells, or a real fault, which is then worth a slow look
        values = list(np.array([_cells(*pair, separator, columns, width) for pair in zip(lines, rows)], float).T)
    for place, column in enumerate(columns):
        if (np.abs(values[place]) > 2**53).any():  # times in nanoseconds, which float64 would round
            with suppress(ValueError):
                values[place] = load([column], np.int64)[:, 0]
    return values


def _cells(line: str, row: int, separator: str | None, columns: list[int], width: int) -> list[str]:
    cells = _split(line, separator)
    chosen = [
        "nan" if _MISSING.fullmatch(cells[column]) else cells[column] for column in columns if column < len(cells)
    ]
    if len(chosen) < len(columns) or any(cells[width:]) or not all(map(_NUMBER.fullmatch, chosen)):
        raise FileFault(f"line {row + 1} is {line.strip()!r:.80}, not {len(columns)} numbers like the other rows")
    return chosen


def create(path: Path, fields: Fields) -> Fields:
    """Other programs expect no header in a plain XYZ file, so it has one only where the reader would need it."""
    suffix, columns = (
        path.suffix.lower(),
        [values + 0 if values.dtype == bool else values for values in fields.values()],
    )
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    is_named = list(fields) != list(numbered_fields(np.empty((0, len(fields)))))
    with path.open("w", encoding="utf-8") as file:
        if separator != " " or (is_named and suffix != ".pts") or (len(columns) > 3 and _counts_the_rows(columns)):
            file.write("//" * (separator == " ") + separator.join(fields) + "\n")
        if suffix == ".pts":
            file.write(f"{len(columns[0])}\n")
        for start in range(0, len(columns[0]), 65536):  # repr is the shortest text that reads back exactly
            words = [map(repr, values[start : start + 65536].tolist()) for values in columns]
            file.write("\n".join(map(separator.join, zip(*words))) + "\n")
    return fields
