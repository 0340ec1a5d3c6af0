"""Mixtures in the manner of DeepSeek: some dense layers first, then shared and routed experts."""

import re
from typing import Any

from shardwright.models.families.builders import (
    GROUPED,
    Builder,
    Decoder,
    Value,
    attention,
    by_type,
    count,
    experts,
    flag,
    from_layer,
    kv_heads,
    latent_attention,
    mlp,
    not_every,
    shared_experts,
    size,
    when,
    window,
)
from shardwright.models.families.config import Config
from shardwright.models.families.dense import BIAS, EXAONE4, MLP_BIAS, PATTERN, TIED, WINDOW, latent
from shardwright.models.families.family import family
from shardwright.models.families.mixtures import NUM_EXPERTS, moe

N_ROUTED = {"num_local_experts": "n_routed_experts"}
V3_GROUPS = {"n_group": 8, "topk_group": 4}
_SARVAM = N_ROUTED | {
    "num_experts": "n_routed_experts",
    "num_shared_experts": "n_shared_experts",
    "use_qkv_bias": "attention_bias",
}
_AFTER_FIRST, _EXPERTS = from_layer("first_k_dense_replace"), size("num_local_experts")
_ROUTED = experts(shared_experts(), fp32_router=True, **GROUPED)
DEEPSEEK_MLP = when(_AFTER_FIRST, _ROUTED, mlp())


def _moe(
    count: int | None, top_k: int | None, ffn: int, shared: int = 1, dense: int = 1
) -> dict[str, Any]:
    return moe(count, top_k, ffn, n_shared_experts=shared, first_k_dense_replace=dense)


def dense_or_sparse(
    sparse: Builder, usual: Any = lambda _, layer: layer > 0, dense: Builder | None = None
) -> Value:
    """By `mlp_layer_types`. Without it, `usual` says which layers have experts."""
    choices = {"dense": dense or mlp(), "sparse": sparse}
    return by_type(choices, when(usual, "sparse", "dense"), "mlp_layer_types")


_V3 = Decoder(latent_attention(), DEEPSEEK_MLP, requires={"moe_layer_freq": 1})
_SIZES: tuple[int | None, ...] = (7168, 61, 128, 129280, 18432)
_DEFAULTS = _moe(256, 8, 2048, dense=3) | latent() | V3_GROUPS
family("deepseek_v3 kimi_k2", "DeepseekV3ForCausalLM", _V3, _SIZES, N_ROUTED, **_DEFAULTS)
_DEFAULTS = _moe(128, 8, 2048) | latent(q=None)
family(
    "sarvam_mla", "SarvamMLAForCausalLM", _V3, (4096, 32, 64, 262144, 16384), _SARVAM, **_DEFAULTS
)


def _v2_top_k(config: Config, _: int) -> int:
    if config.get("num_experts_per_tok") is None:
        config.note("The config has no num_experts_per_tok; DeepSeek-V2's 6 is taken.")
    return config.size("num_experts_per_tok", 6)


_V2_EXPERTS = experts(shared_experts(), MLP_BIAS, fp32_router=True, top_k=_v2_top_k, **GROUPED)
family(
    "deepseek_v2",
    "DeepseekV2ForCausalLM",
    _V3.but(feed_forward=when(_AFTER_FIRST, _V2_EXPERTS, mlp(bias=MLP_BIAS)), names=N_ROUTED),
    (4096, 32, 32, 102400, 11008),
    {"num_experts": "n_routed_experts"},
    **_moe(64, None, 1407, shared=2, dense=0) | latent() | {"topk_method": "greedy"},
)
family(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    Decoder(
        latent_attention(),
        dense_or_sparse(_ROUTED),
        requires={"first_k_dense_replace": 1},
    ),
    (2048, 47, 20, 154880, 10240),
    N_ROUTED | {"head_dim": "qk_rope_head_dim"},
    **_moe(64, 4, 1536) | latent(768, key=192, value=256),
)


def _glm_head_dim(config: Config, _: int) -> int:
    return config.size("head_dim", config.size("hidden_size") // config.size("num_attention_heads"))


_GLM = Decoder(
    attention(
        qkv_bias=BIAS, head_dim=_glm_head_dim, qk_norm=flag("use_qk_norm"), joined_queries=True
    ),
    DEEPSEEK_MLP,
)
_SIZES = (4096, 46, 96, 151552, 10944, 8)
family("glm4_moe", "Glm4MoeForCausalLM", _GLM, _SIZES, N_ROUTED, **_moe(128, 8, 1408))
_SIZES, _DEFAULTS = (4096, 19, 64, 262144, 8192, 4, 64), _moe(128, 6, 1024) | {"use_qk_norm": True}
family("sarvam_moe", "SarvamMoEForCausalLM", _GLM, _SIZES, _SARVAM, **_DEFAULTS)
_SIZES, _DEFAULTS = (2048, 21, 32, 128000, 9216, 8, 64), _DEFAULTS | _moe(64, 6, 2048, 2) | TIED
family("param2moe", "Param2MoEForCausalLM", _GLM, _SIZES, _SARVAM, **_DEFAULTS)

_MODEL = Decoder(attention(qkv_bias=BIAS), _ROUTED, ignores="intermediate_size")
_SIZES = (4096, 48, 64, 196608, None, 8, 128)
family("solar_open", "SolarOpenForCausalLM", _MODEL, _SIZES, N_ROUTED, **_moe(128, 8, 1280))
_MODEL = Decoder(
    attention(BIAS, qk_norm=True, window=window(from_layer("max_window_layers"))), DEEPSEEK_MLP
)
_DEFAULTS = _moe(None, None, 1408, dense=0) | WINDOW | {"max_window_layers": 62}
family(
    "dots1", "Dots1ForCausalLM", _MODEL, (4608, 62, 32, 152064, 10944, 32), N_ROUTED, **_DEFAULTS
)
family(
    "minicpm5_moe",
    "MiniCPM5MoeForCausalLM",
    Decoder(
        attention(gate="value"),
        dense_or_sparse(_ROUTED, _AFTER_FIRST),
        requires={"attention_bias": False},
    ),
    (2048, 28, 32, 130560, 8192, 2, 128),
    N_ROUTED,
    **_moe(160, 16, 512),
)

_NUM_SHARED = {"n_shared_experts": "num_shared_experts"}
_NAMES = NUM_EXPERTS | _NUM_SHARED
_MODEL = Decoder(
    EXAONE4.attention,
    dense_or_sparse(_ROUTED, _AFTER_FIRST),
    names=_NAMES,
    ignores="sliding_window_pattern first_k_dense_replace",
)
_SIZES, _DEFAULTS = (4096, 32, 32, 102400, 16384, 32), _moe(64, 8, 1024) | PATTERN
family("exaone_moe", "ExaoneMoeForCausalLM", _MODEL, _SIZES, **_DEFAULTS)
_MODEL = Decoder(
    attention(BIAS, qk_norm=True),
    dense_or_sparse(
        experts(shared_experts(), MLP_BIAS, fp32_router=True), dense=mlp(bias=MLP_BIAS)
    ),
    names=_NUM_SHARED,
    requires={"num_shared_experts": (1, 2, 3, 4)},
)
_SIZES = (4096, 80, 64, 120832, 13312, 8, 128)
family("hy_v3", "HYV3ForCausalLM", _MODEL, _SIZES, NUM_EXPERTS, **_moe(192, 8, 1536))
_MODEL = Decoder(
    attention(BIAS, qk_norm=True, window=window(False)),
    dense_or_sparse(experts(), True),
    ignores="intermediate_size",
)
_SIZES, _DEFAULTS = (2304, 28, 32, 98304, 7168, 4, 128), moe(64, 8, 896, sliding_window=1024)
family("mellum", "MellumForCausalLM", _MODEL, _SIZES, NUM_EXPERTS, **_DEFAULTS)
family(
    "afmoe",
    "AfmoeForCausalLM",
    Decoder(
        attention(
            BIAS,
            qk_norm=True,
            qk_norm_form="rms_fp32",
            gate="value",
            window=window(not_every("global_attn_every_n_layers")),
        ),
        when(from_layer("num_dense_layers"), experts(shared_experts(), scalars=_EXPERTS), mlp()),
        "rms_fp32",
        (2, 2),
        names=_NAMES,
        ignores="global_attn_every_n_layers mup_enabled",
    ),
    (2048, 32, 16, 200192, 6144, None, 128),
    **_moe(64, 6, 1408, shared=2),
    num_dense_layers=1,
    global_attn_every_n_layers=4,
    sliding_window=1024,
)


def _gate(config: Config, _: int) -> str:
    return "head" if config.get("gating", True) in (True, "per-head") else "value"


def _laguna_heads(config: Config, layer: int) -> int:
    return config.size(
        "num_attention_heads_per_layer", config.size("num_attention_heads"), layer=layer
    )


family(
    "laguna",
    "LagunaForCausalLM",
    Decoder(
        attention(
            BIAS,
            qk_norm=True,
            gate=_gate,
            fp32_gate=True,
            heads=_laguna_heads,
            window=window(False),
        ),
        dense_or_sparse(experts(count("shared_expert_intermediate_size"), scalars=_EXPERTS)),
        names=NUM_EXPERTS,
    ),
    (2048, 40, 48, 100352, 8192, 8, 128),
    **moe(256, 8, 512, shared_expert_intermediate_size=512, sliding_window=512),
)

_MIMO_WINDOW = window(lambda _, layer: layer > 0 and (layer + 1) % 6 > 0)
_MIMO_ATTENTION = attention(
    qkv_bias=BIAS,
    value_head_dim=size("v_head_dim"),
    window=_MIMO_WINDOW,
    sinks=when(_MIMO_WINDOW, True, False),
    kv_heads=lambda config, layer: (
        kv_heads(config, layer) * (1 + bool(_MIMO_WINDOW(config, layer)))
    ),
)
family(
    "mimo_v2_flash",
    "MiMoV2FlashForCausalLM",
    Decoder(_MIMO_ATTENTION, dense_or_sparse(experts(fp32_router=True))),
    (4096, 48, 64, 152576, 16384, 4, 192),
    N_ROUTED,
    **moe(256, 8, 2048, v_head_dim=128, sliding_window=129),
)


def _step_heads(config: Config, layer: int) -> int:
    heads = config.size("num_attention_heads")
    other = config.nested("attention_other_setting")
    other.ignore("attention_type", "num_attention_groups", "head_dim", "true_head_dim")
    sliding = config.size("num_sliding_attention_heads", other.size("num_attention_heads", heads))
    if "per_layer_config" in config:
        config.of_layer(layer).allow_only("num_attention_heads")
        return config.of_layer(layer).size("num_attention_heads", heads)
    return sliding if config.at("layer_types", layer) == "sliding_attention" else heads


def _step_sparse(config: Config, layer: int) -> bool:
    if (listed := config.get("moe_layers_enum")) is not None:
        return str(layer) in re.findall(r"\d+", str(listed))
    return bool(config.at("moe_layer_freq", layer, layer >= 3))


family(
    "step3p5",
    "Step3p5ForCausalLM Step3p7FlashForCausalLM",
    Decoder(
        attention(
            BIAS,
            qk_norm=True,
            qk_norm_form="rms_fp32",
            gate=_gate,
            heads=_step_heads,
            window=window(False),
        ),
        dense_or_sparse(
            experts(count("share_expert_dim"), MLP_BIAS), _step_sparse, mlp(bias=MLP_BIAS)
        ),
        "rms_fp32",
        requires={"first_k_dense_replace": 3, "n_shared_experts": 1},
        ignores="per_layer_config use_moe_router_bias",
    ),
    (4096, 45, 64, 128815, 11264, 8, 128),
    dict.fromkeys(("num_local_experts", "num_experts", "moe_num_experts"), "n_routed_experts")
    | {
        "num_attention_groups": "num_key_value_heads",
        "moe_top_k": "num_experts_per_tok",
        "share_expert_dims": "share_expert_dim",
    },
    **moe(288, 8, 1280, share_expert_dim=1280),
)
