"""Real values for the small meta tensors that models branch on: positions, masks and counts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

MOST_VALUES = 2**20


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> int:
    """The same for a tensor and its views, for as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata)


class ValuesUnknownError(Exception):
    """The model asked for values that depend on its weights or on its floating-point inputs."""


class KnownValues:
    """Runs each op on meta tensors, and again on the CPU where all its operands are known."""

    def __init__(self) -> None:
        # Each entry holds the tensor whose address is its key, so that no address is used again.
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._twins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A meta tensor for an input or a model's own. Integers without data count as ones."""
        twin = torch.empty_like(tensor, device="meta")
        if not tensor.is_floating_point() and tensor.numel() <= MOST_VALUES:
            self._learn(twin, torch.ones_like(twin, device="cpu") if tensor.is_meta else tensor)
        return twin

    def on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        """The twin of a constant that the model made or holds outside the meta device."""
        if tensor.is_meta:
            return tensor
        if id(tensor) not in self._twins:
            self._twins[id(tensor)] = tensor, torch.empty_like(tensor, device="meta")
            if tensor.numel() <= MOST_VALUES:
                self._learn(self._twins[id(tensor)][1], tensor)
        return self._twins[id(tensor)][1]

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        operands = tensors_in((args, kwargs))
        known = all(storage_of(tensor) in self._values for tensor in operands)
        try:
            result = _run_on_meta(op, args, kwargs)
        except RuntimeError as error:
            if not _needs_values(op, error):
                raise
            if not known:
                raise ValuesUnknownError(op.overloadpacket.__name__) from error
            return self._run_on_cpu(op, args, kwargs)

        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        if op.is_view or not outputs:
            return result
        if known and all(tensor.numel() <= MOST_VALUES for tensor in outputs):
            values = tensors_in(self._run_on_cpu(op, args, kwargs))
            for output, value in zip(outputs, values, strict=False):
                if storage_of(output) not in self._values:
                    self._learn(output, value)
        elif op._schema.is_mutable:
            self._values.pop(storage_of(outputs[0]), None)
        return result

    def value_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if storage_of(tensor) not in self._values:
            raise ValuesUnknownError("tolist")
        flat = self._values[storage_of(tensor)][1].view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _learn(self, twin: torch.Tensor, value: torch.Tensor) -> None:
        size = twin.untyped_storage().nbytes() // twin.element_size()
        self._values[storage_of(twin)] = twin, torch.zeros(size, dtype=twin.dtype, device="cpu")
        self.value_of(twin).copy_(value.detach())

    def _run_on_cpu(
        self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        args, real = tree_map_only(torch.Tensor, self.value_of, (args, dict(kwargs)))
        return op(*args, **real | ({"device": torch.device("cpu")} if "device" in real else {}))


def _run_on_meta(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if op is torch.ops.aten._grouped_mm.default:
        # The experts' product takes any float on a CPU, and only bf16 on the meta device.
        left, right, *rest = args
        return op(left.bfloat16(), right.bfloat16(), *rest, **kwargs).to(left.dtype)
    return op(*args, **kwargs)


def _needs_values(op: Any, error: RuntimeError) -> bool:
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return "copy out of meta" in str(error) or (
        not tags.isdisjoint(op.tags)
        and (isinstance(error, NotImplementedError) or "meta" in str(error).lower())
    )
