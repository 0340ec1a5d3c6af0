"""Decoders in the manner of GPT-2, with layer norms and mostly ungated MLPs."""

from typing import Any

from shardwright.models import parts
from shardwright.models.families.builders import (
    Builder,
    Decoder,
    Value,
    attention,
    both,
    embedding,
    even_head_dim,
    flag,
    head,
    kv_heads,
    mlp,
    part,
    size,
    when,
    window,
)
from shardwright.models.families.config import Config
from shardwright.models.families.dense import BIAS, TIED, USE_BIAS
from shardwright.models.families.family import family

_HEADS, _HIDDEN_DROPOUT = size("num_attention_heads"), flag("hidden_dropout")
_BEFORE, _BESIDE = ("before", "before"), ("before", "beside")
_ACTIVATION = {"hidden_act": "activation_function"}
_NAMES = _ACTIVATION | {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def _attention(bias: Any = True, **fields: Any) -> Builder:
    return attention(
        bias, parts.Attention, **{"kv_heads": _HEADS, "head_dim": even_head_dim} | fields
    )


def _mlp(key: str | None, bias: Any = True, **fields: Any) -> Builder:
    """Four times as wide as the model, unless `key` says otherwise."""

    def ffn(config: Config, _: int) -> int:
        usual = 4 * config.size("hidden_size")
        return config.size(key, usual) if key else usual

    return mlp(ffn=ffn, gated=False, bias=bias, **fields)


def _positions(more: int = 0) -> Builder:
    return embedding(positions=lambda config, _: config.size("max_position_embeddings") + more)


def _gpt2(**fields: Any) -> Decoder:
    mixer = _attention(dropout=flag("attn_pdrop"), **fields)
    return Decoder(mixer, _mlp("n_inner"), "layer", dropout=flag("resid_pdrop"))


_GPT2: dict[str, Any] = TIED | {"n_positions": 1024, "attn_pdrop": 0.1, "resid_pdrop": 0.1}
_MODEL = _gpt2(rotary=False, fused_qkv=True, fp32_softmax=False).but(embedding=_positions())
family(
    "gpt2 gpt-sw3",
    "GPT2LMHeadModel",
    _MODEL,
    (768, 12, 12, 50257),
    _NAMES,
    **_GPT2,
    hidden_act="gelu_new",
)
_MODEL = _gpt2(rotary=False, fused_qkv=True, kv_heads=when(flag("multi_query"), 1, _HEADS))
_MODEL = _MODEL.but(embedding=_positions(), ignores="attention_softmax_in_fp32 num_key_value_heads")
family(
    "gpt_bigcode",
    "GPTBigCodeForCausalLM",
    _MODEL,
    (768, 12, 12, 50257),
    _NAMES,
    **_GPT2,
    multi_query=True,
)

_GPTJ = _gpt2(bias=False).but(norms=(1, 0), head=head(norm="layer", bias=True))
family("gptj", "GPTJForCausalLM", _GPTJ, (4096, 28, 16, 50400), _NAMES, hidden_act="gelu_new")
_MODEL = _GPTJ.but(attention=_gpt2(bias=False, fused_qkv=True).attention)
family(
    "codegen", "CodeGenForCausalLM", _MODEL, (4096, 28, 16, 50400), _NAMES, hidden_act="gelu_new"
)

_MODEL = Decoder(
    _attention(BIAS, fused_qkv=True, joined_queries=True),
    _mlp("intermediate_size"),
    "layer",
    dropout=_HIDDEN_DROPOUT,
    places=when(flag("use_parallel_residual"), _BESIDE, _BEFORE),
)
family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    _MODEL,
    (6144, 44, 64, 50432, 24576),
    attention_bias=True,
    use_parallel_residual=True,
)

_PART_ROTARY: dict[str, Any] = {
    "qk_norm": flag("qk_layernorm"),
    "qk_norm_form": "layer",
    "joined_queries": True,
}
_MODEL = _MODEL.but(attention=_attention(**_PART_ROTARY, fused_qkv=True), places=_BEFORE)
family(
    "persimmon", "PersimmonForCausalLM", _MODEL, (4096, 36, 64, 262144, 16384), qk_layernorm=True
)
_MODEL = _GPTJ.but(
    attention=attention(True, **_PART_ROTARY), feed_forward=_mlp("intermediate_size")
)
family("phi", "PhiForCausalLM", _MODEL, (2048, 24, 32, 51200, 8192), hidden_act="gelu_new")

_PART_ROTARY |= {"qk_norm_form": "layer_unbiased", "qk_norm_weights": "all"}
_MODEL = Decoder(
    _attention(False, qkv_bias=flag("use_qkv_bias"), kv_heads=kv_heads, **_PART_ROTARY),
    mlp(),
    "layer",
    when(flag("use_parallel_residual"), (1, 0), (1, 1)),
    _HIDDEN_DROPOUT,
)
family("stablelm", "StableLmForCausalLM", _MODEL, (2560, 32, 32, 50304, 6912, 32))

_MODEL = Decoder(
    attention(USE_BIAS, window=window()),
    _mlp("intermediate_size", USE_BIAS),
    "layer",
    dropout=flag("residual_dropout"),
    ignores="mlp_type norm_type",
)
family(
    "starcoder2",
    "Starcoder2ForCausalLM",
    _MODEL,
    (3072, 30, 24, 49152, 12288, 2),
    **TIED,
    use_bias=True,
)

family(
    "opt",
    "OPTForCausalLM",
    Decoder(
        _attention(flag("enable_bias"), rotary=False),
        _mlp("ffn_dim", flag("enable_bias")),
        "layer",
        dropout=flag("dropout"),
        embedding=_positions(more=2),
        requires={
            "do_layer_norm_before": True,
            "_remove_final_layer_norm": False,
            "layer_norm_elementwise_affine": True,
            "word_embed_proj_dim": size("hidden_size"),
        },
    ),
    (768, 12, 12, 50272),
    _ACTIVATION,
    **TIED,
    ffn_dim=3072,
    max_position_embeddings=2048,
    dropout=0.1,
    enable_bias=True,
    hidden_act="relu",
)
family(
    "bloom",
    "BloomForCausalLM",
    Decoder(
        _attention(rotary=False, fused_qkv=True),
        _mlp(None),
        "layer",
        dropout=_HIDDEN_DROPOUT,
        embedding=both(embedding(), part(parts.Norm, module="embedding", form="layer")),
    ),
    (64, 2, 8, 250880),
    {"n_embed": "hidden_size", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"},
    **TIED,
)

_NEW = flag("new_decoder_architecture")


def _falcon_norms(config: Config, layer: int) -> tuple[int, int]:
    apart = config.count("num_ln_in_parallel_attn", 2 * _NEW(config, layer)) == 2
    return 1, int(apart or not config.flag("parallel_attn"))


def _falcon_kv_heads(config: Config, layer: int) -> Any:
    heads = _HEADS(config, layer)
    grouped, single = config.size("num_kv_heads", heads), config.flag("multi_query")
    return grouped if _NEW(config, layer) else 1 if single else heads


_ROTARY: Value = when(flag("alibi"), False, True)
family(
    "falcon",
    "FalconForCausalLM",
    Decoder(
        _attention(flag("bias"), kv_heads=_falcon_kv_heads, rotary=_ROTARY, fused_qkv=True),
        _mlp("ffn_hidden_size", flag("bias")),
        "layer",
        _falcon_norms,
        _HIDDEN_DROPOUT,
        when(flag("parallel_attn"), _BESIDE, _BEFORE),
        ignores="num_key_value_heads",
    ),
    (4544, 32, 71, 65024),
    {"n_embed": "hidden_size", "hidden_act": "activation"},
    **TIED,
    multi_query=True,
    parallel_attn=True,
)
