"""A model as layers in the order of its forward pass."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.files.display import Displayed, Section
from shardwright.files.envelope import save_document
from shardwright.files.text import PathLike
from shardwright.models.graph.columns import Records, layer_columns, timing_columns
from shardwright.models.graph.layer import Kind, Layer, Tensor, Timing, format_shape

MAX_LAYERS = 100_000
GRAPH_KIND = "layer-graph"

Precision: TypeAlias = Literal["fp32", "mixed"]
"""`mixed` computes in 16 bits."""


@dataclass(frozen=True, kw_only=True, repr=False)
class LayerGraph(Displayed):
    """Layers, each after those that it reads. Layers that nothing reads are the outputs."""

    name: str
    layers: tuple[Layer, ...]
    inputs: tuple[Tensor, ...] = ()
    """The data that a step is given."""
    measured_on: str | None = None
    """The device that the layers' times come from."""
    measured_precision: Precision | None = None
    captured_in_fp32: bool = False
    """Then it lacks any fp32 copies that the module would make of 16-bit tensors."""
    recasts_inputs: bool = False
    """It asks its weights for their dtype. FSDP2's shards say fp32, so it may widen its inputs."""
    fp32_arguments: tuple[Tensor, ...] = ()
    """The 16-bit copies that FSDP2 would make of them, each named after the module that gets it."""
    notes: tuple[str, ...] = ()
    """What a result that rests on this graph should say."""

    def __post_init__(self) -> None:
        check_layer_count(len(self.layers), self.name)
        ids: set[int] = set()
        for position, layer in enumerate(self.layers):
            if layer.id in ids:
                raise InputError(f"{layer.label} repeats an id; give each layer its own.")
            ids.add(layer.id)
            self._check_inputs(position, layer)

    def _check_inputs(self, position: int, layer: Layer) -> None:
        for source, shape in zip(layer.inputs, layer.input_shapes, strict=False):
            if source >= position:
                raise InputError(
                    f"{layer.label} reads the layer at position {source}, which does not come "
                    "before it. Remove the cycle, or put each layer after its inputs."
                )
            if (given := self.layers[source]).output_shape != shape:
                raise InputError(
                    f"{layer.label} expects {format_shape(shape)} from {given.label}, which "
                    f"gives {format_shape(given.output_shape)}. Make the two shapes agree."
                )

    def __len__(self) -> int:
        return len(self.layers)

    def __repr__(self) -> str:
        return f"<LayerGraph {self.name}: {len(self)} layers, {self.parameter_count:,} parameters>"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def parameter_count(self) -> int:
        return sum(layer.parameter_count for layer in self.layers)

    @cached_property
    def stored_in_half(self) -> bool:
        """Whether most of its weights are narrower than fp32 in the module itself."""
        weights = (parameter for layer in self.layers for parameter in layer.parameters)
        narrow = sum(p.values for p in weights if (p.value_bytes or 4) < 4)
        return 2 * narrow > self.parameter_count

    @cached_property
    def embeds_tokens(self) -> bool:
        """Whether it looks up a sequence for each sample, and not just a label or positions."""
        tables = (layer for layer in self.layers if layer.kind == Kind.EMBEDDING)
        return any(own.per_sample and math.prod(own.output_shape[:-1]) > 1 for own in tables)

    @cached_property
    def mixing_layers(self) -> tuple[int, ...]:
        """The positions of those whose sizes show that they mix samples, but for a final loss."""
        feeds_samples = [layer.per_sample for layer in self.layers]
        for position in reversed(range(len(self))):
            feeds_samples[position] |= any(feeds_samples[at] for at in self.consumers[position])
        return tuple(
            position
            for position, layer in enumerate(self.layers)
            if feeds_samples[position]
            and (layer.growth or not layer.per_sample)
            and any(self.layers[at].per_sample for at in layer.inputs)
        )

    @cached_property
    def flops(self) -> float:
        """Of one sample's forward pass."""
        return sum(layer.flops for layer in self.layers)

    @cached_property
    def consumers(self) -> tuple[tuple[int, ...], ...]:
        """For each layer, the positions of the layers that read it, in order and once each."""
        readers: list[list[int]] = [[] for _ in self.layers]
        for position, layer in enumerate(self.layers):
            for source in set(layer.inputs):
                readers[source].append(position)
        return tuple(map(tuple, readers))

    @cached_property
    def storage(self) -> tuple[int, ...]:
        """For each layer, the position of the layer that allocated its output; -1 for data."""
        owners: list[int] = []
        for position, layer in enumerate(self.layers):
            if layer.in_place:
                owners.append(owners[layer.inputs[0]] if layer.inputs else -1)
            else:
                owners.append(position)
        return tuple(owners)

    @cached_property
    def needs_gradient(self) -> tuple[bool, ...]:
        """For each layer, whether its output depends on a trainable parameter."""
        trainable = {p.name for layer in self.layers for p in layer.parameters if p.trainable}
        needs: list[bool] = []
        for layer in self.layers:
            used = (*layer.tied_parameters, *(parameter.name for parameter in layer.parameters))
            needs.append(not trainable.isdisjoint(used) or any(needs[i] for i in layer.inputs))
        return tuple(needs)

    @cached_property
    def columns(self) -> Records:
        """A read-only structured array with a row for each layer; `columns.py` lists its fields."""
        return layer_columns(self.layers, self.needs_gradient)

    @cached_property
    def timings(self) -> Records:
        """All measurements, by layer, split and batch. Out of memory is infinite time."""
        return timing_columns(self.layers)

    def with_times(self, batches: Sequence[int], seconds: ArrayLike) -> Self:
        """A copy whose times are `seconds[layer, batch]`, each a (forward, backward) pair."""
        table = np.asarray(seconds, dtype=float)
        if table.shape != (wanted := (len(self), len(batches), 2)):
            raise InputError(
                f"the time table has shape {table.shape}; it must be {wanted}: layers, batches, "
                "and forward and backward."
            )
        layers = []
        for layer, pairs in zip(self.layers, table.tolist(), strict=True):
            times = tuple(
                Timing.parse({"batch": batch, "forward_s": f, "backward_s": b}, layer.label)
                for batch, (f, b) in zip(batches, pairs, strict=True)
            )
            layers.append(layer.replace(times=times, placeholder=False))
        return replace(self, layers=tuple(layers), measured_on=None, measured_precision=None)

    def to_dict(self) -> dict[str, Any]:
        """The body of a saved graph."""
        header = _Saved.parse(self.__getstate__() | {"layers": ()}, self.name)
        layers = [layer.model_dump(mode="json", exclude_defaults=True) for layer in self.layers]
        return header.model_dump(mode="json", exclude_defaults=True) | {"layers": layers}

    @classmethod
    def from_dict(cls, body: object, source: object = "the graph") -> Self:
        """The inverse of `to_dict`. Errors start with `source`."""
        saved = _Saved.parse(body, source)
        try:
            check_layer_count(len(saved.layers), saved.name)
            layers = tuple(
                Layer.parse(entry, label_of(entry, position))
                for position, entry in enumerate(saved.layers)
            )
            return cls(layers=layers, **{key: value for key, value in saved if key != "layers"})
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def save(self, path: PathLike) -> None:
        save_document(path, GRAPH_KIND, self.to_dict())

    def sections(self) -> Sequence[Section]:
        rows = [
            (
                str(layer.id),
                layer.name,
                layer.kind.value,
                ", ".join(str(self.layers[source].id) for source in layer.inputs),
                format_shape(layer.output_shape),
                f"{layer.parameter_count:,}",
                f"{layer.flops / 1e6:,.1f}",
            )
            for layer in self.layers
        ]
        total = f"{self.parameter_count:,} parameters; {self.flops / 1e9:,.2f} GFLOP a sample."
        columns = ("id", "layer", "kind", "reads", "output", "parameters", "MFLOP")
        return [Section(title=self.name, columns=columns, rows=rows, lines=(total, *self.notes))]


class _Saved(Checked):
    name: str
    inputs: tuple[Tensor, ...] = ()
    measured_on: str | None = None
    measured_precision: Precision | None = None
    captured_in_fp32: bool = False
    recasts_inputs: bool = False
    fp32_arguments: tuple[Tensor, ...] = ()
    notes: tuple[str, ...] = ()
    layers: tuple[Any, ...]


def check_layer_count(count: int, name: str) -> None:
    if not 1 <= count <= MAX_LAYERS:
        raise InputError(f"{name} has {count:,} layers; a graph must have 1 to {MAX_LAYERS:,}.")


def label_of(entry: object, position: int) -> str:
    """How messages name a layer of a file, before it is known to be valid."""
    if not isinstance(entry, Mapping):
        return f"layer {position}"
    return f"layer {entry.get('id', position)} ({entry.get('name') or entry.get('kind')})"
