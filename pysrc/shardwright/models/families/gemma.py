"""Gemma's language models."""

from typing import Any

from shardwright.models import parts
from shardwright.models.families.builders import (
    Decoder,
    Value,
    attention,
    both,
    count,
    embedding,
    experts,
    flag,
    head,
    head_dim,
    kv_heads,
    mlp,
    not_every,
    part,
    size,
    when,
    window,
)
from shardwright.models.families.config import Config
from shardwright.models.families.dense import BIAS, TIED, WINDOW
from shardwright.models.families.family import family

_DEFAULTS: dict[str, Any]
_GEMMA = Decoder(
    attention(BIAS),
    mlp(),
    "rms_fp32",
    head=head(norm="rms_fp32", softcap=flag("final_logit_softcapping")),
    requires={"use_bidirectional_attention": False},
)
family("gemma", "GemmaForCausalLM", _GEMMA, (3072, 28, 16, 256000, 24576, 16, 256), **TIED)

_SIZES, _DEFAULTS = (
    (2304, 26, 8, 256000, 9216, 4, 256),
    TIED | WINDOW | {"final_logit_softcapping": 30, "attn_logit_softcapping": 50},
)
_CAPPED = attention(BIAS, window=window(not_every(2)), softcap=flag("attn_logit_softcapping"))
_VAULT = _GEMMA.but(attention=_CAPPED)
family("vaultgemma", "VaultGemmaForCausalLM", _VAULT, _SIZES, **_DEFAULTS)
family("gemma2", "Gemma2ForCausalLM", _VAULT.but(norms=(2, 2)), _SIZES, **_DEFAULTS)

_QK_NORM: dict[str, Any] = {"qk_norm": True, "qk_norm_form": "rms_fp32"}
_GEMMA3 = _GEMMA.but(
    attention=attention(BIAS, **_QK_NORM, window=window(not_every("sliding_window_pattern"))),
    norms=(2, 2),
    ignores="sliding_window_pattern",
)
_DEFAULTS = TIED | WINDOW | {"sliding_window_pattern": 6}
family(
    "gemma3_text", "Gemma3ForCausalLM", _GEMMA3, (2304, 26, 8, 262208, 9216, 4, 256), **_DEFAULTS
)

_PATTERNED = window(not_every(6))


def _window(config: Config, layer: int) -> Any:
    """The last layer is global, whatever the config says."""
    return _PATTERNED(config, layer) if layer + 1 < config.size("num_hidden_layers") else None


def _per_layer(key: str, usual: Value, when_global: Value) -> Value:
    """Older files give the global layers' sizes, and newer ones each layer's."""

    def read(config: Config, layer: int) -> Any:
        if "per_layer_config" not in config:
            return (usual if _window(config, layer) else when_global)(config, layer)
        own = config.of_layer(layer)
        own.allow_only("head_dim", "num_key_value_heads")
        return own.size(key, usual(config, layer))

    return read


def _global_kv_heads(config: Config, layer: int) -> int:
    own = config.count("num_global_key_value_heads") * config.flag("attention_k_eq_v")
    return own or kv_heads(config, layer)


def _reuses_kv(config: Config, layer: int) -> bool:
    return layer >= config.size("num_hidden_layers") - config.count("num_kv_shared_layers")


def _projects(config: Config, layer: int) -> str:
    if _reuses_kv(config, layer):
        config.note("Keys and values that later pipeline stages reuse are not priced as traffic.")
        return "q"
    return "qk" if config.flag("attention_k_eq_v") and not _window(config, layer) else "qkv"


def _ffn(config: Config, layer: int) -> int:
    doubled = config.flag("use_double_wide_mlp") and _reuses_kv(config, layer)
    return config.size("intermediate_size") * (1 + doubled)


def _all_layer_inputs(config: Config, _: int) -> int:
    config.note("Per-layer inputs that later pipeline stages need are not priced as traffic.")
    return config.size("num_hidden_layers") * config.size("hidden_size_per_layer_input")


def _norms(count: int, form: str = "rms_fp32") -> Any:
    return part(parts.Norm, module="mlp_norm", form=form, count=count)


_PER_LAYER = count("hidden_size_per_layer_input")
_LAYER_EMBEDDING = part(
    parts.LayerEmbedding,
    hidden=_all_layer_inputs,
    vocab=size("vocab_size_per_layer_input"),
    inputs=size("hidden_size"),
    per_layer=_PER_LAYER,
)
# The dense MLP and the experts each have a norm after them, and the router has a scale before it.
_EXPERTS = both(
    _norms(2),
    _norms(1),
    _norms(1),
    experts(top_k=size("top_k_experts"), count=size("num_experts"), scalars=size("num_experts")),
)
_UNIFIED = _GEMMA3.but(
    attention=attention(
        BIAS,
        parts.GemmaAttention,
        **_QK_NORM,
        window=_window,
        projects=_projects,
        head_dim=_per_layer("head_dim", head_dim, size("global_head_dim")),
        kv_heads=_per_layer("num_key_value_heads", kv_heads, _global_kv_heads),
    ),
    feed_forward=mlp(ffn=_ffn),
    requires={"use_bidirectional_attention": "vision"},
    ignores="per_layer_config vocab_size_per_layer_input",
)
_GEMMA4 = _UNIFIED.but(
    feed_forward=both(
        _UNIFIED.feed_forward,
        when(flag("enable_moe_block"), _EXPERTS),
        when(_PER_LAYER, both(part(parts.LayerInput, per_layer=_PER_LAYER), _norms(1))),
    ),
    embedding=both(embedding(), when(_PER_LAYER, _LAYER_EMBEDDING)),
)
_SIZES, _DEFAULTS = (2304, 30, 8, 262144, 9216, 4, 256), TIED | {"global_head_dim": 512}
family(
    "gemma4_unified_text",
    "Gemma4UnifiedForCausalLM",
    _UNIFIED,
    _SIZES,
    **_DEFAULTS,
    sliding_window=1024,
)
_DEFAULTS |= {"vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256}
family("gemma4_text", "Gemma4ForCausalLM", _GEMMA4, _SIZES, **_DEFAULTS, sliding_window=512)
