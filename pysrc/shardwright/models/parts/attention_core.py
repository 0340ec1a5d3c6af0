"""Attention between its projections: the scores, and what context parallelism sends for them."""

from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from shardwright.models.parts.ops import FP32_BYTES, MASK_BYTES, Ops, Pass
from shardwright.models.parts.sizes import CP, MICRO_BATCH, Size, is_split

FLASH_BACKWARD_RATIO = 2.5 * 73 / 63
"""Five products against two, at 63% of peak against 73% (Dao 2023, FlashAttention-2)."""

_DETERMINISTIC_BACKWARD = 1.25
"""Assumed: tiles must add to each query's gradient in order, and so wait for one another."""

_GATHERS = Size.axis("all_gather_cp") * is_split(CP)


class Core(NamedTuple):
    heads: Size
    kv_heads: Size
    """Both are one GPU's."""
    key_dim: int
    value_dim: int
    window: int | None
    dropout: bool
    chunk: int | None = None
    causal: bool = True
    source_len: Size | None = None
    """Keys in each sample, where they are not the queries' own tokens."""
    fp32_softmax: bool = True
    softcap: bool = False


def mean_keys(seq_len: Any, window: int | None) -> Any:
    """How many keys a query sees on average under a causal mask.

    >>> float(mean_keys(1024, None)), float(mean_keys(1024, 128))
    (512.0, 120.0)
    """
    reach = np.minimum(seq_len, np.inf if window is None else 1.0 * window)
    return reach * (1 - reach / (2 * seq_len))


def seen_keys(seq_len: Any, window: Any, chunk: Any, causal: Any) -> Any:
    """`mean_keys` under any mask. Without a causal one, a window is centred on the query.

    >>> float(seen_keys(1024, None, 256, True)), float(seen_keys(1024, None, None, False))
    (128.0, 1024.0)
    """

    def within(tokens: Any) -> Any:
        if causal:
            return mean_keys(tokens, window)
        return 2 * mean_keys(tokens, window and window / 2)

    if not chunk:
        return within(seq_len)
    rest = seq_len % chunk
    return ((seq_len - rest) * within(chunk) + rest * within(np.maximum(rest, 1))) / seq_len


def write_core(ops: Ops, core: Core) -> None:
    queries = ops.tokens * core.heads * core.key_dim
    sources = MICRO_BATCH * (core.source_len or ops.seq_len) / CP
    keys_and_values = sources * core.kv_heads * (core.key_dim + core.value_dim)
    outputs = ops.tokens * core.heads * core.value_dim
    ops.save("attention", queries + keys_and_values, ops.kernels.attention_bytes)
    ops.count("output", "attention", outputs * ops.value_bytes)
    first = len(ops.rows)
    swapped = _swapping_ranks(core)
    swaps, hops = is_split(swapped), (1 - _GATHERS) * (CP / swapped - 1)
    if ops.kernels.attention == "flash":
        _flash(ops, core, hops + 1)
    else:
        _unfused(ops, core)
    own_rows = range(first, len(ops.rows))
    if ops.kernels.plain_ops and (ops.kernels.attention != "flash" or ops.kernels.masked_attention):
        _save_mask(ops, core)

    moved = queries + keys_and_values + outputs
    merged_bytes = outputs * (ops.value_bytes + 2 * FP32_BYTES)
    domains = Size.of(np.minimum, Size.axis("cp_domains"), 2)
    swap_domains = 1 + Size.axis("all_to_all_cp") * (Size.axis("cp_domains") - 1)
    copies: dict[Pass, int] = {"forward": 1, "input_gradient": 2}
    for role, sent in copies.items():
        # Ring: keys and values travel while the previous block computes; backward adds gradients.
        size = keys_and_values * ops.value_bytes
        send = ops.add("send", role, "context", size, 2, domains, times=sent * hops)
        compute = [row for row in own_rows if ops.rows[row].role == role]
        ops.hide([send], compute, 1 - Size.axis("overlap_cost"), cover=hops / (hops + 1))
        ops.add("stream", role, "context", merged_bytes, times=hops)
        # All-to-all: queries, keys, values and outputs each trade tokens for heads.
        size = moved / 4 * ops.value_bytes
        ops.add("all_to_all", role, "context", size, swapped, swap_domains, times=4 * swaps)
        ops.add("stream", role, "context", 2 * moved * ops.value_bytes, times=swaps)
    ops.count("launches", "context", 4 * swaps + 2 * hops + 2 * _GATHERS)
    ops.save("context", outputs * swaps)  # kept in both arrangements
    _gather_keys(ops, keys_and_values * CP)


def _save_mask(ops: Ops, core: Core) -> None:
    """With a mask of every query against every key, each head gets its own keys and values."""
    repeated = (core.heads - core.kv_heads) * (core.key_dim + core.value_dim)
    ops.save("attention", ops.tokens * repeated)
    pairs = ops.tokens * (core.source_len or ops.seq_len)
    if ops.kernels.masked_attention:  # each call turns the booleans into a bias
        ops.count("common", "attention", pairs * MASK_BYTES)
        ops.save("attention", pairs)
    else:
        ops.count("common", "attention", pairs * ops.value_bytes)


def _gather_keys(ops: Ops, values: Size) -> None:
    """torchtitan keeps all keys and values. Transformer Engine gathers them again for backward."""
    again = ops.kernels.transformer_engine
    ops.collective("all_gather", "forward", "context", values, "cp", _GATHERS)
    ops.collective("all_gather", "input_gradient", "context", values, "cp", _GATHERS * again)
    ops.collective("reduce_scatter", "input_gradient", "context", values, "cp", _GATHERS)
    ops.save("attention", (values - values / CP) * _GATHERS * (not again))
    ops.count("output", "context", values * _GATHERS * ops.value_bytes * (not again))
    ops.needs(values * _GATHERS * (1 + again))


def _swapping_ranks(core: Core) -> Size:
    """How many context-parallel ranks trade tokens for heads. A ring joins such groups."""
    near = Size.of(_common_part, CP / Size.axis("cp_domains"), CP, core.kv_heads)
    return 1 + Size.axis("all_to_all_cp") * (CP - 1) + Size.axis("hierarchical_cp") * (near - 1)


def _common_part(*counts: Any) -> Any:
    return 1.0 * reduce(np.gcd, (np.rint(count).astype(np.int64) for count in counts))


def _flash(ops: Ops, core: Core, steps: Size) -> None:
    rows = ops.tokens * core.heads
    mask = (core.window or np.inf, core.chunk or 0, core.causal)
    keys = Size.of(seen_keys, core.source_len or ops.seq_len, *mask) / steps
    sizes = (rows, keys, (core.key_dim + core.value_dim) / 2)
    times = steps / Size.axis("fp8_attention_speed") if ops.kernels.fp8_attention else steps
    backward = FLASH_BACKWARD_RATIO * _DETERMINISTIC_BACKWARD**ops.kernels.deterministic
    ops.add("attention", "forward", "attention", *sizes, times=times)
    ops.add("attention", "input_gradient", "attention", *sizes, times=backward * times)
    ops.count("launches", "attention", steps + (not ops.kernels.plain_ops))
    ops.save("attention", rows, FP32_BYTES)  # each row's log-sum-exp


def _unfused(ops: Ops, core: Core) -> None:
    """Stores the whole score matrix, masked half included (Korthikanti et al. 2022)."""
    count, rows, width = MICRO_BATCH * core.heads, ops.seq_len / CP, ops.value_bytes
    keys = core.source_len or ops.seq_len
    scores = count * rows * keys
    # Softmax reads and writes each score, and reads one more in backward. Dropout adds a mask.
    dropout = core.dropout * (2 * width + MASK_BYTES)
    # Megatron's fused softmax takes heads in fours. Otherwise it scales, masks and casts apart.
    apart = is_split(1 + Size.of(np.remainder, count, 4)) * (not ops.kernels.plain_ops)
    passes: dict[Pass, tuple[int, int]] = {"forward": (1, 2), "input_gradient": (3, 3)}
    for role, (products, streamed) in passes.items():
        ops.add("product", role, "attention", rows, keys, core.key_dim, count)
        ops.add("product", role, "attention", rows, core.value_dim, keys, count, times=products)
        moved = scores * Size.axis("score_traffic") * ((streamed + 4 * apart) * width + dropout)
        ops.add("stream", role, "attention", moved)
    ops.count("launches", "attention", 5 + core.dropout + 5 * apart)
    kept = width + core.dropout * (width + MASK_BYTES)
    widens = ops.kernels.plain_ops and core.fp32_softmax and width < FP32_BYTES
    if widens:
        kept = FP32_BYTES + width + core.dropout * MASK_BYTES
    kept += width * (core.softcap and ops.kernels.plain_ops)
    ops.save("attention", scores, kept)
    ops.count("scores", "attention", scores * kept)
    # Softmax has two gradients. In fp32, they come once its 16-bit copy has been freed.
    ops.needs((2 + widens) * scores)
