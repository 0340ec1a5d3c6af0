"""Writes a plan's step out as tasks, in the order that FSDP2 issues them.

csrc/sharding/pricer.cpp walks through the same step. Memory changes hang on the compute stream,
since PyTorch's allocator counts a block from the moment that the host asks for it.
"""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from shardwright.kernels.arrays import Floats
from shardwright.kernels.sharding import (
    CUT_PARTS,
    MOST_PASSES_WALKED,
    TRANSFER_FIELDS,
    Choice,
    Choices,
    Mode,
    Passes,
    Tables,
    Weights,
    price,
)
from shardwright.planners.sharding.chain import Category, Chain
from shardwright.planners.sharding.tables import footprints
from shardwright.timeline import TaskGraph, Timeline
from shardwright.timeline.tasks import SKIPPED

DEVICE = "rank 0"

_PART_OF_KIND = {"forward": "compute", "backward": "compute", "copy": "copies"}

Stream: TypeAlias = Literal["compute", "link", "host link"]


@dataclass(kw_only=True, slots=True)
class Task:
    name: str
    kind: str
    duration_s: float
    stream: Stream
    phase: Literal["forward", "backward", "update"]
    after: list[str]
    takes: dict[Category, float] = field(default_factory=lambda: defaultdict(float))
    frees: dict[Category, float] = field(default_factory=lambda: defaultdict(float))
    part: tuple[int, Literal["inner", "outer"]] | None = None
    """Which layers of which unit it runs, if any."""


@dataclass(kw_only=True, slots=True)
class _Message:
    name: str
    units: range
    choice: Choice
    sizes: Weights
    seconds: dict[str, float]
    """By `TRANSFER_FIELDS`."""
    reshards: bool
    """Its weights are freed after forward."""
    stays: bool
    """They are not freed between micro-batches."""
    sent: list[str] = field(default_factory=list)
    """What its latest gather or reduce-scatter ends with."""
    synced: list[str] = field(default_factory=list)
    """The same, with the all-reduce that follows."""

    @property
    def sharded(self) -> bool:
        return self.choice.mode != Mode.REPLICATE


def message_ranges(choices: Choices) -> list[range]:
    starts = [at for at, choice in enumerate(choices.units) if not choice.joins]
    return list(map(range, starts, [*starts[1:], len(choices.units)]))


def lower(chain: Chain, tables: Tables, choices: Choices) -> list[Task]:
    return _Lowering(chain, tables, choices).tasks


def to_timeline(tasks: list[Task]) -> Timeline:
    graph = TaskGraph()
    for task in tasks:
        graph.add(
            task.name,
            task.duration_s,
            resource=task.stream,
            device=DEVICE,
            after=task.after,
            allocates={str(category): size for category, size in task.takes.items()},
            frees={str(category): size for category, size in task.frees.items()},
            phase=task.phase,
            kind=task.kind,
        )
    return graph.simulate()


def split_time(chain: Chain, tables: Tables, choices: Choices) -> dict[str, float]:
    """The micro-batches that the timeline skips are shared out as one more of them is."""
    parts = _split_time(to_timeline(lower(chain, tables, choices)))
    if skipped_s := parts.pop(SKIPPED, 0):
        fewer = replace(tables, micro_batches=MOST_PASSES_WALKED - 1)
        before = _split_time(to_timeline(lower(chain, fewer, choices)))
        added = {name: max(seconds - before.get(name, 0), 0) for name, seconds in parts.items()}
        for name, seconds in added.items():
            parts[name] += skipped_s * seconds / sum(added.values())
    return parts


def _split_time(timeline: Timeline) -> dict[str, float]:
    """What the compute stream runs and, while it waits, what the link runs."""
    tasks = timeline.tasks
    computes = tasks.resource == tasks.resources.index("compute")
    busy_from_s = np.column_stack([timeline.start_s, timeline.finish_s])[computes].ravel()
    busy_so_far_s = np.append(0, np.repeat(np.cumsum(tasks.duration_s[computes]), 2)[:-1])
    at_start_s, at_finish_s = (
        np.interp(at_s, busy_from_s, busy_so_far_s)
        for at_s in (timeline.start_s, timeline.finish_s)
    )
    exposed_s = tasks.duration_s - ~computes * (at_finish_s - at_start_s)
    parts: dict[str, float] = defaultdict(float, compute=0.0, copies=0.0)
    for kind, seconds in zip(tasks.kinds, exposed_s.tolist(), strict=True):
        if seconds > 0 and kind != "offload":
            parts[_PART_OF_KIND.get(kind, kind)] += seconds
    if "offload" in tasks.kinds:  # both of the other streams wait
        parts["offload"] = max(timeline.makespan_s - sum(parts.values()), 0)
    return dict(parts)


def _together(sizes: Floats) -> Weights:
    """A message's, from a row for each of its units."""
    total, units = Weights(*sizes.sum(axis=0).tolist()), list(map(Weights._make, sizes.tolist()))
    return total._replace(
        cast=total.cast if total.gather_buffer else max(unit.cast for unit in units),
        last_gradient=next((unit.last_gradient for unit in reversed(units) if unit.gradient), 0.0),
    )


class _Lowering:
    def __init__(self, chain: Chain, tables: Tables, choices: Choices) -> None:
        self.tasks: list[Task] = []
        self._chain, self._tables, self._choices = chain, tables, choices
        self._micro_batch = 1
        self._last: dict[str, Task] = {}
        self._held: dict[Category, float] = defaultdict(float)
        self._buffers: deque[float] = deque()  # of the reductions in flight, oldest first
        self._phase: Literal["forward", "backward", "update"] = "forward"

        own = np.arange(len(choices.units)), [choice.mode for choice in choices.units]
        recomputed = [int(choice.recompute) for choice in choices.units]
        self._sizes = np.asarray(tables.weights)[own]
        self._passes = list(map(Passes._make, np.asarray(tables.passes)[*own, recomputed].tolist()))
        self._below = np.cumsum([0, *(passes.held for passes in self._passes)]).tolist()
        self._messages = [self._message(units, tables) for units in message_ranges(choices)]

        sizes = footprints(chain)
        stays: dict[Category, Any] = {"weights": sizes.weights, "gradients": sizes.gradients}
        stays["optimizer"] = sizes.optimizer_state
        self._run("start", "issue")
        for category, size in chain.resident.items():
            self._change(category, round(size))
        for category, size in stays.items():
            self._change(category, size[own].sum())
        self._at_rest = dict(self._held)
        self._forward()
        self._skip_micro_batches()
        while not self._is_last:
            self._accumulate()
        self._backward()
        self._update(self._at_rest["gradients"])

    @property
    def _is_last(self) -> bool:
        return self._micro_batch == self._tables.micro_batches

    def _accumulate(self) -> None:
        """A backward pass, and the next micro-batch's forward pass."""
        self._backward()
        self._free_buffers()
        trails = self._tables.flat_buffers and all(message.stays for message in self._messages)
        self._wait("end of backward", "host link", *(() if trails else ("link",)))
        self._micro_batch += 1
        self._forward()

    def _skip_micro_batches(self) -> None:
        """Many are all alike, and become one task."""
        if (skipped := self._tables.micro_batches - MOST_PASSES_WALKED) > 0:
            few = replace(self._tables, micro_batches=MOST_PASSES_WALKED)
            whole_s, few_s = (price(t, [self._choices])[0].step_time_s for t in (self._tables, few))
            self._micro_batch += skipped
            self._run("all until backward", SKIPPED, max(whole_s - few_s, 0))

    def _message(self, units: range, tables: Tables) -> _Message:
        choice, first, last = self._choices.units[units[0]], units[0], units[-1]
        names = dict.fromkeys(self._chain.units[at].name for at in (first, last))
        times = np.asarray(tables.transfers)[first, len(units) - 1, choice.mode]
        regathers = choice.mode == Mode.REGATHER
        return _Message(
            name=" to ".join(names),
            units=units,
            choice=choice,
            sizes=_together(self._sizes[first : last + 1]),
            seconds=dict(zip(TRANSFER_FIELDS, times.tolist(), strict=True)),
            reshards=regathers and not (first == 0 and tables.flat_buffers),
            stays=not regathers and bool(self._choices.stays_gathered or tables.flat_buffers),
        )

    def _unshards(self, message: _Message) -> bool:
        return self._micro_batch == 1 or not message.stays

    def _forward(self) -> None:
        self._phase = "forward"
        early = defaultdict(list)
        for at, message in enumerate(self._messages):
            if message.sharded and self._unshards(message):
                early[max(at - message.choice.forward_lead, 0)].append(message)
        # A gather's buffer is freed only when the next message is unpacked. Gathers issued from
        # then on may reuse it, so they wait until it has been read.
        lingering = 0.0
        gate = unpacked = self._last["compute"]
        for at, message in enumerate(self._messages):
            if early[at] and early[at][0] is message:
                self._gather(early[at].pop(0), gate)
            if self._unshards(message):
                previous, unpacked = unpacked, self._unpack(message)
                self._change("communication", -lingering)
                lingering = message.sizes.gather_buffer
                gate = previous if message.sharded else unpacked
            for later in early[at]:
                self._gather(later, gate)
            for unit in message.units:
                self._forward_unit(unit, message)
        self._change("communication", -lingering)

    def _forward_unit(self, unit: int, message: _Message) -> None:
        passes = self._passes[unit]
        start = self._held["activations"] - self._below[unit]
        seconds = passes.forward_s + self._unshards(message) * passes.gather_drag_s
        self._work(unit, "inner", seconds, max(start, passes.forward_peak))
        if unit == message.units[-1] and message.reshards:
            self._change("weight_copies", -message.sizes.copy)
        peak = max(passes.outer_forward_peak, passes.forward_exit)
        self._work(unit, "outer", passes.outer_forward_s, peak)
        self._set_activations(unit, passes.forward_exit)

    def _backward(self) -> None:
        self._phase = "backward"
        messages, buffers = self._messages, self._choices.reduce_buffers
        early: dict[int, list[_Message]] = defaultdict(list)
        late: dict[int, list[_Message]] = defaultdict(list)
        for at, message in reversed(list(enumerate(messages))):
            if message.reshards:
                early[min(at + message.choice.backward_lead, len(messages) - 1)].append(message)
        for at, message in reversed(list(enumerate(messages))):
            for unit in reversed(message.units):
                passes = self._passes[unit]
                peak = max(passes.backward_entry, passes.outer_backward_peak, passes.backward_start)
                self._work(unit, "outer", passes.outer_backward_s, peak)
                self._set_activations(unit, passes.backward_start)
                if unit == message.units[-1]:
                    self._begin_backward(message, early[at], late[at])
                self._backward_unit(unit)
            self._pack(message, messages[at + buffers] if at + buffers < len(messages) else None)
            # A reduce-scatter must be under way by the time that its buffer is wanted back.
            if delay := min(message.choice.reduce_delay, at, buffers if message.sharded else at):
                late[at - delay].append(message)
            self._reduce(message, message.choice.cut if delay else CUT_PARTS, message.name)
            if not delay:
                self._flush(message)

    def _begin_backward(
        self, message: _Message, early: list[_Message], late: list[_Message]
    ) -> None:
        if early and early[0] is message:
            self._gather(early.pop(0), self._last["compute"])
        if message.reshards:
            self._unpack(message)
            self._change("communication", -message.sizes.gather_buffer)
        for other in early:
            self._gather(other, self._last["compute"])
        for other in late:
            self._reduce(other, CUT_PARTS - other.choice.cut, f"{other.name}, delayed")
            self._flush(other)

    def _backward_unit(self, unit: int) -> None:
        passes, gradient = self._passes[unit], Weights(*self._sizes[unit].tolist()).gradient
        end = self._passes[unit - 1].backward_entry - self._passes[unit - 1].held if unit else 0
        seconds = passes.backward_s + self._is_last * passes.sync_drag_s
        self._work(unit, "inner", seconds, max(passes.backward_peak - gradient, end))
        self._change("gradients", gradient)
        self._set_activations(unit, end)

    def _pack(self, message: _Message, oldest: _Message | None) -> None:
        """Copies the gradients into a buffer, once the oldest one is free."""
        if self._is_last or not message.stays:
            self._change("weight_copies", -message.sizes.copy)
        # A message with no gradient frees the oldest buffer too, but adds none.
        if len(self._buffers) == self._choices.reduce_buffers:
            self._change("communication", -self._buffers.popleft())
        if message.sizes.reduce_buffer:
            self._buffers.append(message.sizes.reduce_buffer)
        # An all-reduce works on a copy, so its buffer is free without a wait.
        packs = message.sizes.reduce_buffer > 0 or not self._tables.flat_buffers
        waits = oldest.sent if packs and oldest and oldest.sharded else []
        self._run(f"pack {message.name}", "copy", message.seconds["pack"], waits)
        self._change("communication", message.sizes.reduce_buffer)
        self._change("gradients", message.sizes.last_gradient - message.sizes.gradient)
        self._run(f"issue reduction {message.name}", "issue")
        self._change("gradients", message.sizes.reduced)
        self._change("gradients", -message.sizes.last_gradient)
        self._change(
            "gradients", -message.sizes.merged if self._is_last else -message.sizes.reduced
        )

    def _free_buffers(self) -> None:
        self._change("communication", -sum(self._buffers))
        self._buffers.clear()

    def _update(self, kept_gradients: float) -> None:
        self._phase = "update"
        total = Weights(*self._sizes.sum(axis=0).tolist())
        self._free_buffers()
        if kept_gradients:
            self._change("gradients", kept_gradients - self._held["gradients"])
        gradients = self._held["gradients"] - kept_gradients
        host_s = self._chain.account.job.constants.step_overhead_ms * 1e-3
        self._run("step overhead", "host", host_s, self._latest("link", "host link"))
        self._run("optimizer", "optimizer", max(total.update_s - host_s, 0))
        self._change("optimizer", total.update - gradients)
        self._change("optimizer", gradients - total.update)
        self._change("gradients", -gradients)

    def _gather(self, message: _Message, gate: Task) -> None:
        name = f"all-gather {message.name} for {self._phase}"
        self._run(f"issue {name}", "issue")
        cast = message.sizes.cast if message.sizes.gather_buffer else 0
        self._change("communication", message.sizes.gather_buffer + cast)
        self._change("communication", -cast)
        fetch = f"fetch {message.name} for {self._phase}"
        fetched = self._send(fetch, "offload", message.seconds["fetch"], [gate.name], "host link")
        message.sent = self._send(name, "all-gather", message.seconds["gather"], fetched)

    def _unpack(self, message: _Message) -> Task:
        name = f"unpack {message.name} for {self._phase}"
        task = self._run(name, "copy", message.seconds["unpack"], message.sent)
        cast = 0 if message.sizes.gather_buffer else message.sizes.cast
        self._change("weight_copies", message.sizes.copy + cast)
        self._change("weight_copies", -cast)
        return task

    def _reduce(self, message: _Message, parts: int, name: str) -> None:
        if not parts:
            return
        each_s, last_s = (message.seconds[f"{kind} {parts}"] for kind in ("reduce", "sync"))
        ready = self._latest("compute")
        message.sent = self._send(f"reduce-scatter {name}", "reduce-scatter", each_s, ready)
        # With one copy of each shard, all that can be left for the last pass is a reduce-scatter.
        sharing = self._chain.state.sharing
        kind = (
            "all-reduce"
            if sharing.shards[message.choice.mode] < sharing.ranks
            else "reduce-scatter"
        )
        label = f"{kind} {name}" + ", once a step" * (kind == "reduce-scatter")
        message.synced = self._send(label, kind, last_s * self._is_last, message.sent)

    def _flush(self, message: _Message) -> None:
        seconds = message.seconds["flush"]
        self._send(f"flush {message.name}", "offload", seconds, message.synced, "host link")

    def _send(
        self, name: str, kind: str, seconds: float, after: list[str], stream: Stream = "link"
    ) -> list[str]:
        """What to wait for. A transfer that takes no time does not join the queue."""
        return [self._run(name, kind, seconds, after, stream).name] if seconds > 0 else after

    def _wait(self, name: str, *streams: Stream) -> None:
        self._run(name, "issue", after=self._latest(*streams))

    def _latest(self, *streams: Stream) -> list[str]:
        return [self._last[stream].name for stream in streams if stream in self._last]

    def _work(
        self, unit: int, part: Literal["inner", "outer"], seconds: float, peak: float
    ) -> None:
        """Runs some of a unit's layers, with activations at their peak throughout."""
        self._set_activations(unit, min(peak, self._held["activations"] - self._below[unit]))
        name = f"{self._phase} {'after ' * (part == 'outer')}{self._chain.units[unit].name}"
        self._run(name, self._phase, seconds).part = (unit, part)
        self._set_activations(unit, peak)

    def _set_activations(self, unit: int, level: float) -> None:
        self._change("activations", self._below[unit] + level - self._held["activations"])

    def _change(self, category: Category, size: float) -> None:
        """The latest compute task takes this much as it starts or, if negative, frees it."""
        task = self._last["compute"]
        (task.takes if size > 0 else task.frees)[category] += abs(size)
        self._held[category] += size

    def _run(
        self,
        name: str,
        kind: str,
        seconds: float = 0.0,
        after: list[str] | None = None,
        stream: Stream = "compute",
    ) -> Task:
        earlier = self._latest(stream)
        if self._tables.micro_batches > 1 and self._phase != "update":
            name = f"{name}, micro-batch {self._micro_batch:,}"
        self._last[stream] = task = Task(
            name=name,
            kind=kind,
            duration_s=seconds,
            stream=stream,
            phase=self._phase,
            after=list(dict.fromkeys(earlier + (after or []))),
        )
        self.tasks.append(task)
        return task
