"""The event queue, over arrays."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from shardwright import _core
from shardwright.kernels.arrays import Floats, Indices, as_floats, as_indices

MAX_TASKS = _core.MAX_TASKS


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Replay:
    start: Floats
    finish: Floats
    makespan: float
    critical_path: Indices
    """The tasks that set the makespan, earliest first. Empty unless asked for."""


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Watermark:
    order: Indices
    """The changes, in the order they happen."""
    time: Floats
    """When each of those happens."""
    level: Floats
    """Its device's total just after."""
    peak: Floats
    """The highest total of each device."""


def simulate(
    duration: ArrayLike,
    resource: ArrayLike,
    edge_src: ArrayLike,
    edge_dst: ArrayLike,
    *,
    critical_path: bool = False,
) -> Replay:
    """Replay a graph of tasks on resources.

    A task is ready when all its predecessors have finished. A resource (0, 1, ...) runs one task
    at a time, in the order they became ready; tasks readied by one event go by index. Equal finish
    times are handled in the order the tasks started, and a freed resource starts its waiting task
    before any newly ready task starts. Resource -1 is unlimited. Edges come in any order.

    >>> simulate([1.0, 2.0, 3.0], [0, 1, 1], [0, 0], [1, 2]).finish
    array([1., 3., 6.])
    """
    start, finish, makespan, path = _core.simulate(
        as_floats("duration", duration),
        as_indices("resource", resource),
        as_indices("edge_src", edge_src),
        as_indices("edge_dst", edge_dst),
        critical_path,
    )
    return Replay(start=start, finish=finish, makespan=makespan, critical_path=path)


def watermark(
    replay: Replay, task: ArrayLike, device: ArrayLike, size: ArrayLike, devices: int
) -> Watermark:
    """Follow memory through a replay.

    Change `i` takes `size[i]` bytes on `device[i]` when `task[i]` starts or, if negative, returns
    them when it finishes. At one instant, finishing tasks free before starting tasks take.

    >>> replay = simulate([1.0, 1.0], [0, 0], [0], [1])
    >>> watermark(replay, [0, 0, 1], [0, 0, 0], [8, -8, 5], devices=1).peak
    array([8.])
    """
    order, time, level, peak = _core.watermark(
        as_indices("task", task),
        as_indices("device", device),
        as_floats("size", size),
        replay.start,
        replay.finish,
        devices,
    )
    return Watermark(order=order, time=time, level=level, peak=peak)
