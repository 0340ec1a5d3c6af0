"""The rows that parts write, as arrays."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from shardwright.kernels.arrays import Counts, Floats, blank
from shardwright.kernels.sums import Sums
from shardwright.models.parts.norm import Norm
from shardwright.models.parts.ops import Branch, Kernels, Kind, Role, Row
from shardwright.models.parts.part import Part
from shardwright.models.parts.products import Products
from shardwright.models.parts.sizes import Product, Size, as_size
from shardwright.models.parts.tuned_ops import ops_for

_MOST_SIZES = 4
_ONE = as_size(1)


class PlacedPart(NamedTuple):
    part: Part
    tokens: int | None
    """Its unit's own count, if that has one."""
    branch: Branch


def placed(parts: Sequence[Part], tokens: int | None) -> Iterator[PlacedPart]:
    """A unit's parts. Each `Norm` starts a branch."""
    starts = [at for at, part in enumerate(parts) if at == 0 or isinstance(part, Norm)]
    for start, end in itertools.pairwise([*starts, len(parts)]):
        kinds = [part.branch for part in parts[start:end] if part.branch != "other"]
        branch: Branch = "experts" if "experts" in kinds else kinds[-1] if kinds else "other"
        yield from (PlacedPart(part, tokens, branch) for part in parts[start:end])


class _Priced(NamedTuple):
    """The rows of one kind. Those with the same sizes share a price."""

    rows: Counts
    times: Counts
    """For each row, its entry of `OpTable.sizes`."""
    sizes: Counts
    """[size, price], as such entries."""
    prices: Counts
    """For each row."""


@dataclass(frozen=True, kw_only=True, eq=False)
class OpTable:
    """The ops of some parts, for any layout."""

    rows: Sequence[Row]
    spans: Sequence[range]
    """The rows of each part."""
    axes: frozenset[str]
    """Those that any row depends on."""
    by_kind: Mapping[Kind, _Priced]
    side_by_side: Sums | None
    """For each hidden row in turn, its traffic and what that hides behind."""
    _products: Products
    _sizes: Sums

    @classmethod
    def of(
        cls, parts: Iterable[PlacedPart], kernels: Kernels, roles: Sequence[Role] | None = None
    ) -> Self:
        """If `roles` are given, the rows of any other have no sizes."""
        rows, spans = _written(tuple(parts), kernels)
        sizes: dict[Size, int] = {}
        members: dict[Kind, list[tuple[int, int, int]]] = {}
        prices: dict[Kind, dict[tuple[int, ...], int]] = {}
        for index, row in enumerate(rows):
            if roles and row.role not in roles:
                continue
            own = (row.times, *row.sizes, *[_ONE] * (_MOST_SIZES - len(row.sizes)))
            times, *entries = (sizes.setdefault(size, len(sizes)) for size in own)
            known = prices.setdefault(row.kind, {})
            price = known.setdefault(tuple(entries), len(known))
            members.setdefault(row.kind, []).append((index, times, price))
        products: dict[Product, int] = {}
        terms = [[(products.setdefault(p, len(products)), c) for p, c in s.terms] for s in sizes]
        sides = [side for row in rows if row.kind == "hidden" for side in (row.traffic, row.behind)]
        by_kind = {}
        for kind, listed in members.items():
            places, each_times, each_price = np.array(listed).T
            by_kind[kind] = _Priced(places, each_times, np.array([*prices[kind]]).T, each_price)
        shared = Products(products)
        return cls(
            rows=rows,
            spans=spans,
            axes=frozenset(shared.axes),
            by_kind=by_kind,
            side_by_side=Sums([(row, 1.0) for row in side] for side in sides) if sides else None,
            _products=shared,
            _sizes=Sums(terms),
        )

    def sizes(self, axes: Mapping[str, Any], layouts: int) -> Floats:
        """[distinct size, layout]"""
        products = self._products.at(axes)
        values = blank((len(products), layouts))
        for index, value in enumerate(products):
            values[index] = value
        return self._sizes.of(values)


@lru_cache(maxsize=8)
def _written(parts: tuple[PlacedPart, ...], kernels: Kernels) -> tuple[list[Row], list[range]]:
    """A search makes two tables of the same rows, one of them for its floors."""
    rows: list[Row] = []
    spans = []
    for part, tokens, branch in parts:
        ops = ops_for(kernels, tokens)
        ops.rows, ops.branch, first = rows, branch, len(rows)
        ops.count("launches", "", 0)  # so that no part is without a row
        part.write(ops)
        spans.append(range(first, len(rows)))
    return rows, spans
