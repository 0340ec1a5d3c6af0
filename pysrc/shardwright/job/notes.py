"""What a job's prediction takes for granted."""

from collections.abc import Container, Iterator, Sequence

from shardwright.hardware import Hardware
from shardwright.hardware.host import host_notes
from shardwright.job.framework import Behaviour
from shardwright.job.settings import Recipe
from shardwright.models.graph import LayerGraph
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model
from shardwright.models.parts import Embedding
from shardwright.models.storage import STORAGE_BYTES

_MEASURED = ("nf4", "gptq4")


def of_unsaid_inputs(
    model: Model, recipe: Recipe, given: Container[str], seq_len: int | None
) -> Iterator[str]:
    if recipe.objective == "distill" and "teacher" not in given:
        yield "No teacher was given, so it is taken to be a frozen copy of the model."
    if model.encoders and "encoder_tokens" not in given:
        if (patches := model.encoder_tokens) is None:
            yield "The encoder's input is taken to be seq_len long; encoder_tokens changes that."
        else:
            yield (
                f"Each sample is taken to hold one image of "
                f"{int(model.encoder_len(seq_len)) if seq_len else patches:,} patches; "
                "encoder_tokens changes that, and 0 is for text alone."
            )
    tables = (part for part in model.embedding.parts if isinstance(part, Embedding))
    if any(0 < table.positions < (seq_len or 0) for table in tables):
        yield "seq_len is longer than the model's table of learned positions."


def of_model(model: AnyModel, recipe: Recipe, given: Container[str]) -> Iterator[str]:
    """With its parts' own, and less the advice to set `mtp_layers` once it is set."""
    said = "mtp_layers" in given
    yield from (note for note in model.notes if not (said and "mtp_layers adds" in note))
    if isinstance(model, Model):
        yield from {part.note: None for unit in model.units for part in unit.parts if part.note}
    stored = None if isinstance(model, LayerGraph) else model.quantization
    if stored and recipe.weight_precision == stored.storage == "gptq4" and stored.method != "gptq":
        yield f"The checkpoint's {stored.method} weights are priced as GPTQ's."
    if stored and recipe.weight_precision != stored.storage:
        yield (
            f"The checkpoint is in {stored.storage}, but its weights are priced in "
            f"{recipe.weight_precision}, as they would be once converted."
        )


def of_hardware(kinds: Sequence[Hardware], recipe: Recipe) -> Iterator[str]:
    for gpu in kinds:
        yield from gpu.notes
        if recipe.uses_host:
            yield from host_notes(gpu)
    if "paged_optimizer" in recipe.offloads:
        yield (
            "The paged state is taken to cross the host link at every step. It is faster where "
            "the GPU has room to keep it."
        )
    if len({gpu.is_amd for gpu in kinds}) > 1:
        yield "NCCL and RCCL cannot talk to each other, so this needs another transport."


def of_training(model: Model, recipe: Recipe, behaviour: Behaviour) -> Iterator[str]:
    if not recipe.packed and recipe.mean_seq_len is None:
        yield "Padded batches are timed as if all were seq_len long; mean_seq_len changes that."
    if recipe.objective == "dpo":
        reference = "a frozen copy" if recipe.method == "full" else "the model without its adapters"
        yield (
            f"Each sample is a chosen and a rejected sequence, and the reference is {reference}. "
            "DPO is counted, not measured."
        )
    if recipe.objective == "distill":
        yield "The teacher runs on the same GPUs, sharded alike. That is counted, not measured."
    if recipe.frozen_layers and model.embedding.tuning.table != "frozen":
        yield "The embedding trains, so gradients still pass through the frozen layers."
    if model.tied_embeddings and len(recipe.frozen_parts & {"embedding", "head"}) == 1:
        yield "The embedding and the head share their table, so both are frozen."
    if recipe.targets:
        yield from _adapter_notes(model, recipe)
    if STORAGE_BYTES[recipe.weight_precision] < 2 and recipe.weight_precision not in _MEASURED:
        yield (
            f"Weights in {recipe.weight_precision} are priced as unpacked for each product, unless "
            "that runs in their precision. No measured run checks it."
        )
    if model.cuts("experts"):
        yield from _expert_notes(recipe, behaviour)
        if recipe.routing_imbalance == 1 and recipe.routing == "learned":
            yield (
                "Routing is taken as learned: ranks wait for the busiest, but memory is taken as "
                "balanced. routing and routing_imbalance change that."
            )


def _adapter_notes(model: Model, recipe: Recipe) -> Iterator[str]:
    if any(unit.tower_tp and unit.tuning.adapters for unit in model.units):
        yield "The tower's blocks take adapters too; frozen tower leaves them out."
    from shardwright.models.parts.scan import Scan

    scans = any(isinstance(part, Scan) for unit in model.units for part in unit.parts)
    if scans and recipe.targets & set("qkv"):
        yield "In linear-attention and Mamba layers, q, k and v are one adapter on the input."


def _expert_notes(recipe: Recipe, behaviour: Behaviour) -> Iterator[str]:
    if not recipe.grouped_gemm:
        yield (
            "Experts run in a loop, each as its own modules, as in transformers 4. One measured "
            "run with 128 experts under ZeRO-3 took over three times its prediction."
        )
    else:
        yield (
            "Experts are taken to run in grouped kernels; grouped_gemm=false prices a loop over "
            "them, as in transformers 4."
        )
    if behaviour.runs_peft and recipe.weight_precision in ("nf4", "int8"):
        yield (
            "Experts are priced as quantized, but bitsandbytes leaves the fused experts of "
            "transformers 5 in 16 bits. This needs transformers 4, or a tool that quantizes them."
        )
