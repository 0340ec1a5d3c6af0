"""Builds a task graph by name."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from shardwright.errors import InputError, suggestion
from shardwright.kernels.arrays import Indices
from shardwright.timeline.replay import Timeline, replay
from shardwright.timeline.tasks import MemoryChanges, Tasks

Phase: TypeAlias = Literal["forward", "backward", "update"]
Sizes: TypeAlias = float | Mapping[str, float]


@dataclass(frozen=True, kw_only=True, slots=True)
class _Task:
    duration_s: float
    resource: str | None
    device: str | None
    after: tuple[str, ...]
    phase: Phase
    kind: str
    memory: tuple[tuple[str, float], ...]


class TaskGraph:
    """Named tasks on named resources, to be replayed by the engine.

    >>> graph = TaskGraph()
    >>> _ = graph.add("forward", 1.0, resource="gpu", allocates=64)
    >>> _ = graph.add("backward", 2.0, resource="gpu", after="forward", frees=64, phase="backward")
    >>> timeline = graph.simulate()
    >>> timeline.makespan_s, timeline.peak_bytes
    (3.0, {'gpu': 64.0})
    >>> graph.forward().simulate().makespan_s
    1.0
    """

    def __init__(self) -> None:
        self._tasks: dict[str, _Task] = {}
        self._device_of: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def add(
        self,
        name: str,
        duration_s: float,
        *,
        resource: str | None = None,
        after: str | Iterable[str] = (),
        device: str | None = None,
        allocates: Sizes = 0,
        frees: Sizes = 0,
        phase: Phase = "forward",
        kind: str | None = None,
    ) -> str:
        """Add a task that follows tasks already added, and return its name.

        A `resource` runs one task at a time; with none, the task waits only for `after`. The task
        `allocates` when it starts and `frees` when it finishes: bytes, or bytes by category. They
        count against `device`, which is the resource's unless given. A resource belongs to the
        device of its first task. `kind` is a label for pictures, the phase by default.
        """
        if name in self._tasks:
            raise InputError(f"there is already a task {name!r}; give each task its own name.")
        _require_amount(name, "duration_s", duration_s)
        if phase not in get_args(Phase):
            raise InputError(
                f"task {name!r} has phase {phase!r}. {suggestion(phase, get_args(Phase))}"
            )
        earlier = (after,) if isinstance(after, str) else tuple(after)
        for other in earlier:
            if other not in self._tasks:
                raise InputError(f"task {name!r} comes after {other!r}; add that task first.")
        memory = _changes(name, "allocates", allocates, 1) + _changes(name, "frees", frees, -1)
        if resource is not None:
            owner = self._device_of.setdefault(resource, device or resource)
            device = device or owner
        if memory and device is None:
            raise InputError(f"task {name!r} uses memory but has no device; pass device=.")
        self._tasks[name] = _Task(
            duration_s=duration_s,
            resource=resource,
            device=device,
            after=earlier,
            phase=phase,
            kind=kind or phase,
            memory=memory,
        )
        return name

    def forward(self) -> "TaskGraph":
        """The forward tasks alone, in the same order."""
        return self._part("forward")

    def backward(self) -> "TaskGraph":
        """The backward tasks alone. Their memory is counted from where the forward pass left it."""
        return self._part("backward")

    def simulate(self) -> Timeline:
        return replay(self._columns())

    def _part(self, phase: Phase) -> "TaskGraph":
        part = TaskGraph()
        # A dropped task hands its predecessors on, so that order through it is kept.
        stands_for: dict[str, tuple[str, ...]] = {}
        for name, task in self._tasks.items():
            after = tuple(dict.fromkeys(kept for other in task.after for kept in stands_for[other]))
            stands_for[name] = (name,) if task.phase == phase else after
            if task.phase == phase:
                part._tasks[name] = replace(task, after=after)
                if task.resource is not None:
                    part._device_of[task.resource] = self._device_of[task.resource]
        return part

    def _columns(self) -> Tasks:
        tasks = list(self._tasks.values())
        position = _numbered(self._tasks)
        resources = _numbered(self._device_of)
        devices = _numbered([*self._device_of.values(), *(t.device for t in tasks if t.device)])
        categories = _numbered(category for task in tasks for category, _ in task.memory)
        changes = [
            (index, devices[task.device or ""], categories[category], size)
            for index, task in enumerate(tasks)
            for category, size in task.memory
        ]
        return Tasks(
            names=tuple(position),
            kinds=tuple(task.kind for task in tasks),
            duration_s=np.array([task.duration_s for task in tasks], np.float64),
            resource=_indices(-1 if t.resource is None else resources[t.resource] for t in tasks),
            edge_src=_indices(position[other] for task in tasks for other in task.after),
            edge_dst=_indices(index for index, task in enumerate(tasks) for _ in task.after),
            memory=MemoryChanges(
                task=_indices(change[0] for change in changes),
                device=_indices(change[1] for change in changes),
                category=_indices(change[2] for change in changes),
                bytes=np.array([change[3] for change in changes], np.float64),
            ),
            resources=tuple(resources),
            resource_device=_indices(devices[device] for device in self._device_of.values()),
            devices=tuple(devices),
            categories=tuple(categories),
        )


def _require_amount(task: str, field: str, amount: float) -> None:
    if not 0 <= amount < math.inf:
        raise InputError(f"task {task!r} has {field} {amount}; it must be finite and at least 0.")


def _changes(task: str, field: str, sizes: Sizes, sign: int) -> tuple[tuple[str, float], ...]:
    by_category = sizes if isinstance(sizes, Mapping) else {"memory": sizes}
    for size in by_category.values():
        _require_amount(task, field, size)
    return tuple((category, sign * size) for category, size in by_category.items() if size)


def _numbered(names: Iterable[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(dict.fromkeys(names))}


def _indices(values: Iterable[int]) -> Indices:
    return np.fromiter(values, np.int32)
