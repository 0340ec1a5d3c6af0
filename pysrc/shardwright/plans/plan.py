"""What the answer of every planner offers. Text, pictures, comparisons and sweeps use only this."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from shardwright.files.display import GIB, Displayed, format_bytes, format_seconds
from shardwright.files.text import PathLike
from shardwright.hardware import Hardware
from shardwright.job.framework import Framework
from shardwright.job.job import Job
from shardwright.plans.figures import derived_figures, room_left, with_verdict_named

if TYPE_CHECKING:
    from shardwright.timeline import Timeline

ROUNDING = 1e-9
"""Times that differ by a smaller share are the same."""


class Alternative(NamedTuple):
    use: float
    step_time_s: float
    name: str = ""


class Alternatives(NamedTuple):
    """The plans that one was chosen from, as step time against what they use."""

    used: str
    unit: str
    chosen: Alternative
    frontier: Sequence[Alternative]
    beaten: Sequence[Alternative] = ()
    baselines: Sequence[Alternative] = ()
    limit: float | None = None
    leaders: Sequence[Alternative] = ()
    """The fastest within the limit, in order, from a planner that ranks more than its frontier."""
    origin: str = ""
    """How they were found, if not by the search that found the plan."""


class Placed(NamedTuple):
    """A piece of the model, and where it runs."""

    lines: Sequence[str]
    group: object
    """Pieces of one group are treated alike."""
    inputs: Sequence[int]


class GpuSpan(NamedTuple):
    """Work on a run of neighbouring GPUs."""

    start_s: float
    finish_s: float
    gpus: range
    kind: str
    label: str = ""
    holds_gpus: bool = True


class Launch(NamedTuple):
    words: str
    code: str = ""
    notes: tuple[str, ...] = ()


def _derived() -> Any:
    return field(init=False, compare=False, default=None)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Displayed):
    """A way to train a job, with its predicted time and memory."""

    planner: ClassVar[str]

    job: Job
    step_time_s: float
    peak_bytes: float | None
    """Allocated, on the GPU that holds most. None from a planner that does not count memory."""
    lower_bound_s: float | None = field(default=None, compare=False)
    """No plan that the planner may choose is faster. None if there was no search."""

    tokens_per_s_per_gpu: float = _derived()
    tflops_per_gpu: float = _derived()
    """Of the model's FLOPs: causal attention halved, and no recompute."""
    mfu: float = _derived()
    """Those over the dense bf16 peak."""
    peak_memory_gib: float = _derived()
    free_memory_gib: float = _derived()
    """Left on the fullest GPU, with allocator slack and runtime overhead. Negative if too full."""
    fits: bool = _derived()
    verdict: str = _derived()
    """fits, does_not_fit, or tight where the memory error could put it on either side."""
    tight: bool = _derived()
    """It fits, but its verdict is tight. These five are None where `peak_bytes` is."""
    host_memory_gib: float = _derived()
    """What offload keeps in each machine's own memory. It must fit there too."""
    days: float | None = _derived()
    """To train on `tokens`, at the given goodput."""
    cost: float | None = _derived()
    """Of those days, in the currency of `gpu_hour_price`."""

    def __post_init__(self) -> None:
        counted = self.peak_bytes is not None
        seconds = self.step_time_s or math.inf
        figures = derived_figures(
            self.job, self.job.size, seconds, self.peak_bytes or 0, self._host_bytes()
        )
        if self.job.is_mixed:
            figures |= with_verdict_named(room_left(*self.fullest_gpu()))
        for name, value in figures.items():
            if counted or name not in _OF_MEMORY:
                object.__setattr__(
                    self, name, value.item() if isinstance(value, np.generic) else value
                )

    @classmethod
    def with_figures(cls, numbers: dict[str, Any], **fields: Any) -> Self:
        """For a caller that has worked out `derived_numbers` itself."""
        plan = object.__new__(cls)
        vars(plan).update(with_verdict_named(numbers), **fields)
        return plan

    @property
    def gpu(self) -> Hardware:
        return self.job.hardware

    @property
    def framework(self) -> Framework:
        return self.job.framework

    @property
    def gpus(self) -> int:
        return self.job.size.gpus

    @property
    def global_batch(self) -> int:
        return self.job.size.global_batch

    @property
    def seq_len(self) -> int | None:
        return self.job.size.seq_len

    @property
    def micro_batches(self) -> int:
        return 1

    @property
    def parameters(self) -> int:
        return self.job.chain.parameters

    @property
    def trainable_parameters(self) -> int:
        return self.job.trainable_parameters

    @property
    def recipe(self) -> dict[str, Any]:
        """Every setting, after defaults."""
        return dict(self.job.values)

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings that were left unsaid, with the values that they took."""
        return self.job.defaulted

    @property
    def step_time_range_s(self) -> tuple[float, float]:
        """Nine in ten held-out runs like this one fell in such a range of their prediction."""
        spread = 1 + self.job.time_error
        return self.step_time_s / spread, self.step_time_s * spread

    @property
    def range_basis(self) -> str:
        """Which runs those are, or that none is like this one."""
        return self.job.errors.basis

    @property
    def gap(self) -> float | None:
        """Its step time over the lower bound, less one."""
        if self.lower_bound_s is None or self.fits is False:
            return None
        gap = self.step_time_s / self.lower_bound_s - 1 if self.lower_bound_s else 0.0
        return gap if gap > ROUNDING else 0.0

    @property
    def optimal(self) -> bool:
        """Whether it is proved the best of the plans that the planner may choose."""
        return self.gap == 0

    @property
    def title(self) -> str:
        return f"{self.job.model.name} on {self.job.cluster_title}"

    def job_of_rank(self, rank: int) -> Job:
        """The job on that pipeline rank's kind of GPU."""
        return self.job

    def fullest_gpu(self) -> tuple[Job, float]:
        """The job on the kind of GPU with the least share of its memory free, and its peak."""
        if not self.job.is_mixed:
            return self.job, self.peak_bytes or 0
        peaks = [sum(held.values()) * GIB for held in self.memory_by_stage_gib()]
        ranks = [(self.job_of_rank(rank), peak) for rank, peak in enumerate(peaks)]
        return min(
            ranks, key=lambda rank: rank[0].room.free_gib(rank[1]) / rank[0].hardware.memory_gib
        )

    @property
    def free_host_memory_gib(self) -> float:
        """Left of each machine's memory. Negative if too full."""
        return float(self.job.room.free_host_gib(self.host_memory_gib * GIB))

    @property
    def is_short_of_host_memory(self) -> bool:
        """For a search, which keeps the headroom free there too."""
        return bool(self.host_memory_gib * GIB > self.job.room.host_limit_bytes())

    @property
    def memory_limit_bytes(self) -> float:
        """The most that a search allows the fullest GPU to allocate."""
        return self.fullest_gpu()[0].room.allocation_limit_bytes

    @property
    @abstractmethod
    def caption(self) -> str:
        """What sets it apart from other plans of the job, in a line."""

    @property
    @abstractmethod
    def notes(self) -> tuple[str, ...]:
        """What was assumed or left out."""

    @abstractmethod
    def decisions(self) -> dict[str, Any]:
        """What the planner decided, as names and plain values."""

    @abstractmethod
    def time_breakdown_s(self) -> dict[str, float]:
        """Where the step's time goes, for the mean GPU. The parts add up to `step_time_s`."""

    @abstractmethod
    def memory_by_stage_gib(self) -> list[dict[str, float]]:
        """What each pipeline rank holds at its peak, by category."""

    @abstractmethod
    def timeline(self) -> "Timeline":
        """The step, replayed by the engine."""

    @abstractmethod
    def alternatives(self) -> Alternatives:
        """May search again, under other limits."""

    @abstractmethod
    def placement(self) -> list[Placed]: ...

    @abstractmethod
    def launch(self) -> Launch:
        """How to run it."""

    @abstractmethod
    def _saved_decisions(self) -> dict[str, Any]: ...

    def _host_bytes(self) -> float:
        return 0.0

    def gpu_spans(self) -> list[GpuSpan]:
        """Each GPU's work, where that is not the work of one rank of the timeline."""
        return []

    def key_figures(self) -> dict[str, str]:
        figures = {"a step": format_seconds(self.step_time_s)}
        if self.seq_len is not None:
            figures |= {
                "tokens/s/GPU": f"{self.tokens_per_s_per_gpu:,.0f}",
                "MFU": f"{self.mfu:.1%}",
            }
        if self.peak_bytes is not None:
            doubt = f": {self.verdict.replace('_', ' ')}" * (self.verdict != "fits")
            figures[f"peak memory{doubt}"] = format_bytes(self.peak_bytes)
        return figures

    def save(self, path: PathLike) -> None:
        """Write one file with the decisions and every input, to edit and price again."""
        from shardwright.plans.saved import save_plan

        prediction = self._figures() | {"notes": list(self.notes)}
        save_plan(path, self.planner, self.job, self._saved_decisions(), prediction)

    def _figures(self) -> dict[str, Any]:
        figures = {name: getattr(self, name) for name in _FIGURES}
        figures["step_time_range_s"] = list(self.step_time_range_s)
        if self.lower_bound_s is not None:
            figures |= {name: getattr(self, name) for name in ("lower_bound_s", "optimal", "gap")}
        return {name: value for name, value in figures.items() if value is not None}

    def _summary(self) -> dict[str, Any]:
        """The part of `to_dict` that is the same for every planner."""
        recipe = {k: list(v) if isinstance(v, tuple) else v for k, v in self.recipe.items()}
        inputs = {"gpu": self.gpu.name, "framework": self.framework.name, "recipe": recipe}
        sureness = {"range_basis": self.range_basis, "memory_error": self.job.errors.memory}
        return self._figures() | sureness | inputs | {"defaults": self.defaults}


_OF_MEMORY = ("peak_memory_gib", "free_memory_gib", "fits", "tight", "verdict")
_FIGURES = (
    *("gpus", "global_batch", "seq_len", "parameters", "step_time_s", "tokens_per_s_per_gpu"),
    *("tflops_per_gpu", "mfu", *_OF_MEMORY),
    *("trainable_parameters", "host_memory_gib", "days", "cost"),
)
