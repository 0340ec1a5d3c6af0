"""Pipelined steps, over dense cost tables. The names here follow the order of csrc/pipeline."""

from dataclasses import dataclass, field, fields, replace
from typing import NamedTuple, Self

import numpy as np

from shardwright import _core
from shardwright.kernels.arrays import Counts, Flags, Floats, Indices
from shardwright.kernels.progress import current_tally

MAX_CHUNKS = _core.MAX_CHUNKS
MAX_PASSES = _core.MAX_PASSES

COMPUTE_FIELDS = (
    *("forward", "input_gradient", "weight_gradient", "host_forward", "host_backward"),
    *("near_send", "far_send", "link_taken", "offload"),
    *("inputs", "activations", "logits", "deferred"),
    *("forward_working", "outer_forward_working", "outer_working", "working", "carried"),
)
"""What one unit's work costs one GPU for one micro-batch: seconds, then from `inputs` on, bytes.

forward          on the device
input_gradient   on the device, with any recompute
weight_gradient  on the device
host_forward     to launch forward's kernels
host_backward    to launch backward's; each half of a split backward takes half
near_send        to send the unit's output, or its gradient, within an NVLink domain
far_send         the same between domains
link_taken       what that send takes from the pass's data-parallel traffic, on a shared NIC
offload          on the host link: after the unit's forward, and again before its backward
inputs           always there, and summed over a rank's units: token ids and labels
activations      held from the start of the unit's forward to the end of its backward
logits           held by the loose ops after the unit (the loss), so freed before its backward
deferred         held from input gradient to weight gradient, where those are apart
forward_working  above `activations`, in forward
outer_forward_working, outer_working
                 above `activations` and `logits`, in the loose ops' forward and backward
working          above `activations`, the incoming gradient and `whole_gradient`, in backward
carried          the unit's input, so also the gradient that flows out of it; 0 for the embedding

A unit's incoming gradient is the next unit's `carried`. The head has none, and any other unit
that ends a chunk counts its own. With S = activations + logits, and G = the incoming gradient
plus any `shared_carried` of later units, the sharding kernel's `Passes` are:

held = S                                      backward_entry = S + G
forward_peak = activations + forward_working  outer_backward_peak = S + G + outer_working
forward_exit = S + the next unit's carried    backward_start = activations + G
outer_forward_peak = S + outer_forward_working
backward_peak = activations + G + working + whole_gradient + shared_working
"""
COMPUTE_STEP_FIELDS = ("handoff", "overhead", "host_serial", "overlap_cost", "memory_limit")
"""What a step costs besides its units.

handoff       seconds of a pipeline's bookkeeping for each pass
overhead      seconds once a step; the slowest kind of GPU counts
host_serial   the share of the shorter of host and device time that is not hidden
overlap_cost  compute lost for each second of traffic that runs beside it
memory_limit  the bytes that a rank may hold

If the host's time over a whole pass is above the device's, each unit takes host + host_serial ×
device, and otherwise device + host_serial × host. It gains overlap_cost × min(device, the unit's
own gathers, reductions, `fetch` and `flush` in that pass). Packing and unpacking count in none.
"""
STATE_FIELDS = (
    *("first_gather", "forward_gather", "backward_gather"),
    *("first_unpack", "forward_unpack", "backward_unpack"),
    *("pack", "reduce", "last_reduce", "late_reduce", "optimizer", "late_gather"),
    *("fetch", "flush", "late_copy"),
    *("weights", "gradients", "optimizer_state", "buffers"),
    *("gather_buffer", "copy", "whole_gradient", "reduce_buffer", "reduced", "merged", "update"),
    *("shared_working", "shared_carried", "keeps_copy"),
)
"""What one unit's parameters cost one GPU: seconds, then from `weights` on, bytes.

first_gather     on the link, before the step's first forward only
forward_gather   on the link, before every forward
backward_gather  on the link, before every backward, unless the unit keeps its copy
first_unpack     on the compute stream after the gather, in the step's first forward only
forward_unpack   the same, in every forward
backward_unpack  the same, in every backward, unless the unit keeps its copy
pack             on the compute stream, after every weight gradient
reduce           on the link, after every pack; with a `reduce_buffer`, the next pack waits for it
last_reduce      on the link, after the step's last pack only; no pack waits for it
late_reduce      on the link, once all of the rank's passes are done
optimizer        once every rank has reduced
late_gather      after the optimizer
fetch            on the host link, before every forward's gather, and every backward's
flush            on the host link, after every weight gradient's reduction
late_copy        on the host link, in series with the optimizer
weights          always there
gradients        always there
optimizer_state  always there
buffers          always there; a rank's blocks share the largest of theirs
gather_buffer    from the gather to the next gather's unpack in forward, and to its own in backward
copy             the whole weights, from the unpack to the end of the unit's forward or backward
whole_gradient   from the unit's backward to its pack
reduce_buffer    from the pack to the next unit's pack, or to the end of the pass
reduced          the reduction's output, from the pack to the optimizer's step
merged           the part of `reduced` that is freed at once
update           in the optimizer's step, above what is always there; include `reduced - merged`
shared_working   above `working`: a tied table's gradient, in the backward that makes it
shared_carried   that gradient, from the end of this unit's backward to the end of the embedding's;
                 the largest so far counts, so the head alone needs it
keeps_copy       1 if `copy` stays from forward to backward, else 0

In forward, a gather waits for the unpack two units before. It waits for nothing if both
`forward_gather` and `gather_buffer` are 0, as the weights then have a place of their own. In
backward, it is issued at the previous unit's unpack. That is the sharding kernel's `Choice` with
forward_lead 0 and backward_lead 1, and one reduce buffer. Its replicated mode is `forward_unpack`,
`last_reduce` and `keeps_copy`, with no gather and no `gather_buffer`.

A unit's copies from the host are issued with its gather, which waits for them. A pass ends only
when the host link is idle.

With several micro-batches, `reduced - merged` is held once, under all passes. Each reduction's
output then comes on top, and is freed at once. Kept copies are held once too, unless there is one
chunk and each micro-batch ends before the next begins.
"""
STATE_STEP_FIELDS = ("stages_per_domain", "keeps_last_block", "shared_slowdown")
"""How the state is laid out.

stages_per_domain  how many neighbouring pipeline ranks share an NVLink domain
keeps_last_block   1 if each chunk's last block acts as with `keeps_copy`, else 0
shared_slowdown    the share of `overlap_cost` that a pass is spared for `first_gather` and
                   `last_reduce`: a pipeline's ranks send those at once, so their losses do not add
"""
PIPELINE_FIELDS = (
    *("schedule", "ranks", "virtual_stages", "micro_batches"),
    *("first_setting", "end_setting", "blocking_sends", "split", "rank_kinds"),
)
_RANGES = slice(PIPELINE_FIELDS.index("first_setting"), PIPELINE_FIELDS.index("end_setting") + 1)
SCHEDULES = (
    *("gpipe", "1f1b", "interleaved", "looped_bfs"),
    *("zb1p", "interleaved_zb", "zbv", "dualpipev", "auto", "custom"),
)
ORDER_FIELDS = ("rank", "work", "chunk", "micro_batch", "paired")
WORK_LETTERS = "FBIW"  # as in PyTorch's pipeline schedules
CATEGORIES = ("weights", "gradients", "optimizer_state", "activations", "logits", "buffers")
"""Inputs are activations. Copies, messages and the optimizer's temporaries are buffers."""
TASK_KINDS = (
    *("forward", "backward", "input_gradient", "weight_gradient"),
    *("gather", "reduce", "send", "optimizer", "overhead", "unpack", "pack"),
    *("fetch", "flush", "offload"),
)
STREAMS = ("compute", "data link", "pipeline link")
HOST_STREAM = "host link"
"""These are numbered after every rank's other streams."""

BEST_SPLIT = -1
EVEN_SPLIT = -2
SAME_GPUS = -1
FEWEST_BLOCKS = -1


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Outcomes:
    """Timed layouts, one entry each."""

    pipeline: Indices
    setting: Indices
    fits: Flags
    step_time: Floats
    peak: Floats
    excess: Floats
    """The most by which a rank passes its own limit."""
    first_rank_peak: Floats
    split_starts: Indices
    splits: Indices
    recomputed: Indices
    """What a search chose for FEWEST_BLOCKS. It may be above any stage's number of blocks."""

    def __len__(self) -> int:
        return len(self.pipeline)

    def split(self, index: int) -> tuple[int, ...]:
        end = self.split_starts[index + 1] if index + 1 < len(self) else len(self.splits)
        return tuple(self.splits[self.split_starts[index] : end].tolist())


class Ranking(NamedTuple):
    best: Outcomes
    simulated: int
    untried_bound: float


class LoweredStep(NamedTuple):
    duration: Floats
    resource: Indices
    label: Indices
    """[task, (kind, its pass's kind, chunk, micro-batch, part)]"""
    edge_src: Indices
    edge_dst: Indices
    memory_task: Indices
    memory_rank: Indices
    memory_category: Indices
    memory_bytes: Floats


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class PipelineJob:
    """Layouts of one model: each pipeline, run with each setting in its range."""

    compute: Floats
    """[row, unit, COMPUTE_FIELDS]. The units are the embedding, the head, then the blocks."""
    compute_steps: Floats
    """[row, COMPUTE_STEP_FIELDS]"""
    state: Floats
    """[row, unit, STATE_FIELDS]"""
    state_steps: Floats
    """[row, STATE_STEP_FIELDS]"""
    rows: Indices
    """[setting, GPU kind, (compute row, state row)]"""
    layer_unit: Indices
    pipelines: Indices
    """[pipeline, PIPELINE_FIELDS]. A split is BEST_SPLIT, EVEN_SPLIT or an offset in `splits`."""
    splits: Indices
    forward_only: bool
    order: Indices = field(default_factory=lambda: np.empty((0, len(ORDER_FIELDS)), np.int32))
    """[pass, ORDER_FIELDS], for the pipelines whose schedule is custom."""
    rank_kinds: Indices = field(default_factory=lambda: np.empty(0, np.int32))
    """Each rank's GPU kind, from a pipeline's offset on. SAME_GPUS gives all its ranks kind 0.
    Two kinds share no NVLink domain, and a send between them takes the longer of their times."""
    leading_layers: int = 0
    """BEST_SPLIT leaves so many in the first chunk."""
    plain_rows: Indices = field(default_factory=lambda: np.empty(0, np.int32))
    """For each compute row, the one for a chunk's blocks after the first `recomputed`."""
    recomputed: Indices = field(default_factory=lambda: np.empty(0, np.int32))
    """For each setting, a number of blocks or FEWEST_BLOCKS, which only a search takes as less
    than all. This and `plain_rows` are empty if every setting treats all its blocks alike."""

    def evaluate(self, threads: int = 1, headroom: float = 0) -> Outcomes:
        """Every layout. Its split is made to fit, and is refined if layers or GPUs are unequal.
        If none fits, one that passes the memory limits by at most `headroom` bytes is the next
        best, and then the balanced one."""
        return _outcomes(*self._bound().evaluate(threads, headroom))

    def search(
        self,
        *,
        weight: Floats,
        identity: Indices,
        family: Indices,
        top: int,
        families: int,
        least_memory: bool,
        exhaustive: bool,
        work_cap: int,
        threads: int,
        cutoff: float = np.inf,
        budget: int = 0,
        reach: float = np.inf,
        needed: int | None = None,
    ) -> Ranking:
        """csrc/pipeline/search/search.hpp explains the arguments."""
        tally = current_tally.get()
        report = tally.open(self.count_layouts()) if tally else None
        best, simulated, untried_bound = self._bound().search(
            weight,
            identity,
            family,
            top,
            top if needed is None else needed,
            families,
            least_memory,
            exhaustive,
            cutoff,
            budget,
            reach,
            work_cap,
            threads,
            report,
        )
        if report:
            report(1)
        return Ranking(_outcomes(*best), simulated, untried_bound)

    def count_layouts(self) -> int:
        return int(np.diff(self.pipelines[:, _RANGES]).sum())

    def promising(self, cutoff: Floats, threads: int, reach: float = np.inf) -> Indices:
        """The settings whose bounds allow a layout that fits and takes at most their `cutoff`.
        `reach` is as in `search`."""
        return self._bound().promising(cutoff, reach, threads)

    def memory_by_category(self) -> Floats:
        """[rank, CATEGORIES] at each rank's peak, for the first layout. Its split must be fixed."""
        return self._bound().memory_by_category()

    def lower(self) -> LoweredStep:
        """The task graph of the first layout. Its split must be fixed."""
        return LoweredStep(*self._bound().lower())

    def first_order(self) -> Indices:
        """[pass, ORDER_FIELDS] of the first layout, rank by rank. Its split must be fixed."""
        return self._bound().order()

    def with_settings(self, settings: Counts) -> Self:
        """The same job with just these settings, which must ascend."""
        ranges = settings.searchsorted(self.pipelines[:, _RANGES])
        used = np.flatnonzero(ranges[:, 0] < ranges[:, 1])
        pipelines = self.pipelines.take(used, 0)
        pipelines[:, _RANGES] = ranges.take(used, 0)
        recomputed = self.recomputed.take(settings) if len(self.recomputed) else self.recomputed
        rows = self.rows.take(settings, 0)
        return replace(self, pipelines=pipelines, rows=rows, recomputed=recomputed)

    def without_unused_rows(self) -> Self:
        """The same job, with a copy of only the compute rows that its settings read."""
        rows, twins = self.rows.copy(), self.plain_rows
        used = np.zeros(len(self.compute), np.bool_)
        used[rows[..., 0]] = True
        if len(twins):
            used[twins[used]] = True
        places = np.cumsum(used, dtype=np.int32) - 1
        rows[..., 0] = places[rows[..., 0]]
        twins = places[twins[used]] if len(twins) else twins
        compute, steps = self.compute.compress(used, 0), self.compute_steps.compress(used, 0)
        return replace(self, rows=rows, plain_rows=twins, compute=compute, compute_steps=steps)

    def under(self, most_bytes: float) -> Self:
        """The same job, in which no rank may allocate more."""
        if most_bytes == np.inf:
            return self
        steps, place = self.compute_steps.copy(), COMPUTE_STEP_FIELDS.index("memory_limit")
        steps[:, place] = np.minimum(steps[:, place], most_bytes)
        return replace(self, compute_steps=steps)

    def held_to(self, order: Indices) -> Self:
        """The same job, with every pipeline running this order."""
        pipelines = self.pipelines.copy()
        pipelines[:, PIPELINE_FIELDS.index("schedule")] = SCHEDULES.index("custom")
        return replace(self, pipelines=pipelines, order=order)

    def only(self, pipeline: int, setting: int, split: tuple[int, ...]) -> Self:
        """One of its layouts, with this split."""
        row = self.pipelines[[pipeline]]
        for name, value in (("first_setting", setting), ("end_setting", setting + 1), ("split", 0)):
            row[:, PIPELINE_FIELDS.index(name)] = value
        return replace(self, pipelines=row, splits=np.array(split, np.int32))

    def state_of_one_rank(self) -> float:
        """The first layout's weights, gradients and optimizer state. NaN with several ranks."""
        first = dict(zip(PIPELINE_FIELDS, self.pipelines[0], strict=True))
        units = self.state[self.rows[first["first_setting"], 0, 1]]
        held = units[:, np.isin(STATE_FIELDS, ("weights", "gradients", "optimizer_state"))]
        return float(held[[0, 1, *self.layer_unit]].sum()) if first["ranks"] == 1 else np.nan

    def lasting_buffers(self) -> float:
        """What the first layout's rank with the head holds between steps, besides its state."""
        setting = self.pipelines[0, PIPELINE_FIELDS.index("first_setting")]
        buffers = self.state[self.rows[setting, 0, 1], :, STATE_FIELDS.index("buffers")]
        return float(buffers[1] + buffers[2:].max())

    def _bound(self) -> _core.PipelineJob:
        return _core.PipelineJob(*(getattr(self, entry.name) for entry in fields(self)))


def check_order(order: Indices, ranks: int, virtual_stages: int, micro_batches: int) -> None:
    """Raises ArrayError, naming the passes, if the order is incomplete or deadlocks."""
    _core.check_order(order, ranks, virtual_stages, micro_batches)


def _outcomes(places: Indices, measures: Floats, splits: Indices) -> Outcomes:
    return Outcomes(
        pipeline=places[:, 0],
        setting=places[:, 1],
        fits=places[:, 2].astype(np.bool_),
        step_time=measures[:, 0],
        peak=measures[:, 1],
        excess=measures[:, 2],
        first_rank_peak=measures[:, 3],
        split_starts=places[:, 3],
        splits=splits,
        recomputed=places[:, 4],
    )
