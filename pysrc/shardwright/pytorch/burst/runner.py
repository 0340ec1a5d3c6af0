"""Stands in for a module's `forward`, and keeps the ranks' copies of its state in step."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardwright.errors import InputError
from shardwright.planners.burst import BurstPlan
from shardwright.pytorch.burst.attributes import is_plain
from shardwright.pytorch.burst.exporting import Frame, Trace, export, state_of
from shardwright.pytorch.burst.links import CALLS, Links
from shardwright.pytorch.burst.matching import Matching, check_parameters
from shardwright.pytorch.burst.passes import Forward
from shardwright.pytorch.burst.placing import Placing, Ranks
from shardwright.pytorch.burst.program import Program
from shardwright.pytorch.burst.samples import Samples
from shardwright.pytorch.capture.batches import Batch
from shardwright.pytorch.clipping import GRADIENT_COPIES
from shardwright.pytorch.ranks import check_ranks

_APPLY, _FORWARD, _STATE_DICT, _FAILED = CALLS
_KEPT_PROGRAMS = 32
_CHECKED_VALUES = 256


def install(module: nn.Module, plan: BurstPlan, batch_axis: int | None) -> None:
    if any(isinstance(part.forward, Runner) for part in module.modules()):
        raise InputError("the module already runs a burst plan; apply the plan to a fresh one.")
    if plan.graph is not plan.job.model:
        raise InputError(
            f"the plan is for the config of {plan.graph.name}, which names no ops. "
            "Plan for this very module: plan_burst(from_torch(module, inputs), ...)."
        )
    for layer, planned in zip(plan.graph.layers, plan.layers, strict=True):
        if planned.split.samples != planned.split.gpus:
            raise InputError(
                f"the plan splits {layer.label} as {planned.split}, but only splits by samples "
                "can be run. Plan again with --splits sample."
            )
    check_parameters(module, plan.graph)
    check_ranks(plan.gpus)
    runner = Runner(module, plan, batch_axis)
    module.forward = runner
    module.register_state_dict_pre_hook(runner.before_state_dict)  # type: ignore[no-untyped-call]


class Runner:
    def __init__(self, module: nn.Module, plan: BurstPlan, batch_axis: int | None) -> None:
        self._module, self._plan, self._batch_axis = module, plan, batch_axis
        self._own_forward = module.forward
        self._programs: dict[str, Program] = {}
        self._exporting = False
        state = state_of(module)
        self._links = Links(next((t.device for t in state.values()), torch.get_default_device()))
        placed = [(at, plan.layers[at].ranks) for at in plan.order]
        self._links.agree(_APPLY, {"their plans. Give every rank the same one": repr(placed)})
        self._holders: dict[str, Ranks] = dict.fromkeys(state, (0,))
        """The ranks whose copies are up to date."""
        self._modes: list[bool] = []
        self._share_state()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._explained():
            frame, inputs = Frame.of((args, kwargs), "inputs")
            state = state_of(self._module)
            call = self._describe(frame, inputs, state)
            is_new = call not in self._programs
            program = self._programs.pop(call, None) or self._program(frame, inputs)
        self._programs[call] = program
        if len(self._programs) > _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]

        about = {"their inputs' shapes, or the module's mode or ops": program.outline}
        if is_new:
            about["their inputs' values. Every rank must pass the whole batch"] = _sample(inputs)
        seed = int(torch.randint(2**62, (), device="cpu")) if program.streams else 0
        try:
            seed = self._links.agree(_FORWARD, about, seed)
        except InputError:
            self._programs.clear()
            raise

        trace = program.placing.trace
        leaves = dict(zip(trace.inputs, inputs, strict=True))
        leaves |= {op: state[name] for op, name in trace.state.items()}
        with self._links.guarded():
            if is_new:
                self._links.connect(program.placing.groups)
            self._switch_to(program, state)
            return trace.frame.filled(Forward(program, self._links, seed).run(leaves))

    def __getstate__(self) -> NoReturn:
        raise InputError(
            "a module that runs a burst plan cannot be copied or pickled, as only some of a rank's "
            "weights are up to date. Save its state_dict(), or load that into a fresh module."
        )

    def before_state_dict(self, *_: object) -> None:
        if not self._exporting:
            self._links.agree(_STATE_DICT, {})
            self._share_state()

    def _share_state(self) -> None:
        links, state = self._links, state_of(self._module)
        with links.guarded():
            for name, holders in self._holders.items():
                own = state[name].data
                dist.broadcast(dense := own.contiguous(), holders[0], links.group(links.everyone))
                own.copy_(dense)

    def _switch_to(self, program: Program, state: dict[str, Tensor]) -> None:
        """Another mode may read state on other ranks, and evaluates with one set of statistics."""
        holders = program.holders
        modes = [part.training for part in self._module.modules()]
        if (holders, modes) == (self._holders, self._modes):
            return
        if self._modes:
            self._share_state()
        self._holders, self._modes = holders, modes
        for name, ranks in holders.items():
            GRADIENT_COPIES[state[name]] = len(ranks)

    def _describe(self, frame: Frame, inputs: Sequence[Tensor], state: dict[str, Tensor]) -> str:
        """All that an export takes as fixed, and that commonly changes."""
        tensors = [(t.shape, t.dtype, t.requires_grad) for t in (*inputs, *state.values())]
        values = (value for part in self._module.modules() for value in vars(part).values())
        attributes = list(filter(is_plain, values))
        device = self._links.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        return repr((frame, tensors, attributes, autocast))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """If only this rank cannot export, the others hear of it."""
        self._exporting = True
        try:
            yield
        except Exception as error:
            with suppress(InputError):
                self._links.agree(_FAILED, {})
            if not isinstance(error, InputError):
                raise
            kind = type(self._module).__name__
            raise InputError(f"cannot run {kind} by the plan: {error}") from error.__cause__
        finally:
            self._exporting = False

    def _program(self, frame: Frame, inputs: Sequence[Tensor]) -> Program:
        batch, axes = self._find_batch(inputs)
        trace = export(self._module, self._own_forward, frame, inputs)
        # One sample needs no cutting.
        doubled = self._doubled(frame, inputs, batch, axes) if batch.size > 1 else trace
        samples = Samples(trace.ops, doubled.ops, batch.size)
        batched = [op for op, axis in zip(trace.inputs, axes, strict=True) if axis is not None]
        weights = {name for name, weight in self._module.named_parameters() if weight.numel()}
        matching = Matching(trace, self._plan.graph, weights, batched)
        if all(part.training for part in self._module.modules()):
            matching.check_layers()
        return Program(Placing(self._plan, trace, samples, matching), self._links.rank)

    def _doubled(
        self, frame: Frame, inputs: Sequence[Tensor], batch: Batch, axes: Sequence[int | None]
    ) -> Trace:
        with torch.enable_grad():
            twice = [
                tensor if axis is None else torch.cat([tensor, tensor], axis)
                for tensor, axis in zip(inputs, axes, strict=True)
            ]
        try:
            return export(self._module, self._own_forward, frame, twice)
        except InputError as error:
            raise InputError(
                f"it runs on {batch.size} samples, but not on {2 * batch.size}, so it cannot run "
                f"on a share either ({error.__cause__}). Take sizes from the input, as in "
                "x.view(len(x), -1), and give batch_axis if the batch is not the first axis."
            ) from error.__cause__

    def _find_batch(self, inputs: Sequence[Tensor]) -> tuple[Batch, list[int | None]]:
        """The batch, and its axis in each input. The graph knows the sizes of its own inputs."""
        planned = self._plan.graph.inputs
        shared = {tensor.values for tensor in planned if not tensor.per_sample}
        shared -= (per_sample := {tensor.values for tensor in planned if tensor.per_sample})
        batched = [t for t in inputs if t.dim() and t.numel() and t.numel() not in shared]
        axis = self._batch_axis
        if not batched or not 0 <= (axis or 0) < batched[0].dim():
            raise InputError(f"its first input has no samples along axis {axis or 0}.")
        shape = batched[0].shape
        if axis is None:
            fits = [math.prod(shape) // size in per_sample for size in shape[:2]]
            axis = int(fits == [False, True])
        batch = Batch(shape[axis], axis)
        return batch, [batch.axis_in(t) if any(t is b for b in batched) else None for t in inputs]


def _sample(inputs: Sequence[Tensor]) -> str:
    """Some values of each, from all over the batch."""
    return repr([t.flatten()[:: t.numel() // _CHECKED_VALUES + 1].tolist() for t in inputs])
