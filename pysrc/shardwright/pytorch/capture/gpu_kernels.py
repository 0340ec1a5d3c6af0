"""Picks the kernels that CUDA would, where the meta device's own save much larger tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwright.pytorch.capture.chance import replaced
from shardwright.pytorch.capture.known_values import tensors_in


def _fused_dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> torch.Tensor:
    if inplace:
        return torch.dropout_(input, p, training)
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


def _fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    if query.dim() != 4:  # The fused kernels take nothing else.
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype)
    if query.shape[3] != value.shape[3] or (attn_mask is not None and attn_mask.requires_grad):
        return torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, attn_mask, True, dropout_p, is_causal
        )[0]
    # This saves what CUDA's flash kernel does, and also takes a mask.
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask
    )[0]


def _literal(data: Any, **options: Any) -> torch.Tensor:
    """`torch.tensor` on the meta device would drop the values that it is given."""
    if any(tensor.is_meta for tensor in tensors_in(data)):
        return torch.tensor(data, **options)
    options["device"] = "cpu"
    return torch.tensor(data, **options).to("meta")


def _moved(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
    given: list[Any] = ["meta" if isinstance(x, str | torch.device) else x for x in args]
    return tensor.to(*given, **options)


_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Any]] = {
    functional.dropout: _fused_dropout,
    functional.scaled_dot_product_attention: _fused_attention,
    torch.tensor: _literal,
    torch.Tensor.to: _moved,
    torch.Tensor.cuda: lambda tensor, *_, **__: tensor,
    torch.Tensor.numpy: lambda tensor, **_: tensor.detach().cpu().numpy(),
    torch.Tensor.__array__: lambda tensor, dtype=None: tensor.detach().cpu().__array__(dtype),
}

_GET_DTYPE: Any = vars(torch._C.TensorBase)["dtype"].__get__


class AsOnGpu(TorchFunctionMode):
    """Also keeps every tensor on the meta device, whichever device the model names."""

    asked_weight_dtype = False

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function == _GET_DTYPE and isinstance(args[0], torch.nn.Parameter):
            self.asked_weight_dtype = True
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "meta"}
        if function is functional.multi_head_attention_forward:
            # Its own calls must come here too, but it must not hand itself back.
            with self, replaced(functional, "has_torch_function", lambda _: False):
                return function(*args, **kwargs or {})
        return _REPLACEMENTS.get(function, function)(*args, **kwargs or {})
