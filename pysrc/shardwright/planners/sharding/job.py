"""A job for the sharding planner."""

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from shardwright.costs.offload import offload_refusals
from shardwright.costs.widths import casts_shards
from shardwright.errors import InputError
from shardwright.files.checked import Checked, Positive
from shardwright.files.display import GIB
from shardwright.job.job import Job
from shardwright.job.layout import MAX_BATCH, Batch, Degree
from shardwright.models.graph import LayerGraph
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.model import Model

DEFAULT_WORK = 8_000_000


class Wrapping(Checked):
    wrap: Annotated[
        tuple[str, ...], BeforeValidator(lambda w: (w,) if isinstance(w, str) else w)
    ] = ()


class Pins(Checked):
    """None leaves it to the search."""

    micro_batch: Batch | None = None
    shard_group: Degree | None = None


class Limits(Checked):
    """`plan_sharding` explains each field."""

    cap_gib: Annotated[Positive, Field(le=2**40)] | None = None
    fsdp_only: bool = True
    work_cap: Annotated[int, Field(ge=0, le=2**50)] = DEFAULT_WORK


class DataParallelJob(Job):
    """Each GPU takes an equal share of the batch."""

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {"gpu": "h100", "framework": "fsdp", "headroom": 0.0}

    def check(self) -> None:
        self.require_one_kind()
        super().check()
        size, wrap = self.size, self.values["wrap"]
        if size.global_batch % size.gpus:
            raise InputError(
                f"global_batch ({size.global_batch}) must be a multiple of gpus ({size.gpus}); "
                f"try {-(-size.global_batch // size.gpus) * size.gpus}."
            )
        if wrap and not isinstance(self.model, LayerGraph):
            raise InputError(f"{self.model.name}'s units are its blocks; leave out wrap.")
        self.require_training()
        self._check_offload()
        self.check_variant(self.pins.micro_batch or self.batch, self.pins.shard_group or size.gpus)
        if "+head" in self.recipe.targets and self.chain.tied_embeddings:
            raise InputError(
                f"lora_targets has +head, which unties {self.model.name}'s table, but shard and "
                "memory keep a tied head with its embedding. Leave it out, or use plan or simulate."
            )
        if self.recipe.optimizer_in_backward and not casts_shards(self):
            raise InputError(
                f"optimizer_in_backward cannot free the gradients in {self.framework.title}'s flat "
                "buffers. Leave it out, or use framework torchtune."
            )

    def check_variant(self, micro_batch: int, shard_group: int) -> None:
        batch, gpus = self.batch, self.size.gpus
        if batch % micro_batch:
            raise InputError(
                f"micro_batch ({micro_batch}) must divide each GPU's share of the batch ({batch}); "
                f"try {largest_divisor(batch, micro_batch)}."
            )
        if batch // micro_batch > MAX_BATCH:
            raise InputError(
                f"a step would have {batch // micro_batch:,} micro-batches; the limit is "
                f"{MAX_BATCH:,}. Raise micro_batch."
            )
        if micro_batch < batch and self.recipe.optimizer_in_backward:
            raise InputError(
                "optimizer_in_backward frees each gradient at once, so a step has one micro-batch. "
                f"Use micro_batch {batch}, or a smaller global batch."
            )
        if gpus % shard_group:
            raise InputError(
                f"shard_group ({shard_group}) must divide gpus ({gpus}); "
                f"try {largest_divisor(gpus, shard_group)}."
            )
        if shard_group < gpus and not self.framework.rules.hybrid_sharding:
            raise InputError(
                f"{self.framework.title} has no shard_group. Leave it out, or use framework fsdp."
            )

    def _check_offload(self) -> None:
        offloads = self.recipe.offloads
        if "activations" in offloads or self.recipe.offload_layers:
            name = "offload_layers" if self.recipe.offload_layers else "offload"
            rest = "+".join(sorted(offloads - {"activations"}, reverse=True))
            fix = f"Use offload {rest}" if rest and name == "offload" else "Leave it out"
            raise InputError(
                f"{name} is {getattr(self.recipe, name)!r}, but shard and memory keep activations "
                f"on the GPU. {fix}, or use plan or simulate, which can offload them."
            )
        for refusal in reversed(list(offload_refusals(self))):
            if refusal.alone_too or self.size.gpus > 1:
                raise InputError(f"{refusal.rule}. {refusal.fix}.")

    def attention_under(self, implementation: object) -> str:
        """The kernel of this `attn_implementation`, or the recipe's if that keeps more."""
        own, seq_len = self.recipe.attention, self.size.seq_len
        if isinstance(self.model, LayerGraph) or seq_len is None or own == "unfused":
            return own
        if implementation == "eager" and self.chain.cuts("heads"):
            return "unfused"
        return "efficient" if implementation == "sdpa" and self.sdpa_is_masked(seq_len) else own

    @cached_property
    def pins(self) -> Pins:
        return Pins(**self.stated(Pins))

    @property
    def batch(self) -> int:
        """Samples on each GPU."""
        return self.size.global_batch // self.size.gpus

    @cached_property
    def chain(self) -> Model | FoldedGraph:
        if isinstance(self.model, LayerGraph):
            return FoldedGraph(self.model, self.values["wrap"])
        return super().chain

    @property
    def without_effect(self) -> tuple[str, ...]:
        return (*super().without_effect, "tp_overlap", "routing_imbalance")


class ShardingJob(DataParallelJob):
    own_settings = (Wrapping, Pins, Limits)

    @cached_property
    def limits(self) -> Limits:
        return Limits(**self.stated(Limits))

    @property
    def cap_bytes(self) -> int:
        cap_gib = self.limits.cap_gib
        return int(self.room.allocation_limit_bytes if cap_gib is None else cap_gib * GIB)

    @property
    def notes(self) -> tuple[str, ...]:
        cap_gib, room_gib = self.limits.cap_gib, self.room.allocation_limit_bytes / GIB
        room = f"{room_gib:.1f} GiB that the GPU has room for, after allocator slack and overhead"
        if cap_gib is None:
            return (*super().notes, f"No cap was given: it is the {room}.")
        notes = list(super().notes)
        if cap_gib > room_gib:
            notes.append(f"The cap is above the {room}.")
        if not isinstance(self.model, LayerGraph):
            notes.append(
                "Memory is counted from the model's sizes, and its own code may keep a little "
                "more. To hold the cap closely, plan for the module: from_torch(module, inputs)."
            )
            stock = self.attention_under(self.model.checkpoint.usual_attention)
            if self.framework.behaviour.plain_ops and stock != self.recipe.attention:
                notes.append(
                    f"Attention is priced as {self.recipe.attention}, but transformers' default "
                    f"for this model is {stock}, which keeps more. If you run that, give "
                    f"attention {stock}."
                )
        return tuple(notes)


def largest_divisor(number: int, most: int) -> int:
    return next(size for size in range(min(number, most), 0, -1) if number % size == 0)
