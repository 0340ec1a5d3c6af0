"""Parallel branches that share GPUs: one block of them, or a whole graph."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, TypeVar

from numpy.typing import ArrayLike

from shardwright import _core
from shardwright.errors import ArrayError
from shardwright.kernels.arrays import Floats, Indices, as_floats, as_indices

DEFAULT_WORK_CAP = _core.DEFAULT_WORK_CAP
MAX_TABLE_ENTRIES = _core.MAX_TABLE_ENTRIES

tables_within_budgets = _core.tables_within_budgets
"""Three arrays of `GraphTables`, from those of `Prices` in csrc/burst/limited.hpp."""

_Row = TypeVar("_Row")


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class BranchSchedule:
    makespan: float
    choice: tuple[Indices, ...]
    """For each branch, each layer's choice."""
    start: tuple[Floats, ...]
    optimal: bool
    """False if the search stopped at its work cap."""
    lower_bound: float


def schedule_branches(
    branches: Iterable[tuple[ArrayLike, ArrayLike]],
    gpus: int,
    exit_cost: Iterable[ArrayLike] | None = None,
    *,
    work_cap: int = DEFAULT_WORK_CAP,
) -> BranchSchedule:
    """Share `gpus` between parallel chains of layers, so that the last chain ends soonest.

    Each branch is `(step_cost[n, C, C], width[n, C])`. Its layer `i` under choice `c`, after choice
    `p`, holds `width[i, c]` GPUs for `step_cost[i, p, c]`; the first layer uses `p = 0`. `inf`
    forbids an entry, and so does a width above `gpus`. `exit_cost[branch][c]` is added to the
    branch's end, and holds no GPU. The search is exact unless it takes more than `work_cap` steps.

    Here a layer takes 4 on one GPU or 3 on two, so two of them do best side by side:

    >>> branch = ([[[4, 3], [4, 3]]], [[1, 2]])
    >>> best = schedule_branches([branch, branch], gpus=2)
    >>> best.makespan, [choice.tolist() for choice in best.choice], best.optimal
    (4.0, [[0], [0]], True)
    """
    step_costs, widths = [], []
    for index, branch in enumerate(_rows("branches", branches)):
        try:
            step_cost, width = branch
        except (TypeError, ValueError):
            raise ArrayError(f"branch {index} must be a pair: (step_cost, width)") from None
        step_costs.append(as_floats(f"branch {index}: step_cost", step_cost))
        widths.append(as_indices(f"branch {index}: width", width))
    exits = None
    if exit_cost is not None:
        exits = [as_floats("exit_cost", row) for row in _rows("exit_cost", exit_cost)]
    makespan, choice, start, optimal, lower_bound = _core.schedule_branches(
        step_costs, widths, exits, _whole("gpus", gpus, 31), _whole("work_cap", work_cap, 60)
    )
    return BranchSchedule(
        makespan=makespan,
        choice=tuple(choice),
        start=tuple(start),
        optimal=optimal,
        lower_bound=lower_bound,
    )


class GraphTables(NamedTuple):
    """A task graph's costs. `Tables` in csrc/burst/tables.hpp gives the rules."""

    width: Indices
    own: Floats
    src: Indices
    dst: Indices
    transfer: Floats
    gpus: int
    domain_size: int


class GraphPlan(NamedTuple):
    placed: Indices
    """Rows of (task, choice, first rank), in the order that each GPU runs them."""
    makespan: float
    area: float
    lower_bound: float
    proved: bool
    series_parallel: bool


def plan_graph(tables: GraphTables, work_cap: int) -> GraphPlan:
    """Choose and place every task. With no work allowed, branches run one after another."""
    return GraphPlan(*_core.plan_graph(*tables, work_cap))


def _rows(name: str, rows: Iterable[_Row]) -> Iterable[_Row]:
    if not isinstance(rows, Iterable):
        raise ArrayError(f"{name} is {rows!r}; it must hold one entry for each branch")
    return rows


def _whole(name: str, value: object, bits: int) -> int:
    if not isinstance(value, Integral) or abs(int(value)) >= 2**bits:
        raise ArrayError(f"{name} is {value!r}; it must be a whole number below 2^{bits}")
    return int(value)
