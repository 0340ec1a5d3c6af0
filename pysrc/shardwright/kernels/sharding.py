"""The sharding search, over arrays. The records mirror those of csrc/sharding/problem.hpp."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from numpy.typing import ArrayLike

from shardwright import _core
from shardwright.kernels.arrays import Floats, Indices, as_floats, as_indices

MAX_UNITS = _core.MAX_SHARDING_UNITS
MAX_DEPTH = _core.MAX_SHARDING_DEPTH
CUT_PARTS = _core.CUT_PARTS
MOST_PASSES_WALKED = _core.MOST_SHARDING_CYCLES + 1
"""Each further micro-batch adds the same time."""


class Mode(IntEnum):
    REPLICATE = 0
    KEEP = 1
    REGATHER = 2


class Passes(NamedTuple):
    """A unit's work: its module's, and that of the loose ops that follow it ("outer").

    Sizes are levels of activations and new gradients, above what earlier units hold.
    """

    forward_s: float = 0.0
    outer_forward_s: float = 0.0
    outer_backward_s: float = 0.0
    backward_s: float = 0.0
    held: float = 0.0
    """Stays under later units, from this one's forward to its backward."""
    forward_peak: float = 0.0
    outer_forward_peak: float = 0.0
    forward_exit: float = 0.0
    backward_entry: float = 0.0
    outer_backward_peak: float = 0.0
    backward_start: float = 0.0
    backward_peak: float = 0.0
    gather_drag_s: float = 0.0
    """What traffic adds to a forward pass that gathers."""
    sync_drag_s: float = 0.0
    """What it adds to the step's last backward pass, over the others."""


class Weights(NamedTuple):
    """The bytes that a unit's parameters take."""

    state: float
    """Always there: weights, optimizer state and kept gradients."""
    gather_buffer: float
    copy: float
    """The whole weights that compute reads."""
    gradient: float
    """The whole gradient that backward writes."""
    reduce_buffer: float
    reduced: float
    merged: float
    """The part of `reduced` that is freed at once, being added to `state`."""
    update: float
    """Above `state`, during the optimizer step."""
    update_s: float
    cast: float = 0.0
    """Shards in compute's type, while a gather is issued. With no gather, the largest tensor."""
    last_gradient: float = 0.0
    """The part of `gradient` that is still held when `reduced` is made."""


TRANSFER_FIELDS = (
    *("gather", "unpack", "pack", "fetch", "flush"),
    *(f"{name} {parts}" for name in ("reduce", "sync") for parts in range(1, CUT_PARTS + 1)),
)
"""The seconds of one message. `fetch` comes from the host before each gather, and `flush` goes
there after each reduction. `reduce` is in every backward pass, and `sync` follows it in the last;
each has a time for every number of parts that a cut may leave."""


class Choice(NamedTuple):
    """What a plan says of one unit. Only `recompute` and `joins` may differ within a message."""

    mode: int
    recompute: int = 0
    joins: int = 0
    forward_lead: int = 0
    backward_lead: int = 0
    reduce_delay: int = 0
    cut: int = 0


class Choices(NamedTuple):
    units: tuple[Choice, ...]
    reduce_buffers: int = 1
    stays_gathered: int = 0
    """Weights that are kept also stay from one micro-batch to the next."""


class Limits(NamedTuple):
    """The most that the search may give each setting."""

    lead: int
    reduce_buffers: int
    reduce_delay: int
    stays_gathered: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Tables:
    passes: ArrayLike
    """[unit, mode, recomputed] of `Passes`."""
    weights: ArrayLike
    """[unit, mode] of `Weights`."""
    transfers: ArrayLike
    """[first unit, length - 1, mode] of `TRANSFER_FIELDS`."""
    freedom: ArrayLike
    """[unit] of whether it may be regathered, be recomputed, and join the unit before."""
    resident_bytes: float
    micro_batches: int = 1
    least_mode: int = Mode.REPLICATE
    flat_buffers: bool = False
    """The framework is not FSDP2: kept weights have a place of their own, and a backward pass does
    not wait for its reductions. The root may be regathered, but is not freed after forward."""

    @cached_property
    def problem(self) -> _core.ShardingProblem:
        return _core.ShardingProblem(
            as_floats("passes", self.passes),
            as_floats("weights", self.weights),
            as_floats("transfers", self.transfers),
            as_indices("freedom", self.freedom),
            self.resident_bytes,
            as_indices("regime", [self.micro_batches, self.least_mode, self.flat_buffers]),
        )


class Priced(NamedTuple):
    choices: Choices
    step_time_s: float
    peak_bytes: float


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Found:
    choices: Indices
    """[plan, unit] of `Choice`: the frontier, from the leanest plan to the fastest."""
    settings: Indices
    """[plan] of the rest of `Choices`."""
    step_time_s: Floats
    peak_bytes: Floats
    lower_bound: float
    """On the seconds of any plan that fits or, if none here does, on the bytes of any plan."""
    optimal: bool
    """Whether that bound is reached."""
    work: int

    def plan(self, index: int) -> Priced:
        units = tuple(map(Choice._make, self.choices[index].tolist()))
        choices = Choices(units, *self.settings[index].tolist())
        return Priced(choices, float(self.step_time_s[index]), float(self.peak_bytes[index]))

    def fastest_within(self, cap_bytes: float) -> Priced | None:
        fitting = int(self.peak_bytes.searchsorted(cap_bytes, "right"))
        return self.plan(fitting - 1) if fitting else None


def price(tables: Tables, plans: Sequence[Choices]) -> list[Priced]:
    seconds, peaks = tables.problem.price(*_columns(plans))
    return list(map(Priced, plans, seconds.tolist(), peaks.tolist()))


def least_bytes(tables: Tables) -> float:
    """No plan has a lower peak."""
    return tables.problem.least_bytes()


def least_seconds(tables: Tables, cap_bytes: float, limits: Limits) -> float:
    """No plan under the cap is faster."""
    return tables.problem.least_seconds(cap_bytes, as_indices("limits", limits))


def search(
    tables: Tables,
    seeds: Sequence[Choices],
    cap_bytes: float,
    limits: Limits,
    work_cap: int,
    *,
    scouting: bool = False,
) -> Found:
    """The fastest plan under the cap is the last such on the frontier. No seed beats it.

    `scouting` spends all the work near the cap, and gives no bound.
    """
    choices, settings, lower_bound, optimal, work = tables.problem.search(
        *_columns(seeds), cap_bytes, as_indices("limits", limits), work_cap, scouting
    )
    seconds, peaks = tables.problem.price(choices, settings)
    return Found(
        choices=choices,
        settings=settings,
        step_time_s=seconds,
        peak_bytes=peaks,
        lower_bound=lower_bound,
        optimal=optimal,
        work=work,
    )


def _columns(plans: Sequence[Choices]) -> tuple[Indices, Indices]:
    return (
        as_indices("choices", [plan.units for plan in plans]),
        as_indices("settings", [plan[1:] for plan in plans]),
    )
