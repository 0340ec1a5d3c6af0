"""Writes a layer graph the way a model's `forward` is written, and infers the shapes."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardwright.errors import InputError, suggestion
from shardwright.models.graph import traits
from shardwright.models.graph.graph import LayerGraph
from shardwright.models.graph.layer import Layer, Parameter, Shape, Tensor, Timing, format_shape
from shardwright.models.graph.traits import Fields, Pair

_DERIVATIVE_FROM_OUTPUT = {
    "relu": True,
    "sigmoid": True,
    "tanh": True,
    "gelu": False,
    "silu": False,
}


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor on its way through the graph."""

    shape: Shape
    layer: int | None = None
    """The position of the layer that gives it; None for the graph's input."""


class GraphBuilder:
    """Each method adds one layer and returns its output. Shapes leave out the batch.

    >>> net = GraphBuilder("tiny")
    >>> x = net.conv2d(net.input((3, 32, 32)), 16, 3, padding=1)
    >>> x = net.max_pool(net.activation(x), 2)
    >>> x.shape
    (16, 16, 16)
    >>> _ = net.linear(net.flatten(x), 10)
    >>> net.build()
    <LayerGraph tiny: 5 layers, 41,418 parameters>
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._layers: list[Layer] = []
        self._inputs: list[Tensor] = []
        self._path: list[str] = []
        self._uses: Counter[str] = Counter()

    def build(self) -> LayerGraph:
        return LayerGraph(name=self._name, layers=tuple(self._layers), inputs=tuple(self._inputs))

    @contextmanager
    def module(self, name: str) -> Iterator[None]:
        """Layers added inside belong to this module, and their names start with it."""
        self._path.append(name)
        try:
            yield
        finally:
            self._path.pop()

    def input(self, shape: Sequence[int], *, indices: bool = False) -> Value:
        """One sample of data; `indices` for token ids."""
        if min(shape, default=1) < 1:
            raise InputError(f"the input shape is {tuple(shape)}; every size must be at least 1.")
        value_bytes = 8 if indices else None
        self._inputs.append(Tensor(name="input", values=math.prod(shape), value_bytes=value_bytes))
        return Value(tuple(shape))

    def conv2d(
        self,
        x: Value,
        filters: int,
        kernel: Pair,
        *,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        name: str = "conv",
    ) -> Value:
        with self._naming(name):
            window = traits.window(kernel, stride, padding, dilation)
            shape = (filters, *traits.slide(x.shape, window))
            if groups < 1 or x.shape[0] % groups or filters % groups:
                raise InputError(
                    f"groups ({groups}) must divide {x.shape[0]} channels and {filters} filters."
                )
            weights = _affine((filters, x.shape[0] // groups, *window.kernel), filters, bias)
            return self._add(name, [x], shape, traits.conv(x.shape, shape, window, groups), weights)

    def conv_transpose2d(
        self, x: Value, filters: int, kernel: Pair, *, stride: Pair = 1, name: str = "up"
    ) -> Value:
        with self._naming(name):
            window = traits.window(kernel, stride)
            axes = zip(traits.image(x.shape)[1:], window.stride, window.kernel, strict=True)
            shape = (filters, *((size - 1) * step + reach for size, step, reach in axes))
            weights = _affine((x.shape[0], filters, *window.kernel), filters)
            fields = traits.conv_transpose(x.shape, shape, window, 1)
            return self._add(name, [x], shape, fields, weights)

    def max_pool(
        self,
        x: Value,
        kernel: Pair,
        *,
        stride: Pair | None = None,
        padding: Pair = 0,
        name: str = "maxpool",
    ) -> Value:
        with self._naming(name):
            window = traits.window(kernel, kernel if stride is None else stride, padding)
            shape = (*x.shape[:1], *traits.slide(x.shape, window))
            return self._add(name, [x], shape, traits.max_pool(x.shape, shape, window))

    def avg_pool(
        self,
        x: Value,
        kernel: Pair,
        *,
        stride: Pair | None = None,
        padding: Pair = 0,
        name: str = "avgpool",
    ) -> Value:
        with self._naming(name):
            window = traits.window(kernel, kernel if stride is None else stride, padding)
            shape = (*x.shape[:1], *traits.slide(x.shape, window))
            return self._add(name, [x], shape, traits.avg_pool(x.shape, shape, window))

    def adaptive_avg_pool(self, x: Value, size: Pair = 1, *, name: str = "avgpool") -> Value:
        with self._naming(name):
            shape = (traits.image(x.shape)[0], *((size, size) if isinstance(size, int) else size))
            return self._add(name, [x], shape, traits.avg_pool(x.shape, shape, None))

    def linear(
        self,
        x: Value,
        features: int,
        *,
        bias: bool = True,
        tied_to: Value | None = None,
        name: str = "linear",
    ) -> Value:
        """`tied_to` is the output of an earlier layer whose weight this one shares."""
        with self._naming(name):
            shape = (*x.shape[:-1], features)
            weights = _affine((features, _features(x)), features, bias)
            fields = traits.linear(x.shape, shape)
            if tied_to is not None:
                fields["tied_parameters"] = (self._weight_of(tied_to, weights.pop("weight")),)
            return self._add(name, [x], shape, fields, weights)

    def activation(self, x: Value, function: str = "relu", *, name: str | None = None) -> Value:
        """ReLU runs in place."""
        with self._naming(name := name or function):
            if (from_output := _DERIVATIVE_FROM_OUTPUT.get(function)) is None:
                known = suggestion(function, _DERIVATIVE_FROM_OUTPUT)
                raise InputError(f"unknown activation {function!r}. {known}")
            fields = traits.activation(
                x.shape, from_output=from_output, in_place=function == "relu"
            )
            return self._add(name, [x], x.shape, fields | {"op": function})

    def batch_norm(self, x: Value, *, name: str = "bn") -> Value:
        with self._naming(name):
            _features(x)
            weights = _affine(x.shape[:1], x.shape[0])
            return self._add(name, [x], x.shape, traits.batch_norm(x.shape), weights)

    def layer_norm(self, x: Value, *, name: str = "ln") -> Value:
        with self._naming(name):
            weights = _affine((_features(x),), _features(x))
            return self._add(name, [x], x.shape, traits.layer_norm(x.shape), weights)

    def dropout(self, x: Value, *, name: str = "dropout") -> Value:
        with self._naming(name):
            return self._add(name, [x], x.shape, traits.dropout(x.shape))

    def flatten(self, x: Value, *, name: str = "flatten") -> Value:
        return self.reshape(x, (math.prod(x.shape),), name=name)

    def reshape(self, x: Value, shape: Sequence[int], *, name: str = "reshape") -> Value:
        """A view of all of `x`, or of a part."""
        with self._naming(name):
            if math.prod(shape) > math.prod(x.shape):
                raise InputError(
                    f"{format_shape(tuple(shape))} has more values than its input, "
                    f"{format_shape(x.shape)}. Give a shape that fits."
                )
            return self._add(name, [x], tuple(shape), traits.reshape(), functional=True)

    def concat(self, parts: Sequence[Value], *, axis: int = 0, name: str = "concat") -> Value:
        with self._naming(name):
            shape = traits.joined([part.shape for part in parts], axis)
            return self._add(name, parts, shape, traits.concat(shape), functional=True)

    def add(self, *terms: Value, in_place: bool = False, name: str = "add") -> Value:
        """`in_place` adds into the first term, as `+=` does."""
        with self._naming(name):
            shape = traits.common([term.shape for term in terms])
            fields = traits.add(shape, len(terms), in_place=in_place)
            return self._add(name, terms, shape, fields, functional=True)

    def embedding(self, ids: Value, vocab: int, width: int, *, name: str = "embedding") -> Value:
        with self._naming(name):
            shape = (*ids.shape, width)
            return self._add(
                name, [ids], shape, traits.embedding(shape), {"weight": (vocab, width)}
            )

    def attention(
        self, *qkv: Value, heads: int, causal: bool = False, name: str = "attention"
    ) -> Value:
        """Fused attention over queries, keys and values, or over one tensor that packs them."""
        with self._naming(name):
            shapes = [x.shape for x in qkv]
            if (
                len(qkv) not in (1, 3)
                or {len(s) for s in shapes} != {2}
                or len(set(shapes[1:])) > 1
            ):
                raise InputError(
                    f"its inputs are {', '.join(map(format_shape, shapes))}; give one or three of "
                    "tokens x features, with keys and values alike."
                )
            (tokens, features), packed = shapes[0], 3 // len(qkv)
            if heads < 1 or features % (packed * heads):
                raise InputError(f"heads ({heads}) must divide its {features / packed:g} features.")
            width = features // packed
            fields = traits.attention(
                tokens * heads, shapes[-1][0], width // heads, inputs=len(qkv), causal=causal
            )
            return self._add(name, qkv, (tokens, width), fields, functional=True)

    def loss(self, logits: Value, *, name: str = "loss") -> Value:
        """Cross-entropy."""
        with self._naming(name):
            return self._add(name, [logits], (), traits.cross_entropy(logits.shape))

    def layer(
        self,
        inputs: Sequence[Value],
        shape: Sequence[int],
        *,
        flops: float = 0,
        parameters: Mapping[str, Sequence[int]] | None = None,
        times_s: Mapping[int, tuple[float, float]] | None = None,
        name: str = "layer",
        **fields: Any,
    ) -> Value:
        """Any other layer. `times_s` maps a batch to its forward and backward seconds.

        It saves its inputs, unless `fields` of `Layer` say otherwise.
        """
        with self._naming(name):
            if min(shape, default=1) < 1 or not flops >= 0:
                raise InputError(
                    f"its shape is {tuple(shape)} and flops is {flops}; sizes must be at least 1 "
                    "and flops at least 0."
                )
            times = [
                Timing(batch=batch, forward_s=forward, backward_s=backward)
                for batch, (forward, backward) in (times_s or {}).items()
            ]
            general = traits.general([x.shape for x in inputs], tuple(shape), flops)
            fields = general | {"times": times} | fields
            return self._add(name, inputs, tuple(shape), fields, parameters)

    @contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            path = ".".join([*self._path, name])
            raise InputError(f"layer {len(self._layers)} ({path}): {error}") from None

    def _weight_of(self, value: Value, shape: Shape) -> str:
        owned = () if value.layer is None else self._layers[value.layer].parameters
        if not owned or owned[0].shape != shape:
            raise InputError(f"tie it to a layer whose weight is {format_shape(shape)}.")
        return owned[0].name

    def _add(
        self,
        name: str,
        sources: Sequence[Value],
        shape: Shape,
        fields: Fields,
        weights: Mapping[str, Sequence[int]] | None = None,
        *,
        functional: bool = False,
    ) -> Value:
        """A `functional` layer is a call in its parent's `forward`, not a module of its own."""
        path = ".".join([*self._path, name])
        self._uses[path] += 1
        unique = path if self._uses[path] == 1 else f"{path}_{self._uses[path]}"
        # A module without weights can be called again; one with weights is a new module.
        module = ".".join(self._path) if functional else unique if weights else path
        ordered = sorted(sources, key=lambda source: source.layer is None)
        parameters = [
            Parameter(name=f"{unique}.{k}", shape=tuple(s)) for k, s in (weights or {}).items()
        ]
        own: Fields = {
            "id": len(self._layers),
            "name": unique,
            "module": module,
            "inputs": [source.layer for source in ordered if source.layer is not None],
            "input_shapes": [source.shape for source in ordered],
            "output_shape": shape,
            "parameters": parameters,
        }
        self._layers.append(Layer(**own | fields))
        return Value(shape, len(self._layers) - 1)


def _affine(weight: Shape, outputs: int, bias: bool = True) -> dict[str, Shape]:
    return {"weight": weight, "bias": (outputs,)} if bias else {"weight": weight}


def _features(x: Value) -> int:
    if not x.shape:
        raise InputError("its input is a single number; it needs an axis of features.")
    return x.shape[-1]
