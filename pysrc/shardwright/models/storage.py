"""The formats that weights are stored in."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from shardwright.files.checked import Checked

Storage: TypeAlias = Literal["fp32", "bf16", "fp8", "int8", "nf4", "gptq4", "fp4"]

STORAGE_BYTES: dict[Storage, float] = {
    "fp32": 4,
    "bf16": 2,
    "fp8": 1,
    "int8": 1,
    "nf4": 0.5 + 1 / 64 + 4 / (64 * 256),  # an 8-bit scale for 64, whose own scale is in fp32
    "gptq4": 0.5 + 2.5 / 128,  # a 16-bit scale and a 4-bit zero for 128
    "fp4": 0.5 + 1 / 16,  # NVFP4's 8-bit scale for 16; MXFP4's is for 32
}
"""For each weight, with its share of the scales."""

FOUR_BIT: tuple[Storage, ...] = ("nf4", "gptq4", "fp4")


class Quantization(Checked):
    """How a checkpoint stores the weights of its blocks' linear layers."""

    storage: Storage
    experts_only: bool = False
    method: str = "gptq"
    """As the config names it. It tells the formats apart that are priced as gptq4."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Quantization | None":
        """From a `quantization_config`. None if its format is not one of ours."""
        if (storage := _storage(config)) is None:
            return None
        lists = ("modules_to_not_convert", "ignore", "exclude_modules", "llm_int8_skip_modules")
        kept = [str(name) for key in lists for name in _listed(config.get(key))]
        attention_is_kept = any("attn" in name and "vis" not in name for name in kept)
        is_mxfp4 = config.get("quant_method") == "mxfp4"
        experts_only = is_mxfp4 or (storage != "fp8" and attention_is_kept)
        named = {"method": str(config.get("quant_method")).lower()} if storage == "gptq4" else {}
        return cls(storage=storage, experts_only=experts_only, **named)


def _storage(config: Mapping[str, Any]) -> Storage | None:
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "nf4" if config.get("load_in_4bit") else "int8"
    named = " ".join(str(config.get(key)) for key in ("quant_method", "quant_algo", "format"))
    if "fp4" in named.lower() or "fp8" in named.lower():
        return "fp4" if "fp4" in named.lower() else "fp8"
    groups = config.get("config_groups")  # compressed-tensors
    first = next(iter(groups.values()), None) if isinstance(groups, Mapping) else None
    weights = first.get("weights") if isinstance(first, Mapping) else config
    if not isinstance(weights, Mapping):
        return None
    bits, is_float = weights.get("num_bits", weights.get("bits")), weights.get("type") == "float"
    if bits == 4:
        return "fp4" if is_float else "gptq4"
    if bits == 8:
        return "fp8" if is_float else "int8"
    return None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


ALLOCATION_BYTES = 512
"""PyTorch's CUDA allocator rounds each block up to a multiple of this."""


def allocated(size_bytes: Any) -> Any:
    """
    >>> allocated(0), allocated(1), allocated(1024)
    (0, 512, 1024)
    """
    return -(-size_bytes // ALLOCATION_BYTES) * ALLOCATION_BYTES
