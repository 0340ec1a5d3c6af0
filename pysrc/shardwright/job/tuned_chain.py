"""Applies a recipe to a model's units: which train, which are packed, and which take adapters."""

from collections.abc import Callable
from functools import cache
from typing import Any

from shardwright.errors import InputError
from shardwright.job.framework import Behaviour
from shardwright.job.settings import Recipe
from shardwright.job.tuning import ADAPTED
from shardwright.models.model import Model, Unit
from shardwright.models.parts import Attention, Kernels, Norm, Part
from shardwright.models.parts.tuning import Adapters, Tuning
from shardwright.models.storage import STORAGE_BYTES, Storage
from shardwright.models.tuned import tuned, unit_targets


def kernels_of(recipe: Recipe, behaviour: Behaviour, *, masked: bool) -> Kernels:
    scalings: dict[str, Any] = {"fp8": recipe.fp8_recipe, "fp4": "nvfp4"}
    return Kernels(
        value_bytes=4 if recipe.precision == "fp32" else 2,
        scaling=scalings.get(recipe.precision),
        attention="unfused" if recipe.attention == "unfused" else "flash",
        loss=recipe.loss,
        plain_ops=behaviour.plain_ops and not recipe.compiled,
        vocab_multiple=behaviour.vocab_multiple,
        triton=recipe.kernels == "triton",
        grouped_gemm=recipe.grouped_gemm,
        runs_peft=behaviour.runs_peft,
        transformer_engine=behaviour.transformer_engine,
        plain_tp=behaviour.plain_tp,
        fp8_attention=recipe.fp8_attention and recipe.precision in ("fp8", "fp4"),
        dispatcher=recipe.dispatcher,
        routing=recipe.routing,
        routing_nodes=recipe.routing_nodes,
        fused_grouped_mlp=recipe.fused_grouped_mlp,
        cross_entropy=recipe.cross_entropy,
        deterministic=recipe.deterministic,
        recomputed=recipe.recomputed_modules,
        graphed=recipe.graphed,
        masked_attention=masked,
    )


def model_targets(model: Model) -> list[str]:
    return [name for name in ADAPTED if any(name in unit_targets(u) for u in model.units[2:])]


def tuned_chain(model: Model, recipe: Recipe, behaviour: Behaviour) -> Model:
    """The model itself, if all of it trains as in pre-training."""
    model = _with_dropout(_within_documents(model, recipe.document_len), recipe.dropout)
    usual, frozen = _usual_tuning(model, recipe), recipe.frozen_parts
    if usual == Tuning(storage=usual.storage) and not (frozen or recipe.frozen_layers):
        return model
    _check(model, recipe)
    if model.tied_embeddings and frozen & {"embedding", "head"}:
        frozen |= {"embedding", "head"}

    def end(unit: Unit, name: str) -> Unit:
        if f"+{name}" in recipe.targets:
            return tuned(unit, usual._replace(table="copied"))
        if name not in frozen:
            return tuned(unit, usual)
        return tuned(unit, usual._replace(table="frozen", trains=usual.trains and name == "head"))

    embedding = end(model.embedding, "embedding")
    # Whether a gradient is needed so far, in the text and in a tower, which reads pixels.
    needed = {False: embedding.tuning.table != "frozen", True: False}
    idle = usual._replace(trains=False, adapters=None)
    made: dict[tuple[int, Tuning], Unit] = {}
    blocks, layer = [], 0
    for unit in model.blocks:
        in_tower, encodes = bool(unit.tower_tp), unit.tokens == "encoder" or bool(unit.tower_tp)
        stays = "tower" in frozen if encodes else layer < recipe.frozen_layers
        layer += not encodes
        own = idle if stays else usual
        if not stays and (not in_tower or model.encoder_tokens != 0):
            needed[in_tower] = needed[False] = True
        if not needed[in_tower] and stays:
            forced = behaviour.runs_peft and not in_tower
            own = own._replace(backward="recomputed" if forced else "never")
        if (id(unit), own) not in made:
            made[id(unit), own] = tuned(unit, own._replace(packed=None) if in_tower else own)
        blocks.append(made[id(unit), own])
    return model.replace(embedding=embedding, blocks=blocks, head=end(model.head, "head"))


def second_model(chain: Model, recipe: Recipe, teacher: Model | None) -> Model | None:
    """The reference or the teacher, which only runs forward. Without one, it is `chain` frozen."""
    if teacher is not None and recipe.objective != "distill":
        raise InputError(
            f"a teacher is for objective distill, but that is {recipe.objective!r}. Set it, or "
            "leave teacher out."
        )
    if recipe.objective == "sft":
        return None
    if recipe.forward_only:
        raise InputError(f"objective {recipe.objective} trains, so leave it or forward_only out.")
    if teacher is None:
        return _each_unit(chain, lambda unit: _frozen(unit, unit.tuning))
    stored = teacher.quantization
    tuning = Tuning(
        packed=stored.storage if stored else None,
        packs_experts_only=bool(stored and stored.experts_only),
    )
    teacher = _within_documents(teacher, recipe.document_len)
    if chain.encoder_tokens is not None or teacher.encoders:
        teacher = teacher.replace(encoder_tokens=recipe.encoder_tokens or 0)
    return _each_unit(teacher, lambda unit: _frozen(unit, tuning))


def _frozen(unit: Unit, tuning: Tuning) -> Unit:
    packed = None if unit.tower_tp else tuning.packed
    return tuned(unit, tuning._replace(trains=False, table="frozen", adapters=None, packed=packed))


def _each_unit(model: Model, change: Callable[[Unit], Unit]) -> Model:
    units = [change(unit) for unit in model.units]
    blocks = [units[at] for at in model.layer_unit]
    return model.replace(embedding=units[0], head=units[1], blocks=blocks)


def _usual_tuning(model: Model, recipe: Recipe) -> Tuning:
    """That of a block which is not named as frozen."""
    weights, wide = recipe.weight_precision, recipe.precision == "fp32"
    if recipe.method == "full" and not recipe.forward_only:
        widens = recipe.autocast and weights == "fp32" and not wide
        return Tuning(storage="fp32" if wide or widens else "bf16", wide_stream=widens)
    if recipe.method == "full" and STORAGE_BYTES[weights] == (4 if wide else 2):
        return Tuning()
    upcast = weights == "fp32" or recipe.upcast_frozen
    adapters = None
    if recipe.lora_rank:
        storage: Storage = "fp32" if wide else recipe.gradient_precision
        adapters = Adapters(
            recipe.lora_rank,
            recipe.targets,
            storage,
            bool(recipe.lora_dropout),
            recipe.autocast,
            model.checkpoint.doubles_expert_rank,
        )
    stored = model.quantization
    return Tuning(
        trains=False,
        table="frozen",
        storage="fp32" if upcast or wide else "bf16",
        packed=weights,
        packs_experts_only=bool(stored and stored.experts_only and stored.storage == weights),
        adapters=adapters,
        wide_stream=upcast and not wide,
    )


def _check(model: Model, recipe: Recipe) -> None:
    has = model_targets(model) if recipe.targets else []
    if lacking := [name for name in ADAPTED if name in recipe.targets and name not in has]:
        raise InputError(
            f"lora_targets has {' and '.join(lacking)}, but {model.name} has no such layer. "
            + (f"Choose among {' '.join(has)}." if has else "None of its layers takes an adapter.")
        )
    layers = sum(unit.tokens != "encoder" and not unit.tower_tp for unit in model.blocks)
    if recipe.frozen_layers > (most := layers - (recipe.method != "full")):
        raise InputError(
            f"frozen_layers is {recipe.frozen_layers}, but {model.name} has {layers} blocks"
            f"{', and one must hold adapters' * (most < layers)}. Give {most} at most."
        )
    if "tower" in recipe.frozen_parts and layers == model.layers:
        raise InputError(f"frozen has tower, but {model.name} has no tower. Leave it out.")
    for name in sorted(name for name in recipe.frozen_parts if f"+{name}" in recipe.targets):
        raise InputError(f"frozen has {name}, but lora_targets has +{name}. Keep one of them.")


def _with_dropout(model: Model, rate: float | None) -> Model:
    """On attention's scores and on each residual branch. A tower keeps its own."""
    if rate is None:
        return model

    @cache
    def dropped(part: Part) -> Part:
        has_it = isinstance(part, Attention) or (isinstance(part, Norm) and part.module != "head")
        return part.replace(dropout=rate > 0) if has_it else part

    return _each_unit(
        model, lambda u: u if u.tower_tp else u.replace(parts=list(map(dropped, u.parts)))
    )


def _within_documents(model: Model, document_len: int | None) -> Model:
    """Attention's work is that of documents which all have the mean length."""
    if document_len is None:
        return model

    @cache
    def masked(part: Part) -> Part:
        if not isinstance(part, Attention) or not part.causal:
            return part
        return part.replace(chunk=min(part.chunk or document_len, document_len))

    return _each_unit(model, lambda unit: unit.replace(parts=list(map(masked, unit.parts))))
