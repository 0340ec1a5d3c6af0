"""What to run to time one GPU's part of a layer. Layers that give equal cases are timed once."""

import math
from typing import Any, NamedTuple

from shardwright.costs.layers import Part
from shardwright.models.graph import Kind, Layer, Shape, Window, as_image
from shardwright.pytorch.capture.op_traits import ACTIVATIONS


class Case(NamedTuple):
    """A call of one of `functions.FUNCTIONS` on random tensors. Shapes include the batch."""

    function: str
    inputs: tuple[Shape, ...]
    output_values: int
    weights: tuple[Shape, ...] = ()
    options: tuple[Any, ...] = ()
    input_gradients: bool = True
    weight_gradients: bool = True
    autocast: bool = True
    """In mixed precision, whether the weights are fp32 and cast on the way, or already 16-bit."""

    @property
    def values(self) -> int:
        """In all of its tensors."""
        return sum(map(math.prod, self.inputs + self.weights)) + self.output_values


def case_for(layer: Layer, part: Part) -> Case | None:
    """None for a layer that is known by its costs alone, and so cannot be run."""
    batch = part.batch if layer.per_sample else 1
    output = (batch, *_cut(layer.output_shape, part))
    values = math.prod(output)
    match layer.kind:
        case Kind.CONV | Kind.CONV_TRANSPOSE | Kind.MAX_POOL | Kind.AVG_POOL if (
            layer.window and _maps_images(layer)
        ):
            return _windowed(layer, layer.window, output, part)
        case Kind.ADAPTIVE_POOL if _maps_images(layer):
            source = (batch, *_cut(layer.input_shapes[0], part))
            return Case("adaptive_pool", (source,), values, options=(output[2:],))
        case Kind.LINEAR:
            features, depth = output[-1], _share(layer.work.depth, part.inputs)
            weights = ((features, depth), (features,))[: 1 + _has_bias(layer)]
            return Case("linear", ((values // features, depth),), values, weights)
        case Kind.BATCH_NORM:
            return Case("batch_norm", (output,), values, (output[1:2],) * 2)
        case Kind.LAYER_NORM:
            return Case("layer_norm", (output,), values, (output[-1:],) * 2)
        case Kind.DROPOUT:
            return Case("dropout", (output,), values)
        case Kind.ACTIVATION if (function := layer.op or "relu") in ACTIVATIONS:
            return Case(function, (output,), values)
        case Kind.ELEMENTWISE if layer.op in ("softmax", "safe_softmax", "log_softmax"):
            return Case(layer.op.removeprefix("safe_"), (output,), values)
        case Kind.ADD:
            return Case("add", (output,) * max(2, len(layer.inputs)), values)
        case Kind.CONCAT:
            count = len(layer.input_shapes)
            return Case("concat", ((batch, _share(values / batch, count)),) * count, values)
        case Kind.EMBEDDING:
            # A tied table's length is not at hand; a row for each token stands in.
            tokens = values // output[-1]
            rows = layer.parameter_count // as_image(layer.output_shape)[0] or tokens
            return Case("embedding", (), values, ((rows, output[-1]),), (tokens,))
        case Kind.ATTENTION:
            return _attention(layer, batch, part)
        case Kind.LOSS if not layer.op:
            *rows, classes = layer.input_shapes[0]
            return Case("cross_entropy", ((part.batch * math.prod(rows), classes),), 1)
    return _stand_in(layer, values / layer.output_values)


def _stand_in(layer: Layer, samples: float) -> Case | None:
    """A product of the same size, or a kernel that moves as many values."""
    work = layer.work
    if not work.rows:
        length = _share(work.streamed * samples, 2)
        return Case("scale", ((length,),), length)
    if not layer.op:
        return None
    groups, rows = work.groups, work.rows * samples
    if not layer.parameters and not layer.tied_parameters:
        groups, rows = _share(groups * samples, 1), work.rows
    m, n, k = (_share(size, 1) for size in (rows, work.columns, work.depth))
    return Case("bmm", ((groups, m, k), (groups, k, n)), groups * m * n)


def _windowed(layer: Layer, window: Window, output: Shape, part: Part) -> Case:
    batch, filters, *extents = output
    channels, *sizes = layer.input_shapes[0]
    padding = list(window.padding)
    for axis, ways in enumerate((part.height, part.width)):
        if ways > 1 and layer.kind == Kind.CONV_TRANSPOSE:
            sizes[axis], padding[axis] = _share(sizes[axis], ways), 0
        elif ways > 1:
            # A tile comes with its halo, and so needs no padding.
            sizes[axis] = (extents[axis] - 1) * window.stride[axis] + window.reach[axis]
            padding[axis] = 0
    values, placement = math.prod(output), (window.stride, tuple(padding))
    if layer.kind in (Kind.MAX_POOL, Kind.AVG_POOL):
        source = (batch, filters, *sizes)
        return Case(layer.kind.value, (source,), values, options=(window.kernel, *placement))

    groups = _share(layer.work.groups, part.outputs)
    depth, each = channels // layer.work.groups, _share(filters, groups)
    axes = (groups * each, depth) if layer.kind == Kind.CONV else (groups * depth, each)
    weights = ((*axes, *window.kernel), (groups * each,))[: 1 + _has_bias(layer)]
    options = (*placement, window.dilation, groups)
    return Case(layer.kind.value, ((batch, groups * depth, *sizes),), values, weights, options)


def _attention(layer: Layer, batch: int, part: Part) -> Case:
    work, causal = layer.work, layer.op == "causal_attention"
    tokens = as_image(layer.output_shape)[1]
    heads = _share(work.queries / tokens, part.outputs)
    queries = (batch, heads, _share(tokens, part.height), int(work.head_dim))
    keys = (batch, heads, round(work.keys * (1 + causal)), int(work.head_dim))
    return Case("attention", (queries, keys, keys), math.prod(queries), options=(causal,))


def _maps_images(layer: Layer) -> bool:
    return list(map(len, (*layer.input_shapes[:1], layer.output_shape))) == [3, 3]


def _has_bias(layer: Layer) -> bool:
    return len(layer.parameters) + len(layer.tied_parameters) > 1


def _share(size: float, ways: int) -> int:
    return max(1, math.ceil(size / ways))


def _cut(shape: Shape, part: Part) -> Shape:
    """The largest part of a tensor, along the axes of `as_image`."""
    if len(shape) >= 3:
        ways = (part.outputs, part.height, part.width, *[1] * (len(shape) - 3))
    else:
        ways = (part.height, part.outputs)[2 - len(shape) :]
    return tuple(map(_share, shape, ways))
