"""Allocated memory through one steady training iteration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Unpack

from pydantic import Field

from shardwright.costs.graph_levels import unit_blocks
from shardwright.costs.graph_units import loss_notes
from shardwright.costs.state import padding_notes
from shardwright.errors import InputError
from shardwright.files.checked import Checked, Count
from shardwright.files.display import (
    GIB,
    Displayed,
    Section,
    format_bytes,
    format_seconds,
    notes_sections,
)
from shardwright.files.tables import write_table
from shardwright.files.text import PathLike
from shardwright.hardware import GpuSource
from shardwright.job.layout import Degree
from shardwright.job.room import VERDICTS, Verdict
from shardwright.job.settings import Options
from shardwright.kernels.sharding import Mode, price
from shardwright.models.graph import LayerGraph, ShapeSource
from shardwright.models.graph.autocast import under_autocast
from shardwright.models.graph.folding import FoldedGraph
from shardwright.models.loading import AnyModelSource, load_any_model
from shardwright.planners.sharding.chain import CATEGORIES, Category, chain_of
from shardwright.planners.sharding.job import DataParallelJob, Pins, Wrapping
from shardwright.planners.sharding.messages import MODE_NAMES, ModeName, baseline, check_mode
from shardwright.planners.sharding.samples import Sample, plain_samples, planned_samples
from shardwright.planners.sharding.tables import build_tables, state_tables
from shardwright.planners.sharding.traces import MIB, TraceComparison, compare_trace
from shardwright.planners.sharding.variants import Variant, accumulation_notes
from shardwright.plans.text import host_verdict, memory_verdict

DEFAULT_SEQ_LEN = 4096
_AS_STORED = (
    "Weights, gradients and optimizer state are in the module's own dtypes. "
    "For fp32 master weights, give the precision."
)


class _MemoryJob(DataParallelJob):
    own_settings = (Wrapping, Pins)

    @property
    def defaults(self) -> Mapping[str, Any]:
        if not isinstance(self.model, LayerGraph):
            return {**super().defaults, "seq_len": DEFAULT_SEQ_LEN}
        return {**super().defaults, "precision": "bf16" if self.model.stored_in_half else "fp32"}

    @property
    def without_effect(self) -> tuple[str, ...]:
        return (*super().without_effect, "headroom", "tokens", "goodput", "gpu_hour_price")

    @property
    def notes(self) -> tuple[str, ...]:
        """A timeline has no range."""
        return tuple(note for note in super().notes if note != self.errors.basis)


@dataclass(frozen=True, kw_only=True, slots=True, repr=False)
class MemoryTimeline(Displayed):
    """What PyTorch's allocator has handed out on one GPU, step by step."""

    job: DataParallelJob
    mode: ModeName | None
    """What FSDP2 does with the weights. None on one GPU."""
    step_time_s: float
    host_memory_gib: float
    """What offload keeps in each machine's own memory."""
    samples: tuple[Sample, ...]
    comparison: TraceComparison | None
    notes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.job.model.name

    @property
    def micro_batch(self) -> int:
        return Variant.of(self.job).micro_batch

    @property
    def accumulation_steps(self) -> int:
        return self.job.batch // self.micro_batch

    @property
    def shard_group(self) -> int:
        return Variant.of(self.job).shard_group

    @property
    def training(self) -> Any:
        """The job's settings, with `batch`: the samples on each GPU."""
        return self.job.settings.model_copy(update={"batch": self.job.batch})

    @property
    def caption(self) -> str:
        training = self.training
        length = "" if training.seq_len is None else f" of {training.seq_len:,} tokens"
        spread = f", {self.mode} over {training.gpus:,} GPUs" if self.mode else ""
        if self.mode != "replicate" and self.shard_group < training.gpus:
            spread += f" in groups of {self.shard_group:,}"
        if self.accumulation_steps > 1:
            length += f" in micro-batches of {self.micro_batch:,}"
        return (
            f"batch {training.batch:,}{length}, {training.precision}, {training.optimizer}{spread}"
        )

    @property
    def fits(self) -> bool:
        room, held = self.job.room, self.host_memory_gib * GIB
        return bool(room.free_gib(self.peak_bytes) >= 0 and room.free_host_gib(held) >= 0)

    @property
    def verdict(self) -> Verdict:
        return VERDICTS[
            int(self.job.room.verdict(self.peak_bytes, None, self.host_memory_gib * GIB))
        ]

    @property
    def peak(self) -> Sample:
        return max(self.samples, key=lambda sample: sample.peak_bytes)

    @property
    def peak_bytes(self) -> int:
        return self.peak.peak_bytes

    @property
    def peak_by_category(self) -> dict[Category, int]:
        return dict(self.peak.during)

    def __repr__(self) -> str:
        return f"<MemoryTimeline {self.name}: peak {format_bytes(self.peak_bytes)}>"

    def to_dict(self) -> dict[str, Any]:
        return {
            "gpu": self.job.hardware.name,
            "framework": self.job.framework.name,
            "step_time_s": self.step_time_s,
            "fits": self.fits,
            "verdict": self.verdict,
            "trainable_parameters": self.job.trainable_parameters,
            "host_memory_gib": self.host_memory_gib,
            "micro_batch": self.micro_batch,
            "accumulation_steps": self.accumulation_steps,
            "shard_group": self.shard_group,
            "defaults": self.job.defaulted,
            "peak_bytes": self.peak_bytes,
            "peak_at": {"phase": self.peak.phase, "name": self.peak.name},
            "peak_by_category": self.peak_by_category,
            "samples": list(map(_row, self.samples)),
            "comparison": self.comparison and asdict(self.comparison),
            "notes": list(self.notes),
        }

    def write_csv(self, path: PathLike) -> None:
        rows = list(map(_row, self.samples))
        write_table(path, list(rows[0]), [row.values() for row in rows])

    def sections(self) -> Sequence[Section]:
        job, peak = self.job, self.peak
        phases = dict.fromkeys(sample.phase for sample in self.samples)
        highest = [
            max((s for s in self.samples if s.phase == phase), key=lambda s: s.peak_bytes)
            for phase in phases
        ]
        rows = [
            (category.replace("_", " "), *(format_bytes(s.during[category]) for s in highest))
            for category in CATEGORIES
            if any(sample.during[category] for sample in highest)
        ]
        rows.append(("total", *(format_bytes(sample.peak_bytes) for sample in highest)))
        phase = "" if peak.phase in peak.name else f" in {peak.phase}"
        lines = [f"The peak is {format_bytes(peak.peak_bytes)}, at {peak.name}{phase}."]
        lines.append(memory_verdict(job, peak.peak_bytes))
        lines += host_verdict(job, self.host_memory_gib)
        lines.append(f"On {job.hardware.name}, a step takes {format_seconds(self.step_time_s)}.")
        if trace := self.comparison:
            lines.append(
                f"At the trace's points it is {format_bytes(trace.predicted_peak_bytes)}, against "
                f"{format_bytes(trace.measured_peak_bytes)} measured ({trace.peak_error:+.1%}). "
                f"The mean error is {trace.mean_error:.1%}; iterations compared: "
                f"{trace.iterations}."
            )
        answer = Section(title=f"{self.name}, {self.caption}", lines=lines)
        table = Section(columns=("highest in", *phases), rows=rows)
        return [answer, table, *notes_sections(self.notes)]


class _Step(Checked):
    batch: Count
    gpus: Degree
    mode: ModeName | None
    recompute: bool
    resident_mib: Annotated[float, Field(ge=0, le=2**40)]


def memory_timeline(
    graph: AnyModelSource,
    *,
    batch: int = 1,
    seq_len: int | None = None,
    input_shape: ShapeSource | None = None,
    gpu: GpuSource | None = None,
    gpus: int = 1,
    mode: ModeName | None = None,
    micro_batch: int | None = None,
    shard_group: int | None = None,
    recompute: bool = False,
    wrap: str | Sequence[str] = (),
    resident_mib: float = 0,
    trace: PathLike | None = None,
    **options: Unpack[Options],
) -> MemoryTimeline:
    """Memory after each layer's forward and backward pass, and in the optimizer step.

    A graph keeps its own dtypes by default. A transformer is in mixed precision, block by block.
    `batch` is for each GPU. On more than one, FSDP2 treats every block's weights as `mode` says:
    replicate unless they are offloaded or have a `shard_group`. With a smaller `micro_batch`,
    gradients accumulate, and the last micro-batch is shown.
    `resident_mib` is whatever else stays on the GPU. `trace` is a measured one to compare with.

    >>> memory_timeline("resnet50", batch=32)
    <MemoryTimeline resnet50: peak 2.88 GiB>
    """
    step = _Step(batch=batch, gpus=gpus, mode=mode, recompute=recompute, resident_mib=resident_mib)
    if "global_batch" in options:
        raise InputError("a memory timeline is of one GPU; give batch in place of global_batch.")
    model = load_any_model(graph, input_shape, has_seq_len=seq_len is not None)
    size = {"gpus": step.gpus, "global_batch": step.batch * step.gpus, "seq_len": seq_len}
    pins = {"micro_batch": micro_batch, "shard_group": shard_group}
    job = _MemoryJob.of(model, gpu=gpu, wrap=wrap, **size, **pins, **options)
    chain, folded = chain_of(job), job.chain
    is_sharded = chain.least_mode > Mode.REPLICATE or shard_group is not None
    mode = step.mode or ("regather" if is_sharded else "replicate")
    check_mode(chain, mode, "mode")
    state = state_tables(chain)
    tables, samples_in_pass = build_tables(chain, state), chain.variant.micro_batch
    choices = baseline(chain, Mode(MODE_NAMES.index(mode)), recompute=step.recompute)

    notes, comparison = [*job.notes, *chain.notes], None
    if not isinstance(folded, FoldedGraph):
        if trace is not None:
            raise InputError(
                f"a trace follows a graph's layers, but {model.name} is a transformer."
            )
        if seq_len is None:
            notes.append(f"No sequence length was given, so it is {DEFAULT_SEQ_LEN:,}.")
        samples = planned_samples(chain, tables, choices, None)
    elif step.gpus > 1 or chain.state.stays_whole[Mode.REPLICATE] or _changes_state(job):
        blocks = unit_blocks(folded, samples_in_pass, job.graph_precision)[step.recompute]
        samples = planned_samples(chain, tables, choices, blocks)
    else:
        as_stored = "precision" not in job.given
        if as_stored and folded.graph.stored_in_half:
            notes = [*job.notes, *loss_notes(folded.graph), _AS_STORED]
        elif job.graph_precision == "mixed":
            folded = FoldedGraph(under_autocast(folded.graph), job.values["wrap"])
            notes = [*job.notes, *loss_notes(folded.graph)]
        liveness = folded.liveness(
            samples_in_pass, job.graph_precision, recompute=step.recompute, wrapped=False
        )
        samples = plain_samples(chain, liveness, as_stored=as_stored)
        if mode != "replicate":
            notes.append("One GPU has nothing to shard over; give the count with --gpus.")
    samples = [_with_inputs(sample, math.ceil(step.resident_mib * MIB)) for sample in samples]

    if step.recompute and not any(unit.recomputed for unit in chain.units):
        notes.append("Nothing is recomputed: the graph has no block of several layers.")
    if trace is not None and isinstance(folded, FoldedGraph):
        comparison = compare_trace(samples, folded.tree, trace)
    changes = accumulation_notes(job, samples_in_pass)
    notes += padding_notes(job, chain.variant.shard_group) * (mode != "replicate")
    return MemoryTimeline(
        job=job,
        mode=mode if step.gpus > 1 else None,
        host_memory_gib=state.host_bytes_of(choices) / GIB,
        step_time_s=price(tables, [choices])[0].step_time_s,
        samples=tuple(samples),
        comparison=comparison,
        notes=tuple(dict.fromkeys([*changes, *notes, *_optimizer_notes(samples)])),
    )


def _changes_state(job: DataParallelJob) -> bool:
    """Whether it differs from the plain loop in PyTorch that `plain_samples` follows."""
    recipe = job.recipe
    return recipe.weight_precision != "fp32" or recipe.optimizer_in_backward or recipe.uses_host


def _with_inputs(sample: Sample, size: int) -> Sample:
    after, during = dict(sample.after), dict(sample.during)
    after["inputs"] += size
    during["inputs"] += size
    return replace(sample, after=after, during=during)


def _optimizer_notes(samples: Sequence[Sample]) -> list[str]:
    before = max(sample.peak_bytes for sample in samples[:-1])
    update = samples[-1]
    if update.during["optimizer"] == update.after["optimizer"] or update.peak_bytes <= before:
        return []
    return [
        "The peak is set by the temporaries of the foreach optimizer, PyTorch's default on a GPU. "
        f"With fused=True (--fused-optimizer) it is {format_bytes(before)}."
    ]


def _row(sample: Sample) -> dict[str, Any]:
    return {
        "phase": sample.phase,
        "name": sample.name,
        "layer": sample.layer,
        "allocated_bytes": sample.allocated_bytes,
        "peak_bytes": sample.peak_bytes,
        **{f"{category}_bytes": size for category, size in sample.after.items()},
    }
