"""The three kernels for Numba: call these from `@njit` code. Importing this module loads Numba.

They take NumPy arrays, return tuples, and raise `ArrayError` as `shardwright.kernels` does.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite.binding import add_symbol
from numba.extending import get_cython_function_address
from numba.types import ExternalFunction, int32, int64, intc, uintp, voidptr
from numpy.typing import NDArray

from shardwright.errors import ArrayError
from shardwright.kernels.arrays import Floats, Indices
from shardwright.kernels.branches import DEFAULT_WORK_CAP

__all__ = ["schedule_branches", "simulate", "solve_chain"]

_ERROR_SIZE = 512  # as in native.pxd

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _jit(function: _Function) -> _Function:
    return cast(_Function, numba.njit(nogil=True)(function))


def _native(name: str, *arguments: Any) -> Any:
    """Linked by name, not by address, so that a caller may use `cache=True`."""
    add_symbol(f"shardwright_{name}", get_cython_function_address(f"{__package__}.native", name))
    return ExternalFunction(f"shardwright_{name}", intc(*arguments))


_simulate = _native("simulate", uintp, voidptr, voidptr, uintp, *[voidptr] * 6)
_solve_chain = _native("solve_chain", uintp, uintp, *[voidptr] * 5)
_schedule_branches = _native(
    "schedule_branches", uintp, voidptr, uintp, *[voidptr] * 3, int32, int64, *[voidptr] * 5
)


class _RejectedError(ArrayError):
    """Compiled code raises it with the core's message, which is still a C string."""

    def __str__(self) -> str:
        return bytes(self.args[0]).partition(b"\0")[0].decode()


@_jit
def _floats(values: NDArray[Any]) -> Floats:
    return np.ascontiguousarray(np.asarray(values, np.float64))


@_jit
def _indices(values: NDArray[Any]) -> Indices:
    for value in values.flat:
        if np.int32(value) != value:
            raise ArrayError("an index or a count must be a whole number that fits in 32 bits")
    return np.ascontiguousarray(np.asarray(values, np.int32))


@_jit
def simulate(
    duration: NDArray[Any], resource: NDArray[Any], edge_src: NDArray[Any], edge_dst: NDArray[Any]
) -> tuple[Floats, Floats, float]:
    """Each task's start, each task's finish, and the makespan."""
    (tasks,), (edges,) = duration.shape, edge_src.shape
    if resource.shape != (tasks,) or edge_dst.shape != (edges,):
        raise ArrayError("resource must have the shape of duration, and edge_dst that of edge_src")
    start, finish, makespan = np.empty(tasks), np.empty(tasks), np.empty(1)
    error = np.empty(_ERROR_SIZE, np.uint8)
    if _simulate(
        tasks,
        _floats(duration).ctypes,
        _indices(resource).ctypes,
        edges,
        _indices(edge_src).ctypes,
        _indices(edge_dst).ctypes,
        start.ctypes,
        finish.ctypes,
        makespan.ctypes,
        error.ctypes,
    ):
        raise _RejectedError(error)
    return start, finish, makespan[0]


@_jit
def solve_chain(node_cost: NDArray[Any], edge_cost: NDArray[Any]) -> tuple[float, Indices]:
    """The least cost, and each layer's choice."""
    layers, choices = node_cost.shape
    if edge_cost.shape != (layers - 1, choices, choices):
        raise ArrayError("node_cost must be [L, C] and edge_cost [L - 1, C, C]")
    choice, cost, error = np.empty(layers, np.int32), np.empty(1), np.empty(_ERROR_SIZE, np.uint8)
    if _solve_chain(
        layers,
        choices,
        _floats(node_cost).ctypes,
        _floats(edge_cost).ctypes,
        choice.ctypes,
        cost.ctypes,
        error.ctypes,
    ):
        raise _RejectedError(error)
    return cost[0], choice


@_jit
def schedule_branches(
    layers: NDArray[Any],
    step_cost: NDArray[Any],
    width: NDArray[Any],
    gpus: int,
    exit_cost: NDArray[Any] | None = None,
    work_cap: int = DEFAULT_WORK_CAP,
) -> tuple[float, Indices, Floats, bool]:
    """The makespan, each layer's choice, each layer's start, and whether that is optimal.

    The branches' layers lie one after another, and `layers` gives each branch's count.
    """
    (branches,), (total, choices), counts = layers.shape, width.shape, _indices(layers)
    exits = np.zeros((branches, choices)) if exit_cost is None else _floats(exit_cost)
    if counts.sum() != total or step_cost.shape != (total, choices, choices):
        raise ArrayError("step_cost must be [n, C, C] and width [n, C], with n the sum of layers")
    if exits.shape != (branches, choices):
        raise ArrayError("exit_cost must be [branches, C]")
    if np.int32(gpus) != gpus:
        raise ArrayError("gpus must be a whole number that fits in 32 bits")
    choice, start = np.empty(total, np.int32), np.empty(total)
    makespan, optimal, error = np.empty(1), np.empty(1, np.intc), np.empty(_ERROR_SIZE, np.uint8)
    if _schedule_branches(
        branches,
        counts.ctypes,
        choices,
        _floats(step_cost).ctypes,
        _indices(width).ctypes,
        exits.ctypes,
        np.int32(gpus),
        work_cap,
        choice.ctypes,
        start.ctypes,
        makespan.ctypes,
        optimal.ctypes,
        error.ctypes,
    ):
        raise _RejectedError(error)
    return makespan[0], choice, start, optimal[0] != 0
