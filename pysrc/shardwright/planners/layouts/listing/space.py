"""Lists every valid layout of a job."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field

from shardwright.costs.offload import least_zero_stage, offloaded_shares
from shardwright.errors import InputError, NoValidLayoutError
from shardwright.files.checked import Checked
from shardwright.job.declaring import derived
from shardwright.job.job import Job
from shardwright.job.layout import AXES, Batch, Degree, SeqLen
from shardwright.kernels.arrays import Counts, Flags, distinct_rows
from shardwright.models.model import Model
from shardwright.planners.layouts.columns import (
    AUTO,
    FEWEST,
    FULL_RECOMPUTE,
    NAMED_VALUES,
    Columns,
    check_count,
    divisors,
)
from shardwright.planners.layouts.listing.catalog import (
    MODES,
    Catalog,
    Space,
    identity_of,
    in_modes,
    shapes,
)
from shardwright.planners.layouts.listing.context_modes import has_two_levels, launched_mode
from shardwright.planners.layouts.validity import rules
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders
from shardwright.planners.layouts.validity.offload_rules import accumulation_rules
from shardwright.planners.layouts.validity.rule import Row, Rule, Tier

MAX_AXIS_VALUES = 1 << 16
_HIERARCHICAL = NAMED_VALUES["cp_mode"].index("hierarchical")


def _listed(values: Any) -> Any:
    if isinstance(values, str) or not isinstance(values, Iterable):
        return (values,)
    if isinstance(values, range) and len(values) > MAX_AXIS_VALUES:
        raise InputError(f"{values} has over {MAX_AXIS_VALUES:,} values; narrow it.")
    return tuple(dict.fromkeys(values))


Value = TypeVar("Value")
OneOrMore: TypeAlias = Annotated[
    tuple[Value, ...], BeforeValidator(_listed), Field(min_length=1, max_length=MAX_AXIS_VALUES)
]


class _SizedAxes(Checked):
    gpus: Degree
    seq_len: SeqLen
    global_batch: OneOrMore[Batch]
    sequence_parallel: bool | None = None
    grad_accum: OneOrMore[Batch] | None = None

    @property
    def pins(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self
            if value is not None and name in (*AXES, "grad_accum")
        }


Axes: TypeAlias = derived(  # type: ignore[valid-type]
    "Axes",
    _SizedAxes,
    {
        name: (OneOrMore[axis.kind] | None, None)  # type: ignore[name-defined]
        for name, axis in AXES.items()
        if name != "sequence_parallel"
    },
)
"""The values that a search may use. None allows all that the framework runs."""


def list_layouts(job: Job, axes: Axes) -> Catalog:
    """Raises NoValidLayoutError, with the rule that the last candidates broke, if none is valid."""
    lister = _Lister(job, axes)
    return lister.catalog(lister.grids(axes.gpus, axes.seq_len))


def list_at_sizes(job: Job, axes: Axes, gpus: Counts, seq_len: Counts) -> Catalog:
    """The same for each of these pairs, and both with sequence parallelism and without it."""
    lister = _Lister(job, axes)
    return lister.catalog(lister.with_sequence_variants(lister.grids(gpus, seq_len)))


def list_among(job: Job, axes: Axes, settings: Columns) -> Space:
    """Those of another recipe's settings that are valid for this job too."""
    lister = _Lister(job, axes)
    valid = lister.with_valid_modes(settings)
    return Space.of(valid, lister.pipelines(valid))


def list_expert_variants(job: Job, axes: Axes, space: Space) -> Space:
    """Its settings with every valid value of `expert_tp`."""
    return Space.of(_Lister(job, axes).with_expert_variants(space.settings), space.pipelines)


def list_variants(job: Job, axes: Axes, space: Space) -> Space:
    """Its settings with every valid value of `sequence_parallel` and `shard_group`.

    Each default comes before its variants.
    """
    return Space.of(_Lister(job, axes).with_variants(space.settings), space.pipelines)


def varies_sequence_parallel(job: Job, axes: Axes) -> bool:
    return axes.sequence_parallel is None and not job.chain.cuts("experts")


def varies_experts(job: Job, axes: Axes) -> bool:
    return bool(job.chain.cuts("experts")) and job.framework.rules.expert_tp and not axes.expert_tp


def searches_recomputed_layers(job: Job, axes: Axes) -> bool:
    """Not with a tower, which an export leaves out, so that its count would mean other blocks."""
    offered = job.framework.rules.recompute_layers and isinstance(job.chain, Model)
    return (
        offered and not axes.recompute and not job.tower_layers and not any(offloaded_shares(job))
    )


def with_sequence_parallel(job: Job, c: Columns) -> Columns:
    """It costs no more traffic and saves memory, so it is on wherever it can be."""
    possible = job.framework.rules.sequence_parallel & (c.seq_len % (c.tp * c.cp) == 0)
    chosen = np.where(c.sequence_parallel == AUTO, possible, c.sequence_parallel)
    return c.replace(sequence_parallel=chosen * (c.tp > 1))


def expert_tp_choices(job: Job, tp: int) -> Sequence[int]:
    return sorted({1, tp}) if job.chain.cuts("experts") else [1]


def useful_recompute(job: Job) -> Sequence[str]:
    """Fused attention saves no scores, so recomputing it costs time and frees nothing."""
    if job.recipe.forward_only:
        return ["none"]
    offered, is_fused = job.framework.rules.recompute, job.recipe.attention != "unfused"
    return [mode for mode in offered if not (mode == "selective" and is_fused)] or offered


def virtual_stage_choices(job: Job, pp: int) -> Sequence[int]:
    return range(1, max((job.chain.layers + 2) // pp, 2) + 1)


class _Lister:
    """Adds a few axes at a time and drops what breaks a rule, so the lists stay short."""

    def __init__(self, job: Job, axes: Axes) -> None:
        self._job, self._axes = job, axes
        self._offers = job.framework.rules
        self._training = not job.recipe.forward_only

    def grids(self, gpus: int | Counts, seq_len: int | Counts) -> Columns:
        axes, model = self._axes, self._job.chain
        heads = model.cuts("heads")
        switch = AUTO if axes.sequence_parallel is None else axes.sequence_parallel
        c = Columns.of(gpus=gpus, seq_len=seq_len, sequence_parallel=switch)
        c = c.with_each_of("tp", c.gpus, lambda n: self._degrees(axes.tp, math.gcd(n, *heads)))
        c = c.with_each_of("pp", c.dp, lambda left: self._degrees(axes.pp, left, model.layers + 2))
        c = c.with_each_of("cp", c.dp, lambda left: self._degrees(axes.cp, left))
        c = self._valid(c, rules.grid_rules(self._job, c))
        if axes.dp:
            rule = Rule(
                np.isin(c.dp, axes.dp),
                f"dp was limited to {_shown(axes.dp)}, and dp × tp × pp × cp must equal gpus",
                "dp tp pp cp gpus",
                "Change dp or another degree",
            )
            c = self._valid(c, [rule])
        return with_sequence_parallel(self._job, c)

    def catalog(self, grids: Columns) -> Catalog:
        grids = self.with_experts(grids).numbered()
        batches = self.with_batches(grids)
        modes = self.modes()
        allowed = self.allowed(grids, modes, np.bincount(batches.tag, minlength=len(grids)) > 0)
        sizes = allowed.sum(axis=1)[batches.tag]
        check_count(sizes.sum())
        batches = batches if sizes.all() else batches.take(sizes > 0)
        pipelines = self.pipelines(batches)
        return Catalog(
            grids=grids, batches=batches, modes=modes, allowed=allowed, pipelines=pipelines
        )

    def with_experts(self, c: Columns) -> Columns:
        axes, job = self._axes, self._job
        count = math.gcd(*job.chain.cuts("experts")) or 1
        c = c.with_each("ep", self._degrees(axes.ep, count))
        c = c.with_each_of(
            "expert_tp", c.tp, lambda tp: axes.expert_tp or expert_tp_choices(job, tp)
        )
        return self._valid(c, rules.expert_rules(job, c))

    def with_batches(self, c: Columns) -> Columns:
        """Also sorts, so that settings which can share a pipeline are next to each other."""
        c = c.with_each("global_batch", self._axes.global_batch)
        c = self._valid(c, rules.batch_rules(c))
        c = c.with_each_of(
            "micro_batch", c.micro_batches, lambda own: self._degrees(self._axes.micro_batch, own)
        )
        c = self._valid(c, [*rules.batch_rules(c), *accumulation_rules(self._job, c)])
        if counts := self._axes.grad_accum:
            text = f"grad_accum was limited to {_shown(counts)}, and dp × micro_batch × grad_accum"
            holds, shown = np.isin(c.micro_batches, counts), "dp micro_batch global_batch"
            rule = Rule(holds, f"{text} must equal global_batch", shown, "Change one of them")
            c = self._valid(c, [rule])
        return c.take(np.lexsort((c.micro_batches, c.pp)))

    def modes(self) -> Columns:
        job, axes, offers = self._job, self._axes, self._offers
        stages = sorted(axes.zero_stage or offers.zero_stages)
        if not self._training and not axes.zero_stage:
            # Stages 1 and 2 shard only what training holds.
            stages = sorted({stages[0], *({3} & set(stages))})
        launched = (launched_mode(job, mode) for mode in axes.cp_mode or offers.cp_modes)
        c = Columns.of().with_each("zero_stage", stages)
        c = c.with_each("cp_mode", _indices("cp_mode", dict.fromkeys(launched)))
        c = c.with_each("shard_group", axes.shard_group or [AUTO])
        if axes.recompute_layers:
            c = c.with_each("recompute_layers", sorted(axes.recompute_layers))
            c = c.with_each("recompute", _indices("recompute", axes.recompute or ["none"]))
            return c.with_implied_recompute()
        c = c.with_each("recompute", _indices("recompute", axes.recompute or useful_recompute(job)))
        if searches_recomputed_layers(job, axes):
            return c.replace(recompute_layers=np.where(c.recompute == FULL_RECOMPUTE, FEWEST, AUTO))
        return c

    def allowed(self, grids: Columns, modes: Columns, has_batches: Flags) -> Flags:
        """[grid, mode]. Most rules read only one of the two, so the columns broadcast."""
        job, least = self._job, least_zero_stage(self._job)
        # A grid may be left with one way to shard and one context mode, but with all the rest.
        ways = len(distinct_rows(modes.zero_stage, modes.cp_mode)[0])
        check_count(len(grids) * len(modes) // ways)
        c = grids.replace(**{name: getattr(modes, name)[:, None] for name in MODES})
        # With nobody to share with, or no context parallelism, the other values change nothing.
        sharers = np.maximum(c.data_group, c.expert_data_group * bool(job.chain.cuts("experts")))
        alone = c.zero_stage == modes.zero_stage[0]
        if least:  # each offloads in its own way
            alone = (c.zero_stage >= least) | (modes.zero_stage[-1] < least)
        is_first = c.cp_mode == modes.cp_mode[0]
        useful = has_batches & ((sharers > 1) | alone) & ((c.cp > 1) | is_first)
        if (unasked := (c.cp_mode == _HIERARCHICAL) & ~is_first).any() and not self._axes.cp_mode:
            useful &= ~unasked | has_two_levels(job, c)

        def first_row(alive: Flags) -> Row:
            grid, mode = np.argwhere(alive.T)[:1].T
            return in_modes(grids.take(grid), modes, mode).row(0)

        return self._alive(useful, rules.mode_rules(job, c), first_row).T.copy()

    def with_valid_modes(self, c: Columns) -> Columns:
        return self._valid(c, rules.mode_rules(self._job, c))

    def with_expert_variants(self, c: Columns) -> Columns:
        # The rows with 1 also stand for the values that were not listed.
        key = np.where(c.expert_tp == 1, -c.expert_data_group, c.expert_tp)
        c = c.with_each_of("expert_tp", key, lambda k: divisors(-k) if k < 0 else [k])
        variants = (c.cp_mode, c.shard_group, c.recompute_layers, c.expert_tp)
        c = c.take(np.sort(distinct_rows(*identity_of(c), *variants)[0]))
        return self._valid(c, [*rules.expert_rules(self._job, c), *rules.mode_rules(self._job, c)])

    def with_sequence_variants(self, c: Columns) -> Columns:
        if not varies_sequence_parallel(self._job, self._axes):
            return c
        return c.with_each_of(
            "sequence_parallel", c.sequence_parallel, lambda on: range(on, -1, -1)
        )

    def with_variants(self, c: Columns) -> Columns:
        axes, offers, job = self._axes, self._offers, self._job
        c = self.with_sequence_variants(c)
        if offers.hybrid_sharding and not axes.shard_group:
            # The whole group is not the default for experts, whose own group may be larger.
            kept = None if job.chain.cuts("experts") else -1
            key = c.data_group * (c.zero_stage > 0)
            c = c.with_each_of("shard_group", key, lambda n: [AUTO, *divisors(n)[:kept][::-1]])
            if 0 in (axes.zero_stage or offers.zero_stages):
                # Over one rank, stages 1 and 2 are stage 0 again. Stage 3 still frees its copies.
                c = c.take((c.shard_group != 1) | (c.zero_stage == 3))
        return self._valid(c, rules.mode_rules(job, c))

    def pipelines(self, settings: Columns) -> Columns:
        axes, c = self._axes, settings.take(distinct_rows(shapes(settings))[0])
        schedules = _indices("schedule", axes.schedule or self._offers.schedules)
        # Without a pipeline, frameworks follow each forward with its backward.
        alone = schedules if axes.schedule else _indices("schedule", ["1f1b"])
        c = c.with_each_of("schedule", c.pp, lambda pp: schedules if pp > 1 else alone)
        c = c.with_each_of(
            "virtual_stages",
            c.pp,
            lambda pp: axes.virtual_stages or virtual_stage_choices(self._job, pp),
        )
        return GpuOrders(self._job).spread(self._valid(c, rules.schedule_rules(self._job, c)))

    @staticmethod
    def _degrees(allowed: Sequence[int] | None, whole: int, most: int = 1 << 62) -> Sequence[int]:
        """If none of the `allowed` values divides `whole`, one is kept for a rule to refuse."""
        if allowed is None:
            return [degree for degree in divisors(whole) if degree <= most]
        return sorted(set(allowed).intersection(divisors(whole))) or allowed[:1]

    def _valid(self, c: Columns, applying: Iterable[Rule]) -> Columns:
        alive = self._alive(np.ones(len(c), np.bool_), applying, lambda a: c.row(int(a.argmax())))
        return c if alive.all() else c.take(alive)

    def _alive(
        self, alive: Flags, applying: Iterable[Rule], first_row: Callable[[Flags], Row]
    ) -> Flags:
        strictest = rules.strictest_tier(self._job)
        for rule in applying:
            if np.count_nonzero(rule.holds) == rule.holds.size:  # quicker than `all`
                continue
            if rule.tier > strictest and self._is_waived(rule):
                continue
            if not (left := alive & rule.holds).any():
                raise NoValidLayoutError(f"no layout is valid: {rule.message(first_row(alive))}")
            alive = left
        return alive

    def _is_waived(self, rule: Rule) -> bool:
        if rule.tier == Tier.EXPERIMENTAL and self._job.recipe.experimental:
            return True
        return rule.tier != Tier.LAUNCH and set(rule.shown.split()) <= self._axes.pins.keys()


def _indices(column: str, names: Iterable[str]) -> list[int]:
    return [NAMED_VALUES[column].index(name) for name in names]


def _shown(values: Sequence[int]) -> str:
    return ", ".join(map(str, values[:8])) + ", ..." * (len(values) > 8)
