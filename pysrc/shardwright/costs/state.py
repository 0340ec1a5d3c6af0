"""What parameters cost under ZeRO or FSDP: memory, data-parallel traffic and the optimizer."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwright.costs.collectives import collective_time
from shardwright.costs.muon import newton_schulz_flops
from shardwright.costs.narrow_weights import WeightWidths, weight_widths
from shardwright.costs.ops import Numbers
from shardwright.costs.rates import Costs
from shardwright.costs.widths import (
    Widths,
    casts_shards,
    gradient_bytes,
    has_placeholders,
    value_bytes,
    widths_of,
)
from shardwright.hardware import Collective
from shardwright.job.job import Job
from shardwright.models.model import Model
from shardwright.models.parts import ParameterGroup
from shardwright.models.parts.ops import FP32_BYTES
from shardwright.models.storage import allocated


class Sharing(NamedTuple):
    """The ranks that hold the same parameters, and how they share them."""

    zero_stage: Numbers
    ranks: Numbers
    shards: Numbers
    domains: Numbers
    shard_domains: Numbers
    replica_domains: Numbers
    """NVLink domains that all the ranks span, one copy's shards, and one shard's copies."""
    accumulates: Numbers = False
    """There are several micro-batches."""
    pipelined: Numbers = False


class Footprint(NamedTuple):
    """Bytes on one GPU. `kernels.pipeline.STATE_FIELDS` explains the first eleven."""

    weights: Numbers
    gradients: Numbers
    optimizer_state: Numbers
    buffers: Numbers
    gather_buffer: Numbers
    copy: Numbers
    whole_gradient: Numbers
    reduce_buffer: Numbers
    reduced: Numbers
    merged: Numbers
    update: Numbers

    gathered: Numbers
    summed: Numbers
    """The sizes of its collectives."""
    unpacking: Numbers
    packing: Numbers
    updating: Numbers
    """What those kernels read and write."""
    update_flops: Numbers


class _Counts(NamedTuple):
    """Values in the gathered weights, in what one rank stores, and in the gradient as written."""

    whole: Numbers
    stored: Numbers
    written: Numbers
    copied: Numbers
    """In the gathered weights, once each tensor has its own allocation."""
    is_rounded: bool = False
    """Only a graph lists its tensors."""

    def buffer(self, size_bytes: Numbers) -> Numbers:
        """One allocation for all of them, rounded where they are."""
        return allocated(size_bytes) if self.is_rounded else size_bytes


_Sizes: TypeAlias = dict[str, Numbers]
"""Some of a `Footprint`."""

_SUB_GROUP_VALUES = 1e9
"""DeepSpeed's sub_group_size."""
_CROWDED_DOMAINS = 8
"""Assumed. A rank talks to a few neighbours in a group of any size, so collisions level off."""
_WORKSPACE_BYTES, _OLD_WORKSPACE_BYTES = 32 * 2**20, 4 * 2**20
"""Transformer Engine's from Hopper on, and before."""
_GROUPED_STREAMS, _OVERLAPPED_STREAMS = 4, 3
"""Grouped products, and those that hide tensor traffic, have one more for each stream."""
_BUCKET_VALUES_FOR_RANK = 1e6
"""Megatron's buckets grow with the group, to keep a ring's chunks large."""


class StatePricer:
    """Frameworks keep either flat buffers that compute reads and writes, or, as FSDP2 does, shards
    that are cast, gathered, packed and reduced around each unit. Some of the latter leave what is
    not sharded to plain PyTorch, alone or under DDP."""

    def __init__(self, job: Job, costs: Costs, sharing: Sharing) -> None:
        self._job, self._costs, self.sharing = job, costs, sharing
        behaviour, offloads = job.framework.behaviour, job.recipe.offloads
        self.value_bytes, self._gradient_bytes = value_bytes(job), gradient_bytes(job)
        self.casts = casts_shards(job)
        self._spread = np.asanyarray(sharing.shards > 1)
        self._has_placeholders = has_placeholders(job, sharing.zero_stage, 1 + sharing.pipelined)
        self._fetches = "weights" in offloads
        self.updates_on_host = "optimizer" in offloads or (self._fetches and self.casts)
        self._plain = ~self._spread & (
            behaviour.plain_replicas and self.casts and not self._fetches
        )
        is_wrapped = self._spread | self.casts | self._fetches | self.updates_on_host
        stage = sharing.zero_stage * (is_wrapped & ~self._plain)
        # FSDP in a pipeline gathers once and reduces once a step, as ZeRO-1 does.
        keeps_gathered = behaviour.pipeline_keeps_gathered & sharing.pipelined
        self._stage = np.where(keeps_gathered, np.minimum(stage, 1), stage)
        self._transient = packs_gradients(job, sharing.pipelined) & (self._stage != 1)
        self.stays_whole = ~self._transient & (self._stage < 3)
        """The weights that compute reads have a place of their own."""
        self.keeps_copy = self._stage < 3
        """From a unit's forward to its backward."""
        self.flushes_gradients = (self._stage >= 2) & self.updates_on_host
        """Each reduction's output goes to the host."""
        self._defers = (self._stage >= 2) & self._spread & sharing.accumulates & job.recipe.no_sync
        """Gradients add up whole, and only the last micro-batch reduces them."""

    def footprint(self, groups: Iterable[ParameterGroup], axes: Mapping[str, Any]) -> Footprint:
        own = list(groups)
        if not own:
            return Footprint(*[0.0] * len(Footprint._fields))
        each = [self._of_group(group, axes) for group in own]
        total = each[0] if len(each) == 1 else Footprint(*map(sum, zip(*each, strict=True)))
        if self._job.kernels.transformer_engine:
            return total._replace(buffers=total.buffers + self._workspace_bytes(own, axes["tp"]))
        return total

    def seconds(self, sizes: Footprint) -> dict[str, Numbers]:
        """By the names of `STATE_FIELDS`, for parameters that share each collective."""
        group, stage = self.sharing, self._stage
        gather_s = self.collective_s(
            Collective.ALL_GATHER, sizes.gathered, group.shards, group.shard_domains
        )
        times = {"forward_gather": gather_s * ~self.stays_whole}
        if self._job.recipe.forward_only:
            return times
        unpack_s = self._stream_s(sizes.unpacking)
        once = "first_gather" if self._job.recipe.param_gather_overlap else "late_gather"
        times |= {
            once: gather_s * self.stays_whole,
            "backward_gather": gather_s * (stage == 3),
            "forward_unpack": unpack_s,
            "backward_unpack": unpack_s * (stage == 3),
            "pack": self._stream_s(sizes.packing),
            "optimizer": self._stream_s(sizes.updating)
            + sizes.update_flops / self._costs.rates("bf16").gemm_flops_per_s,
        }
        return times | self.reduction_seconds(sizes.summed)

    def reduction_seconds(self, size: Numbers) -> dict[str, Numbers]:
        behaviour, group, stage = self._job.framework.behaviour, self.sharing, self._stage
        scatter_s = self.collective_s(
            Collective.REDUCE_SCATTER, size, group.shards, group.shard_domains
        )
        once_s = scatter_s * ((stage == 1) | self._defers) + self.collective_s(
            Collective.ALL_REDUCE,
            size / group.shards,
            group.ranks // group.shards,
            group.replica_domains,
        )
        overlapped = self._job.recipe.dp_overlap | (stage >= 2) | self._transient
        if not behaviour.scatters_zero1_gradients:
            whole_s = self.collective_s(Collective.ALL_REDUCE, size, group.ranks, group.domains)
            once_s = np.where(stage == 1, whole_s, once_s)
            overlapped = overlapped & (stage != 1)
        each_s = scatter_s * ((stage >= 2) & ~self._defers)
        if self._fetches and self.casts:
            # Until its all-reduce, FSDP2 would keep a partial sum on the GPU.
            is_due = group.accumulates & ~self._defers
            each_s, once_s = each_s + once_s * is_due, once_s * ~is_due
        return {
            "reduce": each_s,
            "last_reduce": once_s * overlapped,
            "late_reduce": once_s * ~overlapped,
        }

    def collective_s(
        self, kind: Collective, size: Numbers, ranks: Numbers, domains: Numbers
    ) -> Numbers:
        """Where buckets span units, each unit pays its part of one bucket's time."""
        message = size
        if least := self._job.framework.behaviour.message_values:
            values = np.maximum(least, _BUCKET_VALUES_FOR_RANK * ranks)
            message = np.maximum(size, values * self.value_bytes * (self._stage < 2))
        links = self._costs.links
        crowding = np.minimum(domains, _CROWDED_DOMAINS) ** self._job.constants.congestion
        links = links._replace(network_bytes_per_s=links.network_bytes_per_s / crowding)
        return size / np.maximum(message, 1) * collective_time(kind, message, ranks, domains, links)

    def tied_gradient_bytes(self, values: Numbers) -> Numbers:
        """Autograd holds the head's gradient of a tied table until the embedding adds its own."""
        width = np.where(self._plain, self._gradient_bytes, self.value_bytes)
        return values * width * ~self._has_placeholders * (not self._job.recipe.forward_only)

    def tied_sync_s(self, values: Numbers, ranks: Numbers, domains: Numbers) -> Numbers:
        """The first and last stages add up their gradients of a tied table."""
        size = values * self._gradient_bytes * (not self._job.recipe.forward_only)
        return self.collective_s(Collective.ALL_REDUCE, size, ranks, domains)

    def _workspace_bytes(self, groups: Sequence[ParameterGroup], tp: Numbers) -> Numbers:
        """cuBLAS's, which count as a block's buffers and so once on each rank."""
        recipe, is_routed = self._job.recipe, {group.routed for group in groups if group.quantised}
        each = _WORKSPACE_BYTES if "fp8" in self._job.hardware.precisions else _OLD_WORKSPACE_BYTES
        streams = 1 + _OVERLAPPED_STREAMS * recipe.tp_overlap * (tp > 1)
        threads = 1 if recipe.forward_only else 2  # PyTorch has its own for each pass's
        dense = each * streams + _WORKSPACE_BYTES * threads
        grouped = each * _GROUPED_STREAMS * recipe.grouped_gemm
        return sum(grouped if routed else dense for routed in is_routed)

    def _stream_s(self, moved_bytes: Numbers) -> Numbers:
        return (moved_bytes > 0) * self._costs.memory_bound(moved_bytes)

    def _of_group(self, group: ParameterGroup, axes: Mapping[str, Any]) -> Footprint:
        widths = widths_of(self._job, group)
        counts = self._values(group, axes, widths)
        weights = weight_widths(self._job, group, widths, self.sharing.zero_stage)
        sizes = self._weights(group, widths, weights, counts)
        if widths.gradient:
            sizes |= self._gradients(widths, counts)
            sizes |= self._update(widths, counts, sizes)
            # Under ZeRO-3, the cast is part of each pass's unpacking.
            sizes["updating"] = (
                sizes["updating"] + counts.whole * weights.casting * self.stays_whole
            )
            if not self.updates_on_host:
                flops = newton_schulz_flops(self._job, group, axes)
                sizes["update_flops"] = flops / self.sharing.shards
            # Transformer Engine keeps one tensor for each weight shape, to hand to autograd.
            if self._has_placeholders.any():
                width = self.value_bytes * self._has_placeholders
                sizes["buffers"] = group.multiplied.at(axes) * width
        if self._job.framework.behaviour.bucket_values and not self._job.recipe.forward_only:
            self._add_bucket(sizes, counts)
        return Footprint(*(sizes.get(name, 0.0) for name in Footprint._fields))

    def _weights(
        self, group: ParameterGroup, wide: Widths, widths: WeightWidths, counts: _Counts
    ) -> _Sizes:
        whole, stored = counts.whole, counts.stored
        stays, spread = self.stays_whole, self._spread
        shard = stored * widths.shard * (not self._fetches)
        resident = wide.sent if self._job.recipe.forward_only else widths.read
        copied, sent = ~stays, whole * widths.sent
        if self._job.framework.behaviour.plain_replicas:
            # Autocast copies only what a product reads, and a tied table is read by the head.
            multiplied = group.multiplied.terms or group.shapes or self._job.chain.tied_embeddings
            # It caches only those that train. The ops of a frozen one count its cast.
            cached = multiplied and wide.gradient and wide.shard != wide.read
            copied = copied & (~self._plain | bool(cached))
        unpacked = self._transient & copied & (spread | (not self._fetches))
        return {
            "weights": np.where(stays, whole * resident + self.casts * shard, shard),
            "gather_buffer": counts.buffer(sent) * (spread & ~stays),
            "copy": counts.copied * widths.read * copied,
            "gathered": sent if wide.gradient or not group.storage else sent * ~stays,
            # Unsharded weights are cast from the master ones.
            "unpacking": unpacked * (sent + np.where(spread, sent, whole * widths.shard))
            + whole * widths.casting * ~stays,
        }

    def _gradients(self, widths: Widths, counts: _Counts) -> _Sizes:
        behaviour, recipe, sharing = self._job.framework.behaviour, self._job.recipe, self.sharing
        whole, stored, written = counts.whole, counts.stored, counts.written
        transient, plain, scattered = self._transient, self._plain, self._stage >= 2
        packed, summed = transient | scattered, whole * widths.gradient
        stay = ~self.flushes_gradients & (not recipe.optimizer_in_backward)
        gradient = np.where(scattered, summed / sharing.shards, summed)
        kept = np.where(transient, widths.gradient * stored, gradient)
        lazy = behaviour.lazy_gradients and not recipe.keep_gradients
        lazy = lazy & ~np.asanyarray(sharing.accumulates) & stay
        reduced = counts.buffer(gradient) * (transient | lazy)
        whole_gradient = written * self.value_bytes * packed
        sizes = {
            "gradients": kept * (~lazy & stay)
            + whole * behaviour.extra_gradient_bytes * ~scattered,
            "whole_gradient": whole_gradient,
            "reduce_buffer": counts.buffer(summed) * (packed & ~plain),
            "reduced": reduced,
            # An all-reduce's output is held until backward ends.
            "merged": reduced * (~lazy & (scattered | sharing.accumulates | ~stay | plain)),
            "update": reduced * lazy,
            "summed": whole * self._sent_bytes(widths.gradient),
            # Unsharded gradients are copied twice.
            "packing": transient * (whole_gradient + summed * np.where(self._spread, 1, 3)),
            "updating": gradient,
        }
        if self.casts:
            sizes |= self._after_reduction(widths, counts, sizes, lazy, stay)
        if behaviour.plain_replicas:
            # Autograd adds each gradient to the last, in place. DDP's buckets hold a second copy.
            sizes["gradients"] = sizes["gradients"] + summed * (plain & (sharing.ranks > 1))
            for name in ("reduced", "merged"):
                sizes[name] = sizes[name] * (lazy | ~plain)
            cast = (whole_gradient + summed) * (widths.gradient != self.value_bytes)
            added = cast + 3 * summed * sharing.accumulates
            sizes["packing"] = np.where(plain, added, sizes["packing"])
        if recipe.no_sync:
            # They add up in the type that is reduced, which accelerate sets to 16 bits.
            is_narrow = behaviour.runs_peft and recipe.method == "full"
            held = whole * self.value_bytes if is_narrow else summed
            if counts.is_rounded:
                held = held * np.maximum(written / whole, 1)
            # Each shard is made only as its whole gradient is freed.
            shards = sizes["gradients"] * (not recipe.keep_gradients)
            sizes["gradients"] = sizes["gradients"] + np.maximum(held - shards, 0) * self._defers
        return sizes

    def _after_reduction(
        self, widths: Widths, counts: _Counts, sizes: _Sizes, lazy: Numbers, stay: Numbers
    ) -> _Sizes:
        """FSDP2 casts a reduction's output to the shards' type, and adds it to a kept gradient. If
        that leaves an all-reduce's output over, it is held until backward ends."""
        recipe, sharing, output = self._job.recipe, self.sharing, sizes["reduced"]
        packs = self._transient & ~self._plain & stay
        all_reduces = packs & ((sharing.shards < sharing.ranks) | ~self._spread)
        # Until the all-reduce, micro-batches add up apart from a kept gradient.
        partial = output * (all_reduces & sharing.accumulates & recipe.keep_gradients)
        changed = {"gradients": sizes["gradients"] + partial}
        if widths.shard == widths.gradient or not self._job.framework.behaviour.casts_gradients:
            held = all_reduces & recipe.keep_gradients & ~np.asanyarray(sharing.accumulates)
            return changed | {"merged": sizes["merged"] * ~held}
        cast = counts.buffer(output * widths.shard / widths.gradient)
        wider = counts.stored * max(widths.shard - widths.gradient, 0)
        return {
            "gradients": changed["gradients"] + wider * (packs & ~lazy),
            "reduced": output + cast * packs,
            "merged": np.where(packs, cast * ~lazy + output * ~all_reduces, sizes["merged"]),
            "update": np.where(packs, cast * lazy, sizes["update"]),
        }

    def _update(self, widths: Widths, counts: _Counts, sizes: _Sizes) -> _Sizes:
        recipe, optimizer, stored = self._job.recipe, widths.optimizer, counts.stored
        if self.updates_on_host:
            return {"updating": 0.0}
        # Paged moments are outside the allocator, and give way to whatever needs the room.
        held = optimizer.moments * ("paged_optimizer" not in recipe.offloads) + widths.master
        temporaries = optimizer.temporaries * (not recipe.optimizer_in_backward)
        if widths.copies_gradient:
            temporaries = temporaries + self._step_copy_bytes(widths)
        return {
            "optimizer_state": stored * held,
            "update": sizes["update"] + stored * temporaries,
            "updating": sizes["updating"] + stored * widths.rewritten,
        }

    def _sent_bytes(self, gradient_bytes: float) -> Numbers:
        if (first := self._job.framework.behaviour.sends_16_bits_from) is None:
            return gradient_bytes
        return np.where(self.sharing.zero_stage >= first, self.value_bytes, gradient_bytes)

    def _step_copy_bytes(self, widths: Widths) -> Numbers:
        """Gradients are cast to fp32. DeepSpeed's ZeRO-3 flattens them first, a part at a time."""
        if self._job.framework.behaviour.transformer_engine:
            return widths.master
        parts = self._job.chain.parameters / self.sharing.shards / _SUB_GROUP_VALUES
        in_parts = (self.sharing.zero_stage == 3) & (self._job.recipe.method == "full")
        whole = np.where(self.sharing.zero_stage == 3, widths.gradient, 0) + widths.master
        return whole / np.where(in_parts, np.maximum(parts, 1), 1)

    def _add_bucket(self, sizes: _Sizes, counts: _Counts) -> None:
        """ZeRO-2's bucket of gradients, or what ZeRO-3 keeps gathered, spread over the groups."""
        values, stage = self._job.framework.behaviour.bucket_values, self.sharing.zero_stage
        share = values / self._job.chain.parameters
        size = counts.whole * self.value_bytes
        sizes["weights"] = sizes["weights"] + size * min(share, 1) * (self._stage == 3)
        sizes["gradients"] = sizes.get("gradients", 0) + size * share * (
            (stage == 1) | (stage == 2)
        )

    def _values(self, group: ParameterGroup, axes: Mapping[str, Any], widths: Widths) -> _Counts:
        """FSDP2 pads each tensor's rows to one count on every rank, and the allocator rounds."""
        shards, width = self.sharing.shards, self.value_bytes
        if not group.shapes:
            count = group.size.at(axes)
            whole = count
            if _pads_rows(self._job):
                whole = count + sum(-rows % shards * values for rows, values in group.matrices)
            return _Counts(whole, whole / shards, count, whole)
        own = [-(-rows // shards) * (values // rows) for rows, values in group.shapes]
        kept = min(widths.shard, FP32_BYTES)
        return _Counts(
            1.0 * shards * sum(own),
            sum(allocated(kept * values) for values in own) / kept,
            sum(allocated(width * values) for _, values in group.shapes) / width,
            sum(allocated(width * shards * values) for values in own) / width,
            is_rounded=True,
        )


def _pads_rows(job: Job) -> bool:
    """Whether FSDP2 shards the tensors of a transformers model."""
    return casts_shards(job) and job.framework.behaviour.plain_ops


def padding_notes(job: Job, shards: int) -> list[str]:
    if not (isinstance(job.chain, Model) and job.recipe.grouped_gemm and _pads_rows(job)):
        return []
    return [
        f"FSDP2 shards a block's {count} stacked experts whole, so over {shards} GPUs it pads "
        f"them to {count + -count % shards}. A shard_group that divides {count} has no padding."
        for count in sorted(job.chain.cuts("experts"))
        if count % shards
    ]


def packs_gradients(job: Job, pipelined: Numbers) -> Numbers:
    """Whether each unit's gradients are copied into a buffer, not added up product by product."""
    keeps_gathered = job.framework.behaviour.pipeline_keeps_gathered & pipelined
    return casts_shards(job) & ~np.asanyarray(keeps_gathered)
