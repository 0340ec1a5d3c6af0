"""Runs one rank's program, and sets up its backward pass.

Every step that talks to other ranks takes a token from the last such step, and gives a new one.
So autograd runs them all, even on a rank that has no layer, and in exactly the reverse order.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import InputError
from shardwright.pytorch.burst.links import Links
from shardwright.pytorch.burst.moves import Move, Transit, share_of
from shardwright.pytorch.burst.ops import Op
from shardwright.pytorch.burst.program import (
    WHOLE,
    Compute,
    Instruction,
    Program,
    Receive,
    Reduce,
    Send,
    Slot,
    TakeShare,
)

Gradients: TypeAlias = Sequence[Tensor | None]


class _InTurn(torch.autograd.Function):
    """Gives `outputs()` for some tensors. `backward` maps the outputs' gradients to theirs."""

    @staticmethod
    def forward(
        context: Any,
        outputs: Callable[[], Sequence[Tensor]],
        backward: Callable[[Gradients], Gradients],
        token: Tensor,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        context.step = backward
        context.set_materialize_grads(False)
        return token.new_empty(0), *outputs()

    @staticmethod
    def backward(context: Any, _: Tensor | None, *gradients: Tensor | None) -> Any:
        return None, None, None, *context.step(gradients)


class Forward:
    def __init__(self, program: Program, links: Links, seed: int) -> None:
        self._program, self._links, self._seed = program, links, seed
        self._backward = _Backward(program, links)
        self._values: dict[Slot, Any] = {}
        self._transits: dict[Move, Transit] = {}
        self._sends: list[Any] = []
        self._token = torch.empty(0, device=links.device)

    def run(self, leaves: Mapping[Op, Tensor]) -> list[Tensor]:
        """The whole outputs, from the inputs and the state."""
        self._values = {(op, WHOLE): tensor for op, tensor in leaves.items()}
        trained = [op for op, tensor in leaves.items() if tensor.requires_grad]
        self._in_turn(list, partial(self._backward.end, trained), [leaves[op] for op in trained])
        for instruction in self._program.instructions:
            self._follow(instruction)
            for slot in instruction.frees:
                del self._values[slot]

        results = self._results()
        for work in self._sends:
            work.wait()
        trace = self._program.placing.trace
        for op, update in trace.updates.items():
            leaves[op].detach().copy_(results[update].detach())
        return [results[op] for op in trace.outputs]

    def _in_turn(
        self,
        outputs: Callable[[], Sequence[Tensor]],
        backward: Callable[[Gradients], Gradients],
        tensors: Sequence[Tensor],
    ) -> list[Tensor]:
        results = _InTurn.apply(outputs, backward, self._token, *tensors)  # type: ignore[no-untyped-call]
        self._token = results[0]
        return list(results[1:])

    def _follow(self, step: Instruction) -> None:
        operands = {op: self._values[slot] for op, slot in step.reads.items()}
        match step:
            case Compute():
                self._values[step.writes] = self._compute(step, operands)
            case TakeShare():
                (whole,) = operands.values()
                self._values[step.writes] = step.layout.share(whole, step.samples)
            case Send():
                transit = Transit(step.move, operands.get(step.move.op), self._links)
                self._sends += transit.sends
                if step.move.wanted:
                    self._transits[step.move] = transit
                if step.differentiable:
                    returned = partial(self._backward.receive, step.move)
                    self._in_turn(list, returned, list(operands.values()))
            case Receive():
                arrived = partial(self._arrived, step.move)
                if step.differentiable:
                    tensors = self._in_turn(arrived, partial(self._backward.send, step.move), [])
                else:
                    tensors = arrived()
                if tensors:
                    self._values[step.writes] = tensors[0]
            case Reduce():
                stand_ins = [self._values[op, WHOLE].detach() for op in step.leaves]
                reduce = partial(self._backward.reduce, step.leaves)
                tracked = self._in_turn(stand_ins.copy, reduce, [])
                self._values.update(zip(((op, WHOLE) for op in step.leaves), tracked, strict=True))

    def _compute(self, step: Compute, operands: dict[Op, Any]) -> Any:
        op = step.op
        if op.overwrites is not None and step.copies:
            operands[op.overwrites] = operands[op.overwrites].clone()
        if step.stream is None:
            return op.call(operands.__getitem__)
        device = op.tensors[0].device
        on_host = device.type == "cpu"
        with torch.random.fork_rng([] if on_host else [device], device_type=device.type):
            owner = torch.default_generator if on_host else torch.get_device_module(device)
            owner.manual_seed(self._seed + step.stream)
            return op.call(operands.__getitem__)

    def _arrived(self, move: Move) -> list[Tensor]:
        tensor = self._transits.pop(move).finish() if move.wanted else None
        return [] if tensor is None else [tensor]

    def _results(self) -> dict[Op, Tensor]:
        program = self._program
        held = {
            op: self._values[slot] for op, slot in program.results.items() if slot in self._values
        }
        whole = {op: self._arrived(move)[0] for op, move in program.gathers.items()}
        whole |= {op: held[op].detach().clone() for op in program.results if op not in whole}
        outputs = dict.fromkeys(program.placing.trace.outputs)
        tracked = [op for op in outputs if op in program.placing.differentiable]
        sources = [op for op in tracked if op in held]
        begin = partial(self._backward.begin, tracked, sources)
        tensors = self._in_turn(
            lambda: [whole[op] for op in tracked], begin, [held[op] for op in sources]
        )
        return whole | dict(zip(tracked, tensors, strict=True))


class _Backward:
    """It holds nothing of the forward pass, whose graph holds it."""

    def __init__(self, program: Program, links: Links) -> None:
        self._program, self._placing, self._links = program, program.placing, links
        self._reached: set[Op] = set()
        self._transits: dict[Move, Transit] = {}
        self._works: list[Any] = []
        self._sums: dict[Op, Tensor] = {}
        self._unfinished: Any = None

    def begin(self, outputs: list[Op], held: list[Op], gradients: Gradients) -> Gradients:
        """Every rank has the whole gradient of each output, so each takes its share of that."""

        def callback() -> None:
            """Autograd drops it when it stops. If that is before `end`, some op has failed."""

        torch.autograd.Variable._execution_engine.queue_callback(callback)
        self._unfinished = weakref.finalize(callback, self._links.close)
        if torch.is_grad_enabled():
            raise InputError(
                "create_graph=True asks for gradients of gradients, which a burst plan does not "
                "send between ranks. Work out a gradient penalty on a module without a plan."
            )

        given = {op: grad for op, grad in zip(outputs, gradients, strict=True) if grad is not None}
        self._reached = self._placing.reached_from(list(given))
        return [self._share(op, given[op]) if op in given else None for op in held]

    def _share(self, op: Op, gradient: Tensor) -> Tensor | None:
        ranks, layout = self._placing.ranks.get(op), self._placing.samples.layouts.get(op)
        if ranks is None:  # Each rank worked it out, but it counts once.
            return gradient if self._links.rank == 0 else None
        return layout.share(gradient, share_of(ranks, self._links.rank)) if layout else gradient

    def send(self, move: Move, gradients: Gradients) -> Gradients:
        if move.op in self._reached:
            gradient = gradients[0] if gradients else None
            if move.wanted and gradient is None:
                gradient = move.empty(move.wanted).zero_()
            with self._links.guarded():
                transit = Transit(move.reversed(), gradient, self._links)
            self._works += transit.sends
            if move.held:
                self._transits[move] = transit
        return []

    def receive(self, move: Move, _: Gradients) -> Gradients:
        if not move.held:
            return []
        with self._links.guarded():
            return [self._transits.pop(move).finish() if move.op in self._reached else None]

    def reduce(self, leaves: list[Op], gradients: Gradients) -> Gradients:
        reached = {op: g for op, g in zip(leaves, gradients, strict=True) if op in self._reached}
        if not reached:
            return []
        sizes = [op.example.numel() for op in reached]
        flat = torch.zeros(sum(sizes), dtype=leaves[0].example.dtype, device=self._links.device)
        for (op, gradient), part in zip(reached.items(), torch.split(flat, sizes), strict=True):
            self._sums[op] = part.view(op.example.shape)
            if gradient is not None:
                self._sums[op].add_(gradient)
        group = self._links.group(self._placing.holders[leaves[0]])
        with self._links.guarded():
            self._works.append(dist.all_reduce(flat, group=group, async_op=True))
        return []

    def end(self, leaves: list[Op], _: Gradients) -> Gradients:
        with self._links.guarded():
            while self._works:
                self._works.pop().wait()
        self._unfinished.detach()
        return [self._sums.pop(op, None) for op in leaves]
