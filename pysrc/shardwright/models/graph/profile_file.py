"""Reads the layer-profile format: layers with their times in microseconds, by per-GPU batch."""

import heapq
import math
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, Final, Literal, TypeAlias

from shardwright.errors import InputError
from shardwright.files.checked import Checked, Count, CountOrZero, NotNegative
from shardwright.models.graph import traits
from shardwright.models.graph.columns import as_image
from shardwright.models.graph.graph import LayerGraph, Precision, check_layer_count, label_of
from shardwright.models.graph.layer import (
    WHOLE,
    Layer,
    Parameter,
    Shape,
    Tensor,
    Timing,
    Values,
    Window,
    format_shape,
)

PROFILE_KIND = "layer-profile"
OUT_OF_MEMORY: Final = "oom"

TimesUs: TypeAlias = dict[Count, tuple[NotNegative, NotNegative] | Literal["oom"]]


class _SplitTimes(Checked):
    ways: tuple[Count, Count, Count, Count]
    times_us: TimesUs


class _Row(Checked):
    id: CountOrZero
    kind: str
    name: str | None = None
    params: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    inputs: tuple[CountOrZero, ...]
    input_shapes: tuple[Shape, ...] | None = None
    output_shape: Shape
    param_count: Values = 0
    measured: bool = True
    times_us: TimesUs = {}  # noqa: RUF012
    split_times_us: tuple[_SplitTimes, ...] = ()
    older_total_us: Any = None
    layer: dict[str, Any] | None = None
    """Fields of `Layer`. Where present, they stand in for `kind`, `params` and `param_count`."""

    @property
    def label(self) -> str:
        return f"layer {self.id} ({self.name or self.kind})"


class _Profile(Checked):
    name: str = "profile"
    source: dict[str, Any] | str = ""
    precision: Precision | None = None
    input_shape: Shape | None = None
    inputs: tuple[Tensor, ...] = ()
    batches: tuple[Count, ...] = ()
    notes: tuple[str, ...] | str = ()
    layers: tuple[Any, ...]


def read_profile(document: object, source: object) -> LayerGraph:
    profile = _Profile.parse(document, source)
    try:
        check_layer_count(len(profile.layers), profile.name)
        rows = _in_order([_Row.parse(r, label_of(r, i)) for i, r in enumerate(profile.layers)])
        positions = {row.id: position for position, row in enumerate(rows)}
        layers = tuple(_layer(row, rows, positions, profile) for row in rows)
        shapes = [profile.input_shape] if profile.input_shape else layers[0].input_shapes
        device = profile.source.get("device") if isinstance(profile.source, dict) else None
        return LayerGraph(
            name=profile.name,
            layers=layers,
            inputs=profile.inputs or tuple(Tensor(values=math.prod(shape)) for shape in shapes),
            measured_on=str(device) if device else None,
            measured_precision=profile.precision,
            notes=placeholder_notes(layers),
        )
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _in_order(rows: Sequence[_Row]) -> list[_Row]:
    """Each layer after its inputs, and otherwise by id."""
    by_id: dict[int, _Row] = {}
    for row in rows:
        if by_id.setdefault(row.id, row) is not row:
            raise InputError(f"{row.label} repeats an id; give each layer its own.")
    for row in rows:
        if missing := set(row.inputs).difference(by_id):
            raise InputError(f"{row.label} reads layer {min(missing)}, which is not in the file.")
    sorter = TopologicalSorter({row.id: row.inputs for row in rows})
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = error.args[1]
        raise InputError(
            f"{by_id[min(cycle)].label} is on a cycle: {' -> '.join(map(str, cycle[:20]))}. "
            "Remove one of these inputs."
        ) from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for layer_id in sorter.get_ready():
            heapq.heappush(ready, layer_id)
        ordered.append(by_id[heapq.heappop(ready)])
        sorter.done(ordered[-1].id)
    return ordered


def _layer(
    row: _Row, rows: Sequence[_Row], positions: Mapping[int, int], profile: _Profile
) -> Layer:
    inputs = [positions[source] for source in row.inputs]
    shapes = row.input_shapes
    if shapes is None:
        shapes = tuple(rows[i].output_shape for i in inputs) or (profile.input_shape or (),)
    name = row.name or f"{row.kind}_{row.id}"
    try:
        fields: traits.Fields = {
            "id": row.id,
            "name": name,
            "inputs": inputs,
            "input_shapes": shapes,
            "output_shape": row.output_shape,
            "times": _timings(row, profile.batches) if row.measured else (),
            "placeholder": not row.measured,
        }
        if row.layer is not None:
            return Layer(**row.layer | fields)
        return Layer(**fields, module=name, parameters=_weights(row, name), **_traits(row, shapes))
    except InputError as error:
        raise InputError(f"{row.label}: {error}") from None


def _weights(row: _Row, name: str) -> tuple[Parameter, ...]:
    """The file gives a count alone. It becomes flat tensors, each short enough for a `Shape`."""
    whole, rest = divmod(row.param_count, 2**30)
    shapes = {"weights": (whole, 2**30), "weight": (rest,)}
    return tuple(Parameter(name=f"{name}.{k}", shape=s) for k, s in shapes.items() if s[0])


def _timings(row: _Row, batches: Sequence[int]) -> list[Timing]:
    if (missing := set(batches) - row.times_us.keys()) or not row.times_us:
        raise InputError(
            f"times_us has no time for {f'batch {min(missing)}' if missing else 'any batch'}. "
            'Add it, or set "measured": false to use the hardware model.'
        )
    tables = [(WHOLE, row.times_us), *((s.ways, s.times_us) for s in row.split_times_us)]
    return [
        Timing(batch=batch, ways=ways, out_of_memory=True)
        if pair == OUT_OF_MEMORY
        else Timing(batch=batch, ways=ways, forward_s=pair[0] / 1e6, backward_s=pair[1] / 1e6)
        for ways, table in tables
        for batch, pair in sorted(table.items())
    ]


def _traits(row: _Row, shapes: Sequence[Shape]) -> traits.Fields:
    source, output = (shapes[0] if shapes else ()), row.output_shape
    match row.kind.lower():
        case "conv2d" if "kernel_size" in row.params:
            groups = row.params.get("groups", 1)
            if not isinstance(groups, int) or groups < 1:
                raise InputError(f"groups is {groups!r}; it must be a whole number from 1.")
            return traits.conv(source, output, _window(row, source), groups)
        case "maxpool2d" if "kernel_size" in row.params:
            return traits.max_pool(source, output, _window(row, source))
        case "avgpool2d" if "kernel_size" in row.params:
            return traits.avg_pool(source, output, _window(row, source))
        case "adavgpool2d":
            return traits.avg_pool(source, output, None)
        case "linear" if source and output:
            return traits.linear(source, output)
        case "relu" | "relu1d" | "relu2d":
            _expect(row, source)
            in_place = bool(row.params.get("inplace"))
            return traits.activation(output, from_output=True, in_place=in_place)
        case "flatten":
            _expect(row, (math.prod(source),))
            return traits.reshape()
        case "concat":
            return traits.concat(output)
        case "add":
            return traits.add(output, len(shapes), in_place=False)
    # Where no time is given, take each weight to be used once at each output position.
    _, height, width = as_image(output)
    return traits.general(shapes, output, 2.0 * row.param_count * height * width)


def _window(row: _Row, source: Shape) -> Window:
    kernel = row.params["kernel_size"]
    stride = row.params.get("stride") or (1 if row.kind.lower() == "conv2d" else kernel)
    window = traits.window(
        kernel, stride, row.params.get("padding", 0), row.params.get("dilation", 1)
    )
    if not row.params.get("ceil_mode"):
        _expect(row, (traits.image(row.output_shape)[0], *traits.slide(source, window)))
    return window


def _expect(row: _Row, shape: Shape) -> None:
    if row.output_shape != shape:
        raise InputError(
            f"output_shape is {format_shape(row.output_shape)}, but its input gives "
            f"{format_shape(shape)}. Make the two shapes agree."
        )


def placeholder_notes(layers: Sequence[Layer]) -> tuple[str, ...]:
    if not (count := sum(layer.placeholder for layer in layers)):
        return ()
    return (f"{count} of {len(layers)} layers were not measured: the hardware model times them.",)
