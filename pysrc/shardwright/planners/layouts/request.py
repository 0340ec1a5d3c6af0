"""A job and a layout as a user gives them, the changes to both, and their price."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.job.job import Job
from shardwright.job.layout import MAX_BATCH, Accumulation, GivenLayout, JobSize, Layout
from shardwright.job.schedules import suits
from shardwright.models.graph import LayerGraph
from shardwright.models.loading import AnyModel
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.listing.given import layout_numbers, with_tower, wrong_dp
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.pricing.evaluation import Split, evaluate
from shardwright.planners.layouts.searching.recipes import FRAMEWORK_LISTS, SEARCHED
from shardwright.planners.layouts.searching.switch_sets import SWITCHES
from shardwright.planners.layouts.validity.gpu_orders import GpuOrders
from shardwright.planners.layouts.validity.order import Order, read_order
from shardwright.planners.layouts.validity.rule import Tier
from shardwright.planners.layouts.validity.rules import strictest_tier

if TYPE_CHECKING:
    from shardwright.plans.saved import SavedPlan

_CHOSEN_FOR = {
    "layers_per_stage": ("pp", "schedule", "virtual_stages", "gpu_order"),
    "expert_tp": ("tp", "ep"),
    "sequence_parallel": ("tp", "cp"),
    "zero_stage": ("framework", "offload"),
    "cp_mode": ("framework",),
}
"""What was chosen for the user to suit some inputs is chosen afresh when one of them changes."""
_SAVERS = {"recompute_modules", "offload_layers"}
"""A search takes these in place of recompute."""


class _Decisions(Checked):
    layout: GivenLayout  # type: ignore[valid-type]
    chosen: tuple[str, ...] = ()


class Request(NamedTuple):
    job: Job
    layout: Any
    """A `GivenLayout`."""
    chosen: tuple[str, ...]
    dp: int | None = None
    """As the caller gave it. A saved one only follows from the other degrees."""

    @classmethod
    def fresh(cls, model: AnyModel) -> Self:
        chosen = tuple(name for name in Layout.model_fields if name not in ("dp", "order"))
        return cls(Job(model, {}), GivenLayout(), chosen)

    @classmethod
    def of(cls, saved: "SavedPlan") -> Self:
        decisions = _Decisions.parse(saved.decisions, saved.source)
        return cls(saved.job(Job), decisions.layout, decisions.chosen)

    def changed(self, keywords: Mapping[str, Any]) -> "Request":
        inputs = {name: value for name, value in keywords.items() if value is not None}
        axes = {name: inputs.pop(name) for name in Layout.model_fields if name in inputs}
        accumulation = Accumulation(grad_accum=inputs.pop("grad_accum", None))
        schedule = axes.get("schedule")
        if isinstance(schedule, os.PathLike) or Path(str(schedule)).suffix:
            rows = read_order(axes["schedule"])
            order = Order.from_rows(rows)
            shape = {"pp": order.ranks, "virtual_stages": order.virtual_stages}
            axes = {**shape, **axes, "schedule": "custom", "order": rows}

        job = self.job.changed(**inputs)
        if accumulation.grad_accum:
            # A plan keeps its global batch, unless the micro-batch is given too.
            known = inputs if "micro_batch" in axes else job.given
            size, own = (
                JobSize(**{"global_batch": 1} | job.stated(JobSize)),
                self.layout.replace(**axes),
            )
            global_batch, axes["micro_batch"] = accumulation.batches(
                max(size.gpus // (own.tp * own.pp * own.cp), 1),
                size.global_batch if "global_batch" in known else None,
                own.micro_batch if "micro_batch" in axes else None,
            )
            job = job.changed(global_batch=global_batch)
        said = GivenLayout(**axes)
        changed = self._changed_names(job, said, axes, inputs) if self.job.given else set(inputs)
        stale = self._stale(changed, said)
        # Either one says anew what is recomputed, even if its own value stays.
        if "recompute" in axes or said.recompute_layers:
            stale |= {"recompute", "recompute_layers"}
        stale -= axes.keys()
        chosen = {*self.chosen, *stale} - {*axes, *inputs, "dp", "order"}
        if "framework" in changed and (
            unsaid := chosen.intersection((*FRAMEWORK_LISTS, *SWITCHES))
        ):
            job, chosen = job.changed(**dict.fromkeys(unsaid)), chosen - unsaid
        if axes.keys() & {"recompute", "recompute_layers"} and (unsaid := chosen & _SAVERS):
            job, chosen = job.changed(**dict.fromkeys(unsaid)), chosen - unsaid
        resized = "micro_batch" in chosen and changed & {"gpus", "global_batch"}
        if resized and isinstance(job.model, LayerGraph):  # one pass, as in shard and burst
            axes["micro_batch"] = max(job.size.global_batch // job.size.gpus, 1)
        return Request(
            job,
            self.layout.replace(**dict.fromkeys(stale), **axes),
            tuple(name for name in (*Layout.model_fields, *SEARCHED, *SWITCHES) if name in chosen),
            said.dp,
        )

    def _changed_names(
        self, job: Job, said: Any, axes: Iterable[str], inputs: Iterable[str]
    ) -> set[str]:
        changed = {name for name in axes if getattr(said, name) != getattr(self.layout, name)}
        changed |= {name for name in inputs if job.given.get(name) != self.job.given.get(name)}
        if job.framework != self.job.framework:  # a calibration may set it
            changed.add("framework")
        if job.mix != self.job.mix:
            changed.add("gpu_order")
        return changed

    def _stale(self, changed: set[str], said: Any) -> set[str]:
        """The axes that no longer hold."""
        earlier = self.layout
        # An order is made for one split, so giving it does not change that.
        causes = changed - {"schedule"} if said.order else changed
        stale = {name for name in self.chosen if causes.intersection(_CHOSEN_FOR.get(name, ()))}
        if changed & {"tp", "pp", "cp", "gpus"}:
            stale.add("dp")
        if changed & {"pp", "gpu_order"}:
            stale.add("gpu_order")
        if "schedule" in changed:
            stale.add("order")
            # `auto` finds its own depth, unless the user had set one.
            builds = said.schedule == "auto" and "virtual_stages" in self.chosen
            if builds or not suits(said.schedule, earlier.virtual_stages):
                stale.add("virtual_stages")
        if "virtual_stages" in changed and not suits(earlier.schedule, said.virtual_stages):
            stale.add("schedule")
        if "pp" in changed and said.pp == 1:
            stale |= {"schedule", "virtual_stages", "order"}
        if changed & {"pp", "virtual_stages"} or ("virtual_stages" in stale and not said.order):
            stale.add("layers_per_stage")
        return stale

    def price(self) -> LayoutPlan:
        """A switch that a search chose is turned off if the plan could not be launched with it."""
        plan = self.priced()
        own = [name for name in reversed(SWITCHES) if name in plan.chosen]
        # One switch may need another, so the fewest are dropped that mend the most.
        least = len(plan.broken_rules(plan.framework)) if own else 0
        for names in (each for size in range(len(own)) for each in combinations(own, size + 1)):
            if not least:
                break
            chosen = tuple(other for other in self.chosen if other not in names)
            job = self.job.changed(**dict.fromkeys(names))
            other = self._replace(job=job, chosen=chosen).priced()
            if (broken := len(other.broken_rules(other.framework))) < least:
                remarks = (
                    f"The search had chosen {name}, which this change rules out, so it is off."
                    for name in names
                )
                plan, least = replace(other, remarks=(*other.remarks, *remarks)), broken
        return plan

    def row(self) -> dict[str, Any]:
        """Of `Columns`."""
        size = self.job.size
        if size.global_batch > MAX_BATCH:
            raise InputError(f"global_batch is {size.global_batch}; the limit is {MAX_BATCH:,}.")
        return dict(size) | {"seq_len": size.seq_len or 1} | layout_numbers(self.job, self.layout)

    @property
    def split(self) -> Split | None:
        return with_tower(self.job, self.layout.layers_per_stage)

    def check_dp(self, dp: int) -> None:
        if self.dp is not None and self.dp != dp:
            raise InputError(wrong_dp(self.job.size.gpus, self.dp, dp))

    def priced(self, strictest: Tier | None = None) -> LayoutPlan:
        job, given, columns = self.job, self.layout, Columns.of(**self.row())
        order = None if given.order is None else Order.from_rows(given.order)
        gpu_orders = GpuOrders(job, given.gpu_order)
        strictest = strictest_tier(job) if strictest is None else strictest
        found = evaluate(job, columns, strictest, [self.split], 1, order, gpu_orders)
        if found.outcomes is None:
            raise InputError(found.problem(0))
        row, index = found.variants.row(found.variant[0]), found.outcome[0]
        self.check_dp(row["dp"])
        other_dp = f"dp is {row['dp']}, not {given.dp}: it follows from the other degrees."
        names = gpu_orders.names(row["pp"], row["gpu_order"])
        return LayoutPlan(
            job=job,
            layout=Layout.from_row(
                row | {"order": given.order}, found.outcomes.split(index), names
            ),
            step_time_s=float(found.outcomes.step_time[index]),
            peak_bytes=float(found.outcomes.peak[index]),
            chosen=self.chosen,
            remarks=() if given.dp in (None, row["dp"]) else (other_dp,),
        )
