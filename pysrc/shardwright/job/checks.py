"""What a model cannot be asked."""

from collections.abc import Container

from shardwright.errors import InputError
from shardwright.job.settings import Recipe
from shardwright.models.graph import LayerGraph
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model

_IN_THE_MODULE = "Do it to the module before it is captured, or give a transformer by name."
_NOT_FOR_GRAPHS = {
    "method": _IN_THE_MODULE,
    "frozen": _IN_THE_MODULE,
    "frozen_layers": _IN_THE_MODULE,
    **dict.fromkeys(
        ("objective", "mean_seq_len", "document_len"),
        "Leave it out, or give a transformer by name.",
    ),
}
_DEFAULTS = {name: Recipe.model_fields[name].default for name in _NOT_FOR_GRAPHS}


def check_graph_recipe(name: str, recipe: Recipe, given: Container[str]) -> None:
    for setting, fix in _NOT_FOR_GRAPHS.items():
        if (value := getattr(recipe, setting)) != _DEFAULTS[setting]:
            raise InputError(
                f"{setting} is {value!r}, but {name} is a layer graph, which is priced as it was "
                f"recorded. {fix}"
            )
    if "teacher" in given:
        raise InputError(f"{name} is a layer graph, so leave teacher out.")
    if recipe.precision in ("fp8", "fp4"):
        raise InputError(
            f"precision is {recipe.precision!r}, but {name} is a layer graph, which is priced in "
            "16 or 32 bits. Use bf16, or give a transformer by name."
        )
    if recipe.graphed - {"layers", "full_iteration"}:
        raise InputError(
            f"cuda_graphs is {recipe.cuda_graphs!r}, but {name} is a layer graph, which has no "
            "such modules. Use layers or full_iteration."
        )


def check_transformer_recipe(name: str, recipe: Recipe) -> None:
    if recipe.optimizer == "none":
        raise InputError(
            f"optimizer is 'none', which times a layer graph's two passes alone, but {name} is a "
            "transformer. Name an optimizer, such as adam."
        )


def check_encoder(model: Model, seq_len: int | None) -> None:
    """With `seq_len`, also that the sequence holds the image."""
    tokens = model.encoder_tokens
    if tokens == 0 and not all(unit.tower_tp for unit in model.encoders):
        raise InputError(
            f"encoder_tokens is 0, but {model.name}'s decoder reads its encoder's output. "
            "Give the length of the encoder's input."
        )
    if tokens and seq_len and (most := int(model.encoder_len(seq_len))) < tokens:
        raise InputError(
            f"encoder_tokens is {tokens:,}, but seq_len holds the image's tokens too, so at most "
            f"{most:,} patches fit. Change one of them."
        )


def check_seq_len(model: AnyModel, seq_len: object) -> None:
    if isinstance(model, LayerGraph) and seq_len is not None:
        raise InputError(f"{model.name} is a graph, with fixed shapes; leave out seq_len.")
    if not isinstance(model, LayerGraph) and seq_len is None:
        raise InputError(
            f"seq_len is missing; {model.name} is a transformer, so give its sequence length."
        )
