"""Exports a module's forward pass for one call."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.export.graph_signature import InputKind
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from shardwright.errors import InputError
from shardwright.pytorch.burst.attributes import Attributes, assign, place_of
from shardwright.pytorch.burst.ops import Op, ancestors
from shardwright.pytorch.burst.rewriting import Rewriter

_PLAIN = (torch.Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


@dataclass(frozen=True, slots=True)
class Frame:
    """Nested arguments or results, with their tensors taken out."""

    spec: TreeSpec
    leaves: tuple[Any, ...]
    """`...` stands for a tensor."""

    @classmethod
    def of(cls, tree: Any, what: str) -> tuple["Frame", list[torch.Tensor]]:
        leaves, spec = tree_flatten(tree)
        for leaf in leaves:
            if not isinstance(leaf, _PLAIN):
                raise InputError(
                    f"its {what} hold a {type(leaf).__name__}. Use only tensors, numbers and "
                    "strings, in tuples, lists or dicts."
                )
        frame = cls(spec, tuple(... if torch.is_tensor(leaf) else leaf for leaf in leaves))
        return frame, list(filter(torch.is_tensor, leaves))

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        rest = iter(tensors)
        leaves = [next(rest) if leaf is ... else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.spec)


@dataclass(frozen=True, kw_only=True, slots=True)
class Trace:
    ops: list[Op]
    inputs: list[Op]
    state: dict[Op, str]
    """Parameters and buffers, by their first names."""
    outputs: list[Op]
    frame: Frame
    """Of the outputs."""
    updates: dict[Op, Op]
    """The new values of the state that the pass writes to."""


def export(
    module: nn.Module, forward: Callable[..., Any], frame: Frame, inputs: Sequence[torch.Tensor]
) -> Trace:
    """`forward` is the module's own, and `frame` holds its arguments and its keywords."""
    trace, written = _export(module, forward, frame, inputs, {})
    if written:
        again, rewritten = _export(module, forward, frame, inputs, written)
        if rewritten or [op.name for op in again.ops] != [op.name for op in trace.ops]:
            name, value = next(iter((rewritten or written).items()))
            raise InputError(
                f"it sets {name!r} to {value!r}, so that each call depends on the one before. "
                "Keep that in a buffer that it changes in place, or set it outside forward."
            )
    return trace


def _export(
    module: nn.Module,
    forward: Callable[..., Any],
    frame: Frame,
    inputs: Sequence[torch.Tensor],
    attributes: dict[str, Any],
) -> tuple[Trace, dict[str, Any]]:
    """With those `attributes` set. Also gives the ones that the pass sets, which export undoes."""
    frames: list[Frame] = []
    stored: list[tuple[str, bool]] = []
    written: dict[str, Any] = {}

    def flat(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = frame.filled(tensors)
        assign(module, attributes)
        chance, before = random.getstate(), Attributes(module)
        result_frame, results = Frame.of(forward(*args, **kwargs), "outputs")
        if random.getstate() != chance:
            raise InputError("it draws from Python's `random`, once for all steps. Use torch.rand.")
        _check_gradients(results)
        frames.append(result_frame)
        written.update(before.new_values())
        kept = before.new_tensors()
        stored[:] = [(name, tensor.requires_grad) for name, tensor in kept]
        return [*results, *(tensor for _, tensor in kept), *before.replaced_tensors()]

    untouched = Attributes(module)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            # Export takes one tensor that is passed twice for one input.
            examples = [tensor.detach().clone() for tensor in inputs]
            for example, tensor in zip(examples, inputs, strict=True):
                example.requires_grad_(tensor.requires_grad)
            exported = torch.export.export(_Holder(module, flat), (examples,), strict=False)
    except InputError:
        raise
    except Exception as error:
        detail = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"torch.export failed with {type(error).__name__}: {detail}. The module must run on "
            "these inputs, and its path must not depend on a tensor's values."
        ) from error
    finally:
        untouched.remove_new()
    return _without_stored(_rewritten(exported, module, frames[-1]), stored), written


def _without_stored(trace: Trace, stored: Sequence[tuple[str, bool]]) -> Trace:
    """The pass's own outputs are followed by what it stores on its modules, each with a name and
    whether it has a gradient, and then by what those replace. Only a cache may be lost, or a weight
    that is worked out for the pass."""
    count = trace.frame.leaves.count(...)
    outputs, rest = trace.outputs[:count], trace.outputs[count:]
    used, changing = {*ancestors(outputs), *trace.state}, {*trace.inputs, *rest[len(stored) :]}
    for (name, has_gradient), op in zip(stored, rest, strict=False):
        if not changing.isdisjoint(ancestors([op])) or (has_gradient and op not in used):
            raise InputError(
                f"it stores a tensor in {name!r}, which an exported pass would not fill. "
                "Return it with the outputs, or write it into a buffer with copy_."
            )
    return replace(trace, outputs=outputs)


def state_of(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


class _Holder(nn.Module):
    """Calls `forward` itself, as the module's own hooks have run already."""

    def __init__(self, module: nn.Module, flat: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.module, self._flat = module, flat

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return self._flat(tensors)


def _check_gradients(results: Sequence[torch.Tensor]) -> None:
    """Export keeps a custom function's forward, and would lose its backward."""
    pending: list[Any] = [tensor.grad_fn for tensor in results]
    seen = set()
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction):
            raise InputError(
                f"it has a backward of its own, {type(node).__name__}, which torch.export drops. "
                "Write it with plain ops, or register it with torch.library.custom_op."
            )
        seen.add(node)
        pending += [source for source, _ in node.next_functions]


def _rewritten(exported: torch.export.ExportedProgram, module: nn.Module, frame: Frame) -> Trace:
    first_names = {id(tensor): name for name, tensor in state_of(module).items()}
    rewriter, inputs, operands = Rewriter(), [], []
    state: dict[str, Op] = {}
    nodes = exported.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
        op = Op(name="input", example=node.meta["val"])
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(rewriter.add(op))
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            name = first_names[id(getattr(*place_of(module, str(spec.target).partition(".")[2])))]
            if name not in state:
                state[name] = rewriter.add(op)
            op = state[name]
        else:
            constant: Any = exported.constants[str(spec.target)]
            op = rewriter.add(Op(name="constant", example=op.example, function=constant.detach))
        operands.append(op)
    outputs = list(rewriter.follow(exported.graph_module, operands))
    updates = {op: rewriter.latest(op) for op in state.values() if rewriter.latest(op) is not op}
    return Trace(
        ops=rewriter.ops,
        inputs=inputs,
        state={op: name for name, op in state.items()},
        outputs=outputs,
        frame=frame,
        updates=updates,
    )
