"""What each kind of layer computes and saves, as PyTorch runs it on a GPU.

Each function gives fields of `Layer`, so that graphs from any source agree on them.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from shardwright.errors import InputError
from shardwright.models.graph.columns import as_image
from shardwright.models.graph.layer import Kind, Shape, Tensor, Window, Work, format_shape

Fields: TypeAlias = dict[str, Any]
Pair: TypeAlias = int | Sequence[int]

MAX_POOL_BACKWARD = 4
"""Over its forward pass, since each input searches the indices. From DeepPool's A100 profiles."""


def window(kernel: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1) -> Window:
    given = {"kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    pairs: Fields = {key: (v, v) if isinstance(v, int) else v for key, v in given.items()}
    return Window(**pairs)


def image(shape: Shape) -> tuple[int, int, int]:
    if len(shape) != 3:
        raise InputError(f"its input is {format_shape(shape)}; it needs channels x height x width.")
    return shape[0], shape[1], shape[2]


def slide(shape: Shape, window: Window) -> tuple[int, int]:
    """The height and width that `window` leaves of an image."""
    axes = zip(image(shape)[1:], window.reach, window.stride, window.padding, strict=True)
    height, width = ((size + 2 * pad - reach) // step + 1 for size, reach, step, pad in axes)
    if min(height, width) < 1:
        raise InputError(
            f"its {format_shape(window.reach)} window is larger than its input, "
            f"{format_shape(shape)}. Give a larger input."
        )
    return height, width


def joined(shapes: Sequence[Shape], axis: int) -> Shape:
    """The shape of tensors laid side by side along `axis`."""
    inside = all(0 <= axis < len(shape) for shape in shapes)
    if not inside or len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) != 1:
        raise InputError(
            f"its inputs are {', '.join(map(format_shape, shapes))}; they must all have axis "
            f"{axis}, and agree on every other."
        )
    return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


def common(shapes: Sequence[Shape]) -> Shape:
    if len(set(shapes)) != 1:
        raise InputError(
            f"its inputs are {', '.join(map(format_shape, shapes))}; they must have one shape."
        )
    return shapes[0]


def streaming(forward: float, backward: float) -> Work:
    return Work(streamed=forward, streamed_backward=backward)


def conv(source: Shape, output: Shape, window: Window, groups: int) -> Fields:
    work = Work(
        rows=math.prod(output[1:]),
        columns=output[0] / groups,
        depth=source[0] / groups * math.prod(window.kernel),
        groups=groups,
    )
    return {"kind": Kind.CONV, "window": window, "work": work, "saved_inputs": (0,)}


def conv_transpose(source: Shape, output: Shape, window: Window, groups: int) -> Fields:
    work = Work(
        rows=math.prod(source[1:]),
        columns=output[0] / groups * math.prod(window.kernel),
        depth=source[0] / groups,
        groups=groups,
    )
    return {"kind": Kind.CONV_TRANSPOSE, "window": window, "work": work, "saved_inputs": (0,)}


def max_pool(source: Shape, output: Shape, window: Window) -> Fields:
    # An index is as wide as two floats.
    moved = math.prod(source) + 3 * math.prod(output)
    return {
        "kind": Kind.MAX_POOL,
        "window": window,
        "work": streaming(moved, MAX_POOL_BACKWARD * moved),
        "saved_inputs": (0,),
        "saved_extras": (Tensor(name="indices", values=math.prod(output), value_bytes=8),),
    }


def avg_pool(source: Shape, output: Shape, window: Window | None) -> Fields:
    """Without a window, an adaptive pool. One down to a single pixel runs as a mean."""
    moved = math.prod(source) + math.prod(output)
    # Backward visits each input once for each window that holds it. Forward has the cache's help.
    overlap = max(1, math.prod(window.kernel) / math.prod(window.stride)) if window else 1
    return {
        "kind": Kind.AVG_POOL if window else Kind.ADAPTIVE_POOL,
        "window": window,
        "work": streaming(math.sqrt(overlap) * moved, overlap * moved),
        "saved_inputs": (0,) if window or math.prod(output[1:]) > 1 else (),
    }


def linear(source: Shape, output: Shape) -> Fields:
    work = Work(rows=math.prod(output[:-1]), columns=output[-1], depth=source[-1])
    return {"kind": Kind.LINEAR, "work": work, "saved_inputs": (0,)}


def activation(shape: Shape, *, from_output: bool, in_place: bool) -> Fields:
    """`from_output` where the derivative is a function of the output, as for ReLU."""
    return {
        "kind": Kind.ACTIVATION,
        "work": streaming(2 * math.prod(shape), 3 * math.prod(shape)),
        "in_place": in_place,
        "saves_output": from_output,
        "saved_inputs": () if from_output else (0,),
    }


def batch_norm(shape: Shape) -> Fields:
    def per_channel(*names: str) -> tuple[Tensor, ...]:
        return tuple(
            Tensor(name=name, values=shape[0], value_bytes=4, per_sample=False) for name in names
        )

    steps = Tensor(name="num_batches_tracked", values=1, value_bytes=8, per_sample=False)
    return {
        "kind": Kind.BATCH_NORM,
        # One pass for the statistics and one to apply them, in each direction.
        "work": streaming(3 * math.prod(shape), 5 * math.prod(shape)),
        "saved_inputs": (0,),
        "saved_extras": per_channel("mean", "inverse_deviation"),
        "buffers": (*per_channel("running_mean", "running_var"), steps),
    }


def layer_norm(shape: Shape) -> Fields:
    rows = math.prod(shape[:-1])
    return {
        "kind": Kind.LAYER_NORM,
        "work": streaming(2 * math.prod(shape), 5 * math.prod(shape)),
        "saved_inputs": (0,),
        "saved_extras": tuple(
            Tensor(name=name, values=rows, value_bytes=4) for name in ("mean", "inverse_deviation")
        ),
    }


def dropout(shape: Shape) -> Fields:
    values = math.prod(shape)
    return {
        "kind": Kind.DROPOUT,
        "work": streaming(2.25 * values, 2.25 * values),
        "saved_extras": (Tensor(name="mask", values=values, value_bytes=1),),
    }


def reshape() -> Fields:
    return {"kind": Kind.RESHAPE, "in_place": True}


def concat(output: Shape) -> Fields:
    """Backward hands out views of the gradient, which is free; likewise for `add`."""
    return {"kind": Kind.CONCAT, "work": streaming(2 * math.prod(output), 0)}


def add(output: Shape, terms: int, *, in_place: bool) -> Fields:
    work = streaming((terms + 1) * math.prod(output), 0)
    return {"kind": Kind.ADD, "work": work, "in_place": in_place}


def embedding(output: Shape) -> Fields:
    work = streaming(2 * math.prod(output), 3 * math.prod(output))
    return {"kind": Kind.EMBEDDING, "work": work, "saved_inputs": (0,)}


def attention(queries: int, keys: int, head_dim: int, *, inputs: int, causal: bool) -> Fields:
    """The fused kernel, which stores no scores. `queries` counts all heads."""
    return {
        "kind": Kind.ATTENTION,
        "op": "causal_attention" if causal else "attention",
        "work": Work(queries=queries, keys=keys / 2 if causal else keys, head_dim=head_dim),
        "saved_inputs": tuple(range(inputs)),
        "saves_output": True,
        "saved_extras": (Tensor(name="logsumexp", values=queries, value_bytes=4),),
    }


def cross_entropy(logits: Shape) -> Fields:
    values = math.prod(logits)
    return {
        "kind": Kind.LOSS,
        "work": streaming(2 * values, 4 * values),
        "output_value_bytes": 4,
        "saved_extras": (Tensor(name="log_probabilities", values=values, value_bytes=4),),
    }


def general(sources: Sequence[Shape], output: Shape, flops: float) -> Fields:
    """One matrix product of `flops` that gives the output or, with none, one pass over memory."""
    channels, height, width = as_image(output)
    moved = sum(map(math.prod, sources)) + math.prod(output)
    if flops:
        work = Work(rows=height * width, columns=channels, depth=flops / 2 / math.prod(output))
    else:
        work = streaming(moved, 1.5 * moved)
    return {"kind": Kind.GENERAL, "work": work, "saved_inputs": tuple(range(len(sources)))}
