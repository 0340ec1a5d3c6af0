"""How results show themselves: the same sections in a terminal, as plain text and in Jupyter."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import ConsoleOptions, RenderResult

GIB = 2**30

# Control codes but the line feed, marks that reorder or break a line, and lone surrogates.
_UNPRINTABLE = r"[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    r"""Spells out what a terminal, a page or a spreadsheet would obey or fail on.

    >>> print(printable("café\x1b[2J\r"))
    café\x1b[2J\r
    """
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


@dataclass(frozen=True, kw_only=True, slots=True)
class Section:
    """A heading, a table and lines of text below it. Any of them may be empty."""

    title: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "title", printable(self.title))
        object.__setattr__(self, "columns", list(map(printable, self.columns)))
        object.__setattr__(self, "rows", [list(map(printable, row)) for row in self.rows])
        object.__setattr__(self, "lines", list(map(printable, self.lines)))

    def holds_numbers(self, column: int) -> bool:
        return all(row[column][:1] in "0123456789+-$<" for row in self.rows)

    def to_html(self) -> str:
        import html

        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        parts = [f"<h4>{html.escape(self.title)}</h4>"] if self.title else []
        if self.rows:
            body = "".join(row("td", cells) for cells in self.rows)
            parts.append(f"<table><thead>{row('th', self.columns)}</thead>{body}</table>")
        return "\n".join(parts + [f"<p>{html.escape(line)}</p>" for line in self.lines])

    def __rich_console__(self, _: object, options: "ConsoleOptions") -> "RenderResult":
        from rich.text import Text

        from shardwright.files.grid import Column, grid

        if self.title:
            yield Text(self.title, style="bold")
        if self.rows:
            by_column = enumerate(zip(self.columns, *self.rows, strict=False))
            yield from grid([Column(c, self.holds_numbers(at)) for at, c in by_column], options)
        yield from map(Text, self.lines)


def notes_sections(notes: Sequence[str]) -> list[Section]:
    """A section for the notes, if there are any."""
    return [Section(title="Notes", lines=notes)] if notes else []


class Displayed(ABC):
    """A result that prints as tables."""

    __slots__ = ()

    @abstractmethod
    def sections(self) -> Sequence[Section]: ...

    def summary(self) -> str:
        """The tables that the command prints, as plain text."""
        from rich.console import Console

        text = io.StringIO()
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def __str__(self) -> str:
        return self.summary()

    def __rich_console__(self, *_: object) -> "RenderResult":
        from rich.segment import Segment

        for index, section in enumerate(self.sections()):
            if index:
                yield Segment.line()
            yield section

    def _repr_html_(self) -> str:
        return "\n".join(section.to_html() for section in self.sections())


def format_seconds(seconds: float) -> str:
    """
    >>> format_seconds(12.3456), format_seconds(0.0123), format_seconds(4.5e-5)
    ('12.35 s', '12.3 ms', '45 µs')
    """
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    if seconds >= 1e-3:
        return f"{seconds * 1e3:.{1 if seconds >= 1e-2 else 2}f} ms"
    return f"{seconds * 1e6:.0f} µs"


def format_duration(seconds: float) -> str:
    """
    >>> format_duration(42), format_duration(900), format_duration(3e4), format_duration(1e6)
    ('42.00 s', '15.0 minutes', '8.3 hours', '11.6 days')
    """
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= length:
            return f"{seconds / length:,.1f} {unit}"
    return format_seconds(seconds)


def format_money(amount: float) -> str:
    """
    >>> format_money(284_646.3), format_money(0.4), format_money(0.0012)
    ('284,646', '0.40', '<0.01')
    """
    return "<0.01" if 0 < amount < 0.005 else f"{amount:,.{0 if amount >= 100 else 2}f}"


def format_bytes(size: float) -> str:
    """
    >>> format_bytes(3 * 2**30), format_bytes(5e6), format_bytes(2048)
    ('3.00 GiB', '4.8 MiB', '2.0 KiB')
    """
    if 0 < size < 2**20 / 10:
        return f"{size / 2**10:,.1f} KiB"
    return f"{size / GIB:,.2f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"


def format_ranks(ranks: Iterable[int]) -> str:
    """
    >>> format_ranks([0, 1, 2, 3, 8, 6])
    '0-3,8,6'
    """
    runs = [list(run) for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0][1]}-{run[-1][1]}" if run[1:] else str(run[0][1]) for run in runs)
