"""What each layer adds to a step, such that every layer on every GPU is the DDP of `shard`."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.costs.layers import LayerTimes, Origin
from shardwright.costs.ops import Numbers
from shardwright.costs.state import Footprint
from shardwright.kernels.arrays import Counts, Flags, Floats, Indices, distinct_rows
from shardwright.kernels.overlap import Passes, StepTables
from shardwright.planners.burst.formulas import (
    allows,
    as_split,
    compute_time,
    one_gpu_time,
    replicas_of,
    share,
    summing_time,
)
from shardwright.planners.burst.job import BurstJob
from shardwright.planners.burst.memory import Memory
from shardwright.planners.burst.placement import Placement
from shardwright.planners.burst.splits import Split
from shardwright.planners.burst.tables import (
    ROUNDING,
    by_task,
    pricing_of,
    routes_among,
    send_times,
    task_widths,
)
from shardwright.planners.burst.units import ROOT, replicated, shares, units_of
from shardwright.planners.burst.wiring import wire_in_order

FORBIDDEN_S = 1e6
"""What the tables charge for parting the layers that share a weight."""


class Compute(NamedTuple):
    """Each is [layer, choice]."""

    times: LayerTimes
    """On the device; 0 where it is `too_large`."""
    too_large: Flags
    paced: Floats
    """The first four fields of `Passes`, on a first axis, for the layer's own kernels."""


class Reductions(NamedTuple):
    """For each way to group the replicas, on the last axis."""

    of_unit: Floats
    of_bucket: Floats
    latency: Floats
    update: Floats
    """Of each unit: the optimizer, and any traffic that waits for backward to end."""


class StepCosts:
    def __init__(self, job: BurstJob) -> None:
        self.job, self.units, self._columns = job, units_of(job), job.graph.columns
        self.memory, self.pricing = Memory(job, self.units), pricing_of(job)
        self.overhead_s = job.constants.step_overhead_ms * 1e-3
        self.wiring = wire_in_order(job.graph, self._longest_path_first())
        self.task_bucket = self.units.bucket[self.wiring.head].astype(np.int32)
        self.task_bucket[0] = 0

    def _longest_path_first(self) -> list[int]:
        """An order within each bucket that lets a long branch leave for other GPUs early."""
        graph, bucket = self.job.graph, self.units.bucket.tolist()
        paced = self.on_one_gpu.paced[..., 0]
        length = (paced[:2].max(axis=0) + paced[2:].max(axis=0)).tolist()
        for at in reversed(range(len(graph))):
            length[at] += max((length[reader] for reader in graph.consumers[at]), default=0)
        return sorted(range(len(graph)), key=lambda at: (bucket[at], -length[at]))

    def compute(self, rows: Counts, domains: Numbers = 1, *, by_kind: bool = True) -> Compute:
        """`rows` is [layer, choice, axis]. With `by_kind`, equal layers have equal rows."""
        some, which = self._distinct if by_kind else (slice(None), slice(None))
        layers, split = self._columns[some, None], as_split(rows[some])
        forward_s, backward_s, origin = compute_time(
            layers, self.job.graph.timings, split, self.pricing
        )
        domains = np.broadcast_to(domains, rows.shape[:2])[some]
        forward_s = forward_s + summing_time(layers, split, domains, self.pricing)
        times = LayerTimes(forward_s[which], backward_s[which], origin[which])
        return self._paced(times, share(self.pricing.batch, rows[..., 0]))

    @cached_property
    def on_one_gpu(self) -> Compute:
        times = one_gpu_time(self._columns, self.job.graph.timings, self.pricing)
        batch = np.full((len(self._columns), 1), self.pricing.batch)
        return self._paced(LayerTimes._make(column[:, None] for column in times), batch)

    @cached_property
    def one_gpu_s(self) -> Floats:
        return np.where(self.on_one_gpu.too_large, np.inf, self.held_s(self.on_one_gpu))[:, 0]

    def held_s(self, compute: Compute) -> Floats:
        """How long a layer holds each of its GPUs: its kernels, or its part of the host's time."""
        seconds: Floats = np.maximum(compute.times[:2], self._host_parts_s).sum(axis=0)
        return seconds

    @cached_property
    def _host_parts_s(self) -> Floats:
        """[pass, layer, 1]. The host runs ahead of a busy GPU, so a small op does not wait for its
        own launch. But no pass ends before its last launch, so the layers share that by work."""
        times = self.on_one_gpu.times
        work_s = np.array(times[:2])
        host_s = np.array(self._host_seconds(times.origin, np.ones(times.origin.shape, np.int64)))
        whole_work_s = np.maximum(work_s.sum(axis=1, keepdims=True), 1e-300)
        parts_s: Floats = work_s / whole_work_s * host_s.sum(axis=1, keepdims=True)
        return parts_s

    def amplification(self, compute: Compute, gpus: Numbers) -> Floats:
        """As in `Passes`."""
        one_gpu_s = self.one_gpu_s[:, None]
        limited_s = np.where(one_gpu_s > self.job.limits.exempt_s, one_gpu_s, np.inf)
        reached = gpus * self.held_s(compute) / limited_s / (1 + ROUNDING)
        return np.where(compute.too_large, np.inf, np.maximum(reached, 1))

    def passes(self, compute: Compute, split: Split, domains: Counts) -> Passes:
        """Each field is [layer, choice]."""
        units, owner = self.units, self.units.owner
        ranks, spread = (array.ravel() for array in replicas_of(split, domains))
        first, way = distinct_rows(ranks, spread)
        way, times = way.reshape(domains.shape), self.reductions(ranks[first], spread[first])
        parts = split.outputs * split.inputs
        trained, bucket = self._columns["trainable_parameters"], units.bucket_of[owner]
        of_unit, of_bucket = (shares(trained, own)[:, None] / parts for own in (owner, bucket))
        unpack_s, pack_s = (seconds[:, None] / parts for seconds in self._copy_seconds)

        bucket_s = times.of_bucket[bucket[:, None], way]
        is_last = (owner == ROOT)[:, None]
        latency_s = np.minimum(times.latency[way], bucket_s) * ((of_bucket > 0) & ~is_last)
        sync_s = of_bucket * (bucket_s - latency_s)

        # A reduction slows the kernels that run beside it.
        kernels_s = compute.times.backward_s * units.inside[:, None]
        unit_s = np.zeros((len(units.groups), kernels_s.shape[1]))
        np.add.at(unit_s, owner, kernels_s)
        beside_s = times.of_unit[owner[:, None], way] / parts
        slowed = np.minimum(beside_s, unit_s[owner]) / np.maximum(unit_s[owner], 1e-300)
        added_s = pack_s + self.job.constants.overlap_cost * kernels_s * slowed
        forward_s, backward_s = compute.paced[:2] + unpack_s, compute.paced[2:] + added_s
        return Passes(
            forward_by_device=forward_s[0],
            forward_by_host=forward_s[1],
            backward_by_device=backward_s[0],
            backward_by_host=backward_s[1],
            sync=sync_s * ~is_last,
            sync_latency=latency_s,
            last_sync=sync_s * is_last,
            update=of_unit * times.update[owner[:, None], way],
            held=self.memory.surely_held(split),
            amplification=self.amplification(compute, split.gpus),
        )

    def reductions(self, ranks: Counts, domains: Counts) -> Reductions:
        state, count = replicated(self.job, ranks, domains), len(self.units.groups)
        summed = np.zeros((3, count + self.units.bucket_of[-1] + 1, len(ranks)))
        latency_s = np.zeros(len(ranks))
        for sizes in self._collectives:
            times = state.seconds(sizes)
            summed[0] += times["reduce"] + times["last_reduce"]
            summed[1] += times["optimizer"] + times["late_reduce"] + times.get("late_gather", 0)
            latency_s += state.reduction_seconds(1.0)["last_reduce"]
        return Reductions(summed[0, :count], summed[0, count:], latency_s, summed[1, :count])

    def task_passes(self, splits: Counts) -> Floats:
        """[task, choice, field of `Passes`], on as few domains as each choice can span."""
        wiring, rows = self.wiring, splits[self.wiring.linear]
        allowed = allows(wiring.head_columns[:, None], as_split(rows), self.pricing.batch)
        split = as_split(rows := np.maximum(rows, 1))
        domains = share(split.gpus, self.pricing.links.domain_size)
        *amounts, amplification = self.passes(self.compute(rows, domains), split, domains)
        table = np.zeros((len(wiring.head), splits.shape[1], len(Passes._fields)))
        table[..., :-1] = by_task(wiring, np.stack(amounts, axis=-1))
        table[..., -1] = by_task(wiring, np.where(allowed, amplification, np.inf), np.maximum)
        table[[0, -1], 1:, -1] = np.inf
        return table

    def tables(self, splits: Counts) -> StepTables:
        job, wiring, gpus = self.job, self.wiring, self.job.limits.gpus
        transfer = self.with_launch(
            send_times(job, wiring, splits, routes_among(gpus, self.pricing))
        )
        transfer[wiring.returns] *= 2
        edges = [wiring.src, wiring.dst, wiring.carries, wiring.returns.astype(np.int32)]
        if self.units.ties:
            *edges, transfer = self._with_ties(splits, edges, transfer)
        src, dst, tensor, returns = edges
        return StepTables(
            task_widths(wiring, np.maximum(splits, 1).prod(axis=-1)[wiring.linear]),
            self.task_passes(splits),
            self.task_bucket,
            src,
            dst,
            tensor,
            returns,
            transfer,
            gpus,
            self.pricing.links.domain_size,
        )

    def placement(self, splits: Counts, placed: Indices) -> Placement:
        """From one of `Proposals.placed`, for the tables of those splits."""
        choice, first_rank, order = placed
        task = self.wiring.task
        return Placement(
            order=order.argsort()[task].argsort(kind="stable"),
            splits=splits[self.wiring.linear, choice[task]],
            first_rank=first_rank[task],
        )

    def _with_ties(self, splits: Counts, edges: list[Numbers], transfer: Floats) -> list[Numbers]:
        """Adds edges that keep the layers which share a weight on the same ranks."""
        wiring = self.wiring
        pairs = np.unique([(tie.owner, tie.user) for tie in self.units.ties], axis=0)
        owner, user = pairs[wiring.task[pairs[:, 0]] < wiring.task[pairs[:, 1]]].T
        apart = np.full((len(owner), *transfer.shape[1:]), FORBIDDEN_S)
        alike = splits[wiring.linear[owner], :, None] == splits[wiring.linear[user], None]
        apart[:, 0] *= ~alike.all(axis=-1)
        nothing = np.zeros(len(owner), np.int32)
        added = [wiring.task[owner], wiring.task[user], nothing - 1, nothing, apart]
        columns = [np.concatenate(both) for both in zip([*edges, transfer], added, strict=True)]
        by_reader = columns[1].argsort(kind="stable")
        return [column[by_reader] for column in columns]

    def tied_sync_s(self, values: int, ranks: Sequence[int]) -> float:
        domains = len({rank // self.pricing.links.domain_size for rank in ranks})
        return float(replicated(self.job, 1, 1).tied_sync_s(values, len(ranks), domains))

    def with_launch(self, send_s: Numbers) -> Numbers:
        return send_s + (send_s > 0) * (self.job.constants.host_collective_us * 1e-6)

    def _paced(self, times: LayerTimes, batch: Counts) -> Compute:
        job, too_large = self.job, np.isinf(times.forward_s)
        forward_s, backward_s = (np.where(too_large, 0, seconds) for seconds in times[:2])
        host_s = self._host_seconds(times.origin, batch)
        serial, paced = job.constants.host_serial, []
        for device, host in zip((forward_s, backward_s), host_s, strict=True):
            paced += [device + serial * host, host + serial * device]
        return Compute(LayerTimes(forward_s, backward_s, times.origin), too_large, np.array(paced))

    def _host_seconds(self, origin: Numbers, batch: Counts) -> tuple[Numbers, Numbers]:
        job = self.job
        if job.graph is job.model:
            # A measured time already holds the wait for the host.
            launches = self._launches[:, None] * (origin == Origin.MODEL.value)
            return job.account.host_seconds(launches, 0)
        counts = (job.unit_costs.at(name, batch) for name in ("launches", "redone_launches"))
        return job.account.host_seconds(*counts)

    @cached_property
    def _launches(self) -> Floats:
        return self.job.account.layer_launches(self.job.graph)

    @cached_property
    def _distinct(self) -> tuple[Counts, Counts]:
        """One layer of each kind and size, and which of those each layer is."""
        whole_rows = self._columns.view(f"V{self._columns.itemsize}")
        return distinct_rows(np.unique(whole_rows, return_inverse=True)[1], self.wiring.linear)

    @cached_property
    def _collectives(self) -> list[Footprint]:
        """Each field is [each unit and then each bucket, 1]. Experts are reduced apart."""
        units, state = self.units, replicated(self.job, 2, 1)
        has_experts = any(group.routed for groups in units.groups for group in groups)
        found = []
        for routed in (False, True) if has_experts else (None,):
            sizes = units.footprints(state, routed=routed)
            both = [np.append(size, np.bincount(units.bucket_of, size)) for size in sizes]
            found.append(Footprint(*np.array(both)[..., None]))
        return found

    @cached_property
    def _copy_seconds(self) -> list[Floats]:
        """For each layer: to cast its weights, and to pack its gradients."""
        state, bucket = replicated(self.job, 2, 1), self.units.bucket_of[self.units.owner]
        times = [state.seconds(sizes) for sizes in self._collectives]
        return [
            np.sum([own[name] for own in times], axis=0)[len(self.units.groups) + bucket, 0]
            * shares(self._columns[values], bucket)
            for name, values in (("forward_unpack", "parameters"), ("pack", "trainable_parameters"))
        ]
