"""What each op's backward formula allocates, found by running it on the meta device."""

import re
import weakref
from collections.abc import Collection, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardwright.pytorch.capture.known_values import storage_of, tensors_in
from shardwright.pytorch.capture.recording import Op, Recording

_VIEW = re.compile(
    r"(Slice|Select|Expand|View|UnsafeView|ReshapeAlias|Alias|T|Transpose|Permute|Squeeze|Unsqueeze"
    r"|AsStrided|Unfold|Diagonal|Split|SplitWithSizes|Unbind)Backward\d"
)


def backward_allocations(recording: Recording, ops: Sequence[Op]) -> dict[Op, list[torch.Tensor]]:
    """The new tensors at each formula's fullest moment, results included.

    A formula goes on through the views that its op read, since those are no layers. The ops of a
    custom `Function` share one formula, which goes to the first.
    """
    first_ops = {op.node: op for op in reversed(ops)}
    known: dict[object, list[torch.Tensor]] = {}
    found, splits = {}, set[Any]()
    for node in sorted(_nodes(recording.ends), key=lambda own: own._sequence_nr()):
        # An op is marked with the number that the next node will get. Its own is made before it
        # runs, unless it writes to a view.
        number = node._sequence_nr() + (node.name() != "torch::autograd::CopySlices")
        if (op := first_ops.get(number)) is None:
            continue
        shapes = tuple((t.shape, t.stride(), t.dtype) for t in (*op.operands, *op.outputs))
        paths = [_through_views(edge, splits) for edge, _ in node.next_functions]
        routes = tuple(tuple(own and own.name() for own in path) for path in paths)
        key = node.name(), shapes, routes
        if key not in known:
            known[key] = _run(node, paths)
        found[op] = known[key]
    return found


def _nodes(ends: Collection[Any]) -> Iterator[Any]:
    seen, pending = set(ends), list(ends)
    while pending:
        yield (node := pending.pop())
        for edge, _ in node.next_functions:
            if edge is not None and edge not in seen:
                seen.add(edge)
                pending.append(edge)


def _through_views(edge: Any, splits: set[Any]) -> list[Any]:
    """The nodes of any views, and then the one that they lead to. A split runs once, after the
    formula of its first reader, so the path ends at those in `splits`, and adds others to them."""
    path = [edge]
    while path[-1] is not None and path[-1] not in splits and _VIEW.fullmatch(path[-1].name()):
        if len(path[-1]._input_metadata) > 1:
            splits.add(path[-1])
        path.append(path[-1].next_functions[0][0])
    return path


def _run(node: Any, paths: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    allocations = _Allocations()
    try:
        incoming = [
            torch.empty(own.shape, dtype=own.dtype, device="meta") for own in node._input_metadata
        ]
        with torch.no_grad(), torch.device("meta"), allocations:
            _follow(node, incoming, paths)
    except Exception:  # It needs values, or a real device. Its results are counted all the same.
        return []
    return allocations.fullest


def _follow(node: Any, incoming: Sequence[torch.Tensor], paths: Sequence[Sequence[Any]]) -> None:
    """Takes each gradient through its views, and adds up those of one tensor, as autograd does."""
    # A custom Function also returns something for each argument that is no tensor.
    needs = getattr(node, "needs_input_grad", [edge for edge, _ in node.next_functions])
    pending = list(compress(tree_leaves(getattr(node, "apply", node)(*incoming)), needs))
    sums: dict[object, torch.Tensor] = {}
    for (edge, slot), path in zip(node.next_functions, paths, strict=True):
        if edge is None or (gradient := pending.pop(0)) is None:
            continue
        gradient = gradient.sum_to_size(edge._input_metadata[slot].shape)
        for view in path[:-1]:
            # Zeros stand in for the gradients of a split's other parts.
            parts = [gradient if at == slot else None for at in range(len(view._input_metadata))]
            gradient, (edge, slot) = view(*parts), view.next_functions[0]
        sums[edge, slot] = sums[edge, slot] + gradient if (edge, slot) in sums else gradient


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fullest: list[torch.Tensor] = []
        self._made: list[tuple[weakref.ref[torch.UntypedStorage], torch.Tensor]] = []

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **kwargs or {})
        given = set(map(storage_of, tensors_in((args, kwargs))))
        for tensor in tensors_in(result):
            if tensor.is_meta and tensor.numel() and storage_of(tensor) not in given:
                twin = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
                self._made.append((weakref.ref(tensor.untyped_storage()), twin))
        self._made = [(storage, twin) for storage, twin in self._made if storage() is not None]
        alive = [twin for _, twin in self._made]
        self.fullest = max(self.fullest, alive, key=lambda own: sum(t.nbytes for t in own))
        return result
