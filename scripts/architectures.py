"""Small `transformers` models of many kinds, each with a maker of its inputs.

They have no dropout, and attention with a learned bias is eager: for those, a CPU runs other
kernels than a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers

VOCAB, TOKENS = 2000, 32

Inputs = dict[str, Any]


class Architecture(NamedTuple):
    model: str
    sizes: dict[str, Any]
    inputs: Callable[[int], Inputs]

    def config(self) -> Any:
        config = getattr(transformers, self.model).config_class(**self.sizes)
        for part in (config, *(getattr(config, name) for name in config.sub_configs)):
            for name, value in part.to_dict().items():
                if "drop" in name and isinstance(value, float):
                    setattr(part, name, 0.0)
            part.use_cache = False
        return config

    def build(self) -> Any:
        return getattr(transformers, self.model)(self.config()).train()

    def attending(self, attention: str, tokens: int, vocab: int = VOCAB) -> "Architecture":
        """A decoder that runs this `attention` setting. Padding is what takes SDPA off flash."""

        def inputs(batch: int) -> Inputs:
            text = _text(batch, tokens, vocab)
            if attention == "efficient":
                text["attention_mask"] = (torch.arange(tokens) < tokens - 1).repeat(batch, 1)
            return text

        kernel = "eager" if attention == "unfused" else "sdpa"
        sizes = {"attn_implementation": kernel, "vocab_size": vocab}
        return Architecture(self.model, self.sizes | sizes, inputs)


def _text(batch: int, tokens: int = TOKENS, vocab: int = VOCAB) -> Inputs:
    ids = torch.randint(3, vocab, (batch, tokens))
    return {"input_ids": ids, "labels": ids.clone()}


def _images(size: int) -> Callable[[int], Inputs]:
    return lambda batch: {
        "pixel_values": torch.randn(batch, 3, size, size),
        "labels": torch.randint(2, (batch,)),
    }


def _speech(batch: int) -> Inputs:
    return {"input_features": torch.randn(batch, 80, 128), "labels": _text(batch)["labels"]}


def _pairs(batch: int) -> Inputs:
    images = _images(32)(batch)["pixel_values"]
    return {"input_ids": _text(batch)["input_ids"], "pixel_values": images, "return_loss": True}


_BLOCKS = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
_BLOCKS |= {"num_hidden_layers": 4}
_TEXT = _BLOCKS | {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 32}
_PATCHES = _BLOCKS | {"image_size": 32, "patch_size": 4}
_TOKEN_IDS = {"vocab_size": VOCAB, "decoder_start_token_id": 1, "pad_token_id": 0}
_TOKEN_IDS |= {"bos_token_id": 1, "eos_token_id": 2}
_TWO_STACKS = _TOKEN_IDS | {"d_model": 128}
for _stack in ("encoder", "decoder"):
    _TWO_STACKS |= {f"{_stack}_layers": 2, f"{_stack}_attention_heads": 4, f"{_stack}_ffn_dim": 384}
_EAGER = {"attn_implementation": "eager"}

ARCHITECTURES = {
    "gpt2": Architecture("GPT2LMHeadModel", _TEXT | {"n_positions": TOKENS}, _text),
    "llama": Architecture("LlamaForCausalLM", _DECODER, _text),
    "gemma2": Architecture("Gemma2ForCausalLM", _DECODER, _text),
    "mixtral": Architecture("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}, _text),
    "olmo2": Architecture("Olmo2ForCausalLM", _DECODER, _text),
    "bloom": Architecture(
        "BloomForCausalLM",
        {"vocab_size": VOCAB, "hidden_size": 128, "n_layer": 4, "n_head": 4},
        _text,
    ),
    "bert": Architecture("BertForMaskedLM", _TEXT, _text),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        _TOKEN_IDS | _EAGER | {"d_model": 128, "d_ff": 384, "num_layers": 2, "num_heads": 2},
        _text,
    ),
    "bart": Architecture("BartForConditionalGeneration", _TWO_STACKS, _text),
    "marian": Architecture("MarianMTModel", _TWO_STACKS | {"decoder_vocab_size": VOCAB}, _text),
    "whisper": Architecture(
        "WhisperForConditionalGeneration", _TWO_STACKS | {"max_source_positions": 64}, _speech
    ),
    "vit": Architecture("ViTForImageClassification", _PATCHES, _images(32)),
    "swin": Architecture(
        "SwinForImageClassification",
        _EAGER | {"image_size": 56, "embed_dim": 48, "depths": [2, 2], "num_heads": [2, 4]},
        _images(56),
    ),
    "convnext": Architecture(
        "ConvNextForImageClassification",
        {"hidden_sizes": [48, 96, 192, 384], "depths": [1, 1, 3, 1]},
        _images(96),
    ),
    "resnet": Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 32, "hidden_sizes": [64, 128, 256, 512], "depths": [1, 2, 2, 1]},
        _images(64),
    ),
    "clip": Architecture(
        "CLIPModel", {"text_config": _TEXT, "vision_config": _PATCHES, "projection_dim": 64}, _pairs
    ),
}

_EXPERTS = _DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
DECODERS = {
    **{name: ARCHITECTURES[name] for name in ("llama", "gemma2", "mixtral")},
    "gpt2": Architecture("GPT2LMHeadModel", _TEXT, _text),
    "mistral": Architecture("MistralForCausalLM", _DECODER, _text),
    "qwen2": Architecture("Qwen2ForCausalLM", _DECODER | {"tie_word_embeddings": True}, _text),
    "qwen3": Architecture("Qwen3ForCausalLM", _DECODER, _text),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM", _EXPERTS | {"num_experts": 8}, _text),
    "gemma": Architecture("GemmaForCausalLM", _DECODER, _text),
    "gemma3": Architecture("Gemma3ForCausalLM", _DECODER, _text),
    "phi3": Architecture("Phi3ForCausalLM", _DECODER, _text),
    "glm4": Architecture("Glm4ForCausalLM", _DECODER, _text),
    "granite": Architecture("GraniteForCausalLM", _DECODER, _text),
    "starcoder2": Architecture("Starcoder2ForCausalLM", _DECODER, _text),
    "nemotron": Architecture("NemotronForCausalLM", _DECODER, _text),
    "gpt_neox": Architecture("GPTNeoXForCausalLM", _TEXT, _text),
    "falcon": Architecture("FalconForCausalLM", _TEXT, _text),
    "opt": Architecture("OPTForCausalLM", _TEXT | {"ffn_dim": 384}, _text),
}
"""Those that are also planned from their configs."""
