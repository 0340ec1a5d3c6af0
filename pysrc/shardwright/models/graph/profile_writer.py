"""Writes a timed graph in the layer-profile format, a layer to a line."""

import json
from collections import defaultdict
from typing import Any

from shardwright.files.envelope import wrap
from shardwright.files.text import PathLike, write_text
from shardwright.models.graph.graph import LayerGraph
from shardwright.models.graph.layer import WHOLE, Kind, Layer
from shardwright.models.graph.profile_file import OUT_OF_MEMORY, PROFILE_KIND

_KIND_NAMES = {
    Kind.CONV: "conv2d",
    Kind.MAX_POOL: "maxPool2d",
    Kind.AVG_POOL: "avgPool2d",
    Kind.ADAPTIVE_POOL: "adAvgPool2d",
}
_IN_THE_ROW = {"id", "name", "inputs", "input_shapes", "output_shape", "times", "placeholder"}


def write_profile(graph: LayerGraph, path: PathLike) -> None:
    measured = [{t.batch for t in layer.times if t.ways == WHOLE} for layer in graph.layers]
    batches = sorted(set.intersection(*filter(None, measured)) if any(measured) else ())
    header = {
        "name": graph.name,
        "source": {"device": graph.measured_on},
        "precision": graph.measured_precision,
        "input_shape": next((x.input_shapes[0] for x in graph.layers if x.input_shapes), None),
        "inputs": [tensor.model_dump(exclude_defaults=True) for tensor in graph.inputs],
        "batches": batches,
        "notes": graph.notes,
    }
    rows = ",\n".join(json.dumps(_row(graph, layer, batches)) for layer in graph.layers)
    write_text(path, f'{json.dumps(wrap(PROFILE_KIND, header))[:-1]}, "layers": [\n{rows}\n]}}\n')


def _row(graph: LayerGraph, layer: Layer, batches: list[int]) -> dict[str, Any]:
    tables: dict[tuple[int, ...], dict[int, object]] = defaultdict(dict)
    for timing in layer.times:
        pair = [round(1e6 * (s or 0), 3) for s in (timing.forward_s, timing.backward_s)]
        tables[timing.ways][timing.batch] = OUT_OF_MEMORY if timing.out_of_memory else pair
    window = layer.window.model_dump() if layer.window else {}
    return {
        "id": layer.id,
        "name": layer.name,
        "kind": _KIND_NAMES.get(layer.kind, layer.kind.value),
        "params": {key.replace("kernel", "kernel_size"): pair for key, pair in window.items()},
        "inputs": [graph.layers[source].id for source in layer.inputs],
        "input_shapes": layer.input_shapes,
        "output_shape": layer.output_shape,
        "param_count": layer.parameter_count,
        "measured": WHOLE in tables,
        "times_us": tables.pop(WHOLE, {batch: [0, 0] for batch in batches}),
        "split_times_us": [{"ways": ways, "times_us": table} for ways, table in tables.items()],
        "layer": layer.model_dump(mode="json", exclude_defaults=True, exclude=_IN_THE_ROW),
    }
