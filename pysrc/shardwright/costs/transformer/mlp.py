"""The ops of a block's MLP half, dense or with experts."""

import numpy as np

from shardwright.costs.collectives import Collective
from shardwright.costs.ops import Numbers
from shardwright.costs.transformer.ledger import ACTIVATION_BYTES, FP32_BYTES, Ledger
from shardwright.models.transformer import Experts, Transformer

# Scoring, top-k, counting, two permutations each way and the copy of the counts to the host.
_ROUTING_LAUNCHES = 16


def add_mlp(ledger: Ledger, model: Transformer, width: int) -> None:
    s = ledger.setting
    product_s = _feed_forward(ledger, model, "mlp", s.tokens, width / s.tp, count=1)
    ledger.tensor_exchange(model.hidden, product_s)


def add_experts(ledger: Ledger, model: Transformer, experts: Experts) -> None:
    s, costs = ledger.setting, ledger.costs
    if experts.shared_ffn:
        add_mlp(ledger, model, experts.shared_ffn)

    ledger.linear("router", s.own_tokens, model.hidden, experts.count, dtype="bf16")
    ledger.save("router", 2 * s.own_tokens * experts.count, FP32_BYTES)

    imbalance = np.where(s.ep > 1, np.minimum(ledger.kernels.routing_imbalance, s.ep), 1)
    arriving = s.own_tokens * experts.top_k * imbalance
    rows = arriving * s.expert_tp
    # Tokens are sorted by rank before they travel and by expert after, and again on the way back.
    sorted_values = 2 * model.hidden * (s.own_tokens + arriving + 2 * rows * (s.ep > 1))
    ledger.elementwise("routing", sorted_values, sorted_values, _ROUTING_LAUNCHES)
    ledger.add("routing", ledger.kernels.routing_stall_s, ledger.kernels.routing_stall_s, 0)
    ledger.save("routing", rows * model.hidden)

    size = arriving * model.hidden * ACTIVATION_BYTES
    traffic_s = 2 * costs.collective(Collective.ALL_TO_ALL, size, s.ep, s.ep_domains)
    for kind in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER):
        traffic_s += costs.collective(kind, size * s.expert_tp, s.expert_tp, s.expert_tp_domains)
    ledger.add("expert", traffic_s, traffic_s, launches=2 * (s.ep > 1) + 2 * (s.expert_tp > 1))
    ledger.needs(2 * size * s.expert_tp)

    local = experts.count / s.ep
    _feed_forward(ledger, model, "experts", rows / local, experts.ffn / s.expert_tp, count=local)


def _feed_forward(
    ledger: Ledger, model: Transformer, name: str, rows: Numbers, width: Numbers, count: Numbers
) -> Numbers:
    inner, inputs = count * rows * width, model.mlp_inputs
    up_s = ledger.linear(f"{name}_up", rows, model.hidden, inputs * width, count=count)
    ledger.elementwise(f"{name}_activation", (inputs + 1) * inner, (2 * inputs + 1) * inner)
    ledger.save(f"{name}_activation", (inputs + 1) * inner)
    ledger.needs(inputs * inner * ACTIVATION_BYTES)
    return up_s + ledger.linear(f"{name}_down", rows, width, model.hidden, count=count)
