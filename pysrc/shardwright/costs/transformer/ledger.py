"""Collects a unit's ops: their times, kernel launches and saved tensors."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from shardwright.costs.collectives import Collective
from shardwright.costs.model import Costs
from shardwright.costs.ops import Dtype, Numbers
from shardwright.costs.transformer.setting import BlockSetting, Kernels

ACTIVATION_BYTES = 2
MASK_BYTES = 1
FP32_BYTES = 4

# Casting an operand to 8 bits or fewer reads it twice (range, then values) and writes it once.
_QUANTISE_BYTES = 2 * ACTIVATION_BYTES + 1


@dataclass
class Op:
    forward_s: Numbers = 0.0
    input_gradient_s: Numbers = 0.0
    weight_gradient_s: Numbers = 0.0
    launches: Numbers = 0.0
    """Kernels that the host starts in the forward pass."""
    saved_bytes: Numbers = 0.0
    output_bytes: Numbers = 0.0
    """Of matrix products only."""
    deferred_bytes: Numbers = 0.0
    """The inputs and output gradients that the weight gradient needs."""


class Ledger:
    """Ops by name. Traffic goes under "tensor", "context" and "expert"."""

    def __init__(self, costs: Costs, setting: BlockSetting, kernels: Kernels) -> None:
        self.costs = costs
        self.setting = setting
        self.kernels = kernels
        self.ops: defaultdict[str, Op] = defaultdict(Op)
        self.score_bytes: Numbers = 0.0
        """The saved bytes that recomputing attention's core would free."""
        self.logit_bytes: Numbers = 0.0
        self.working_bytes: Numbers = 0.0

    def add(self, name: str, forward_s: Numbers, backward_s: Numbers, launches: Numbers) -> None:
        op = self.ops[name]
        op.forward_s = op.forward_s + forward_s
        op.input_gradient_s = op.input_gradient_s + backward_s
        op.launches = op.launches + launches

    def save(self, name: str, values: Numbers, value_bytes: float = ACTIVATION_BYTES) -> None:
        self.ops[name].saved_bytes = self.ops[name].saved_bytes + values * value_bytes

    def needs(self, working_bytes: Numbers) -> None:
        """Memory that an op holds only while it runs."""
        self.working_bytes = np.maximum(self.working_bytes, working_bytes)

    def elementwise(
        self, name: str, forward: Numbers, backward: Numbers, launches: int = 1
    ) -> None:
        """A memory-bound op that reads and writes this many values in each direction."""
        size = ACTIVATION_BYTES * self.kernels.elementwise_traffic
        stream = self.costs.memory_bound
        self.add(name, stream(forward * size), stream(backward * size), launches)

    def linear(
        self,
        name: str,
        rows: Numbers,
        inputs: Numbers,
        outputs: Numbers,
        *,
        count: Numbers = 1,
        dtype: Dtype | None = None,
    ) -> Numbers:
        """`count` products of [rows, inputs] by a weight. Returns the forward time."""
        costs, dtype = self.costs, dtype or self.kernels.linear_dtype
        forward_s = costs.gemm(rows, outputs, inputs, count, dtype)
        input_gradient_s = costs.gemm(rows, inputs, outputs, count, dtype)
        weight_gradient_s = costs.gemm(outputs, inputs, rows, count, dtype)
        weights = 1.0 * count * inputs * outputs
        if dtype != "bf16":
            forward_s += costs.memory_bound(_QUANTISE_BYTES * (count * rows * inputs + weights))
            input_gradient_s += costs.memory_bound(_QUANTISE_BYTES * count * rows * outputs)
        if self.kernels.accumulation_bytes:
            weight_gradient_s += costs.memory_bound(self.kernels.accumulation_bytes * weights)

        self.add(name, forward_s, input_gradient_s, launches=1 if dtype == "bf16" else 3)
        op, row_bytes = self.ops[name], ACTIVATION_BYTES * count * rows
        op.weight_gradient_s = op.weight_gradient_s + weight_gradient_s
        op.output_bytes = op.output_bytes + row_bytes * outputs
        op.deferred_bytes = op.deferred_bytes + row_bytes * (inputs + outputs)
        return forward_s

    def tensor_exchange(self, width: int, product_s: Numbers, *, pairs: float = 1) -> None:
        """The traffic around a column-split and a row-split product, which take `product_s`.

        That is an all-reduce each way or, with sequence parallelism, a gather and a scatter.
        """
        s, collective = self.setting, self.costs.collective
        size = s.tokens * width * ACTIVATION_BYTES
        traffic_s = pairs * np.where(
            s.sequence_parallel,
            collective(Collective.ALL_GATHER, size, s.tp, s.tp_domains)
            + collective(Collective.REDUCE_SCATTER, size, s.tp, s.tp_domains),
            collective(Collective.ALL_REDUCE, size, s.tp, s.tp_domains),
        )
        can_hide_s = np.minimum(traffic_s, product_s)
        forward_share = self.kernels.tp_overlap * s.sequence_parallel
        backward_share = np.maximum(forward_share, self.kernels.backward_tp_overlap)
        launches = pairs * (s.tp > 1) * (1 + s.sequence_parallel)
        self.add(
            "tensor",
            traffic_s - forward_share * can_hide_s,
            traffic_s - backward_share * can_hide_s,
            launches,
        )

    def norm(self, name: str, values: Numbers) -> None:
        """Saves its input, and its output for the product that follows."""
        self.elementwise(name, 2 * values, 3 * values)
        self.save(name, 2 * values)
