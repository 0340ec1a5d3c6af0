"""Decoders with routed experts in every layer, or by Qwen's or Llama's patterns."""

from typing import Any

from shardwright.models.families.builders import (
    Decoder,
    attention,
    by_type,
    count,
    experts,
    flag,
    head,
    mlp,
    not_every,
    qwen_sparse,
    shared_experts,
    size,
    when,
    window,
)
from shardwright.models.families.config import Config
from shardwright.models.families.dense import (
    BIAS,
    EVEN_HEADS,
    GRANITE_SWA,
    MISTRAL,
    OLMO2,
    OLMO_NORM,
    QWEN,
    QWEN2,
    has_rope,
    qwen_window,
)
from shardwright.models.families.family import family

NUM_EXPERTS = {"num_local_experts": "num_experts"}
_LOCAL = {"num_experts": "num_local_experts"}
_WIDE = size("intermediate_size")


def moe(
    count: int | None, top_k: int | None, ffn: int | None = None, **others: Any
) -> dict[str, Any]:
    """The defaults of routed experts."""
    routing = {"num_local_experts": count, "num_experts_per_tok": top_k}
    return routing | {"moe_intermediate_size": ffn} | others


_MIXTRAL = MISTRAL.but(feed_forward=experts(ffn=_WIDE))
family(
    "mixtral", "MixtralForCausalLM", _MIXTRAL, (4096, 32, 32, 32000, 14336, 8), _LOCAL, **moe(8, 2)
)
_MODEL = _MIXTRAL.but(
    attention=attention(BIAS, window=window()),
    norm="layer",
    head=head(norm="layer", bias=flag("lm_head_bias")),
)
family("phimoe", "PhimoeForCausalLM", _MODEL, (4096, 32, 32, 32064, 6400, 8), **moe(16, 2))

_WHOLE_NORM: dict[str, Any] = OLMO_NORM | {"qk_norm_form": "rms"}
_SIZES: tuple[int | None, ...] = (3072, 62, 48, 200064, 1536, 8, 128)
_MODEL = _MIXTRAL.but(
    attention=attention(**_WHOLE_NORM),
    ignores="use_qk_norm qk_norm_type use_routing_bias attn_type_list use_mtp",
)
family("minimax_m2", "MiniMaxM2ForCausalLM", _MODEL, _SIZES, _LOCAL, **moe(256, 8))
_MODEL = _MIXTRAL.but(attention=attention(BIAS, **_WHOLE_NORM), requires=EVEN_HEADS)
family("olmoe", "OlmoeForCausalLM", _MODEL, (2048, 16, 16, 50304, 2048), NUM_EXPERTS, **moe(64, 8))
_MODEL, _SIZES = OLMO2.but(feed_forward=experts(ffn=_WIDE)), (4096, 32, 32, 100352, 11008)
family("flex_olmo", "FlexOlmoForCausalLM", _MODEL, _SIZES, NUM_EXPERTS, **moe(7, 5))

_MODEL, _SIZES = _MIXTRAL.but(attention=attention(BIAS)), (4096, 32, 32, 32000, 11008)
family("granitemoe", "GraniteMoeForCausalLM", _MODEL, _SIZES, **moe(8, 2))
_MODEL = _MODEL.but(feed_forward=experts(count("shared_intermediate_size"), ffn=_WIDE))
family("granitemoeshared", "GraniteMoeSharedForCausalLM", _MODEL, _SIZES, **moe(8, 2))
_MODEL = _MODEL.but(attention=GRANITE_SWA.attention)
family(
    "granitemoe_swa", "GraniteMoeSWAForCausalLM", _MODEL, _SIZES, **moe(8, 2), sliding_window=128
)

family(
    "hunyuan_v1_moe",
    "HunYuanMoEV1ForCausalLM",
    Decoder(attention(BIAS, qk_norm=True), experts(_WIDE, ffn=_WIDE, fp32_router=True)),
    (4096, 32, 32, 290943, 11008),
    NUM_EXPERTS | {"num_experts_per_tok": "moe_topk"},
    **moe(1, 1),
)
family(
    "gpt_oss",
    "GptOssForCausalLM",
    Decoder(
        attention(BIAS, sinks=True, window=window(not_every(2))),
        experts(ffn=_WIDE, bias=True, activation_tensors=3),
        "rms_fp32",
        ignores="experts_per_token",
    ),
    (2880, 36, 64, 201088, 2880, 8, 64),
    _LOCAL,
    **moe(128, 4, sliding_window=128, attention_bias=True),
)


def _qwen2_slides(config: Config, layer: int) -> bool:
    return layer % 2 == 0 and layer < config.count("max_window_layers")


_SHARED = count("shared_expert_intermediate_size")
_QWEN = QWEN2.but(ignores="max_window_layers intermediate_size")
family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    _QWEN.but(
        attention=attention(qkv_bias=flag("qkv_bias"), window=qwen_window(_qwen2_slides)),
        feed_forward=when(qwen_sparse, experts(_SHARED, shared_gate=True), mlp()),
        names=NUM_EXPERTS,
    ),
    (2048, 24, 16, 151936, 5632, 16),
    **moe(60, 4, 1408, shared_expert_intermediate_size=5632, qkv_bias=True, **QWEN),
)
_MODEL = _QWEN.but(
    attention=attention(BIAS, qk_norm=True, window=qwen_window(True)),
    feed_forward=when(qwen_sparse, experts(), mlp()),
)
_SIZES = (2048, 24, 32, 151936, 6144, 4)
family("qwen3_moe", "Qwen3MoeForCausalLM", _MODEL, _SIZES, NUM_EXPERTS, **moe(128, 8, 768), **QWEN)
family(
    "kolibri1",
    "Kolibri1ForCausalLM",
    Decoder(
        attention(qk_norm=True, window=window(not_every(5))),
        experts(_SHARED, fp32_router=True),
        norms=(2, 2),
    ),
    (2560, 50, 48, 128000, None, 4, 128),
    NUM_EXPERTS,
    **moe(384, 6, 512, shared_expert_intermediate_size=512, sliding_window=513),
)


def _llama4_sparse(config: Config, layer: int) -> bool:
    config.note("Experts are priced as routed; in transformers, each runs on every token.")
    step = config.size("interleave_moe_layer_step", 1)
    if config.get("moe_layers") is None:
        return (layer + 1) % step == 0
    return config.lists("moe_layers", layer)


_CHUNKED = {"chunked_attention": lambda config, _: config.count("attention_chunk_size") or None}
_LLAMA4_ATTENTION = attention(
    BIAS,
    rotary=has_rope,
    qk_norm=when(flag("use_qk_norm"), has_rope, False),
    qk_norm_form="rms_unweighted",
    chunk=by_type(
        _CHUNKED | {"full_attention": None}, when(has_rope, "chunked_attention", "full_attention")
    ),
)
_LLAMA4_MLP = when(
    _llama4_sparse,
    experts(_WIDE, ffn=_WIDE, sorted_tokens=False),
    mlp(ffn=size("intermediate_size_mlp")),
)
family(
    "llama4_text",
    "Llama4ForCausalLM",
    Decoder(_LLAMA4_ATTENTION, _LLAMA4_MLP, ignores="intermediate_size_mlp"),
    (5120, 48, 40, 202048, 8192, 8, 128),
    **moe(16, 1, intermediate_size_mlp=16384, use_qk_norm=True, attention_chunk_size=8192),
)


def _ernie_sparse(config: Config, layer: int) -> bool:
    last = config.get("moe_layer_end_index", -1)
    within = last == -1 or layer <= config.count("moe_layer_end_index")
    within &= layer >= config.count("moe_layer_start_index", 1)
    return (layer + 1) % config.size("moe_layer_interval", 1) == 0 and within


_BIAS = flag("use_bias")
_ERNIE = experts(
    shared_experts("moe_num_shared_experts"),
    _BIAS,
    scalars=size("num_local_experts"),
    fp32_router=True,
)
family(
    "ernie4_5_moe",
    "Ernie4_5_MoeForCausalLM",
    Decoder(
        attention(_BIAS, dropout=False, joined_queries=True),
        when(_ernie_sparse, _ERNIE, mlp(bias=_BIAS)),
        head=head(bias=_BIAS),
        names={"num_local_experts": "moe_num_experts"},
        ignores="moe_norm_min",
    ),
    (2560, 28, 20, 103424, 12288, 4),
    {"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    **moe(64, 6, 1536, moe_num_shared_experts=2, tie_word_embeddings=True),
)
