"""A graph's step with separate passes, and gradients reduced during backward."""

from typing import Any, NamedTuple, TypeAlias

from shardwright import _core
from shardwright.kernels.arrays import Floats, Indices

Dealers: TypeAlias = _core.Dealers
"""What one search has found out about its blocks. Only one call may use it at a time."""


class Passes(NamedTuple):
    """What a task costs each of its GPUs. A pass takes the longer of its replays at two paces."""

    forward_by_device: Any
    forward_by_host: Any
    backward_by_device: Any
    backward_by_host: Any
    sync: Any
    """Its part of its bucket's all-reduce, but for the latency."""
    sync_latency: Any
    """Each group of ranks pays this once for each bucket in which it has gradients."""
    last_sync: Any
    """Its part of the all-reduce that follows the group's whole backward pass."""
    update: Any
    held: Any
    """Bytes that it is sure to hold as the forward pass ends."""
    amplification: Any
    """The lowest limit that allows it; infinite if none does."""


class StepTables(NamedTuple):
    """As `GraphTables`, with `passes` [task, choice, field of `Passes`] for its own times."""

    width: Indices
    passes: Floats
    bucket: Indices
    src: Indices
    dst: Indices
    tensor: Indices
    returns: Indices
    """These two are for each edge: what it carries, and whether a gradient comes back."""
    transfer: Floats
    gpus: int
    domain_size: int


class Proposals(NamedTuple):
    step_s: Floats
    """Shortest first."""
    placed: Indices
    """[proposal, 3, task]: its choice, its first rank, and the task that runs at that turn."""
    work: int


def propose(
    tables: StepTables,
    room: int,
    limits: Floats,
    most_held: float,
    cutoff_s: float,
    work_cap: int,
    dealers: Dealers,
) -> Proposals:
    """Placements that beat `cutoff_s`. csrc/burst/overlap/proposals.hpp says which."""
    found = _core.propose_placements(*tables, room, limits, most_held, cutoff_s, work_cap, dealers)
    return Proposals(*found)


def bound_step(tables: StepTables, limit: float, most_held: float, known_s: float) -> float:
    """No placement within the limit is faster. The bound is at most `known_s`, the time of one."""
    return _core.bound_placements(*tables, limit, most_held, known_s)


def replay_uniform(passes: Floats, bucket: Indices) -> Floats:
    """For each choice, the step with every task on the same ranks."""
    return _core.replay_uniform(passes, bucket)
