"""Sizes for one sample, at any precision, from tensors of one batch at one precision."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from shardwright.models.graph import Shape, Tensor
from shardwright.models.graph.layer import Growth
from shardwright.pytorch.capture.batches import Batch
from shardwright.pytorch.capture.known_values import storage_of
from shardwright.pytorch.capture.recording import Recording


class Sizes:
    def __init__(self, recording: Recording, batch: Batch, powers: Mapping[int, int]) -> None:
        self._batch, self._powers = batch.size, powers
        values: Counter[torch.dtype] = Counter({torch.get_default_dtype(): 0})
        for weight in recording.model.parameters():
            values[weight.dtype] += weight.numel() * weight.is_floating_point()
        self.compute_dtype = values.most_common(1)[0][0]

        self._whole = {storage_of(tensor): tensor for tensor in recording.inputs}
        self._state = set(
            map(storage_of, [*recording.model.parameters(), *recording.model.buffers()])
        )
        self._from_data = {key for key, t in self._whole.items() if batch.axis_in(t) is not None}
        self._whole |= {storage_of(weight): weight for weight in recording.model.parameters()}
        for op in recording.ops:
            for output in op.outputs:
                self._whole.setdefault(storage_of(output), output)
            if any(storage_of(tensor) in self._from_data for tensor in op.operands):
                self._from_data.update(map(storage_of, op.outputs))

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that `tensor` is a view of."""
        return self._whole.get(storage_of(tensor), tensor)

    def depends_on_data(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._from_data

    def is_per_sample(self, tensor: torch.Tensor) -> bool:
        return self._batch_axis(tensor) is not None

    def growth(self, tensor: torch.Tensor) -> Growth | None:
        power = self._powers.get(storage_of(tensor), 1)
        return Growth(batch=self._batch, power=power) if power > 1 else None

    def shape(self, tensor: torch.Tensor) -> Shape:
        """Without the batch, which may be folded into another axis."""
        sizes = [max(1, size) for size in tensor.shape]
        if (axis := self._batch_axis(tensor)) is None:
            return tuple(sizes)
        # With a batch of one, a first axis of one is the batch, and a longer one holds it.
        rest = sizes[axis] // self._batch
        return (*sizes[:axis], *[rest] * (rest > 1), *sizes[axis + 1 :])

    def value_bytes(self, tensor: torch.Tensor) -> int | None:
        return None if tensor.dtype == self.compute_dtype else tensor.element_size()

    def tensor(self, name: str, tensor: torch.Tensor) -> Tensor:
        per_sample = self.is_per_sample(tensor)
        return Tensor(
            name=name,
            values=tensor.numel() // (self._batch if per_sample else 1),
            value_bytes=self.value_bytes(tensor),
            per_sample=per_sample,
            growth=self.growth(tensor),
        )

    def extra(self, tensor: torch.Tensor, *, statistics: bool) -> Tensor:
        """A saved tensor keeps all of its storage. `statistics` are over the whole batch."""
        whole = self.whole(tensor)
        if statistics:
            return Tensor(name="statistics", values=whole.numel(), value_bytes=4, per_sample=False)
        return self.tensor("saved", whole)

    def scaled_like(self, tensor: torch.Tensor, others: Sequence[torch.Tensor]) -> Tensor:
        """One that no recorded op gave. It grows as the first of `others` of its size does."""
        like = next((own for own in others if own.numel() == tensor.numel()), others[0])
        is_expanded = (self._batch, 0) in zip(like.shape, like.stride(), strict=True)
        per_sample = (is_expanded or self.is_per_sample(like)) and tensor.numel() % self._batch == 0
        return Tensor(
            values=tensor.numel() // (self._batch if per_sample else 1),
            value_bytes=self.value_bytes(tensor),
            per_sample=per_sample,
            growth=self.growth(like),
        )

    def _batch_axis(self, tensor: torch.Tensor) -> int | None:
        shape, key = tensor.shape, storage_of(tensor)
        if self._powers.get(key) == 0:
            return None
        if key not in self._from_data and key not in self._powers:
            expanded = key not in self._state and len(shape) > 1 and shape[0] == self._batch > 1
            return 0 if expanded else None
        if len(shape) > 2 and shape[0] != self._batch == shape[1]:
            return 1
        return next((axis for axis, size in enumerate(shape) if size % self._batch == 0), None)
