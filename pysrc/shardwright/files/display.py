"""How results show themselves: the same sections in a terminal, as plain text and in Jupyter."""

import html
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType

GIB = 2**30


@dataclass(frozen=True, kw_only=True, slots=True)
class Section:
    """A heading, a table and lines of text below it. Any of them may be empty."""

    title: str = ""
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()

    def holds_numbers(self, column: int) -> bool:
        return all(row[column][:1] in "0123456789+-$" for row in self.rows)

    def to_html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        parts = [f"<h4>{html.escape(self.title)}</h4>"] if self.title else []
        if self.rows:
            body = "".join(row("td", cells) for cells in self.rows)
            parts.append(f"<table><thead>{row('th', self.columns)}</thead>{body}</table>")
        return "\n".join(parts + [f"<p>{html.escape(line)}</p>" for line in self.lines])

    def __rich_console__(self, *_: object) -> Iterator["RenderableType"]:
        from rich import box
        from rich.table import Table
        from rich.text import Text

        if self.title:
            yield Text(self.title, style="bold")
        if self.rows:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
            for index, name in enumerate(self.columns):
                numeric = self.holds_numbers(index)
                table.add_column(
                    Text(name), justify="right" if numeric else "left", overflow="fold"
                )
            for cells in self.rows:
                table.add_row(*map(Text, cells))
            yield table
        yield from map(Text, self.lines)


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

    def __rich_console__(self, *_: object) -> Iterator["RenderableType"]:
        for index, section in enumerate(self.sections()):
            if index:
                yield ""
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


def format_bytes(size: float) -> str:
    """
    >>> format_bytes(3 * 2**30), format_bytes(5e6)
    ('3.00 GiB', '4.8 MiB')
    """
    return f"{size / GIB:,.2f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
