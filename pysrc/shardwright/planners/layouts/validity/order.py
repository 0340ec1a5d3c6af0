"""A schedule written out pass by pass, as in the CSV of `torch.distributed.pipelining`."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from shardwright.errors import InputError
from shardwright.files.text import PathLike, read_text
from shardwright.kernels.arrays import Indices
from shardwright.kernels.pipeline import WORK_LETTERS, check_order

MAX_CELLS = 1_000_000

_PASS = re.compile(r"(\d{1,9})([FBIW])(\d{1,9})(&?)")  # & stands in for the overlap that it opens
# PyTorch derives these from the passes, and so does the simulation.
_TRAFFIC = re.compile(r"\d+((SEND|RECV)_[FB]\d+|UNSHARD|RESHARD|REDUCE_GRAD)")
_OVERLAP = re.compile(r"\( *(\w+) *; *(\w+) *\) *OVERLAP_F_B")
_RANK_LABEL = re.compile(r"^\W*RANK[ _]?(\d{1,9}):?")
_CELL = re.compile(r"[^,;|\"\s]+")


@dataclass(frozen=True, kw_only=True, eq=False)
class Order:
    """Complete, and free of deadlock."""

    passes: Indices
    """[pass, ORDER_FIELDS], rank by rank."""
    ranks: int
    virtual_stages: int
    micro_batches: int

    @classmethod
    def from_rows(cls, rows: Sequence[str]) -> Self:
        """One line of text for each rank."""
        if (cells := sum(row.count(letter) for row in rows for letter in WORK_LETTERS)) > MAX_CELLS:
            raise InputError(
                f"the schedule has {cells:,} cells; the limit is {MAX_CELLS:,}. "
                "Use fewer micro-batches."
            )
        listed = [(rank, *cell) for rank, row in enumerate(rows) for cell in _passes(row, rank)]
        if not listed:
            raise InputError("the schedule has no passes. Write a row for each rank: 0F0,0F1,0B0")
        passes = np.array(listed, np.int32)
        stages, micro_batches = (passes[:, 2:4].max(axis=0) + 1).tolist()
        if stages % len(rows):
            raise InputError(
                f"the stages must divide evenly among the ranks, but there are {stages} stages "
                f"and {len(rows)} rows. Write one row for each rank, and count stages from 0."
            )
        shape = {"ranks": len(rows), "virtual_stages": stages // len(rows)}
        check_order(passes, **shape, micro_batches=micro_batches)
        return cls(passes=passes, **shape, micro_batches=micro_batches)

    @property
    def trains(self) -> bool:
        return bool(self.passes[:, 1].any())

    @property
    def keeps_losses_in_order(self) -> bool:
        """PyTorch pairs the last stage's nth forward with the backward of micro-batch n."""
        _, work, stage, micro_batch, _ = self.passes.T
        return bool((np.diff(micro_batch[(work == 0) & (stage == stage.max())]) > 0).all())


def names_by_rank(passes: Indices, *, pairs: bool = True) -> tuple[tuple[str, ...], ...]:
    """
    >>> names_by_rank(Order.from_rows(["0F0 (0F1;0B0)OVERLAP_F_B 0B1"]).passes)
    (('0F0', '(0F1;0B0)OVERLAP_F_B', '0B1'),)
    """
    rows: dict[int, list[str]] = {}
    closes_pair = False
    for rank, work, stage, micro_batch, paired in passes.tolist():
        row, name = rows.setdefault(rank, []), f"{stage}{WORK_LETTERS[work]}{micro_batch}"
        row.append(f"({row.pop()};{name})OVERLAP_F_B" if closes_pair else name)
        closes_pair = pairs and paired
    return tuple(map(tuple, rows.values()))


def read_order(path: PathLike) -> tuple[str, ...]:
    """The file's rows, checked and in plain form. Titles, headers and empty rows are skipped."""
    lines = [line for line in read_text(path).upper().splitlines() if _CELL.search(line)]
    lines = [line for line in lines if not line.lstrip('" ').startswith(("#", "```"))]
    first = next((i for i, line in enumerate(lines) if _is_row(line)), 0)
    try:
        passes = Order.from_rows(lines[first:]).passes
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return tuple(",".join(names) for names in names_by_rank(passes))


def _is_row(line: str) -> bool:
    return any(_PASS.fullmatch(cell[0].strip("()")) for cell in _CELL.finditer(line))


def _passes(row: str, rank: int) -> list[tuple[int, ...]]:
    """No cell holds a space or a separator, so any of them may stand between two."""
    if label := _RANK_LABEL.match(row):
        if int(label[1]) != rank:
            raise InputError(f"row {rank + 1} is labelled rank {label[1]}; list ranks 0, 1, 2, ...")
        row = row[label.end() :]
    passes: list[tuple[int, ...]] = []
    for cell in _CELL.findall(_OVERLAP.sub(r"\1& \2", row)):
        if match := _PASS.fullmatch(cell):
            passes.append(
                (WORK_LETTERS.index(match[2]), int(match[1]), int(match[3]), len(match[4]))
            )
        elif not _TRAFFIC.fullmatch(cell):
            raise InputError(
                f"the row of rank {rank} has the cell {reprlib.repr(cell)}. Write a stage, one of "
                "F, B, I and W, and a micro-batch, such as 2F5."
            )
    return passes
