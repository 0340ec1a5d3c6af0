"""The cheapest choices along a chain of layers."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from shardwright import _core
from shardwright.kernels.arrays import Indices, as_floats


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class ChainSolution:
    cost: float
    choice: Indices
    """One for each layer."""


def solve_chain(node_cost: ArrayLike, edge_cost: ArrayLike) -> ChainSolution:
    """Give each layer one of C choices, so that the sum of node and edge costs is least.

    `node_cost` is [L, C]. `edge_cost` is [L - 1, C, C]: from a layer's choice to the next's.
    `inf` forbids an entry. Ties go to the lower choice.

    >>> best = solve_chain([[1, 2], [9, 3]], [[[0, 5], [5, 0]]])
    >>> best.cost, best.choice.tolist()
    (5.0, [1, 1])
    """
    cost, choice = _core.solve_chain(
        as_floats("node_cost", node_cost), as_floats("edge_cost", edge_cost)
    )
    return ChainSolution(cost=cost, choice=choice)
