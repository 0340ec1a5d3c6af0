"""The ops of a block's attention half."""

import numpy as np

from shardwright.costs.collectives import Collective
from shardwright.costs.ops import Numbers
from shardwright.costs.transformer.ledger import ACTIVATION_BYTES, FP32_BYTES, MASK_BYTES, Ledger
from shardwright.models.transformer import LatentAttention, Transformer
from shardwright.models.transformer.shape import mean_keys

# Five products against two, at 63% of peak against 73% (Dao 2023, FlashAttention-2).
FLASH_BACKWARD_RATIO = 2.5 * 73 / 63


def add_attention(ledger: Ledger, model: Transformer, window: int | None) -> None:
    s = ledger.setting
    heads = model.heads / s.tp
    kv_heads = np.maximum(model.kv_heads / s.tp, 1)  # fewer than tp are replicated
    queries = s.tokens * heads * model.key_dim
    keys_and_values = s.tokens * kv_heads * (model.key_dim + model.value_dim)
    outputs = s.tokens * heads * model.value_dim

    if latent := model.latent_attention:
        product_s = _latent_projections(ledger, model, latent, heads)
    else:
        product_s = _projections(ledger, model, heads, kv_heads)

    ledger.save("attention", queries + keys_and_values)
    if ledger.kernels.attention == "flash":
        _flash_core(ledger, model, heads, window)
    else:
        _unfused_core(ledger, model, heads)
    ledger.ops["attention"].output_bytes = outputs * ACTIVATION_BYTES
    if np.any(s.cp > 1):
        _context_exchange(ledger, queries, keys_and_values, outputs)

    ledger.save("attention_out", outputs)
    product_s += ledger.linear("attention_out", s.tokens, heads * model.value_dim, model.hidden)
    ledger.tensor_exchange(model.hidden, product_s)


def _projections(ledger: Ledger, model: Transformer, heads: Numbers, kv_heads: Numbers) -> Numbers:
    tokens = ledger.setting.tokens
    queries_and_keys = tokens * (heads + kv_heads) * model.head_dim
    if model.qk_norm:
        ledger.elementwise("qkv", 2 * queries_and_keys, 3 * queries_and_keys, launches=2)
        ledger.save("qkv", queries_and_keys)
    if not model.learned_positions:
        ledger.elementwise("qkv", 2 * queries_and_keys, 2 * queries_and_keys, launches=2)
    return ledger.linear("qkv", tokens, model.hidden, (heads + 2 * kv_heads) * model.head_dim)


def _latent_projections(
    ledger: Ledger, model: Transformer, latent: LatentAttention, heads: Numbers
) -> Numbers:
    """DeepSeek-V2: down to small latents, normalise, then up to each head."""
    s = ledger.setting
    ranks = latent.q_lora_rank + latent.kv_lora_rank
    ledger.linear("qkv", s.own_tokens, model.hidden, ranks + latent.rope_head_dim)
    ledger.norm("qkv", s.own_tokens * ranks)
    product_s = ledger.linear(
        "qkv", s.tokens, latent.q_lora_rank or model.hidden, heads * model.key_dim
    )
    product_s += ledger.linear(
        "qkv", s.tokens, latent.kv_lora_rank, heads * (model.head_dim + model.value_dim)
    )
    # Rotating and joining the parts copies every query, key and value.
    copied = s.tokens * heads * (2 * model.key_dim + model.value_dim)
    ledger.elementwise("qkv", 2 * copied, 2 * copied, launches=6)
    return product_s


def _ring_steps(ledger: Ledger) -> Numbers:
    return np.where(ledger.setting.all_to_all_cp, 1, ledger.setting.cp)


def _flash_core(ledger: Ledger, model: Transformer, heads: Numbers, window: int | None) -> None:
    s, steps = ledger.setting, _ring_steps(ledger)
    rows, keys = s.tokens * heads, mean_keys(s.seq_len, window)
    width = (model.key_dim + model.value_dim) / 2
    forward_s = steps * ledger.costs.attention(rows, keys / steps, width)
    ledger.add("attention", forward_s, FLASH_BACKWARD_RATIO * forward_s, launches=1 + steps)
    ledger.save("attention", rows, FP32_BYTES)  # each row's log-sum-exp


def _unfused_core(ledger: Ledger, model: Transformer, heads: Numbers) -> None:
    """Stores the whole score matrix, masked half included (Korthikanti et al. 2022)."""
    s, costs = ledger.setting, ledger.costs
    count, rows = s.micro_batch * heads, s.seq_len / s.cp
    scores = count * rows * s.seq_len
    to_scores_s = costs.gemm(rows, s.seq_len, model.key_dim, count)
    from_scores_s = costs.gemm(rows, model.value_dim, s.seq_len, count)
    # Softmax reads and writes each score, and reads one more in backward. Dropout adds a mask.
    dropout = model.dropout * (2 * ACTIVATION_BYTES + MASK_BYTES)
    moved = scores * ledger.kernels.score_traffic
    ledger.add(
        "attention",
        to_scores_s + from_scores_s + costs.memory_bound(moved * (2 * ACTIVATION_BYTES + dropout)),
        to_scores_s
        + 3 * from_scores_s
        + costs.memory_bound(moved * (3 * ACTIVATION_BYTES + dropout)),
        launches=5 + model.dropout,
    )
    kept = ACTIVATION_BYTES + model.dropout * (ACTIVATION_BYTES + MASK_BYTES)
    ledger.save("attention", scores, kept)
    ledger.score_bytes = scores * kept
    ledger.needs(scores * 2 * ACTIVATION_BYTES)


def _context_exchange(
    ledger: Ledger, queries: Numbers, keys_and_values: Numbers, outputs: Numbers
) -> None:
    s, costs, core = ledger.setting, ledger.costs, ledger.ops["attention"]
    hops = s.cp - 1

    # Ring: keys and values travel while the previous block computes; backward adds gradients.
    size = keys_and_values * ACTIVATION_BYTES
    send_s = costs.collective(Collective.SEND, size, 2, np.minimum(s.cp_domains, 2))
    merge_s = costs.memory_bound(outputs * (ACTIVATION_BYTES + 2 * FP32_BYTES))

    def ring_s(traffic_s: Numbers, compute_s: Numbers) -> Numbers:
        hidden_s = np.minimum(traffic_s, compute_s / s.cp)
        return hops * (traffic_s - hidden_s * (1 - ledger.kernels.overlap_cost) + merge_s)

    # All-to-all: queries, keys, values and outputs each trade a share of tokens for one of heads.
    moved = (queries + keys_and_values + outputs) * ACTIVATION_BYTES
    swap_s = 4 * costs.collective(Collective.ALL_TO_ALL, moved / 4, s.cp, s.cp_domains)
    swap_s = swap_s + (hops > 0) * costs.memory_bound(2 * moved)

    ledger.add(
        "context",
        np.where(s.all_to_all_cp, swap_s, ring_s(send_s, core.forward_s)),
        np.where(s.all_to_all_cp, swap_s, ring_s(2 * send_s, core.input_gradient_s)),
        launches=np.where(s.all_to_all_cp, 4 * (hops > 0), 2 * hops),
    )
    ledger.save("context", outputs * (hops > 0) * s.all_to_all_cp)  # kept in both arrangements
