"""Changes a dimension in every part of a chain that has it. A vision tower stays as it is."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

from shardwright.errors import InputError
from shardwright.models import parts
from shardwright.models.model import MAX_LAYERS, Model, Unit

_HIDDEN = {"hidden": "hidden"}
_QUERIES = {"heads": "heads", "window": "sliding_window"}
_LATENT = ("q_lora_rank", "kv_lora_rank", "rope_head_dim")
_DIMENSION_OF_FIELD: dict[type, dict[str, str]] = {
    parts.Embedding: _HIDDEN | {"vocab": "vocab", "positions": "learned_positions"},
    parts.Head: _HIDDEN | {"vocab": "vocab", "tied": "tied_embeddings"},
    parts.Attention: _HIDDEN
    | _QUERIES
    | {n: n for n in ("kv_heads", "head_dim", "value_head_dim")},
    parts.LatentAttention: {name: name for name in _LATENT},
    parts.CompressedAttention: _HIDDEN | _QUERIES | {"q_lora_rank": "q_lora_rank"},
    parts.Indexer: _HIDDEN | {"q_lora_rank": "q_lora_rank"},
    parts.RelativeBias: {"heads": "heads"},
    parts.Mlp: _HIDDEN | {"ffn": "ffn", "gated": "gated_mlp"},
    parts.RoutedExperts: {"ffn": "moe_ffn", "count": "experts", "top_k": "top_k"},
    parts.LatentExperts: {"hidden": "latent", "outer": "hidden"},
    parts.ExtraTensors: {"dropped": "ffn"},
    parts.Projector: {"inputs": "hidden", "outputs": "hidden"},
    parts.Weights: {},
    **dict.fromkeys((parts.Norm, parts.HyperConnection, parts.AttentionResidual), _HIDDEN),
    **dict.fromkeys((parts.Mamba1, parts.Mamba2, parts.GatedDeltaNet), _HIDDEN),
    **dict.fromkeys((parts.GatedConvolution, parts.KeyCompressor), _HIDDEN),
}
"""A part has the entries of its base classes too, unless its own overrule them."""

_MOST_LEADING_LAYERS = 8
_FIX = "Edit its config.json, and give each version as a model."


def resized(model: Model, changes: Mapping[str, Any]) -> Model:
    """The names are a `Transformer`'s. `layers` continues the pattern of its blocks."""
    tower, blocks = model.blocks[: model.tower_layers], model.blocks[model.tower_layers :]
    sizes = {name: value for name, value in changes.items() if name != "layers"}
    if "layers" in changes:
        blocks = _continued(model, changes["layers"])
    distinct = {id(unit): unit for unit in (model.embedding, model.head, *blocks)}
    for name in sizes:
        _check_one_value(model.name, list(distinct.values()), name)
    hidden = model.embedding.width
    units = {key: _resized_unit(unit, sizes, hidden) for key, unit in distinct.items()}
    return model.replace(
        embedding=units[id(model.embedding)],
        blocks=(*tower, *(units[id(block)] for block in blocks)),
        head=units[id(model.head)],
    )


def _fields(part: parts.Part, unit: Unit) -> Iterator[tuple[str, str]]:
    """Each that is in use, with its dimension."""
    found: dict[str, str] = {}
    for kind in reversed(type(part).__mro__):
        found |= _DIMENSION_OF_FIELD.get(kind, {})
    has_experts = any(isinstance(other, parts.RoutedExperts) for other in unit.parts)
    for field, name in found.items():
        if (value := getattr(part, field)) or value is False:
            yield field, "shared_ffn" if name == "ffn" and has_experts else name


def _check_one_value(model_name: str, units: Sequence[Unit], name: str) -> None:
    values = set()
    for unit in units:
        for part in unit.parts:
            if not isinstance(part, tuple(_DIMENSION_OF_FIELD)):
                raise InputError(
                    f"{model_name} has a {part.kind()} part, which {name} cannot resize. {_FIX}"
                )
            values |= {getattr(part, field) for field, of in _fields(part, unit) if of == name}
    if not values:
        raise InputError(f"{model_name} has no {name}; leave it out, or take a model that has.")
    if len(values) > 1:
        listed = " and ".join(map(str, sorted(values)))
        raise InputError(f"{name} is for one value, but {model_name} has {listed}. {_FIX}")


def _resized_unit(unit: Unit, sizes: Mapping[str, Any], hidden: int) -> Unit:
    members = []
    for part in unit.parts:
        own = {field: sizes[name] for field, name in _fields(part, unit) if name in sizes}
        members.append(part.replace(**own) if own else part)
    new = sizes.get("hidden", hidden)  # a unit may hand on several streams of that width
    sends = unit.sends and tuple(values * new / hidden for values in unit.sends)
    return unit.replace(parts=members, width=unit.width * new // hidden, sends=sends)


def _continued(model: Model, layers: Any) -> tuple[Unit, ...]:
    """A few leading blocks may differ from the pattern, as DeepSeek's dense ones do."""
    if layers not in range(1, MAX_LAYERS + 1):
        raise InputError(f"layers is {layers!r}; it must be a whole number from 1 to {MAX_LAYERS}.")
    blocks, kinds = model.blocks[model.tower_layers :], model.layer_unit[model.tower_layers :]
    if layers == len(blocks):
        return blocks
    for leading in range(min(len(kinds) // 2, _MOST_LEADING_LAYERS) + 1):
        rest = kinds[leading:]
        for period in range(1, max(len(rest) // 2, 1) + 1):
            if rest[period:] == rest[:-period]:
                repeats = islice(cycle(blocks[leading : leading + period]), int(layers))
                return (*blocks[:leading], *repeats)[: int(layers)]
    raise InputError(f"layers is {layers}, but {model.name}'s follow no one pattern. {_FIX}")
