"""The defaults that follow from other settings, and the recipes that cannot exist."""

from collections.abc import Mapping
from typing import Any

from shardwright.errors import InputError
from shardwright.job.declaring import plain_name
from shardwright.job.framework import Behaviour
from shardwright.job.settings import Recipe, partial_recipe
from shardwright.job.switches import SCALINGS
from shardwright.job.tuning import ADAPTED, members
from shardwright.models.storage import FOUR_BIT, STORAGE_BYTES, Quantization

LORA_SETTINGS = ("lora_rank", "lora_targets", "lora_dropout")

HABITS = {
    "dp_overlap": "overlaps_gradients",
    "param_gather_overlap": "overlaps_weight_gather",
    "pp_overlap": "overlaps_sends",
    "fp8_param_gather": "transformer_engine",
}
"""A profile's keys, where they are not named as the setting whose default they give."""
_USUAL_RANK = 16
_BY_MODULE = ("nf4", "int8", "gptq4")


def is_second_fsdp(recipe: Recipe, zero_stage: Any, pp: Any) -> Any:
    """Of Megatron, whose version 1 has neither a pipeline nor Muon."""
    return (zero_stage > 1) & ((pp > 1) | (recipe.optimizer == "muon"))


def method_of(said: Any) -> str:
    """Naming an adapter's rank or targets asks for adapters."""
    if said.method is not None:
        return str(said.method)
    if not said.lora_rank and said.lora_targets in (None, "none"):
        return "full"
    return "qlora" if said.weight_precision in FOUR_BIT else "lora"


def recipe_of(
    stated: Mapping[str, Any],
    behaviour: Behaviour,
    quantization: Quantization | None,
    *,
    has_microscaling: bool = False,
) -> Recipe:
    """What was stated, over what that implies, over the framework's habits."""
    said, fields = partial_recipe(stated), Recipe.model_fields
    required = (name for name in fields if fields[name].is_required())
    values = {name: getattr(behaviour, HABITS.get(name, name)) for name in required}
    values |= _of_switches(said, stated, behaviour, has_microscaling=has_microscaling)
    method = values["method"] = method_of(said)
    if method != "full" or said.forward_only:
        values["weight_precision"] = _frozen_storage(method, said, quantization)
    if method != "full":
        values |= {"lora_rank": _USUAL_RANK, "lora_targets": " ".join(ADAPTED), "lora_dropout": 0}
        values["gradient_precision"] = behaviour.adapter_precision
    elif (said.weight_precision or behaviour.weight_precision) == "bf16":
        values["gradient_precision"] = "bf16"
    elif behaviour.weight_precision == "bf16":
        values["gradient_precision"] = "fp32"
    # PyTorch's optimizers keep their state in the precision of what they train.
    trained = said.gradient_precision or values["gradient_precision"]
    if method == "full":
        trained = said.weight_precision or behaviour.weight_precision
    # With flat buffers, adapters and whatever is stepped on the host have an fp32 master anyway.
    on_host = "optimizer" in members(said.offload)
    has_master = behaviour.weight_shard_bytes > 0 and (method != "full" or on_host)
    if trained == "bf16" and not said.forward_only and not has_master:
        values["optimizer"] = "adam_bf16"
    # These libraries replace linear modules, so each expert has to be one.
    if behaviour.runs_peft and (said.weight_precision or values["weight_precision"]) in _BY_MODULE:
        values["grouped_gemm"] = False
    if plain_name(stated.get("precision", "")) == "amp":
        values["autocast"] = True
    if said.mean_seq_len is not None:
        values["packed"] = False

    values |= stated
    if said.attention_backend == "unfused":
        values["attention"] = "unfused"
    recipe = Recipe(**values)
    _check(recipe)
    return recipe.replace(**dict.fromkeys(LORA_SETTINGS)) if _has_idle_adapters(recipe) else recipe


def _of_switches(
    said: Any, stated: Mapping[str, Any], behaviour: Behaviour, *, has_microscaling: bool
) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if said.precision == "fp8":
        usual = "mxfp8" if has_microscaling else "tensorwise"
        named = SCALINGS.get(plain_name(stated["precision"]))
        if named and said.fp8_recipe not in (None, named):
            raise InputError(
                f"precision {stated['precision']} means fp8_recipe {named}, but that is "
                f"{said.fp8_recipe}. Use precision fp8, or leave fp8_recipe out."
            )
        values["fp8_recipe"] = named or usual
    elif said.precision != "fp4":
        values["fp8_param_gather"] = False
    if said.cross_entropy is not None:
        values["loss"] = "fused" if said.cross_entropy == "te" else "plain"
    elif said.deterministic and behaviour.transformer_engine:  # Megatron then has no fused loss
        values["loss"] = "plain"
    if said.attention_backend in ("flash", "fused"):
        values["attention"] = "flash"
    # Megatron gathers weights early only if it also reduces gradients early.
    never = behaviour.transformer_engine and not behaviour.overlaps_gradients
    if said.dp_overlap is False or (never and said.dp_overlap is None):
        values["param_gather_overlap"] = False
    return values


def _has_idle_adapters(recipe: Recipe) -> bool:
    return recipe.method == "full" and any(getattr(recipe, n) is not None for n in LORA_SETTINGS)


def _frozen_storage(method: str, said: Any, quantization: Quantization | None) -> str:
    if quantization and (method != "qlora" or quantization.storage in FOUR_BIT):
        return quantization.storage
    if method == "qlora":
        return "nf4"
    return "fp32" if said.precision == "fp32" else "bf16"


def _check(recipe: Recipe) -> None:
    weights, offloads = recipe.weight_precision, recipe.offloads
    if recipe.method == "full" and STORAGE_BYTES[weights] < 2 and not recipe.forward_only:
        fix = "precision fp8 for fp8 products, or " * (weights == "fp8")
        adapters = "qlora" if weights in FOUR_BIT else "lora"
        raise InputError(
            f"weight_precision is {weights!r}, but method is 'full', and an update is too small "
            f"to change a quantized weight. Use {fix}method {adapters}, or bf16 or fp32 weights."
        )
    if recipe.method == "qlora" and STORAGE_BYTES[weights] >= 2:
        raise InputError(
            f"method is 'qlora', which trains on quantized weights, but weight_precision is "
            f"{weights!r}. Use method lora, or leave weight_precision out."
        )
    if recipe.method != "full" and not (recipe.lora_rank and recipe.targets & set(ADAPTED)):
        raise InputError(
            f"method is {recipe.method!r}, but lora_rank is {recipe.lora_rank} and lora_targets is "
            f"{recipe.lora_targets!r}. Give a rank above 0, and some of {' '.join(ADAPTED)}."
        )
    if {"optimizer", "paged_optimizer"} <= offloads:
        raise InputError(
            f"offload is {recipe.offload!r}, but an optimizer is either paged or on the host. "
            "Keep one of them."
        )
    if recipe.cross_entropy and (recipe.cross_entropy == "te") != (recipe.loss == "fused"):
        raise InputError(
            f"cross_entropy is {recipe.cross_entropy!r}, but loss is {recipe.loss!r}. Only te is a "
            "fused loss; leave one of them out."
        )
    if len(recipe.graphed) > 1 and recipe.graphed & {"layers", "full_iteration"}:
        raise InputError(
            f"cuda_graphs is {recipe.cuda_graphs!r}. Give layers or full_iteration alone, or only "
            "modules."
        )
    if recipe.packed and recipe.mean_seq_len is not None:
        raise InputError(
            "mean_seq_len is for padded batches, but packed is true. Leave one of them out; for "
            "the length of packed documents, give document_len."
        )
    if not recipe.packed and recipe.document_len is not None:
        raise InputError("document_len is for packed batches, but these are padded. Leave it out.")
