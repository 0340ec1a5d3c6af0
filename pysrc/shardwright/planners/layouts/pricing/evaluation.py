"""Times given layouts, any number at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shardwright.job.job import Job
from shardwright.job.schedules import TRAITS
from shardwright.kernels.arrays import Counts, Flags, Floats, distinct_rows
from shardwright.kernels.pipeline import Outcomes, PipelineJob
from shardwright.planners.layouts.columns import AUTO, Columns
from shardwright.planners.layouts.listing.space import (
    expert_tp_choices,
    virtual_stage_choices,
    with_sequence_parallel,
)
from shardwright.planners.layouts.pricing.tables import build_tables, host_bytes
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders
from shardwright.planners.layouts.validity.order import Order
from shardwright.planners.layouts.validity.rule import Rule, Tier
from shardwright.planners.layouts.validity.rules import all_rules

Split: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluation:
    """Each input row has one or more variants: the ways to settle what it left open."""

    variants: Columns
    splits: list[Split | None]
    split_of: Counts
    """For each variant, its entry in `splits`."""
    rules: list[Rule]
    variant: Counts
    """For each row, its best variant or, if none is valid, its first."""
    broken_rule: Counts
    """For each row, the first rule that it breaks, or -1."""
    outcomes: Outcomes | None
    outcome: Counts
    """For each valid row, its entry in `outcomes`."""

    @property
    def valid(self) -> Flags:
        return self.broken_rule < 0

    def host_bytes(self, job: Job) -> Floats:
        """For each row, what one machine holds. NaN if it is not valid."""
        held = np.where(self.valid, 0.0, np.nan)
        if job.recipe.uses_host and self.valid.any():
            held[self.valid] = host_bytes(job, self.variants.take(self.variant[self.valid]))
        return held

    def problem(self, row: int) -> str:
        return self.rules[int(self.broken_rule[row])].message(self.variants.row(self.variant[row]))


def evaluate(
    job: Job,
    layouts: Columns,
    strictest: Tier,
    splits: Sequence[Split | None] | None = None,
    threads: int = 1,
    order: Order | None = None,
    gpu_orders: GpuOrders | None = None,
) -> Evaluation:
    """`splits` has an entry for each row; None lets the core choose. `order` is a custom one."""
    gpu_orders = gpu_orders or GpuOrders(job)
    variants = variants_of(job, layouts, threads, gpu_orders)
    origin = variants.tag
    known: dict[Split | None, int] = {None: 0}
    split_of = np.zeros(len(variants), np.int64)
    if splits is not None:
        split_of = np.array([known.setdefault(split, len(known)) for split in splits])[origin]

    rules = rules_for(job, variants, list(known), split_of, order)
    broken = np.full(len(variants), -1)
    for index, rule in enumerate(rules):
        if rule.tier <= strictest:
            broken[(broken < 0) & ~rule.holds] = index

    outcomes, outcome = None, np.zeros(len(variants), np.int64)
    keys: list[Any] = [np.zeros(len(variants))]
    if len(valid := np.flatnonzero(broken < 0)):
        tables, places = tables_for(
            job, variants.take(valid), list(known), split_of[valid], gpu_orders
        )
        tables = tables if order is None else tables.held_to(order.passes)
        headroom = min(own.room.headroom_bytes for own in job.by_gpu)
        outcomes = tables.evaluate(threads, headroom)
        outcome[valid[places]] = np.arange(len(valid))
        keys = [key[outcome] for key in preference(outcomes, headroom)]

    best = np.arange(len(variants))
    if len(variants) > len(layouts):
        ranked = np.lexsort((*(key * (broken < 0) for key in keys), broken >= 0, origin))
        best = ranked[np.searchsorted(origin, np.arange(len(layouts)))]
    return Evaluation(
        variants=variants,
        splits=list(known),
        split_of=split_of,
        rules=rules,
        variant=best,
        broken_rule=broken[best],
        outcomes=outcomes,
        outcome=outcome[best],
    )


def preference(outcomes: Outcomes, headroom: Any) -> list[Any]:
    """The keys that rank a row's variants, as for `np.lexsort`: the last comes first."""
    too_large = ~outcomes.fits * 1 + (outcomes.excess > headroom)
    return [outcomes.peak, outcomes.step_time, too_large]


def rules_for(
    job: Job,
    c: Columns,
    splits: Sequence[Split | None],
    split_of: Counts,
    order: Order | None = None,
) -> list[Rule]:
    general = all_rules(job, c, split_given=split_of > 0, order=order)
    return [*general, *_split_rules(job, c, splits, split_of)]


def launch_note(rule: Rule) -> str:
    """For a row that breaks it. Empty, unless the row is priced though it could not be launched."""
    is_noted = rule.tier in (Tier.FEATURE, Tier.LAUNCH)
    return f"Priced as it stands, though {rule.text}." if is_noted else ""


def tables_for(
    job: Job,
    layouts: Columns,
    splits: Sequence[Split | None],
    split_of: Counts,
    gpu_orders: GpuOrders | None = None,
) -> tuple[PipelineJob, Counts]:
    """The job for valid layouts, and their order in it: those that share a pipeline go together."""
    c = layouts
    first, group = distinct_rows(
        c.schedule, c.pp, c.virtual_stages, c.micro_batches, split_of, c.gpu_order
    )
    order = np.argsort(group, kind="stable")
    ends = np.cumsum(sizes := np.bincount(group))
    given = [splits[index] for index in split_of[first]] if split_of.any() else None
    return build_tables(
        job, c.take(order), c.take(first), (ends - sizes, ends), given, gpu_orders
    ), order


def variants_of(job: Job, layouts: Columns, threads: int, gpu_orders: GpuOrders) -> Columns:
    c = with_sequence_parallel(job, layouts.numbered())
    if len(open_rows := np.flatnonzero(c.virtual_stages == AUTO)):
        key = c.virtual_stages.copy()
        key[open_rows] = -_best_looped_depth(job, c.take(open_rows), threads, gpu_orders)
        c = c.with_each_of("virtual_stages", key, lambda k: sorted({1, 2, -k}) if k < 0 else [k])
    key = np.where(c.expert_tp == AUTO, -c.tp, c.expert_tp)
    c = c.with_each_of("expert_tp", key, lambda k: expert_tp_choices(job, -k) if k < 0 else [k])
    return gpu_orders.spread(c)


def _best_looped_depth(job: Job, layouts: Columns, threads: int, gpu_orders: GpuOrders) -> Counts:
    """For each row, the virtual stages of its best looped schedule. `auto` starts from there."""
    looped = [index for index, traits in enumerate(TRAITS) if traits.looped]
    c = layouts.numbered().with_each("schedule", looped)
    c = c.with_each_of("virtual_stages", c.pp, lambda pp: virtual_stage_choices(job, pp))
    found = evaluate(job, c, Tier.FRAMEWORK, threads=threads, gpu_orders=gpu_orders)
    if found.outcomes is None:
        return np.ones(len(layouts), np.int64)
    time, fits = found.outcomes.step_time[found.outcome], found.outcomes.fits[found.outcome]
    ranked = np.lexsort((time, ~fits, ~found.valid, c.tag))
    return c.virtual_stages[ranked[np.searchsorted(c.tag, np.arange(len(layouts)))]]


def _split_rules(
    job: Job, c: Columns, splits: Sequence[Split | None], split_of: Counts
) -> list[Rule]:
    layers, rules = job.chain.layers, []
    for index, split in enumerate(splits):
        if split is None:
            continue
        others = split_of != index
        rules += [
            Rule(
                others | (c.pp * c.virtual_stages == len(split)),
                f"layers_per_stage has {len(split)} entries, so pp × virtual_stages must too",
                "pp virtual_stages",
                "Give one entry for each stage, or leave layers_per_stage out",
            ),
            Rule(
                others | (sum(split) == layers),
                f"layers_per_stage must add up to the model's {layers} layers",
                "",
                f"It adds up to {sum(split)}; correct it, or leave it out",
            ),
            Rule(
                others | job.framework.rules.uneven_stages | (len(set(split)) == 1),
                f"{job.framework.title} needs the same number of layers in each stage",
                "",
                "Leave layers_per_stage out",
                Tier.FRAMEWORK,
            ),
        ]
    return rules
