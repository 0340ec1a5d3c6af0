"""The names by which a column, or an axis of a study, edits a model or a GPU."""

from collections.abc import Mapping
from typing import Any

from shardwright.errors import InputError
from shardwright.hardware import Hardware
from shardwright.hardware.calibration import shared_calibration
from shardwright.hardware.mixed import MixedCluster
from shardwright.job.settings import SETTINGS
from shardwright.models.loading import AnyModel
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer

SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "vocab")
"""Those that every transformer has."""
GROUPED = {
    "experts": {"experts": "count", "top_k": "top_k", "moe_ffn": "ffn", "shared_ffn": "shared_ffn"},
    "latent_attention": {
        name: name for name in ("q_lora_rank", "kv_lora_rank", "rope_head_dim", "value_head_dim")
    },
}
"""For a field of `Transformer`, the names that edit its own fields. A runs file has the same."""
OWN_DIMENSIONS = (*SIZES, "sliding_window", "learned_positions")
DIMENSIONS = (*OWN_DIMENSIONS, *(name for names in GROUPED.values() for name in names))
SHAPE_FLAGS = ("gated_mlp", "tied_embeddings")

GPU_NUMBERS = tuple(
    name
    for name in Hardware.model_fields
    if name not in ("name", "calibrated", "architecture", "lacks")
)
FIGURES = tuple(name for name in GPU_NUMBERS if name not in SETTINGS)
"""The others are settings of the cluster, which a job lays over its GPU's."""


def edited_model(model: AnyModel, changes: Mapping[str, Any]) -> AnyModel:
    """With some of DIMENSIONS and SHAPE_FLAGS changed. None follows from another.

    >>> from shardwright import load_model
    >>> model = edited_model(load_model("mixtral-8x7b"), {"layers": 4, "experts": 16})
    >>> model.layers, model.experts.count, model.experts.top_k
    (4, 16, 2)
    """
    if not changes:
        return model
    if isinstance(model, Model):
        from shardwright.models.resizing import resized

        return resized(model, changes)
    if not isinstance(model, Transformer):
        raise InputError(
            f"{model.name} is a graph, with fixed shapes; leave out {', '.join(changes)}."
        )
    fields = dict(changes)
    for group, names in GROUPED.items():
        if not (used := [name for name in names if name in changes]):
            continue
        if (own := getattr(model, group)) is None:
            raise InputError(
                f"{model.name} has no {group.replace('_', ' ')}; leave out {', '.join(used)}, "
                "or start from a model that has."
            )
        fields[group] = own.replace(**{names[name]: fields.pop(name) for name in used})
    return model.replace(**fields)


def edited_gpu(gpu: Hardware | MixedCluster, changes: Mapping[str, Any]) -> Hardware:
    """With some of GPU_NUMBERS changed."""
    if isinstance(gpu, MixedCluster):
        raise InputError(
            f"{', '.join(changes)} is for one kind of GPU, but gpu is {gpu.as_one().name}. "
            "Give each kind a file of its own."
        )
    return gpu.replace(**changes) if changes else gpu


def with_edits(point: Mapping[str, Any], subject: str = "model") -> tuple[Any, dict[str, Any]]:
    """The model under `subject`, and the planner's keywords, with the names above applied."""
    keywords = dict(point)
    if figures := take(keywords, *FIGURES):
        keywords["gpu"] = edited_gpu(keywords["gpu"], figures)
        # A figure that is stated holds over a measured one, as network_gbps does.
        if source := keywords.get("calibration"):
            stated = {name: getattr(keywords["gpu"], name) for name in figures}
            keywords["calibration"] = shared_calibration(source).overruled(stated)
    return edited_model(keywords.pop(subject), take(keywords, *DIMENSIONS, *SHAPE_FLAGS)), keywords


def take(values: dict[str, Any], *names: str) -> dict[str, Any]:
    """Moves those of `names` that it has out of `values`."""
    return {name: values.pop(name) for name in names if name in values}
