"""The large single allocations of a plan, by which a failed one can be named."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwright.costs.account import Account
from shardwright.frameworks.pipeline import stage_ranks
from shardwright.models.model import Model
from shardwright.models.parts.ops import FP32_BYTES
from shardwright.models.parts.table import OpTable, placed
from shardwright.planners.layouts.columns import Columns
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.pricing.sharing import state_axes, state_pricers
from shardwright.planners.layouts.pricing.tables import unit_layout

_GRANULE = 2 * 2**20
"""The allocator rounds a large request up to a multiple of this, and reports that."""
_PADDING = 0.002
"""Assumed: the most that a framework adds to align the parts of a flat buffer."""
_PRODUCTS = {
    "head": "the logits",
    "attention": "attention's score matrices",
    "qkv": "attention's queries, keys and values",
    "mlp_up": "an MLP's activations",
    "shared_up": "the shared expert's activations",
    "experts_up": "the experts' activations",
}
_INPUTS = {
    "head": "the hidden states",
    "mlp_down": _PRODUCTS["mlp_up"],
    "shared_down": _PRODUCTS["shared_up"],
    "experts_down": _PRODUCTS["experts_up"],
    "experts_up": "the tokens sent to the experts",
}
_OWNERS = {"head": "the embedding or the head", "mlp": "an MLP", "experts": "the experts"}


class _Tensor(NamedTuple):
    name: str
    shape: tuple[float, ...]
    padding: float = 0.0


def tensors_of_size(plan: LayoutPlan, size: float, rounding: float) -> list[str]:
    """Those that would be reported as `size`, give or take `rounding`. The likeliest is first."""
    if not isinstance(plan.job.chain, Model):
        return []
    columns = Columns.of_layout(
        plan.layout, global_batch=plan.global_batch, seq_len=plan.seq_len or 1
    )
    found: dict[str, str] = {}
    for name, shape, padding in (*_of_ops(plan, columns), *_of_state(plan, columns)):
        for width, precision in ((2, "16 bits"), (FP32_BYTES, "fp32")):
            exact = np.prod(shape) * width
            least, most = (np.ceil(n / _GRANULE) * _GRANULE for n in (exact, exact * (1 + padding)))
            if exact - rounding <= size <= most + rounding and least > 0:
                values = " × ".join(f"{round(n):,}" for n in shape if n != 1)
                found.setdefault(name, f"{name} in {precision} ({values} values)")
    return list(found.values())


def _of_ops(plan: LayoutPlan, columns: Columns) -> list[_Tensor]:
    job, activations, weights = plan.job, [], []
    assert isinstance(job.chain, Model)
    axes = Account(job).axes(unit_layout(job, columns))
    axes["micro_batch"] = axes["micro_batch"] * job.recipe.sequences
    axes["encoder_tokens"] = job.chain.encoder_len(axes["seq_len"])
    for unit in (unit for unit in job.chain.units if not unit.tower_tp):
        kernels = job.kernels._replace(tuning=unit.tuning)
        for row in OpTable.of(placed(unit.parts, unit.length(None, None)), kernels).rows:
            if row.role != "forward" or row.kind not in ("linear", "product", "attention"):
                continue
            rows, outputs, *rest = (float(np.ravel(size.at(axes))[0]) for size in row.sizes)
            if row.kind == "attention":
                name = f"{_PRODUCTS['attention']}, which flash attention does not make,"
                activations.append(_Tensor(name, (rows, plan.seq_len or 1)))
                continue
            inputs, count = rest
            if row.module in _PRODUCTS:
                activations.append(_Tensor(_PRODUCTS[row.module], (count, rows, outputs)))
            if row.module == "head":  # a loss may drop each sequence's last position
                shifted = rows - axes["micro_batch"].item()
                activations.append(_Tensor(_PRODUCTS["head"], (shifted, outputs)))
            if row.module in _INPUTS:
                activations.append(_Tensor(_INPUTS[row.module], (count, rows, inputs)))
            if row.module != "attention":
                owner = _OWNERS.get(row.module.partition("_")[0], "a projection")
                name = f"a weight of {owner}, or its gradient or optimizer state,"
                weights.append(_Tensor(name, (count, outputs, inputs)))
    return activations + weights


def _of_state(plan: LayoutPlan, columns: Columns) -> Iterator[_Tensor]:
    job, layout, axes = plan.job, plan.layout, state_axes(columns)
    account = Account(job)
    units, pricers = account.groups(), state_pricers(account, columns)
    stages = [[job.chain.layer_unit[layer] for layer in own] for own in layout.stage_layers]
    stages[0].append(0)
    stages[-1].append(1)
    ranks: list[Counter[int]] = [Counter() for _ in range(layout.pp)]
    for rank, stage in zip(stage_ranks(plan), stages, strict=True):
        ranks[rank].update(stage)
    for routed, pricer in pricers.items():
        shards, owner = np.ravel(pricer.sharing.shards)[0], "the experts'" if routed else "the"
        own = [
            [
                (float(np.ravel(group.size.at(axes))[0]), group.trainable)
                for group in groups
                if group.routed == routed and (layout.pp > 1 or not group.tied)
            ]
            for groups in units
        ]
        if shards > 1 and layout.zero_stage >= 2:
            name = f"the buffer that gathers {owner} weights of a block, or reduces its gradients,"
            yield from (_Tensor(name, (sum(n for n, _ in unit),), _PADDING) for unit in own[2:])
            name = "the buffer that gathers the embedding and the head, or reduces their gradients,"
            yield _Tensor(name, (sum(n for unit in own[:2] for n, _ in unit),), _PADDING)
        for held in ranks:
            total = sum(n * held[at] for at, unit in enumerate(own) for n, trains in unit if trains)
            yield _Tensor(f"a flat buffer of {owner} gradients or weights", (total,), _PADDING)
            if shards > 1:
                name = f"one rank's flat shard of {owner} gradients, weights or optimizer state"
                yield _Tensor(name, (total / shards,), _PADDING)
    if bucket := job.framework.behaviour.bucket_values:
        yield _Tensor("DeepSpeed's bucket of gradients", (bucket,))
