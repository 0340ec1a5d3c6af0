"""What a job runs in place of a default that its GPU lacks."""

from collections.abc import Mapping
from typing import Any

from shardwright.hardware import Hardware
from shardwright.job.declaring import plain_name
from shardwright.job.framework import Behaviour
from shardwright.job.settings import Recipe

_KERNELS = {"efficient": "PyTorch's memory-efficient kernel", "unfused": "unfused"}


def fallbacks(gpu: Hardware, behaviour: Behaviour, stated: Mapping[str, Any]) -> dict[str, str]:
    """Settings of the recipe. What was asked for outright stays, to be refused."""
    taken = {}
    # Mixed precision names no format, so it means whichever the GPU has.
    precision = str(plain_name(stated.get("precision", "mixed")))
    if "bf16" in gpu.lacks and precision in ("mixed", "amp"):
        taken["precision"] = "fp16"
    usual_flash = behaviour.attention == "flash" and "attention" not in stated
    if "flash_attention" in gpu.lacks and usual_flash:
        # The memory-efficient kernel is PyTorch's own; Transformer Engine has no such fallback.
        taken["attention"] = "unfused" if behaviour.attention_kernel == "native" else "efficient"
    return taken


def fallback_notes(gpu: Hardware, recipe: Recipe, taken: Mapping[str, str]) -> list[str]:
    notes = []
    if "precision" in taken:
        notes.append(f"{gpu.name} has no bf16, so precision is fp16, which needs loss scaling.")
    if kernel := taken.get("attention"):
        notes.append(f"{gpu.name} has no flash attention, so attention is {_KERNELS[kernel]}.")
    if "tf32" in gpu.lacks and recipe.precision == "fp32":
        notes.append(f"{gpu.name} has no TF32, so fp32 products run at the plain fp32 rate.")
    return notes
