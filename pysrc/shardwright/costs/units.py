"""What a model's units cost one GPU, for many layouts at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from operator import mul
from typing import Any

import numpy as np

from shardwright.costs.eager_peaks import block_peaks
from shardwright.costs.op_prices import TRAFFIC, Pricing, unit_totals
from shardwright.costs.ops import Numbers
from shardwright.job.framework import RECOMPUTE, Recompute
from shardwright.models.model import Model, Unit
from shardwright.models.parts import Kernels, Norm, Part
from shardwright.models.parts.norm import FORMS
from shardwright.models.parts.ops import FP32_BYTES, INDEX_BYTES
from shardwright.models.parts.sizes import tower_share
from shardwright.models.parts.table import placed
from shardwright.models.parts.tuning import Tuning
from shardwright.models.storage import ALLOCATION_BYTES
from shardwright.models.tuned import parameter_tensors

TOKEN_BYTES = 2 * INDEX_BYTES
"""An id and a label."""


@dataclass(frozen=True, kw_only=True)
class UnitLayout:
    """How one micro-batch is spread. Each field is a number, or has an entry for each layout."""

    seq_len: Numbers
    micro_batch: Numbers
    recompute: Numbers = 0
    """An index into RECOMPUTE."""
    tp: Numbers = 1
    cp: Numbers = 1
    ep: Numbers = 1
    expert_tp: Numbers = 1
    sequence_parallel: Numbers = 0
    all_to_all_cp: Numbers = 0
    all_gather_cp: Numbers = 0
    hierarchical_cp: Numbers = 0
    pp: Numbers = 1
    micro_batches: Numbers = 1
    """These two are read only with `ep_overlap`."""
    pipelined: Numbers = False
    pipelined_over_nodes: Numbers = False
    sharded: Numbers = 0
    """1 where FSDP wraps the model, and so casts its weights and inputs to 16 bits."""
    adds_apart: Numbers = False
    """The layout runs with `unfused_accumulation`, whatever the recipe says."""

    # How many NVLink domains each group spans.
    tp_domains: Numbers = 1
    cp_domains: Numbers = 1
    ep_domains: Numbers = 1
    expert_tp_domains: Numbers = 1


@dataclass(frozen=True, kw_only=True)
class UnitCost:
    """One micro-batch through one unit. Times include exposed traffic.

    `kernels.pipeline.COMPUTE_FIELDS` explains the fields that it shares.
    """

    forward: Numbers
    input_gradient: Numbers = 0.0
    weight_gradient: Numbers = 0.0
    parts_s: Mapping[str, Numbers]
    """How much of those three is "recompute", and each kind of TRAFFIC."""

    launches: Numbers
    """Kernels and collectives that the host starts in the forward pass."""
    tensor_collectives: Numbers = 0.0
    redone_launches: Numbers = 0.0
    redone_expert_s: Numbers = 0.0
    """The expert traffic within "recompute"."""
    shared_expert_s: Numbers = 0.0
    """The shared expert's forward pass."""

    output_bytes: Numbers = 0.0
    """Before any tensor-parallel rank takes its share."""
    inputs: Numbers = 0.0
    activations: Numbers = 0.0
    logits: Numbers = 0.0
    deferred: Numbers = 0.0
    forward_working: Numbers = 0.0
    outer_forward_working: Numbers = 0.0
    outer_working: Numbers = 0.0
    working: Numbers = 0.0
    carried: Numbers = 0.0


def price_units(
    model: Model, axes: Mapping[str, Any], pricing: Pricing, *, forward_only: bool
) -> list[UnitCost]:
    """One for each of `model.units`. `axes` has `UnitLayout`'s fields, and all other factors."""
    axes = {**axes, "encoder_tokens": model.encoder_len(axes["seq_len"])}
    alike: dict[tuple[bool, int | None, Tuning], dict[int, Unit]] = {}
    for index, unit in enumerate(model.units):
        key = (unit.tokens == "encoder", unit.tower_tp, unit.tuning)
        alike.setdefault(key, {})[index] = unit
    costs, common = {}, []
    for (encodes, tower_tp, tuning), units in alike.items():
        tuned = pricing._replace(kernels=pricing.kernels._replace(tuning=tuning))
        if not tuning.trains:  # measured times are those of blocks that train
            tuned = tuned._replace(op_times=None)
        own_axes, own_pricing = _in_tower(axes, tuned, tower_tp) if tower_tp else (axes, tuned)
        if encodes:
            # Measured times are the decoder's. An empty tower is priced on a token, then zeroed.
            own_axes = {**own_axes, "seq_len": np.maximum(axes["encoder_tokens"], 1)}
            own_pricing = own_pricing._replace(op_times=None)
        idle = encodes and model.encoder_tokens == 0
        parts = [list(placed(unit.parts, unit.length(None, None))) for unit in units.values()]
        is_eager = tuned.kernels.plain_norms and tuning.trains and not (idle or forward_only)
        alone = list(dict.fromkeys(each for own in parts for each in own)) * is_eager
        all_totals = list(unit_totals([*parts, *([each] for each in alone)], own_axes, own_pricing))
        of_part = dict(zip(alone, all_totals[len(parts) :], strict=True))
        for (index, unit), own, totals in zip(units.items(), parts, all_totals, strict=False):
            totals = {name: 0 * value for name, value in totals.items()} if idle else totals
            in_turn = [(each.part, of_part[each]) for each in own if is_eager and index >= 2]
            added = _UnitTotals(unit, index, totals, axes, tuned.kernels, in_turn)
            costs[index] = added.inference() if forward_only else added.as_tuned()
            common.append(totals["common"])
    if pricing.kernels.plain_ops:  # no recomputation frees these
        held = sum(common) + _scalar_bytes(model, pricing.kernels)
        costs[0] = replace(costs[0], inputs=costs[0].inputs + held)
    return [costs[index] for index in sorted(costs)]


def _scalar_bytes(model: Model, kernels: Kernels) -> int:
    """The loss, its gradient, two buffers of rotary frequencies, and each weight's step count."""
    each = (parameter_tensors(unit, kernels) for unit in model.units)
    return (4 + sum(map(mul, model.copies, each))) * ALLOCATION_BYTES


def _in_tower(
    axes: Mapping[str, Any], pricing: Pricing, tower_tp: int
) -> tuple[Mapping[str, Any], Pricing]:
    tp = tower_share(axes["tp"], tower_tp)
    own = {"tp": tp, "tp_domains": np.minimum(axes["tp_domains"], tp), "sequence_parallel": 0}
    own |= {"cp": 1, "cp_domains": 1, "sequence_shards": 1}
    kernels = pricing.kernels._replace(scaling=None, fp8_attention=False)
    return {**axes, **own}, pricing._replace(kernels=kernels, linear_dtype=pricing.dtype)


class _UnitTotals:
    def __init__(
        self,
        unit: Unit,
        index: int,
        totals: Mapping[str, Any],
        axes: Any,
        kernels: Kernels,
        in_turn: Sequence[tuple[Part, Mapping[str, Any]]],
    ) -> None:
        """`in_turn` has each part's totals, for a block that trains in plain PyTorch ops."""
        self._kernels, self._in_turn = kernels, in_turn
        value_bytes, self._backward = kernels.value_bytes, unit.tuning.backward
        if unit.tuning.wide_stream:
            value_bytes = value_bytes + kernels.stream_widening.at(axes)
        self._totals, self._axes, self._is_embedding = totals, axes, index == 0
        self._recompute = axes["recompute"] * (index >= 2)
        self._has_own_graph = index >= 2 and bool(kernels.graphed - {"full_iteration"})
        lengths = axes["seq_len"], axes["encoder_tokens"]
        cp, shards = (1, 1) if unit.tower_tp else (axes["cp"], axes["sequence_shards"])
        self._tokens = 1.0 * axes["micro_batch"] * unit.length(*lengths) / cp
        self._output = self._tokens * unit.width * value_bytes
        self._stream = self._carried = self._output / shards
        if unit.sends:
            text = unit.sends[0] * lengths[0] / axes["cp"]
            encoded = unit.sends[1] * lengths[1] / cp
            self._output = axes["micro_batch"] * (text + encoded) * value_bytes
            held = text / axes["sequence_shards"] + encoded / shards
            self._carried = np.maximum(axes["micro_batch"] * held * value_bytes, self._stream)
        largest = np.maximum(
            totals["largest_output"], totals["largest_working"] + totals["loss_forward_working"]
        )
        self._held_in_inference = self._stream + self._carried + largest
        self._held_in_inference = self._held_in_inference + totals["largest_unpacked"]

    def _common(self) -> dict[str, Any]:
        return {
            "forward": self._totals["forward"],
            "launches": self._totals["launches"],
            "shared_expert_s": self._totals["shared_forward"],
            "tensor_collectives": self._totals["tensor_launches"],
            "output_bytes": self._output,
            "inputs": self._tokens * TOKEN_BYTES * self._is_embedding,
        }

    def inference(self) -> UnitCost:
        traffic_s = {name: self._totals[f"{name}_forward"] for name in TRAFFIC}
        return UnitCost(
            **self._common(), parts_s=traffic_s, forward_working=self._held_in_inference
        )

    def _in_recompute(self) -> Numbers:
        """What a checkpointed block holds besides, as MemTracker shows for transformers."""
        t, kernels = self._totals, self._kernels
        if not (kernels.runs_peft or kernels.tuning.adapters):
            return 0.0
        # A norm saves an fp32 copy, so a 16-bit input is held beside it.
        beside = self._stream * (kernels.stream_widening.at(self._axes) == 0) * kernels.runs_peft
        # An adapter's peak comes with the residual, the normed input, and its output's gradient.
        in_adapter = t["largest_forward_working"] + 3 * self._stream * bool(kernels.tuning.adapters)
        above = np.maximum(in_adapter - t["largest_working"], 0)
        return (beside + above) * (self._recompute == RECOMPUTE.index("full"))

    def _retained_input(self) -> Numbers:
        """Under FSDP, a checkpointed block with frozen weights holds its input, and then that
        input's gradient, until backward ends. Each block is charged for all: the last sets the
        peak, which is then as high as if the first had them all on top."""
        return self._stream * self._axes["sharded"] * (self._recompute > 0)

    def as_tuned(self) -> UnitCost:
        """A unit that no gradient passes through only runs forward."""
        trained = self.training()
        if self._backward == "always":
            return trained
        passes = (self._recompute > 0) & (self._backward == "recomputed")
        idle = self.inference()
        names = [field.name for field in fields(UnitCost) if field.name != "parts_s"]
        return UnitCost(
            **{n: np.where(passes, getattr(trained, n), getattr(idle, n)) for n in names},
            parts_s={
                name: np.where(passes, seconds, idle.parts_s.get(name, 0))
                for name, seconds in trained.parts_s.items()
            },
        )

    def _under(self, mode: Recompute) -> tuple[Numbers, ...]:
        """The seconds, launches and expert traffic that are redone, and the bytes that are kept."""
        t = self._totals
        if mode == "full":
            return t["forward"], t["launches"], t["expert_forward"], self._stream
        if mode == "selective_op":
            return t["policy_forward"], t["policy_launches"], 0.0, t["policy_saved"] + self._stream
        seconds, launches = t["redone_forward"], t["redone_launches"]
        kept = t["saved"] - t["discarded"]
        if mode == "none" and "core_attn" not in self._kernels.recomputed:
            return seconds, launches, t["redone_expert"], kept
        seconds, launches = seconds + t["core_forward"], launches + t["core_launches"]
        return seconds, launches, t["redone_expert"], kept - t["scores"]

    def _all_at_once(self, kept: Numbers) -> tuple[Numbers, Numbers]:
        """The bytes above `kept` in each pass, if the largest op runs while all else is saved."""
        t = self._totals
        working = t["largest_working"] + t["largest_unpacked"] + np.maximum(t["saved"] - kept, 0)
        working = working + self._in_recompute()
        in_forward = np.minimum(self._held_in_inference - kept, working)
        if self._kernels.tuning.adapters:
            in_adapter = t["largest_forward_working"] + 2 * self._stream
            in_forward = np.maximum(in_forward, in_adapter)
            working = working + self._axes["retained_inputs"] * self._retained_input()
        # The unit's whole gradient is counted on top, but the peak comes with its first product.
        unwritten = (t["gradient"] - t["largest_gradient"]) * (1 - self._axes["adds_gradients"])
        return in_forward, working - unwritten

    def _part_by_part(self, kept: Numbers) -> tuple[Numbers, Numbers]:
        kernels, (first, _) = self._kernels, self._in_turn[0]
        width = kernels.value_bytes + kernels.stream_widening.at(self._axes)
        writes = 1 - self._axes["adds_gradients"]
        peaks = block_peaks(self._in_turn, kernels, self._stream / width, writes)
        is_checkpointed = self._recompute == RECOMPUTE.index("full")
        # A norm that is written out saves an fp32 copy, so a 16-bit input is held beside it.
        copies = isinstance(first, Norm) and not FORMS[first.form].one_kernel
        beside = self._stream * (is_checkpointed & copies & (width < FP32_BYTES))
        forward = np.where(is_checkpointed, peaks.checkpointed_forward, peaks.forward)
        return forward - kept, peaks.backward + beside - kept

    def training(self) -> UnitCost:
        t, found = self._totals, self._under("none")
        if np.any(self._recompute):
            for index, mode in enumerate(RECOMPUTE[1:], 1):
                if np.any(chosen := self._recompute == index):
                    pairs = zip(self._under(mode), found, strict=True)
                    found = tuple(np.where(chosen, *two) for two in pairs)
        redone_s, redone_launches, redone_expert_s, saved = found
        in_forward, working = (self._part_by_part if self._in_turn else self._all_at_once)(saved)
        working = working + t["largest_gradient"] * self._axes["loose_gradients"]
        if self._has_own_graph:  # its output stays in the graph's pool, and the next one copies it
            saved = saved + self._stream
        traffic_s = {name: t[f"{name}_forward"] + t[f"{name}_backward"] for name in TRAFFIC}
        return UnitCost(
            **self._common(),
            input_gradient=t["input_gradient"] + redone_s,
            weight_gradient=t["weight_gradient"],
            parts_s=traffic_s | {"recompute": redone_s},
            redone_launches=redone_launches,
            redone_expert_s=redone_expert_s,
            activations=saved * self._axes["activation_scale"],
            logits=t["logits"],
            deferred=t["deferred"],
            forward_working=np.maximum(in_forward, self._carried),
            outer_forward_working=t["loss_forward_working"],
            outer_working=t["loss_working"],
            working=np.maximum(working, 0),
            carried=self._carried * (not self._is_embedding),
        )
