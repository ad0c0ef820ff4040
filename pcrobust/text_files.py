"""Points in text tables, as scanners, CloudCompare, pandas and spreadsheets save them."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from pcrobust._checks import require

_LINES_TO_SEARCH = 200
_NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_MISSING = r"(?:#?N/?A|null|None)?"
_AXIS = re.compile(
    r"\W*(?:(?:points?|pos|position|coord)[\W_]*)?([xyz012])(?:[ _]*[(\[].*|[ _](?:m|mm|cm|coord))?", re.IGNORECASE
)
_SURVEYED = {"east": "x", "north": "y", "elev": "z"}
_INDEX_NAMES = re.compile(r"|index|id|point|unnamed: \d+", re.IGNORECASE)


def _decode(path: Path) -> str:
    return str(require("charset_normalizer", "files").from_path(path).best() or "")


def _start(lines: list[str]) -> tuple[int, str | None, int]:
    """The first line of data, its separator, and its number of cells."""
    start, separator = _first_row(lines[:_LINES_TO_SEARCH])
    width = len(_split(lines[start], separator))
    while start and _is_damaged_row(lines[start - 1], separator, width):  # it must not pass for a title
        start -= 1
    return start, separator, width


def data_lines(path: Path) -> tuple[list[str], list[int]]:
    """All lines of a table, and the numbers of those that `read_text` makes a row of."""
    lines = re.split(r"\r\n?|\n", _decode(path))
    start, separator, _ = _start(lines)
    body = _standardise("\n".join(lines[start:]), separator, path.suffix.lower() == ".pts")
    return lines, [
        number for number, line in enumerate(body.split("\n"), start) if line.strip(f' \t"{separator or ""}')
    ]


def read_text(path: Path) -> tuple[np.ndarray, list[str] | None]:
    """The numeric columns with x, y and z first, and their names if the file has a header."""
    *lines, rest = re.split(r"\r\n?|\n", _decode(path) + "\n", maxsplit=_LINES_TO_SEARCH)
    start, separator, width = _start(lines)
    header = _header(lines[:start], separator, width)
    body = _standardise("\n".join([*lines[start:], rest]), separator, path.suffix.lower() == ".pts")
    # One odd cell does not make a column text, which would shift the coordinates. It is an error on its line.
    rows = [row for line in lines[start:] if len(row := _split(line, separator)) == width]
    axes = _axes(header) if header else []
    numeric = [i for i, cells in enumerate(zip(*rows)) if i in axes or any(map(_NUMBER.fullmatch, cells))]
    values = _parse(body, separator, numeric, width, start)
    if header:
        return _by_names(values, [header[column] for column in numeric])
    if values.shape[1] > 3 and len(values) > 4 and _may_be_an_index(values):
        raise ValueError("its first column numbers the rows, so it may be an index or x; add a header such as id,x,y,z")
    return values, None


def _may_be_an_index(values: np.ndarray) -> bool:
    whole, first = (values[:, :4].round() == values[:, :4]).all(0), values[:, 0]
    return bool(whole[0] and not whole[1:].any() and first.min() >= 0 and len(np.unique(first)) == len(first))


def _split(line: str, separator: str | None) -> list[str]:
    cells = (
        line.split() if separator is None else next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    )
    return [cell.strip().strip('"') for cell in cells]


def _first_row(lines: list[str]) -> tuple[int, str | None]:
    """The first line with three numbers, and its separator. Spaces come before commas, which may be decimal."""
    for index, line in enumerate(lines):
        for separator in (";", "\t", "|", None, ",") if not line.lstrip().startswith(("#", "//")) else ():
            cells = _split(line, separator)
            numbers = [cell for cell in cells if _NUMBER.fullmatch(cell) and not cell.endswith(",")]
            words = [cell for cell in cells if cell and cell not in numbers]
            unnamed_columns = cells in ([*map(str, range(len(cells)))], ["", *map(str, range(len(cells) - 1))])
            if len(numbers) >= 3 and len(words) < len(numbers) and not (unnamed_columns and _is_pandas(lines, index)):
                return index, separator
    raise ValueError(f"none of its first {_LINES_TO_SEARCH} lines holds three numbers, for x, y and z")


def _is_damaged_row(line: str, separator: str | None, width: int) -> bool:
    cells = _split(line, separator)
    numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
    return len(cells) == width < 2 * numbers and _header([line], separator, width) is None and line[0] not in "#/"


def _is_pandas(lines: list[str], index: int) -> bool:
    """pandas heads unnamed columns 0, 1, 2. It is no point if the next row has decimals and this one has none."""
    return index == 0 and len(lines) > 1 and "." in lines[1]


def _header(lines: list[str], separator: str | None, width: int) -> list[str] | None:
    """The nearest line above the data that names x, y and z, or else pandas' numbered columns."""
    for line in reversed(lines):
        names = _split(re.sub(r"^\s*(#|//)\s*", "", line), separator)
        if separator is None and _axes(names) == [0, 1, 2] and len(names) > width:
            return names[:width]  # CloudCompare writes names with spaces in them
        names = [""] * (len(names) == width - 1 and separator is None) + names
        if len(names) in (width, width - 1) and (None not in _axes(names) or (names[:1] == [""] and all(names[1:]))):
            return [*names, ""][:width]
    return None


def _axes(names: list[str]) -> list[int | None]:
    if not any(name.lower() == "z" for name in names):
        names = [
            re.sub(r"(?i)^(east|north|elev)[a-z]*", lambda word: _SURVEYED[word[1].lower()], name) for name in names
        ]
    found = [match and match[1].lower() for match in map(_AXIS.fullmatch, names)]
    return [found.index(letter) if letter in found else None for letter in ("xyz" if "x" in found else "012")]


def _by_names(values: np.ndarray, names: list[str]) -> tuple[np.ndarray, list[str]]:
    axes = [axis for axis in _axes(names) if axis is not None]
    others = [column for column, name in enumerate(names) if not (column == 0 and _INDEX_NAMES.fullmatch(name))]
    order = [*axes, *(column for column in others if column not in axes)] if len(axes) == 3 else others
    return values[:, order], ["x", "y", "z", *(names[column] for column in order[3:])]


def _standardise(body: str, separator: str | None, counted: bool) -> str:
    """Decimal points, NaN for missing values, and blank lines for rows without data, so that line numbers stay."""
    if "#" in body or "//" in body:
        body = re.sub(r"(?m)^[ \t]*(#(?!N/A)|//).*", "", body)
    body = body.replace("\r\n", "\n").replace("\r", "\n")
    if counted:  # a PTS file gives each scan's size on a line of its own
        body = re.sub(r"(?m)^[ \t]*\d+[ \t]*$", "", body)
    if separator == ",":
        body = re.sub(r'"([-+\d]+),([-+\deE]+)"', r"\1.\2", body) if '"' in body else body
    elif "," in body:
        if re.search(r"\d,\d", body) and (mixed := re.search(r"\S*\d\.\d\S*", body)):
            raise ValueError(f"it has both commas and points in numbers, as in {mixed[0]}; use no thousands separators")
        body = body.replace(",", ".")
    return body


def _parse(body: str, separator: str | None, columns: list[int], width: int, skipped: int) -> np.ndarray:
    def load(text: str) -> np.ndarray:
        wanted = None if len(columns) == width else columns
        return np.loadtxt(io.StringIO(text), delimiter=separator, usecols=wanted, quotechar='"', comments=None, ndmin=2)

    try:
        return load(body)
    except ValueError:  # empty rows or cells, or a real fault, which is then worth a slow look
        rows = []
    for number, line in enumerate(body.split("\n"), skipped + 1):
        if any(cells := _split(line, separator)):
            chosen = ["nan" if re.fullmatch(_MISSING, cells[i]) else cells[i] for i in columns if i < len(cells)]
            if len(chosen) < len(columns) or any(cells[width:]) or not all(map(_NUMBER.fullmatch, chosen)):
                raise ValueError(
                    f"line {number} is {line.strip()!r:.80}, not {len(columns)} numbers like the other rows"
                )
            rows.append(chosen)
    return np.array(rows, np.float64)
