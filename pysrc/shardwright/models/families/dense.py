"""Dense decoders in the manner of Llama."""

from typing import Any

from shardwright.models.families.builders import (
    Decoder,
    Value,
    attention,
    even_head_dim,
    flag,
    from_layer,
    head,
    latent_attention,
    mlp,
    not_every,
    size,
    when,
    window,
)
from shardwright.models.families.config import Config
from shardwright.models.families.family import family

BIAS, MLP_BIAS, USE_BIAS = flag("attention_bias"), flag("mlp_bias"), flag("use_bias")
TIED: dict[str, Any] = {"tie_word_embeddings": True}
EVEN_HEADS = {"head_dim": even_head_dim}
WINDOW: dict[str, Any] = {"sliding_window": 4096}

LLAMA = Decoder(attention(BIAS), mlp(bias=MLP_BIAS))
family("llama", "LlamaForCausalLM", LLAMA, (4096, 32, 32, 32000, 11008))
family("granite", "GraniteForCausalLM", LLAMA, (4096, 32, 32, 32000, 11008))
family("iquestcoder", "IQuestCoderForCausalLM", LLAMA, (5120, 80, 40, 76800, 27648, 8, 128))
_NAMES = {"qkv_bias": "attention_bias", "bias": "mlp_bias"}
family("internlm3", "InternLM3ForCausalLM", LLAMA, (4096, 48, 32, 128512, 10240, 2, 128), _NAMES)
_NAMES = {"num_layers": "num_hidden_layers", "activation_function": "hidden_act"}
family("exaone", "ExaoneForCausalLM", LLAMA, (4096, 32, 32, 102400, 14336, 8), _NAMES)

_MODEL = LLAMA.but(norms=when(flag("use_post_norm"), (2, 2), (1, 1)))
family(
    "hyperclovax",
    "HyperCLOVAXForCausalLM",
    _MODEL,
    (4096, 32, 32, 32000, 11008),
    use_post_norm=True,
)
_MODEL = LLAMA.but(attention=attention(qkv_bias=BIAS), norm="rms_fp32", requires=EVEN_HEADS)
family("helium", "HeliumForCausalLM", _MODEL, (2560, 24, 20, 48000, 7040, 20, 128))
_MODEL = Decoder(attention(USE_BIAS, dropout=False, joined_queries=True), mlp(bias=USE_BIAS))
family("ernie4_5", "Ernie4_5ForCausalLM", _MODEL, (1024, 18, 16, 103424, 3072, 2, 128), **TIED)
_MODEL = Decoder(attention(BIAS, qk_norm=True), mlp())
family("hunyuan_v1_dense", "HunYuanDenseV1ForCausalLM", _MODEL, (4096, 32, 32, 290943, 11008))
_MODEL = LLAMA.but(attention=attention(window=window(not_every(4, offset=0))))
family("cwm", "CwmForCausalLM", _MODEL, (6144, 64, 48, 128256, 21504, 8, 128), sliding_window=8192)

GRANITE_SWA = LLAMA.but(attention=attention(BIAS, sinks=True, window=window(not_every(4, 0))))
_SIZES = (2560, 24, 20, 100352, 8192, 4)
family("granite_swa", "GraniteSWAForCausalLM", GRANITE_SWA, _SIZES, sliding_window=128, **TIED)
family(
    "seed_oss",
    "SeedOssForCausalLM",
    LLAMA.but(
        attention=attention(BIAS, out_bias=flag("attention_out_bias")),
        dropout=flag("residual_dropout"),
    ),
    (4096, 64, 80, 155136, 27648, 8, 128),
    attention_bias=True,
    attention_dropout=0.1,
    residual_dropout=0.1,
)

MISTRAL = Decoder(attention(window=window()), mlp())
family("mistral", "MistralForCausalLM", MISTRAL, (4096, 32, 32, 32000, 14336, 8), **WINDOW)
family("ministral", "MinistralForCausalLM", MISTRAL, (4096, 32, 32, 32000, 14336, 8), **WINDOW)
family("ministral3", "Ministral3ForCausalLM", MISTRAL, (4096, 34, 32, 131072, 14336, 8, 128))
_FUSED_MLP = mlp(fused_gate=True)
_MODEL = Decoder(
    attention(window=window(), fused_qkv=True, joined_queries=True),
    _FUSED_MLP,
    dropout=flag("resid_pdrop"),
)
family("phi3", "Phi3ForCausalLM", _MODEL, (3072, 32, 32, 32064, 8192))


def qwen_window(slides: object = from_layer("max_window_layers")) -> Value:
    return window(slides, enabled=flag("use_sliding_window"))


QWEN: dict[str, Any] = WINDOW | {"max_window_layers": 28}
QWEN2 = Decoder(attention(qkv_bias=True, window=qwen_window()), mlp(), ignores="max_window_layers")
QWEN3 = QWEN2.but(attention=attention(BIAS, qk_norm=True, window=qwen_window()))
family("qwen2", "Qwen2ForCausalLM", QWEN2, (4096, 32, 32, 151936, 22016, 32), **QWEN)
family("qwen3", "Qwen3ForCausalLM", QWEN3, (4096, 32, 32, 151936, 22016, 32, 128), **QWEN)


def has_rope(config: Config, layer: int) -> bool:
    """In `no_rope_layers`, 1 marks a layer that does rotate."""
    usual = (layer + 1) % config.size("no_rope_layer_interval", 4)
    return bool(config.at("no_rope_layers", layer, usual))


_SMOL = attention(BIAS, rotary=has_rope, window=qwen_window(when(has_rope, False, True)))
_MODEL = LLAMA.but(attention=_SMOL, ignores="max_window_layers")
family("smollm3", "SmolLM3ForCausalLM", _MODEL, (2048, 36, 16, 128256, 11008, 4), **TIED)

_GLM = Decoder(attention(qkv_bias=BIAS, joined_queries=True), _FUSED_MLP)
_GLM_SIZES = (4096, 40, 32, 151552, 13696, 2, 128)
family("glm", "GlmForCausalLM", _GLM, _GLM_SIZES, attention_bias=True)
family("glm4", "Glm4ForCausalLM", _GLM.but(norms=(2, 2)), _GLM_SIZES, attention_bias=True)

_AFTER, _OLMO_SIZES = ("after", "after"), (4096, 32, 32, 50304, 11008)
OLMO_NORM: dict[str, Any] = {"qk_norm": True, "qk_norm_weights": "all", "qk_norm_form": "rms_fp32"}
OLMO2 = Decoder(attention(BIAS, **OLMO_NORM), mlp(), "rms_fp32", places=_AFTER)
_OLMO3 = OLMO2.but(attention=attention(BIAS, **OLMO_NORM, window=window(not_every(4))))
family("olmo", "OlmoForCausalLM", Decoder(attention(BIAS), mlp(), "layer_unweighted"), _OLMO_SIZES)
family("olmo2", "Olmo2ForCausalLM", OLMO2, _OLMO_SIZES)
family("olmo3", "Olmo3ForCausalLM", _OLMO3, _OLMO_SIZES, **WINDOW)

PATTERN: dict[str, Any] = WINDOW | {"sliding_window_pattern": 4}
PATTERNED = window(not_every("sliding_window_pattern"), enabled=flag("sliding_window"))
EXAONE4 = Decoder(
    attention(qk_norm=True, window=PATTERNED),
    mlp(),
    places=_AFTER,
    ignores="sliding_window_pattern",
)
family("exaone4", "Exaone4ForCausalLM", EXAONE4, (4096, 32, 32, 102400, 16384, 32), **PATTERN)

_COHERE_NORM: dict[str, Any] = {"qk_norm_weights": "all", "qk_norm_form": "layer_fp32"}
_COHERE = Decoder(
    attention(BIAS, qk_norm=flag("use_qk_norm"), **_COHERE_NORM), mlp(), "layer_fp32", (1, 0)
)
_COHERE2 = _COHERE.but(
    attention=attention(BIAS, window=PATTERNED), ignores="sliding_window_pattern"
)
_COHERE_SIZES = (8192, 40, 64, 256000, 22528)
family("cohere", "CohereForCausalLM", _COHERE, _COHERE_SIZES, **TIED)
family("cohere2", "Cohere2ForCausalLM", _COHERE2, _COHERE_SIZES, **TIED, **PATTERN)

_UNGATED = LLAMA.but(feed_forward=mlp(gated=False, bias=MLP_BIAS))
family("arcee", "ArceeForCausalLM", _UNGATED, (2560, 32, 32, 32000, 18432))
_MODEL = _UNGATED.but(norm="layer")
_JOINED = _MODEL.but(attention=attention(BIAS, joined_queries=True))
family("nemotron", "NemotronForCausalLM", _JOINED, (6144, 32, 48, 256000, 24576))
family(
    "jais2",
    "Jais2ForCausalLM",
    _MODEL,
    (3328, 32, 26, 150272, 26624),
    attention_bias=True,
    mlp_bias=True,
)
_XIELU = mlp(gated=False, scalars=2, activation_tensors=3.5)
_MODEL = Decoder(attention(BIAS, qk_norm=True), _XIELU, requires={"hidden_act": "xielu"})
family("apertus", "ApertusForCausalLM", _MODEL, (4096, 32, 32, 131072, 14336))
family(
    "nanochat",
    "NanoChatForCausalLM",
    Decoder(
        attention(BIAS, qk_norm=True, qk_norm_form="rms_unweighted"),
        mlp(gated=False),
        "rms_unweighted",
        head=head(norm="rms_unweighted", softcap=flag("final_logit_softcapping")),
    ),
    (768, 12, 6, 50304, 8192),
    final_logit_softcapping=15,
)


def latent(
    q: int | None = 1536, kv: int = 512, key: int = 128, rope: int = 64, value: int | None = 128
) -> dict[str, Any]:
    """The defaults of latent attention."""
    ranks = {"q_lora_rank": q, "kv_lora_rank": kv}
    return ranks | {"qk_nope_head_dim": key, "qk_rope_head_dim": rope, "v_head_dim": value}


_MODEL = Decoder(latent_attention(), mlp())
family("youtu", "YoutuForCausalLM", _MODEL, (2048, 32, 16, 128256, 6144), **latent(), **TIED)
_VALUES = when(lambda config, _: config.get("v_head_dim"), size("v_head_dim"), even_head_dim)
family(
    "minicpm3",
    "MiniCPM3ForCausalLM",
    LLAMA.but(attention=latent_attention(value_head_dim=_VALUES), ignores="dim_model_base"),
    (2560, 62, 40, 73448, 6400),
    **latent(768, 256, 64, 32, None),
    **TIED,
)
