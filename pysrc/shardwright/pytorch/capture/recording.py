"""Records the ops of one forward pass, and the tensors that autograd keeps for backward."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from shardwright.errors import InputError
from shardwright.models.graph import MAX_LAYERS
from shardwright.pytorch.capture.chance import HIGH, LOW, Draws
from shardwright.pytorch.capture.checkpoints import checkpoints_opened
from shardwright.pytorch.capture.gpu_kernels import AsOnGpu
from shardwright.pytorch.capture.known_values import (
    KnownValues,
    ValuesUnknownError,
    storage_of,
    tensors_in,
)
from shardwright.pytorch.capture.lifetimes import Lifetimes
from shardwright.pytorch.capture.scans import fused_scans

_AFFIXES = re.compile(r"^_*(native_|fused_)?|(_with_indices|_forward|_legit)?_*$")


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Op:
    """One ATen operator that wrote a tensor. Views are not recorded."""

    name: str
    arguments: dict[str, Any]
    operands: list[torch.Tensor]
    outputs: list[torch.Tensor]
    module: str
    node: int
    """The number of the newest autograd node when it ran: its own, if it has one."""


@dataclass(kw_only=True, slots=True)
class Recording:
    model: nn.Module
    """A copy on the meta device."""
    inputs: list[torch.Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    saved: list[tuple[int, torch.Tensor]] = field(default_factory=list)
    """Each with the number of the autograd node that saved it."""
    released: dict[int, int] = field(default_factory=dict)
    """By storage: how many ops had run when the model's code let go of it."""
    batches: list[int] = field(default_factory=list)
    """The batch that each attention kernel and recurrent layer saw."""
    ends: list[Any] = field(default_factory=list)
    """The autograd nodes of the model's results."""
    fp32_arguments: list[tuple[str, torch.Tensor]] = field(default_factory=list)
    """Of the modules that have 16-bit weights, each with its module's path."""
    asked_weight_dtype: bool = False
    checkpoints: list[Any] = field(default_factory=list)
    """The functions that the model checkpoints by itself."""
    guessed_in: str | None = None
    """The first module that read values which depend on the weights."""

    @property
    def notes(self) -> Iterator[str]:
        if any(op.name == "scan" for op in self.ops):
            yield "Its scans are priced as fused kernels, not as the reference loops in Python."
        if self.checkpoints:
            yield (
                "The module's own checkpointing is not priced, so time and memory will differ. "
                "Switch it off, and let the plan choose what to recompute."
            )
        if self.guessed_in is not None:
            yield (
                f"{self.guessed_in or 'The top module'} reads values that the meta device does "
                "not have. Random ones stood in, and the path and the shapes follow them."
            )


def record(module: nn.Module, example_inputs: Any, name: str, half: bool = False) -> Recording:
    """Of a copy. If chance picks the code's path, it is the path that runs the most."""
    for place, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise _failure(name, module, place, "the code is TorchScript. Give the Python module.")
        if any(map(nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise _failure(name, module, place, "the weights have no shape yet. Run it once first.")

    def once(draws: Draws) -> Recording:
        known = KnownValues(draws)
        try:
            model = _meta_copy(module, known, half)
        except Exception as error:
            raise _failure(name, module, "", _cause(error)) from error
        recording = Recording(model=model)
        run(recording, example_inputs, name, known, half)
        return recording

    first = once(draws := Draws(HIGH))
    if not draws.made:
        return first
    try:
        return max(first, once(Draws(LOW)), key=lambda recording: len(recording.ops))
    except InputError:  # Some models cannot run with every layer dropped.
        return first


def run(
    recording: Recording, example_inputs: Any, name: str, known: KnownValues, half: bool = False
) -> None:
    """Fills `recording` with a pass of its model, which is on the meta device already."""

    lifetimes = Lifetimes(recording.ops, recording.released)

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        recording.saved.append((_newest_node(), known.on_meta(own := lifetimes.own(tensor))))
        return own

    path = [""]
    try:
        examples = tree_map_only(
            torch.Tensor, lambda x: known.stand_in(x, _dtype(x, half)), example_inputs
        )
        recording.inputs = tensors_in(examples)
        with (
            _following_modules(recording, path, lifetimes),
            lifetimes.watching(),
            fused_scans(recording.model),
            checkpoints_opened(recording.checkpoints),
            torch.inference_mode(False),
            torch.enable_grad(),
            known.draws.in_force(),
            torch.device("meta"),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
            AsOnGpu() as on_gpu,
            _Recorder(recording, known, lifetimes, path),
        ):
            if isinstance(examples, Mapping):
                result = recording.model(**examples)
            else:
                is_several = isinstance(examples, tuple | list)
                result = recording.model(*examples if is_several else (examples,))
        recording.ends = [own.grad_fn for own in _tensors_of(result) if own.grad_fn]
        recording.asked_weight_dtype = on_gpu.asked_weight_dtype
    except Exception as error:
        raise _failure(name, recording.model, path[-1], _cause(error)) from error


def _tensors_of(result: object) -> Iterator[torch.Tensor]:
    """Those in the fields of any object too, however deep."""
    pending, seen = tree_leaves(result), {}
    while pending:
        if isinstance(leaf := pending.pop(), torch.Tensor):
            yield leaf
        elif id(leaf) not in seen and not (callable(leaf) or isinstance(leaf, ModuleType)):
            seen[id(leaf)] = leaf
            pending += tree_leaves(object.__getstate__(leaf))


def _failure(name: str, model: nn.Module, path: str, cause: str) -> InputError:
    where = f"module {path!r}" if path else "the top module"
    kind = type(model.get_submodule(path)).__name__
    return InputError(f"cannot capture {name}: in {where} ({kind}), {cause}")


def _cause(error: Exception) -> str:
    if isinstance(error, ValuesUnknownError):
        return (
            f"the code's path or a shape depends on a tensor's values ({error}), too many to "
            "work out. Give smaller example inputs, or describe the model with GraphBuilder."
        )
    detail = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {detail}. Check that the model runs on the example inputs."


def _dtype(tensor: torch.Tensor, half: bool) -> torch.dtype:
    return torch.bfloat16 if half and tensor.is_floating_point() else tensor.dtype


def _meta_copy(module: nn.Module, known: KnownValues, half: bool) -> nn.Module:
    twins: dict[int, Any] = {id(buffer): known.stand_in(buffer) for buffer in module.buffers()}
    for weight in module.parameters():
        twin = torch.empty_like(weight, device="meta", dtype=_dtype(weight, half))
        twins[id(weight)] = nn.Parameter(twin, requires_grad=weight.requires_grad)
    for part in module.modules():
        # Tensors computed from the weights, as `weight_norm` keeps, cannot be deep-copied.
        derived = [x for x in vars(part).values() if isinstance(x, torch.Tensor) and not x.is_leaf]
        twins |= {id(tensor): known.stand_in(tensor) for tensor in derived}
    model = copy.deepcopy(module, twins)
    return model if model.training else model.train()


@contextmanager
def _following_modules(
    recording: Recording, path: list[str], lifetimes: Lifetimes
) -> Iterator[None]:
    """Keeps the running module's path last in `path`. An error leaves the failed one there."""

    def enter(name: str, part: nn.Module, args: Sequence[Any], kwargs: Any) -> None:
        path.append(name)
        wide = [t for t in tensors_in((args, kwargs)) if t.dtype == torch.float32 and t.is_meta]
        if wide and any(weight.element_size() == 2 for weight in part.parameters()):
            recording.fp32_arguments += [(name, lifetimes.own(tensor)) for tensor in wide]
        if isinstance(part, nn.RNNBase) and args and getattr(args[0], "ndim", 0) == 3:
            recording.batches.append(args[0].shape[0 if part.batch_first else 1])

    def leave(*_: object) -> None:
        path.pop()

    with ExitStack() as hooks:
        for name, part in recording.model.named_modules():
            hook = partial(enter, name)
            hooks.enter_context(
                part.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            )
            hooks.enter_context(part.register_forward_hook(leave))
        yield


def _newest_node() -> int:
    return torch._C._autograd._get_sequence_nr()


class _Recorder(TorchDispatchMode):
    def __init__(
        self, recording: Recording, known: KnownValues, lifetimes: Lifetimes, path: list[str]
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording, self._known, self._path = recording, known, path
        self._ops, self._lifetimes = recording.ops, lifetimes

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = args, kwargs or {}
        if torch.Tag.inplace_view in op.tags:
            result = self._record(op, *given)
            self._lifetimes.reshaped(args[0])
            return result
        result = self._record(op, *tree_map_only(torch.Tensor, self._lifetimes.own, given))
        return self._lifetimes.lend(op, given, result)

    def _record(self, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
        operands = tensors_in((args, kwargs))
        if not all(tensor.is_meta for tensor in operands):
            if op.is_view:
                return op(*args, **kwargs)
            args, kwargs = tree_map_only(torch.Tensor, self._known.on_meta, (args, kwargs))
            operands = tensors_in((args, kwargs))
        result = self._known.run(op, args, kwargs)
        if self._known.guessed and self._recording.guessed_in is None:
            self._recording.guessed_in = self._path[-1]
        if _plain_name(op) == "attention":
            self._recording.batches.append(len(args[0]))

        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        if outputs and outputs[0].numel() and _writes(op, operands, outputs[0]):
            if len(self._ops) == 2 * MAX_LAYERS:
                raise OverflowError(f"a graph may have {MAX_LAYERS:,} layers")
            names = [argument.name for argument in op._schema.arguments]
            self._ops.append(
                Op(
                    name=args[2] if _plain_name(op) == "kernel" else _plain_name(op),
                    arguments=dict(zip(names, args, strict=False)) | kwargs,
                    operands=operands,
                    outputs=outputs,
                    module=self._path[-1],
                    node=_newest_node(),
                )
            )
        return result


def _plain_name(op: Any) -> str:
    """`native_batch_norm` is `batch_norm`, `add_` is `add`, and all fused attention is one."""
    name = _AFFIXES.sub("", op.overloadpacket.__name__)
    return "attention" if name.startswith("scaled_dot_product") else name


def _writes(op: Any, operands: Sequence[torch.Tensor], output: torch.Tensor) -> bool:
    if op._schema.is_mutable:
        return torch.Tag.inplace_view not in op.tags
    return storage_of(output) not in map(storage_of, operands)
