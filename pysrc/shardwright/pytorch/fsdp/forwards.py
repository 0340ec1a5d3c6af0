"""What is put around a module's `forward`, inside FSDP2's hooks. Parameters keep their names."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

_ANCHOR = "_shardwright_anchor"


def recompute(module: nn.Module) -> None:
    module.forward = partial(
        checkpoint,
        module.forward,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _statistics_kept(module)),
    )


def keep_norms_in_fp32(root: nn.Module) -> None:
    """FSDP2 casts a norm's weights but not its running statistics, and its kernel wants them alike.
    Casting the weights back keeps the statistics in fp32, as autocast does."""

    def widened(norm: nn.Module, forward: Callable[..., Any], *inputs: Any) -> Any:
        own = {name: p.float() for name, p in norm._parameters.items() if p is not None}
        with _in_place_of_parameters(norm, own):
            return forward(*inputs)

    for norm in _norms_with_statistics(root):
        norm.forward = partial(widened, norm, norm.forward)


def unwrap_scalars(
    unit: nn.Module, places: Sequence[tuple[nn.Module, str]], dtype: torch.dtype | None
) -> None:
    """FSDP2 takes no scalar. These are replicated DTensors, which the unit reads as tensors."""
    forward = unit.forward

    def with_plain_scalars(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for owner, name in places:
                plain = _averaged_in_backward(getattr(owner, name))
                cast = plain.to(dtype) if dtype and plain.is_floating_point() else plain
                stack.enter_context(_in_place_of_parameters(owner, {name: cast}))
            return forward(*args, **kwargs)

    unit.forward = with_plain_scalars


class Anchors:
    """FSDP2 frees and reduces a message when its inputs get their gradients. One whose inputs get
    none, as an embedding's, would stay whole until backward ends. So each gets one that does, which
    is tied to the next output that has a gradient: a frozen unit's own may have none."""

    def __init__(self, root: nn.Module, device: torch.device) -> None:
        self._device = device
        self._loose: list[torch.Tensor] = []
        root.register_forward_pre_hook(lambda *_: self._loose.clear())
        root.register_forward_hook(self._tie)

    def add(self, units: Sequence[nn.Module]) -> None:
        """For one message."""
        forward = units[0].forward
        call: Callable[..., Any] = units[0]._call_impl

        def with_anchor(*args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                kwargs[_ANCHOR] = torch.empty(0, device=self._device, requires_grad=True)
            return call(*args, **kwargs)

        def anchored(*args: Any, **kwargs: Any) -> Any:
            anchor = kwargs.pop(_ANCHOR, None)
            output = forward(*args, **kwargs)
            self._loose += [] if anchor is None else [anchor]
            return output

        # It must come before FSDP2's hook, which tools such as FSDPMemTracker move to the front.
        vars(units[0])["_call_impl"] = with_anchor
        units[0].forward = anchored
        for unit in units:
            unit.register_forward_hook(self._tie, prepend=True)

    def _tie(self, _: nn.Module, __: Any, output: Any) -> Any:
        leaves, spec = tree_flatten(output if self._loose else None)
        if not (tracked := [leaf for leaf in leaves if _is_tracked(leaf)]):
            return output
        tied = _Tied.apply(tracked[0], *self._loose)  # type: ignore[no-untyped-call]
        self._loose.clear()
        return tree_unflatten([tied if leaf is tracked[0] else leaf for leaf in leaves], spec)


def give_own_inputs(module: nn.Module) -> None:
    """`FSDPMemTracker` holds the gradients of a call's inputs until all have come. That of a shared
    one, such as an encoder's output, comes long after the call's. A view's comes in turn."""
    call: Callable[..., Any] = module._call_impl

    def with_views(*args: Any, **kwargs: Any) -> Any:
        tracked = {id(own): own for own in args if _is_tracked(own)}
        if len(tracked) < 2:
            return call(*args, **kwargs)
        views = {key: own.view_as(own) for key, own in tracked.items()}
        return call(*(views.get(id(own), own) for own in args), **kwargs)

    vars(module)["_call_impl"] = with_views


def renew_passed_inputs(unit: nn.Module) -> None:
    """FSDP2 gathers a message when an output gets its gradient. An input that is only handed on, as
    T5's position bias is, gets that after the message is done, and would gather it once more."""
    forward = unit.forward

    def renewed(*args: Any, **kwargs: Any) -> Any:
        given = {id(leaf) for leaf in tree_flatten((args, kwargs))[0] if _is_tracked(leaf)}
        leaves, spec = tree_flatten(output := forward(*args, **kwargs))
        if given.isdisjoint(map(id, leaves)):
            return output
        fresh = [_Tied.apply(leaf) if id(leaf) in given else leaf for leaf in leaves]  # type: ignore[no-untyped-call]
        return tree_unflatten(fresh, spec)

    unit.forward = renewed


class _Tied(torch.autograd.Function):
    """Autograd takes the newest node first, so it reaches the anchor after the rest of the unit."""

    @staticmethod
    def forward(_: Any, output: torch.Tensor, *anchors: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return gradients[0], *[None] * len(context.needs_input_grad[1:])


def _is_tracked(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def _averaged_in_backward(scalar: DTensor) -> torch.Tensor:
    def averaged(gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(mean := gradient / dist.get_world_size())
        return mean

    plain = scalar.to_local()
    if plain.requires_grad:
        plain.register_hook(averaged)  # type: ignore[no-untyped-call]
    return plain


@contextmanager
def _in_place_of_parameters(module: nn.Module, tensors: Mapping[str, Any]) -> Iterator[None]:
    own = dict(module._parameters)
    module._parameters.update(tensors)
    try:
        yield
    finally:
        module._parameters.update(own)


@contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    """Recomputation must not count the batch a second time in a norm's running statistics."""
    norms = _norms_with_statistics(module)
    before = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    try:
        yield
    finally:
        for buffer, values in before:
            buffer.data.copy_(values)


def _norms_with_statistics(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if getattr(part, "track_running_stats", False)]
