"""Where a model's weights are, its constants, and what transformers and PEFT do with its type."""

from dataclasses import dataclass, field
from typing import Annotated, TypeAlias

from pydantic import ConfigDict, Field, with_config

from shardwright.models.numerics import Numerics

NO_SDPA = {
    *("granite_swa", "granitemoe_swa", "gpt_oss", "mimo_v2_flash", "vaultgemma", "gemma2"),
    *("bloom", "deepseek_v4"),
}
NO_FLASH = {
    *("llama4", "llama4_text", "bloom", "deepseek_v32", "glm_moe_dsa", "deepseek_v4", "gemma3"),
    "step3p7",
}
ALWAYS_MASKED = {"falcon"}
"""These give SDPA a mask even where it needs none."""
DOUBLED_RANK = {
    *("mixtral", "minimax_m2", "olmoe", "flex_olmo", "hunyuan_v1_moe", "qwen2_moe", "qwen3_moe"),
    *("ernie4_5_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "sarvam_mla", "glm4_moe"),
    *("glm4_moe_lite", "glm_moe_dsa", "solar_open", "dots1", "exaone_moe", "mellum", "afmoe"),
    "qwen3_next",
}
"""PEFT takes the names of gate and up for these models' experts too, at twice the rank."""


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Checkpoint:
    """No part of the model's shape, so models that differ only in this are equal."""

    path: str = field(default="", compare=False)
    """A Hugging Face id, or a folder. Empty is unknown, here and below."""
    model_type: str = field(default="", compare=False)
    numerics: Numerics | None = field(default=None, compare=False)

    @property
    def has_sdpa(self) -> bool:
        return self.model_type not in NO_SDPA

    @property
    def usual_attention(self) -> str:
        """The `attn_implementation` that transformers picks."""
        return "sdpa" if self.has_sdpa else "eager"

    @property
    def has_flash(self) -> bool:
        return self.model_type not in NO_FLASH

    @property
    def doubles_expert_rank(self) -> bool:
        return self.model_type in DOUBLED_RANK or not self.model_type


UNKNOWN_CHECKPOINT = Checkpoint()

Unpriced: TypeAlias = Annotated[Checkpoint, Field(exclude=True, repr=False)]
