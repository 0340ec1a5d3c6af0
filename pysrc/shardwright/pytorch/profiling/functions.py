"""The PyTorch call behind each `Case.function`: inputs first, then weights, then options."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.nn import functional

from shardwright.pytorch.capture.op_traits import ACTIVATIONS

Pass: TypeAlias = Callable[[], torch.Tensor]
"""One forward pass. What it needs besides its tensors is made beforehand, outside the timing."""


def _direct(function: Callable[..., torch.Tensor]) -> Callable[..., Pass]:
    return lambda *arguments: partial(function, *arguments)


def _convolution(transposed: bool, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Pass:
    *bias, stride, padding, dilation, groups = rest
    convolve: Callable[..., torch.Tensor] = (
        functional.conv_transpose2d if transposed else functional.conv2d
    )
    return partial(
        convolve, x, weight, *bias, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Pass:
    running = torch.zeros_like(weight), torch.ones_like(weight)
    # Unlike the functional form, this takes one value a channel, which a small part can have.
    return partial(torch.batch_norm, x, weight, bias, *running, True, 0.1, 1e-5, True)


def _embedding(table: torch.Tensor, tokens: int) -> Pass:
    ids = torch.randint(len(table), (tokens,), device=table.device)
    return partial(functional.embedding, ids, table)


def _cross_entropy(logits: torch.Tensor) -> Pass:
    labels = torch.randint(logits.shape[1], logits.shape[:1], device=logits.device)
    return partial(functional.cross_entropy, logits, labels)


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool) -> Pass:
    attend, grouped = functional.scaled_dot_product_attention, query.shape[1] != key.shape[1]
    return partial(attend, query, key, value, is_causal=causal, enable_gqa=grouped)


FUNCTIONS: dict[str, Callable[..., Pass]] = {
    **{name: _direct(getattr(functional, name)) for name in ACTIVATIONS},
    "conv": partial(_convolution, False),
    "conv_transpose": partial(_convolution, True),
    "max_pool": _direct(functional.max_pool2d),
    "avg_pool": _direct(functional.avg_pool2d),
    "adaptive_pool": _direct(functional.adaptive_avg_pool2d),
    "linear": _direct(functional.linear),
    "bmm": _direct(torch.bmm),
    "batch_norm": _batch_norm,
    "layer_norm": _direct(lambda x, *affine: functional.layer_norm(x, x.shape[-1:], *affine)),
    "rms_norm": _direct(lambda x, weight: functional.rms_norm(x, x.shape[-1:], weight)),
    "swiglu": _direct(lambda gate, up: functional.silu(gate) * up),
    "dropout": _direct(functional.dropout),
    "softmax": _direct(lambda x: x.softmax(-1)),
    "log_softmax": _direct(lambda x: x.log_softmax(-1)),
    "add": _direct(lambda first, *rest: sum(rest, first)),
    "concat": _direct(lambda *parts: torch.cat(parts, 1)),
    "scale": _direct(lambda x: x * 0.5),
    "embedding": _embedding,
    "attention": _attention,
    "cross_entropy": _cross_entropy,
}
