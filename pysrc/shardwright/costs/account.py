"""The one account that every planner prices a job with."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardwright.costs.expert_overlap import behind_shared_expert, paired_share, with_hidden_traffic
from shardwright.costs.op_prices import Pricing
from shardwright.costs.ops import BYTES_PER_VALUE, Dtype, Numbers
from shardwright.costs.rates import Costs
from shardwright.costs.second_model import second_groups, with_second_pass
from shardwright.costs.state import Sharing, StatePricer, packs_gradients
from shardwright.costs.units import UnitCost, UnitLayout, price_units
from shardwright.costs.widths import accumulation_bytes
from shardwright.hardware import Speeds
from shardwright.job.job import Job
from shardwright.kernels.arrays import distinct_rows
from shardwright.models.graph import LayerGraph
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.model import Model
from shardwright.models.parts import Kernels, ParameterGroup
from shardwright.models.tuned import parameter_tensors, unit_groups

if TYPE_CHECKING:
    from shardwright.costs.graph_units import GraphUnits

_FOLLOW_THE_MEAN = ("forward", "input_gradient", "weight_gradient", "parts_s", "output_bytes")

_EFFICIENT_ATTENTION_SHARE = 0.5
"""Assumed: the speed of PyTorch's memory-efficient kernel over FlashAttention-2's."""


class Account:
    """A job's hardware, framework, recipe and calibration, as prices."""

    def __init__(self, job: Job) -> None:
        self.job = job
        constants, hardware = job.constants, job.hardware
        portable = job.framework.behaviour.attention_kernel == "portable"
        kernel_share = hardware.portable_attention_share if portable else 1
        if job.recipe.attention == "efficient" and hardware.fused_attention == "flash":
            kernel_share = hardware.portable_attention_share * _EFFICIENT_ATTENTION_SHARE
        speeds = Speeds(
            gemm=constants.gemm_speed,
            attention=constants.attention_speed * kernel_share,
            memory=constants.memory_speed,
            nvlink=constants.nvlink_speed,
            network=constants.network_speed,
        )
        in_blocks = job.kernels.scaling in ("blockwise", "mxfp8")
        narrow_speed = constants.block_scaling_speed**in_blocks
        self.costs = Costs.on(
            hardware, speeds, job.cost_model, narrow_speed, channels_last=job.recipe.channels_last
        )

    @property
    def kernels(self) -> Kernels:
        return self.job.kernels

    @property
    def trainable_parameters(self) -> int:
        return self.job.trainable_parameters

    def units(
        self, layout: UnitLayout, *, times_only: bool = False, with_experts: bool = True
    ) -> list[UnitCost]:
        """The embedding, the head, then each distinct block. Each cost is an array of layouts.

        With `times_only`, just the three passes are priced, and nothing is recomputed.
        """
        chain, recipe = self.job.chain, self.job.recipe
        if isinstance(chain, FoldedGraph):
            return self._graph_costs(layout)
        linear: Dtype = "bf16" if recipe.precision == "fp16" else recipe.precision
        dtype: Dtype = "fp32" if linear == "fp32" else "bf16"
        self.costs.rates(linear)
        pricing = Pricing(
            self.costs, self.kernels, dtype, linear, self.job.op_times, times_only, with_experts
        )
        if recipe.sequences > 1:
            layout = replace(layout, micro_batch=layout.micro_batch * recipe.sequences)
        longest = self._parts_costs(chain, layout, pricing)
        if recipe.mean_seq_len is None:
            return longest
        mean = replace(layout, seq_len=np.minimum(layout.seq_len, round(recipe.mean_seq_len)))
        return [
            replace(held, **{name: getattr(timed, name) for name in _FOLLOW_THE_MEAN})
            for held, timed in zip(longest, self._parts_costs(chain, mean, pricing), strict=True)
        ]

    def _parts_costs(self, chain: Model, layout: UnitLayout, pricing: Pricing) -> list[UnitCost]:
        axes, recipe = self.axes(layout), self.job.recipe
        costs = price_units(chain, axes, pricing, forward_only=recipe.forward_only)
        if recipe.ep_overlap and not recipe.forward_only:
            share = self.job.constants.ep_overlap * paired_share(layout.micro_batches, layout.pp)
            costs = [with_hidden_traffic(cost, share) for cost in costs]
        elif recipe.shared_expert_overlap:
            costs = [behind_shared_expert(cost, self.job.constants.ep_overlap) for cost in costs]
        if (second := self.job.second_model) is None:
            return costs
        passes = price_units(second, axes, pricing._replace(op_times=None), forward_only=True)
        return with_second_pass(costs, passes, (chain, second), recipe)

    def graph_units(self, batch: int) -> "GraphUnits":
        from shardwright.costs.graph_units import GraphUnits

        assert isinstance(self.job.chain, FoldedGraph)
        job, launches = self.job, self.layer_launches(self.job.chain.graph)
        return GraphUnits(self.job.chain, batch, job.graph_precision, self.costs, launches)

    def layer_launches(self, graph: LayerGraph) -> NDArray[np.float64]:
        """For `host_seconds`: what each layer's forward pass takes of the host, in plain ops."""
        from shardwright.costs.layers import eager_launches

        constants, recipe = self.job.framework.constants, self.job.recipe
        if recipe.graphed or not constants.host_op_us:
            return np.zeros(len(graph))
        casts = recipe.autocast and recipe.weight_precision == "fp32" != recipe.precision
        cudnn_ops = constants.host_cudnn_us / constants.host_op_us
        return np.asarray(eager_launches(graph.columns, cudnn_ops, casts_weights=casts), np.float64)

    def host_seconds(
        self, launches: Numbers, redone: Numbers, collectives_s: Numbers = 0.0
    ) -> tuple[Numbers, Numbers]:
        """To start a unit's forward pass, and its backward pass."""
        constants = self.job.constants
        kernels_s = launches * constants.host_op_us * 1e-6
        redone_s = (kernels_s + collectives_s) * redone / np.maximum(launches, 1)
        backward_s = constants.host_backward * kernels_s + collectives_s + redone_s
        return kernels_s + collectives_s, backward_s * (not self.job.recipe.forward_only)

    def zero3_host_s(self) -> list[float]:
        """For each of `units`, what DeepSpeed's hooks take to fetch and free its parameters."""
        chain, each_s = self.job.chain, self.job.constants.host_parameter_us * 1e-6
        if isinstance(chain, FoldedGraph) or not each_s:
            return [0.0] * len(chain.copies)
        return [each_s * parameter_tensors(unit, self.kernels) for unit in chain.units]

    def tensor_host_s(self, layout: UnitLayout) -> Numbers:
        """To start one tensor-parallel collective."""
        empirical = self.job.framework.empirical
        return 1e-6 * (
            self.job.constants.host_collective_us * (layout.tp - 1)
            + empirical.network_tp_host_us * (layout.tp_domains > 1)
            + empirical.pipelined_tp_host_us * layout.pipelined_over_nodes * layout.tp
        )

    def groups(self) -> Sequence[Sequence[ParameterGroup]]:
        """The parameters of each of `units`."""
        chain = self.job.chain
        if isinstance(chain, FoldedGraph):
            return [chain.groups[0], (), *(chain.groups[1:] or [()])]
        # Parameters are the same under every loss and fusion, so those share one cached answer.
        kernels = self.kernels._replace(loss="plain", triton=False)
        own, second = [unit_groups(u, kernels) for u in chain.units], self.job.second_model
        if second is None or self.job.recipe.is_own_reference:
            return own
        more = second_groups(chain, second, kernels)
        return [(*first, *added) for first, added in zip(own, more, strict=True)]

    def state(self, sharing: Sharing) -> StatePricer:
        return StatePricer(self.job, self.costs, sharing)

    def axes(self, layout: UnitLayout) -> dict[str, Any]:
        """Every factor that an op's size may have."""
        job, axes = self.job, vars(layout)
        constants, recipe = job.constants, job.recipe
        adds = ~packs_gradients(job, layout.pipelined)
        adds_apart = layout.adds_apart | recipe.unfused_accumulation
        added_bytes = accumulation_bytes(job, adds_apart)
        unfused = 1 if recipe.compiled else constants.eager_activations
        same: tuple[str, ...] = (
            "backward_tp_overlap",
            "overlap_cost",
            "score_traffic",
            "loss_traffic_bytes",
        )
        same += ("dispatch_speed", "grouped_gemm_speed", "sorting_traffic")
        same += ("cast_traffic", "fp8_attention_speed")
        held = ("logit_bytes", "fused_logit_copy_bytes")
        return {
            **axes,
            **{name: getattr(constants, name) for name in (*same, *held)},
            "sequence_shards": 1 + (layout.tp - 1) * layout.sequence_parallel,
            "routing_imbalance": recipe.routing_imbalance,
            "routing_spread": constants.routing_spread,
            "routing_stall_s": constants.routing_stall_us * 1e-6,
            "expert_stall_s": constants.expert_stall_us * 1e-6,
            "gradient_bytes": BYTES_PER_VALUE[recipe.gradient_precision],
            "tp_overlap": constants.tp_overlap * recipe.tp_overlap,
            "elementwise_traffic": 1 if recipe.compiled else constants.eager_traffic,
            "activation_scale": constants.activation_scale * unfused,
            "accumulation_bytes": added_bytes,
            "accumulates": 1 * (adds & (added_bytes > 0)),
            "loose_gradients": adds * adds_apart,
            "adds_gradients": 1 * adds,
            "retained_inputs": job.framework.empirical.retained_inputs * job.chain.layers,
        }

    def _graph_costs(self, layout: UnitLayout) -> list[UnitCost]:
        batches, recomputes = np.broadcast_arrays(np.ravel(layout.micro_batch), layout.recompute)
        first, which = distinct_rows(batches, recomputes)
        found = [
            self.graph_units(int(batches[at])).costs(recompute=bool(recomputes[at])) for at in first
        ]
        names = [field.name for field in fields(UnitCost) if field.name != "parts_s"]
        return [
            UnitCost(
                **{name: np.array([getattr(c, name) for c in costs])[which] for name in names},
                parts_s={"recompute": np.array([c.parts_s["recompute"] for c in costs])[which]},
            )
            for costs in zip(*found, strict=True)
        ]
