"""Forward and backward seconds of a graph's layers, or of one GPU's part of them.

`layer` is a row of `LayerGraph.columns`.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.costs.ops import (
    Dtype,
    KernelRates,
    Numbers,
    attention_time,
    gemm_time,
    memory_bound_time,
)
from shardwright.costs.rates import Costs
from shardwright.kernels.layers import read_curves
from shardwright.models.graph import Kind, LayerGraph, Precision
from shardwright.models.parts.attention_core import FLASH_BACKWARD_RATIO
from shardwright.models.parts.ops import FP32_BYTES

COMPUTE_DTYPE: dict[Precision, Dtype] = {"fp32": "fp32", "mixed": "bf16"}

_CONV, _CONV_TRANSPOSE = Kind.CONV.code, Kind.CONV_TRANSPOSE.code
_MAX_POOL, _AVG_POOL, _BATCH_NORM = Kind.MAX_POOL.code, Kind.AVG_POOL.code, Kind.BATCH_NORM.code

_QUEUED_LATENCY_S = 2e-6
"""Assumed. DeepPool's shortest layers take 4 µs with their timer; a GPU's own `kernel_latency_us`
is of matrix products that were timed alone."""
_CHANNEL_VECTOR, _FILTER_TILE = 8, 32
_DEPTHWISE_PASSES = 2
"""Assumed. A depthwise kernel has no use for tensor cores, and streams at half of full speed."""
_TRAINED_TENSOR_OPS = 0.3
"""Assumed: to store, apply and clear a gradient takes one op's time a step, of the 3.3 that an op
takes in both passes."""


class Part(NamedTuple):
    """One GPU's samples, and into how many parts each other axis is split. Parts round up."""

    batch: Numbers
    height: Numbers = 1
    width: Numbers = 1
    outputs: Numbers = 1
    """Filters, channels or a linear layer's output features."""
    inputs: Numbers = 1
    """A linear layer's input features."""


class Origin(IntEnum):
    """Where a time comes from."""

    MODEL = 0
    MEASURED = 1
    INTERPOLATED = 2
    EXTRAPOLATED = 3
    """Beyond the measured batches."""
    SCALED = 4
    """This split was not measured: the whole layer's time is scaled as in the hardware model."""


_NEEDS_MODEL = np.array([origin in (Origin.MODEL, Origin.SCALED) for origin in Origin])


def largest_share(size: Numbers, ways: Numbers) -> Numbers:
    return np.ceil(size / ways) / size


def model_time(layer: Numbers, part: Part, rates: KernelRates) -> tuple[Numbers, Numbers]:
    """Forward and backward seconds by the hardware model. Layers and parts may be arrays."""
    samples = 1.0 + (part.batch - 1) * layer["per_sample"]
    area = largest_share(layer["height"], part.height) * largest_share(layer["width"], part.width)
    growth = (part.batch / layer["growth_batch"]) ** layer["growth_power"]
    outputs = largest_share(layer["channels"], part.outputs) * growth
    inputs = largest_share(layer["in_channels"], part.inputs)

    product_s = (layer["rows"] > 0) * _product_time(layer, samples * area, outputs, inputs, rates)
    share = samples * area * outputs
    attention_s = (layer["queries"] > 0) * attention_time(
        share * layer["queries"], layer["keys"], layer["head_dim"], rates
    )
    # A pool is bound by working out its indices, so 16 bits are no faster than 32.
    pools = (layer["kind"] == _MAX_POOL) | (layer["kind"] == _AVG_POOL)
    streamed_bytes = share * np.maximum(rates.value_bytes, FP32_BYTES * pools)
    output_bytes = share * layer["output_values"] * rates.value_bytes
    forward_s = (
        _stream_time(streamed_bytes * layer["streamed"], rates)
        # cuBLAS adds a bias as it writes, but after cuDNN, PyTorch does in a kernel of its own.
        + _stream_time(2 * output_bytes * layer["has_bias"] * _convolves(layer), rates)
    )
    backward_s = (
        _stream_time(streamed_bytes * layer["streamed_backward"], rates)
        + _stream_time(output_bytes * layer["trains_bias"], rates)
        + _stream_time(3 * output_bytes, rates) * layer["gradient_sums"]
        + FLASH_BACKWARD_RATIO * attention_s
    )
    return (
        forward_s + product_s + attention_s,
        backward_s * layer["needs_gradient"] + layer["backward_products"] * product_s,
    )


def _convolves(layer: Numbers) -> Numbers:
    return (layer["kind"] == _CONV) | (layer["kind"] == _CONV_TRANSPOSE)


def _queued(rates: KernelRates) -> KernelRates:
    """The rates of a convolution or an element-wise kernel that waits behind another."""
    return rates._replace(
        latency_s=min(rates.latency_s, _QUEUED_LATENCY_S),
        memory_bytes_per_s=rates.memory_bytes_per_s * rates.stream_speed,
        gemm_flops_per_s=rates.gemm_flops_per_s * rates.conv_speed,
        gemm_idle_outputs=rates.conv_idle_outputs,
        gemm_ramp_depth=0.0,  # the measured convolutions show none
    )


def _stream_time(moved_bytes: Numbers, rates: KernelRates) -> Numbers:
    return (moved_bytes > 0) * memory_bound_time(moved_bytes, _queued(rates))


def _product_time(
    layer: Numbers, samples: Numbers, outputs: Numbers, inputs: Numbers, rates: KernelRates
) -> Numbers:
    m, n, k = samples * layer["rows"], outputs * layer["columns"], inputs * layer["depth"]
    groups, convolves = layer["groups"], _convolves(layer)
    # An input is read once, though a convolution's rows overlap.
    read = np.minimum(m * k, samples * inputs * layer["input_values"] / groups)
    moved = read + k * n + m * n + 1

    def product_s(n: Numbers, k: Numbers, own: KernelRates) -> Numbers:
        reuse = (m * k + k * n + m * n + 1) / moved
        cached = own._replace(memory_bytes_per_s=reuse * own.memory_bytes_per_s)
        return gemm_time(m, n, k, groups, cached)

    # Tensor cores take channels in whole vectors and filters in whole tiles. The padding costs
    # arithmetic, but no traffic.
    channels = np.maximum(layer["in_channels"] / groups, 1)
    padded_k = k * np.ceil(channels / _CHANNEL_VECTOR) * _CHANNEL_VECTOR / channels
    padded_n = np.ceil(n / _FILTER_TILE) * _FILTER_TILE
    tensors = samples * (inputs * layer["input_values"] + outputs * layer["output_values"])
    tensor_bytes = rates.value_bytes * (tensors + groups * k * n)
    # In PyTorch's default layout, cuDNN reorders the input, the weights and the output.
    reorder_s = 3 * _stream_time(2 * tensor_bytes / 3 / rates.reorder_speed, rates)
    convolution_s = np.where(
        (groups > 1) & (channels == 1),
        _stream_time(_DEPTHWISE_PASSES * tensor_bytes, rates),
        product_s(padded_n, padded_k, _queued(rates)) + reorder_s,
    )
    return np.where(convolves, convolution_s, product_s(n, k, rates))


def eager_launches(layer: Numbers, cudnn_ops: float, *, casts_weights: bool) -> Numbers:
    """The host's work for a forward pass, in plain ops. Views are too cheap to count.

    `cudnn_ops` is what a call of cuDNN takes beyond one op.
    """
    multiplies = layer["rows"] > 0
    runs = multiplies | (layer["queries"] > 0) | (layer["streamed"] > 0)
    calls_cudnn = _convolves(layer) | (layer["kind"] == _BATCH_NORM)
    casts = casts_weights * multiplies * layer["tensors"]
    return runs + cudnn_ops * calls_cudnn + casts + _TRAINED_TENSOR_OPS * layer["trained_tensors"]


class LayerTimes(NamedTuple):
    forward_s: NDArray[np.float64]
    backward_s: NDArray[np.float64]
    origin: NDArray[np.int32]

    @property
    def total_s(self) -> NDArray[np.float64]:
        return self.forward_s + self.backward_s


def layer_time(layer: Numbers, timings: Numbers, part: Part, rates: KernelRates) -> LayerTimes:
    """Measured where the layer has times, else modelled. Layers and parts may be arrays.

    `timings` is `LayerGraph.timings`. A part that ran out of memory takes infinite time.
    """
    rows = layer["first_timing"], layer["end_timing"]
    forward_s, backward_s, origin = read_curves(timings, *rows, *part[1:], part.batch)
    if not np.count_nonzero(_NEEDS_MODEL.take(origin)):
        return LayerTimes(forward_s, backward_s, origin)
    modelled, scaled = origin == Origin.MODEL.value, origin == Origin.SCALED.value
    own_s = model_time(layer, part, rates)
    if scaled.any():
        whole_s = model_time(layer, Part(part.batch), rates)[0]
        scale = np.divide(
            own_s[0], whole_s, out=np.ones(origin.shape), where=scaled & (whole_s > 0)
        )
        forward_s, backward_s = scale * forward_s, scale * backward_s
    return LayerTimes(
        np.where(modelled, own_s[0], forward_s), np.where(modelled, own_s[1], backward_s), origin
    )


def graph_times(graph: LayerGraph, costs: Costs, part: Part, precision: Precision) -> LayerTimes:
    """Every layer's time for one part."""
    return layer_time(graph.columns, graph.timings, part, costs.rates(COMPUTE_DTYPE[precision]))


def timing_notes(graph: LayerGraph, origin: Numbers, precision: Precision) -> tuple[str, ...]:
    """What a result should say of the graph and of its layers' times, given their origins."""
    notes = list(graph.notes)
    if count := np.count_nonzero(np.equal(origin, Origin.EXTRAPOLATED)):
        notes.append(f"{count} layers' times are extrapolated beyond the measured batches.")
    if count := np.count_nonzero(np.equal(origin, Origin.SCALED)):
        notes.append(f"{count} layers' splits were not measured: the hardware model scales them.")
    if graph.measured_precision not in (None, precision):
        notes.append(f"The layers were timed in {graph.measured_precision}, not in {precision}.")
    return tuple(notes)
