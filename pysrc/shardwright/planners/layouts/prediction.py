"""A layout with its predicted time and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwright.costs.account import Account
from shardwright.costs.op_prices import covers
from shardwright.costs.state import padding_notes
from shardwright.errors import InputError
from shardwright.files.display import GIB, Section, format_ranks, notes_sections
from shardwright.frameworks.pipeline import stage_gpus, stage_ranks
from shardwright.job import idle
from shardwright.job.framework import Framework
from shardwright.job.job import Job
from shardwright.job.layout import Layout
from shardwright.kernels.arrays import Counts
from shardwright.kernels.pipeline import CATEGORIES, PipelineJob
from shardwright.models.graph import LayerGraph
from shardwright.models.transformer import Transformer
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.listing.context_modes import swapping_ranks
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.pricing import breakdown
from shardwright.planners.layouts.pricing.evaluation import evaluate, tables_for
from shardwright.planners.layouts.pricing.tables import host_bytes
from shardwright.planners.layouts.searching.alternatives import alternatives_to
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders
from shardwright.planners.layouts.validity.launch_rules import launch_rules
from shardwright.planners.layouts.validity.order import Order, names_by_rank
from shardwright.planners.layouts.validity.rule import Tier
from shardwright.planners.layouts.validity.rules import all_rules
from shardwright.plans import text
from shardwright.plans.plan import Alternative, Alternatives, Launch, Placed, Plan

if TYPE_CHECKING:
    from shardwright.timeline import Timeline

SETTLED_AXES = ("virtual_stages", "layers_per_stage", "expert_tp", "sequence_parallel", "gpu_order")
"""Even in a search's winner, these only follow from the others."""

_OF_FULL_TRAINING = ("gradient_precision", "weight_precision", "optimizer")
"""An export writes these as they were priced, whatever its framework's defaults."""


def settings_text(settings: Mapping[str, Any]) -> str:
    return ", ".join(name + f" {value}" * (value is not True) for name, value in settings.items())


@dataclass(frozen=True, kw_only=True, repr=False)
class LayoutPlan(Plan):
    """What `simulate` returns, and each entry of `plan`'s ranking."""

    planner = "layout"

    layout: Layout
    peak_bytes: float
    ties_with_winner: bool | None = field(default=None, compare=False)
    """In a ranking: whether it is within the prediction error of the first."""
    chosen: tuple[str, ...] = field(default=SETTLED_AXES, compare=False)
    """The axes, and the settings of the recipe, that were chosen for the user."""
    remarks: tuple[str, ...] = field(default=(), compare=False)

    @property
    def workload(self) -> Job:
        """Another name for `job`."""
        return self.job

    @property
    def micro_batches(self) -> int:
        return self.global_batch // (self.layout.dp * self.layout.micro_batch)

    @property
    def recipe(self) -> dict[str, Any]:
        return super().recipe | self.layout.model_dump(exclude=self._unlisted)

    @property
    def defaults(self) -> dict[str, Any]:
        axes = self.layout.model_dump(mode="json", include=set(self.chosen))
        settled = {name: value for name, value in axes.items() if value is not None}
        return super().defaults | settled | self.chosen_recipe

    @property
    def chosen_recipe(self) -> dict[str, Any]:
        """The settings in which a search moved the recipe from its default."""
        return {name: value for name, value in self.job.recipe if name in self.chosen}

    @property
    def caption(self) -> str:
        return ", ".join(filter(None, [str(self.layout), settings_text(self.chosen_recipe)]))

    @property
    def notes(self) -> tuple[str, ...]:
        job, broken = self.job, self.broken_rules(self.framework)
        notes = [f"Priced as it stands, though {message}" for message in broken]
        notes += [f"Try it first: {doubt}." for doubt in self.experimental_uses]
        unused = (n for n in idle.in_layout(self.layout, job.recipe) if n not in job.without_effect)
        notes += idle.notes("on this layout", unused, job.given)
        if job.is_mixed:
            notes.append(
                "Each machine is taken to hold one kind of GPU, so a send between kinds crosses "
                "the network. No run on a mixed cluster has been measured."
            )
        if any(own.op_times and not covers(own.op_times, self.recipe) for own in job.by_gpu):
            notes.append("The measured op times do not cover this layout, so it is modelled.")
        if self.layout.schedule == "auto":
            notes.append(
                f"The schedule was built to keep {job.recipe.headroom:.0%} of memory free, or "
                "else to need the least; headroom changes that."
            )
        syncs = job.framework.behaviour.runs_peft and job.framework.behaviour.plain_replicas
        syncs = syncs and not job.recipe.no_sync
        if syncs and self.layout.zero_stage and min(self.layout.dp, self.micro_batches) > 1:
            notes.append(
                "Trainer needs sync_each_batch for this, or FSDP holds every gradient whole."
            )
        if self.layout.zero_stage:
            notes += padding_notes(job, self.layout.shard_group or self.layout.dp)
        if not self.keeps_losses_in_order:
            notes.append(
                "The last stage runs its forwards out of order, so PyTorch would mix up the losses."
            )
        if isinstance(job.model, LayerGraph):
            from shardwright.costs.graph_advice import speed_notes

            notes += speed_notes(job, self.layout.micro_batch)
            notes += Account(job).graph_units(self.layout.micro_batch).notes
        return tuple(dict.fromkeys((*self.remarks, *job.notes, *notes)))

    @property
    def experimental_uses(self) -> list[str]:
        rules = launch_rules(self.job, self._columns())
        return [r.text for r in rules if r.tier == Tier.EXPERIMENTAL and not r.holds[0]]

    @property
    def keeps_losses_in_order(self) -> bool:
        return self._custom_order is None or self._custom_order.keeps_losses_in_order

    def order(self, *, pairs: bool = False) -> tuple[tuple[str, ...], ...]:
        """Each pipeline rank's passes, in turn. `2F5` is stage 2's forward of micro-batch 5.

        B is a whole backward, I its input gradient alone, and W its weight gradient. With `pairs`,
        a forward and a backward that run as one are one entry: `(0F3;3B1)OVERLAP_F_B`.
        """
        return names_by_rank(self._tables.first_order(), pairs=pairs)

    def broken_rules(self, framework: Framework) -> list[str]:
        """Why that framework could not run this layout; empty if it could."""
        job, columns = self.job, self._columns()
        if framework is not job.framework:
            kept = ("attention", *_OF_FULL_TRAINING * (job.recipe.method == "full"))
            job = job.changed(framework=framework, **{n: getattr(job.recipe, n) for n in kept})
        rules = all_rules(job, columns, split_given=True, order=self._custom_order)
        broken = (rule for rule in rules if rule.tier < Tier.EXPERIMENTAL and not rule.holds[0])
        return [rule.message(columns.row(0)) for rule in broken]

    @property
    def swapping_ranks(self) -> int:
        """Under cp_mode hierarchical, the ranks in each all-to-all."""
        return int(swapping_ranks(self.job, self._columns())[0])

    def split_of(self, decoder: Transformer) -> Sequence[int]:
        """Of the model without its tower. One that was chosen around the tower is chosen anew."""
        if "layers_per_stage" not in self.chosen:
            ends = [max(own.stop - self.job.tower_layers, 0) for own in self.layout.stage_layers]
            return list(np.diff(ends, prepend=0).tolist())
        said = {k: v for k, v in self.job.given.items() if k not in ("frozen", "encoder_tokens")}
        return self.balanced_split(replace(self.job, model=decoder, given=said))

    def balanced_split(self, job: Job) -> tuple[int, ...]:
        """The one that would be chosen for this layout of that job."""
        gpu_orders = GpuOrders(job, self.layout.gpu_order)
        found = evaluate(
            job, self._columns(), Tier.ARITHMETIC, None, 1, self._custom_order, gpu_orders
        )
        if found.outcomes is None:
            raise InputError(found.problem(0))
        return found.outcomes.split(found.outcome[0])

    def decisions(self) -> dict[str, Any]:
        orders = {f"order of rank {rank}": row for rank, row in enumerate(self.layout.order or ())}
        return self.layout.model_dump(mode="json", exclude=self._unlisted) | orders

    def time_breakdown_s(self) -> dict[str, float]:
        return breakdown.split_time(self.job, self._columns(), self._tables, self._copies_by_gpu())

    def job_of_rank(self, rank: int) -> Job:
        return self.job.by_gpu[self._tables.rank_kinds[rank]] if self.job.is_mixed else self.job

    def memory_by_stage_gib(self) -> list[dict[str, float]]:
        table = self._tables.memory_by_category() / GIB
        return [dict(zip(CATEGORIES, row, strict=True)) for row in table.tolist()]

    def timeline(self) -> "Timeline":
        """The step, replayed by the engine. One rank stands for each pipeline stage."""
        from shardwright.planners.layouts.pricing.lowering import step_timeline

        return step_timeline(self._tables.lower(), self.layout.pp, self.layout.gpu_order)

    def alternatives(self, axes: Axes | None = None) -> Alternatives:
        """Among the layouts on `axes`, or all."""
        chosen = Alternative(self.peak_memory_gib, self.step_time_s)
        return alternatives_to(chosen, self.job, self.sized_axes(axes))

    def sized_axes(self, axes: Axes | None = None) -> Axes:
        """These limits, or none, at its own GPU count, length and batch."""
        size = {"gpus": self.gpus, "seq_len": self.seq_len or 1, "global_batch": self.global_batch}
        return axes.replace(**size) if axes else Axes(**size)

    def placement(self) -> list[Placed]:
        stages, ranks, placed = self.layout.stage_layers, stage_ranks(self), []
        for stage, (layers, gpus) in enumerate(zip(stages, stage_gpus(self), strict=True)):
            parts = ["embedding"] * (stage == 0)
            parts += [f"layer{'s' * (len(layers) > 1)} {format_ranks(layers)}"] * bool(layers)
            parts += ["head"] * (stage == len(stages) - 1)
            kind = self.layout.gpu_order[ranks[stage]] if self.layout.gpu_order else "GPU"
            lines = (f"stage {stage}", ", ".join(parts), f"{kind} {gpus}")
            placed.append(Placed(lines, gpus, [stage - 1] if stage else []))
        return placed

    def launch(self) -> Launch:
        """The first of `launches` that can be written, or else why none can."""
        launches = self.launches().values()
        refusals = Launch("\n".join(each.words for each in launches))
        return next((each for each in launches if each.code), refusals)

    def launches(self) -> dict[str, Launch]:
        """For each tool that launches its framework. One with no code says why."""
        from shardwright.frameworks.exports import EXPORTS, TARGETS_OF_PROFILE

        name, title = self.framework.name, self.framework.title
        if name not in TARGETS_OF_PROFILE:
            others = ", ".join(TARGETS_OF_PROFILE)
            return {name: Launch(f"There is no export to {title}. Plan for one of: {others}.")}
        launches = {}
        for target in TARGETS_OF_PROFILE[name]:
            try:
                export = EXPORTS[target](self)
            except InputError as refusal:
                launches[target] = Launch(str(refusal))
            else:
                script = export.script(f"{target}.yaml")
                launches[target] = Launch(f"For {title}:", script, export.notes)
        return launches

    def to_dict(self, *, detail: bool = True) -> dict[str, Any]:
        figures = self._summary() | {"layout": self._saved_decisions()["layout"]}
        if self.ties_with_winner is not None:
            figures["ties_with_winner"] = self.ties_with_winner
        if detail:
            figures["time_breakdown_s"] = self.time_breakdown_s()
            figures["memory_by_stage_gib"] = self.memory_by_stage_gib()
            figures["notes"] = list(self.notes)
        return figures

    def sections(self) -> Sequence[Section]:
        return [text.heading(self), *self.details(), *notes_sections(self.notes)]

    def details(self, prefix: str = "") -> list[Section]:
        lines = [text.speed_line(self), *[self.range_basis] * (self.range_basis not in self.notes)]
        if self.layout.pp > 1:
            runs = [(n, len(list(run))) for n, run in groupby(self.layout.layers_per_stage)]
            split = " ".join(
                f"{n}×{run}" if run > 2 else " ".join([f"{n}"] * run) for n, run in runs
            )
            lines.append(f"Layers per stage: {split}; {self.micro_batches:,} micro-batches")
        if self.layout.gpu_order:
            lines.append(f"GPU of each pipeline rank: {self.layout.gpu_order_label}")
        outline = Section(title=f"{prefix}{self.caption}", lines=lines + text.budget_lines(self))
        return [outline, text.time_table(self), text.memory_table(self)]

    def __repr__(self) -> str:
        return (
            f"<LayoutPlan {self.caption}: {self.step_time_s:.4g} s, {self.peak_memory_gib:.1f} GiB>"
        )

    def _saved_decisions(self) -> dict[str, Any]:
        layout = self.layout.model_dump(mode="json", exclude_defaults=True)
        return {"layout": layout, "chosen": list(self.chosen)}

    def _host_bytes(self) -> float:
        job = self.job
        return float(host_bytes(job, self._columns())[0]) if job.recipe.uses_host else 0.0

    @property
    def _unlisted(self) -> set[str]:
        return {"order"} if self.job.is_mixed else {"order", "gpu_order"}

    def _copies_by_gpu(self) -> Counts:
        chain, layout = self.job.chain, self.layout
        kinds = [0] * len(layout.layers_per_stage)
        if self.job.is_mixed:
            kinds = self._tables.rank_kinds[stage_ranks(self)].tolist()
        copies = np.zeros((len(self.job.by_gpu), len(chain.copies), 2), np.int64)
        for kind, layers in zip(kinds, layout.stage_layers, strict=True):
            for place, layer in enumerate(layers):
                is_plain = place >= (layout.recompute_layers or len(layers))
                copies[kind, chain.layer_unit[layer], int(is_plain)] += 1
        copies[kinds[0], 0, 0] = copies[kinds[-1], 1, 0] = 1
        return copies

    def _columns(self) -> Columns:
        size = {"global_batch": self.global_batch, "seq_len": self.seq_len or 1}
        return Columns.of_layout(self.layout, **size)

    @cached_property
    def _custom_order(self) -> Order | None:
        return None if self.layout.order is None else Order.from_rows(self.layout.order)

    @cached_property
    def _tables(self) -> PipelineJob:
        splits = [None, self.layout.layers_per_stage]
        gpu_orders = GpuOrders(self.job, self.layout.gpu_order)
        tables = tables_for(self.job, self._columns(), splits, np.ones(1, np.int64), gpu_orders)[0]
        if self._custom_order:
            return tables.held_to(self._custom_order.passes)
        # Built once, so that the breakdown's cheaper variants keep this order.
        return tables.held_to(tables.first_order()) if self.layout.schedule == "auto" else tables
