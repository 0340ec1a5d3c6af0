"""CSV tables, as people and spreadsheets save them."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from shardwright.errors import InputError
from shardwright.files.text import PathLike, read_text, write_text

MAX_TABLE_ROWS = 100_000

_SEPARATORS = ",;\t|"
_MOST_TITLE_ROWS = 50
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}([,. '\u00a0\u202f])\d{3}(\1\d{3})*")


@dataclass(frozen=True, kw_only=True, slots=True)
class Table:
    columns: tuple[str, ...]
    """Names in lower case, with underscores for spaces."""
    rows: tuple[dict[str, str], ...]
    lines: tuple[int, ...]
    """The line of the file on which each row ends."""
    decimal_comma: bool

    def number(self, text: str) -> float:
        return parse_number(text, decimal_comma=self.decimal_comma)


def parse_number(text: str, *, decimal_comma: bool = False) -> float:
    """A cell's value, with or without thousands separators.

    >>> parse_number("131,072"), parse_number("1.024,5", decimal_comma=True)
    (131072.0, 1024.5)
    """
    whole, mark, fraction = text.strip().partition("," if decimal_comma else ".")
    if grouped := _GROUPED_DIGITS.fullmatch(whole):
        whole = whole.replace(grouped[1], "")
    try:
        value = float(whole + "." * bool(mark) + fraction)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{text!r} is not a number; write it like 1234{'.,'[decimal_comma]}5")
    return value


def uses_decimal_comma(cells: Iterable[str]) -> bool:
    """Whether more cells can only be read with a decimal comma than only with a decimal point."""
    marks = Counter(
        match[1]
        for cell in cells
        if (match := re.fullmatch(r"[+-]?[\d., ]*([.,])\d+(?:[eE][+-]?\d+)?", cell))
        and not _GROUPED_DIGITS.fullmatch(cell)
    )
    return marks[","] > marks["."]


def read_table(path: PathLike, required: Collection[str]) -> Table:
    """Read the table whose header has the `required` columns. Skips titles and blank rows."""
    text = read_text(path)
    try:
        separator, skipped, columns = _find_header(text, required, path)
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        filled = (cells for cells in islice(reader, skipped + 1, None) if "".join(cells).strip())
        body = [(reader.line_num, cells) for cells in islice(filled, MAX_TABLE_ROWS + 1)]
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}. Check its quotes.") from error
    if len(body) > MAX_TABLE_ROWS:
        raise InputError(f"{path} has over {MAX_TABLE_ROWS:,} rows, which is the limit. Split it.")

    for line, cells in body:
        cells[:] = map(str.strip, cells)
        if any(cells[len(columns) :]):
            raise InputError(
                f"{path}, line {line}: {len(cells)} cells under {len(columns)} columns. "
                f"Put quotes around a cell that holds {separator!r}."
            )
        cells.extend([""] * (len(columns) - len(cells)))
    return Table(
        columns=tuple(columns),
        rows=tuple(dict(zip(columns, cells, strict=False)) for _, cells in body),
        lines=tuple(line for line, _ in body),
        decimal_comma=uses_decimal_comma(cell for _, cells in body for cell in cells),
    )


def _find_header(
    text: str, required: Collection[str], path: PathLike
) -> tuple[str, int, list[str]]:
    """The separator, the row's position and its names, for the row most like the header."""
    candidates = [
        (separator, position, [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells])
        for separator in _SEPARATORS
        for position, cells in enumerate(
            islice(
                csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True),
                _MOST_TITLE_ROWS,
            )
        )
    ]
    separator, position, names = max(
        candidates, key=lambda row: len(set(required) & set(row[2])), default=(",", 0, [])
    )
    if missing := [column for column in required if column not in names]:
        raise InputError(f"{path} lacks the columns {', '.join(missing)}. Add them to its header.")
    while names and not names[-1]:
        names.pop()
    names = [name or f"column_{index + 1}" for index, name in enumerate(names)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has the column {repeated[0]!r} twice. Rename or remove one.")
    return separator, position, names


def as_cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe.

    >>> as_cell("=1+1"), as_cell("-0.5"), as_cell(None)
    ("'=1+1", '-0.5', '')
    """
    if value is None:
        return ""
    is_formula = (
        isinstance(value, str)
        and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        and not re.fullmatch(r"[+-][\d.,]+([eE][+-]?\d+)?", value)
    )
    return f"'{value}" if is_formula else value


def write_table(path: PathLike, columns: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    write_text(path, table_text(columns, rows))


def table_text(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(as_cell, columns))
    writer.writerows(map(as_cell, row) for row in rows)
    return text.getvalue()
