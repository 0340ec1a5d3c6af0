"""One layer: its shapes, its work, what it holds and what was measured of it."""

import math
from enum import StrEnum
from typing import Annotated, Self, TypeAlias

from pydantic import Field, model_validator

from shardwright.errors import InputError
from shardwright.files.checked import Checked, Count, CountOrZero, NotNegative

MAX_VALUES = 2**50
WHOLE = (1, 1, 1, 1)
"""The `Timing.ways` of a layer that is split by sample alone."""

Shape: TypeAlias = tuple[Count, ...]
"""Without the batch axis: (channels, height, width), (tokens, features) or (features,)."""
Values: TypeAlias = Annotated[int, Field(ge=0, le=MAX_VALUES)]
Amount: TypeAlias = Annotated[float, Field(ge=0, le=MAX_VALUES)]


class Kind(StrEnum):
    CONV = "conv"
    CONV_TRANSPOSE = "conv_transpose"
    MAX_POOL = "max_pool"
    AVG_POOL = "avg_pool"
    ADAPTIVE_POOL = "adaptive_pool"
    LINEAR = "linear"
    ACTIVATION = "activation"
    BATCH_NORM = "batch_norm"
    LAYER_NORM = "layer_norm"
    DROPOUT = "dropout"
    RESHAPE = "reshape"
    CONCAT = "concat"
    ADD = "add"
    ELEMENTWISE = "elementwise"
    EMBEDDING = "embedding"
    ATTENTION = "attention"
    LOSS = "loss"
    GENERAL = "general"

    @property
    def code(self) -> int:
        """What stands for this kind in `LayerGraph.columns`."""
        return list(Kind).index(self)


class Growth(Checked):
    """For what holds a value for each pair of samples (a power of 2), or for each triple."""

    batch: Count
    """The batch at which one sample's share is as stated."""
    power: Annotated[int, Field(ge=2, le=4)]

    def at(self, batch: int) -> float:
        return (batch / self.batch) ** (self.power - 1)


class Tensor(Checked):
    """One allocation."""

    name: str = ""
    values: Values
    value_bytes: Count | None = None
    """Unset for floats that follow the training precision; 8 for indices, 1 for a mask."""
    per_sample: bool = True
    """Whether `values` is for each sample, or for the whole batch."""
    growth: Growth | None = None
    made_before: CountOrZero = 0
    """For a layer's extra or scratch: how many layers earlier it is allocated."""
    held_for: CountOrZero = 0
    """For an extra: for how many more layers the model's code refers to it."""

    def size_bytes(self, batch: int, float_bytes: int) -> int:
        values = round(self.values * self.growth.at(batch)) if self.growth else self.values
        return values * (batch if self.per_sample else 1) * (self.value_bytes or float_bytes)


class Parameter(Checked):
    name: str
    """As in the model's `named_parameters()`."""
    shape: Shape
    trainable: bool = True
    value_bytes: Count | None = None
    """As the module stores it, if that is not fp32."""
    sparse_rows: Count | None = None
    """For a sparse gradient: the rows that one sample looks up."""

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Window(Checked):
    """What a convolution or a pool reads for one output, as (height, width) pairs."""

    kernel: tuple[Count, Count]
    stride: tuple[Count, Count] = (1, 1)
    padding: tuple[CountOrZero, CountOrZero] = (0, 0)
    dilation: tuple[Count, Count] = (1, 1)

    @property
    def reach(self) -> tuple[int, int]:
        """The kernel's extent, with its dilation."""
        height, width = (d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))
        return height, width


class Work(Checked):
    """The kernels of one sample's pass, in the terms that the cost formulas take."""

    rows: Amount = 0
    columns: Amount = 0
    depth: Amount = 0
    groups: Count = 1
    """`groups` products [rows, depth] × [depth, columns]. More samples give more rows."""
    queries: Amount = 0
    keys: Amount = 0
    head_dim: Amount = 0
    """Fused attention: `queries` over all heads, each seeing `keys` keys on average."""
    streamed: Amount = 0
    streamed_backward: Amount = 0
    """Values that memory-bound kernels read and write."""

    @property
    def flops(self) -> float:
        products = 2 * self.groups * self.rows * self.columns * self.depth
        return products + 4 * self.queries * self.keys * self.head_dim


class Timing(Checked):
    """One measurement of a layer, or of one GPU's part of it."""

    batch: Count
    ways: tuple[Count, Count, Count, Count] = WHOLE
    """Into how many parts the height, the width, the outputs and the inputs were split."""
    forward_s: NotNegative | None = None
    backward_s: NotNegative | None = None
    out_of_memory: bool = False

    @model_validator(mode="after")
    def _has_both_times(self) -> Self:
        if not self.out_of_memory and None in (self.forward_s, self.backward_s):
            raise InputError(f"batch {self.batch} lacks forward_s or backward_s; give both.")
        return self


class Layer(Checked):
    """A step of the forward pass that gives one tensor. Sizes are for one sample."""

    id: CountOrZero
    """What results call the layer: its position, unless a file numbered it otherwise."""
    name: str
    kind: Kind
    op: str = ""
    """Which function it is, where the kind does not say: `gelu`, `mul`, `bmm`."""
    module: str = ""
    """The path of the innermost module that runs it; empty for the model itself."""

    inputs: tuple[CountOrZero, ...] = ()
    """Positions in `LayerGraph.layers` of the layers that it reads."""
    input_shapes: tuple[Shape, ...] = ()
    """One for each of `inputs`, then one for each of the graph's own inputs that it reads."""
    output_shape: Shape
    output_value_bytes: Count | None = None
    """As `Tensor.value_bytes`."""
    per_sample: bool = True
    """False where the whole batch shares one output, such as a table of position biases."""
    growth: Growth | None = None
    """Of its output. Its work grows as the fastest of that and its inputs."""

    parameters: tuple[Parameter, ...] = ()
    """Those that no earlier layer uses."""
    tied_parameters: tuple[str, ...] = ()
    """Names of the parameters that it shares with an earlier layer."""
    buffers: tuple[Tensor, ...] = ()
    """State that is always held and never trained, such as running statistics."""

    work: Work = Field(default_factory=Work)
    window: Window | None = None

    in_place: bool = False
    """The output is a view of the first input, or overwrites it, so it allocates nothing."""
    held_for: CountOrZero = 0
    """For how many more layers the model's code refers to the output, if past its last reader."""
    saved_inputs: tuple[CountOrZero, ...] = ()
    """Positions in `input_shapes` of the inputs that are kept for the backward pass."""
    saves_output: bool = False
    saved_extras: tuple[Tensor, ...] = ()
    """What else is kept for the backward pass: statistics, indices, masks."""
    scratch: tuple[Tensor, ...] = ()
    """What no layer gives and none keeps, such as an added mask. It is freed after this layer."""
    backward_scratch: tuple[Tensor, ...] = ()
    """What its backward pass allocates beside the gradients of its inputs and parameters."""

    times: tuple[Timing, ...] = ()
    placeholder: bool = False
    """The graph was profiled, but this layer was not: the hardware model stands in."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if len(self.input_shapes) < len(self.inputs):
            raise InputError(
                f"it has {len(self.inputs)} inputs and {len(self.input_shapes)} input_shapes; "
                "give a shape for each input."
            )
        if any(position >= len(self.input_shapes) for position in self.saved_inputs):
            raise InputError(
                f"saved_inputs is {list(self.saved_inputs)}, but it has "
                f"{len(self.input_shapes)} input_shapes; count them from 0."
            )
        shapes = (self.output_shape, *self.input_shapes, *(p.shape for p in self.parameters))
        if math.prod(largest := max(shapes, key=math.prod)) > MAX_VALUES:
            raise InputError(
                f"a tensor may hold {MAX_VALUES:,} values, not {format_shape(largest)}; "
                "check the shapes."
            )
        return self

    @property
    def label(self) -> str:
        """How messages name the layer."""
        return f"layer {self.id} ({self.name})"

    @property
    def flops(self) -> float:
        """Of one sample's forward pass: two for each multiply-add of a matrix product."""
        return self.work.flops

    @property
    def parameter_count(self) -> int:
        return sum(parameter.values for parameter in self.parameters)

    @property
    def output_values(self) -> int:
        return math.prod(self.output_shape)

    @property
    def output(self) -> Tensor:
        return Tensor(
            name=self.name,
            values=self.output_values,
            value_bytes=self.output_value_bytes,
            per_sample=self.per_sample,
            growth=self.growth,
        )


def format_shape(shape: tuple[int, ...]) -> str:
    """
    >>> format_shape((3, 224, 224)), format_shape(())
    ('3x224x224', '1')
    """
    return "x".join(map(str, shape)) or "1"
