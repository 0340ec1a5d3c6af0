"""A job for the burst planner."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, field_validator

from shardwright.costs import Costs
from shardwright.costs.account import Account
from shardwright.costs.collectives import flat_links
from shardwright.costs.layers import COMPUTE_DTYPE
from shardwright.costs.ops import KernelRates
from shardwright.files.checked import Checked, NotNegative
from shardwright.job.framework import GENERAL_FRAMEWORK, GRAPH_FRAMEWORK, Framework, load_framework
from shardwright.job.given import of_hardware
from shardwright.job.job import Job
from shardwright.job.layout import JobSize
from shardwright.kernels.branches import DEFAULT_WORK_CAP
from shardwright.models.graph import LayerGraph
from shardwright.planners.burst.unit_graph import UnitCosts, unit_graph

SplitKind: TypeAlias = Literal["sample", "spatial", "filter"]

DEFAULT_GPU = "a100"

_UNPRICED = ("tp_overlap", "routing_imbalance")


class Limits(JobSize):
    """`plan_burst` explains each field."""

    amplification: Annotated[float, Field(ge=1)] | None = 2.0
    exempt_us: NotNegative = 300.0
    splits: tuple[SplitKind, ...] = ("sample",)
    every_count: bool = False
    overlap: bool = True
    keep_nvlink: bool = False
    work_cap: Annotated[int, Field(ge=0, lt=2**60)] = DEFAULT_WORK_CAP

    @field_validator("amplification", mode="before")
    @classmethod
    def _infinity_is_no_limit(cls, limit: object) -> object:
        return None if limit == math.inf else limit

    @field_validator("splits", mode="before")
    @classmethod
    def _split_at_commas(cls, kinds: object) -> object:
        return kinds.lower().replace(",", " ").split() if isinstance(kinds, str) else kinds

    @field_validator("splits")
    @classmethod
    def _some_split(cls, kinds: tuple[SplitKind, ...]) -> tuple[SplitKind, ...]:
        if not kinds:  # `min_length` would also blame a list whose only item is misspelt
            raise ValueError("splits is empty; give any of 'sample', 'spatial' and 'filter'.")
        return kinds

    @property
    def limit(self) -> float:
        return self.amplification or math.inf

    @property
    def exempt_s(self) -> float:
        # A layer of exactly the threshold is exempt, however its two passes round.
        return self.exempt_us / 1e6 * (1 + 1e-12)


class _Overlap(Checked):
    overlap: bool


class BurstJob(Job):
    own_settings = (Limits,)

    @property
    def defaults(self) -> Mapping[str, Any]:
        """With overlap, those of `shard`, but for the GPU."""
        if self.overlaps:
            return {"gpu": DEFAULT_GPU, "framework": GRAPH_FRAMEWORK, "headroom": 0.0}
        return {"gpu": DEFAULT_GPU, "framework": _bare_kernels()}

    @cached_property
    def overlaps(self) -> bool:
        said = self.given.get("overlap", True)
        return said if isinstance(said, bool) else _Overlap(overlap=said).overlap

    @property
    def without_effect(self) -> tuple[str, ...]:
        of_host = () if self.overlaps else ("cuda_graphs",)
        return tuple(dict.fromkeys((*super().without_effect, *_UNPRICED, *of_host)))

    def check(self) -> None:
        self.require_one_kind()
        super().check()
        _ = self.limits, self.size
        self.require_training()
        self.require_no_offload()

    @cached_property
    def limits(self) -> Limits:
        return Limits(**self.stated(Limits))

    @cached_property
    def graph(self) -> LayerGraph:
        if isinstance(self.model, LayerGraph):
            return self.model
        return unit_graph(self.account, self.unit_costs)

    @cached_property
    def account(self) -> Account:
        return Account(self)

    @cached_property
    def unit_costs(self) -> UnitCosts:
        """Of a transformer."""
        return UnitCosts.of(self.account)

    @property
    def flat_network(self) -> tuple[float, float] | None:
        """Gigabits a second and microseconds between any two GPUs, if either was given."""
        figures = {"network_gbps", "node_network_gbps", "latency_us"}
        if self.limits.keep_nvlink or figures.isdisjoint(self.given):
            return None
        return self.hardware.network_gbps, self.hardware.network_latency_us

    @cached_property
    def costs(self) -> Costs:
        return self._flat_costs if self.flat_network else self._own_costs

    @of_hardware
    def _own_costs(self) -> Costs:
        return self.account.costs

    @of_hardware
    def _flat_costs(self) -> Costs:
        costs, gpu = self._own_costs, self.hardware
        links = flat_links(gpu.network_gbps * 1e9 / 8, gpu.network_latency_us / 1e6)
        return replace(costs, links=links._replace(hook=costs.links.hook))

    @property
    def rates(self) -> KernelRates:
        return self.costs.rates(COMPUTE_DTYPE[self.graph_precision])

    @property
    def notes(self) -> tuple[str, ...]:
        gpu, notes = self.hardware, []
        if "gpu" not in self.given:
            notes.append(f"No GPU was named, so the hardware model is that of {gpu.name}.")
        elif self.graph.measured_on:
            notes.append(
                f"Measured times come from {self.graph.measured_on}; "
                f"they are not rescaled for {gpu.name}."
            )
        if flat := self.flat_network:
            notes.append(
                f"A flat network joins all GPUs: {flat[0]:g} Gb/s and {flat[1]:g} µs. It replaces "
                "NVLink too, unlike in plan and shard; --keep-nvlink puts it between nodes only."
            )
        else:
            notes.append(
                f"Transfers use {gpu.name}'s own links: {gpu.nvlink_gb_per_s:g} GB/s within "
                f"{gpu.domain_size} GPUs and {gpu.network_gbps:g} Gb/s beyond."
            )
        if not self.overlaps:
            notes.append(
                "With no overlap, as in DeepPool, each layer waits for its own sync; the host and "
                "the optimizer are free, and memory is no limit. --overlap prices a real step."
            )
        # The text of a burst plan has no range.
        return (*(note for note in super().notes if note != self.errors.basis), *notes)


@cache
def _bare_kernels() -> Framework:
    """With no overlap, the GPU's kernels and links run as measured, by default."""
    general = load_framework(GENERAL_FRAMEWORK)
    speeds = {name: 1.0 for name, _ in general.constants if name.endswith("_speed")}
    return general.replace(
        name="none",
        title="no framework",
        behaviour=general.behaviour.replace(attention_kernel="native", compiled=True),
        constants=general.constants.replace(**speeds),
    )
