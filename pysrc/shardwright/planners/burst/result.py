"""The burst planner's answer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardwright.costs.layers import Origin, timing_notes
from shardwright.files.display import GIB, Section, format_ranks, format_seconds
from shardwright.planners.burst import text
from shardwright.planners.burst.frontier import FrontierPoint, find_frontier
from shardwright.planners.burst.memory import by_category
from shardwright.planners.burst.priced import PricedPlan
from shardwright.planners.burst.saved import saved_layer
from shardwright.planners.burst.schedule import PlannedLayer
from shardwright.plans.plan import Alternative, Alternatives, GpuSpan, Launch, Placed
from shardwright.timeline import Timeline


class BurstPlan(PricedPlan):
    """Each layer's split and GPUs, and what they cost."""

    planner = "burst"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BurstPlan) and (self.job, self.layers) == (other.job, other.layers)

    def __hash__(self) -> int:
        return hash(self.job)

    def __repr__(self) -> str:
        step = format_seconds(self.step_time_s)
        return f"<BurstPlan {self.graph.name}: {step} a step on {self.gpus} GPUs>"

    @property
    def notes(self) -> tuple[str, ...]:
        origins = [layer.origin for layer in self.layers]
        notes = [*timing_notes(self.graph, origins, self.job.graph_precision)]
        if count := sum(layer.one_gpu_origin == Origin.EXTRAPOLATED for layer in self.layers):
            notes.append(
                f"{count} layers' times on one GPU, which amplification is measured against, "
                "are extrapolated."
            )
        if not self.within_limit:
            worst = max(self.layers, key=lambda layer: layer.amplification * (not layer.exempt))
            notes.append(
                f"This plan breaks the limit of {self.amplification_limit:g}: layer {worst.id} "
                f"({worst.name}) reaches {worst.amplification:.2f}. The bound is for that figure."
            )
        mixing = (at for at in self.graph.mixing_layers if len(self.layers[at].ranks) > 1)
        if (at := next(mixing, None)) is not None:
            notes.append(
                f"As {self.graph.layers[at].label} mixes samples, apply_burst refuses it on "
                "several ranks. Give it one in the saved plan, or move it out of the module."
            )
        return tuple(dict.fromkeys((*notes, *self.job.notes, *self._search_notes)))

    def frontier(self) -> tuple[FrontierPoint, ...]:
        """Plans again under other limits, and gives those that no other beats in both times."""
        return find_frontier(self.job)

    def timeline(self) -> Timeline:
        """The plan replayed on the engine. GPUs that always work together share a resource."""
        return self._schedule.task_graph(self._memory).simulate()

    def decisions(self) -> dict[str, Any]:
        layers = {
            f"layer {layer.id} {layer.name}": f"{layer.split} on GPU {format_ranks(layer.ranks)}"
            for layer in self.layers
        }
        return {"gpu_seconds": float(f"{self.gpu_seconds:.4g}"), **layers}

    def time_breakdown_s(self) -> dict[str, float]:
        parts = defaultdict(float, compute=0.0, transfer=0.0, sync=0.0)
        for span in self.gpu_spans():
            part = _PART_OF_KIND.get(span.kind, span.kind)
            parts[part] += (span.finish_s - span.start_s) * len(span.gpus) * span.holds_gpus
        parts["idle"] = self.free_gpu_seconds
        return {part: seconds / self.gpus for part, seconds in parts.items()}

    def memory_by_stage_gib(self) -> list[dict[str, float]]:
        """For each set of GPUs that always work together, by its first rank."""
        held = (by_category(lane.at_peak) for lane in self._memory)
        return [{name: size / GIB for name, size in sizes.items()} for sizes in held]

    def alternatives(self) -> Alternatives:
        plain_s = [self.data_parallel_s] if self.data_parallel_s else []
        return Alternatives(
            used="GPU-time",
            unit="GPU-ms",
            chosen=Alternative(1e3 * self.gpu_seconds, self.step_time_s),
            frontier=[
                Alternative(1e3 * p.gpu_seconds, p.step_time_s, f"limit {p.amplification:g}")
                for p in self.frontier()
            ],
            baselines=[Alternative(1e3 * self.gpus * s, s, "data parallel") for s in plain_s],
        )

    def placement(self) -> list[Placed]:
        placed = []
        for layer, source in zip(self.layers, self.graph.layers, strict=True):
            work = f"{layer.split}, {format_seconds(layer.gpu_seconds / len(layer.ranks))}"
            lines = (f"{layer.id} {layer.name}", f"GPU {format_ranks(layer.ranks)}", work)
            placed.append(Placed(lines, layer.ranks, source.inputs))
        return placed

    def gpu_spans(self) -> list[GpuSpan]:
        return list(self._schedule.spans())

    def launch(self) -> Launch:
        if self.is_data_parallel and self.overlap:
            return Launch(
                f"This is data parallelism on {len(self.layers[0].ranks):,} of the GPUs, which "
                "needs no apply_burst. Give each its share of the batch:",
                "model = torch.nn.parallel.DistributedDataParallel(model)",
            )
        if any(layer.split.samples < len(layer.ranks) for layer in self.layers):
            return Launch(
                "apply_burst runs splits by samples only, and this plan has others. The saved plan "
                "lists each layer's ranks, the samples that they hold, and every send."
            )
        return Launch(
            "Save the plan as plan.json, and apply it on every rank before making the optimizer:",
            'model = shardwright.apply_burst(model, "plan.json")',
        )

    def key_figures(self) -> dict[str, str]:
        figures = super().key_figures()
        if self.speedup:
            figures["data parallelism's speed"] = f"{self.speedup:.2f}×"
        figures["of GPU-time used"] = format_seconds(self.gpu_seconds)
        return figures | {"highest amplification": f"{self.amplification:.2f}"}

    def _saved_decisions(self) -> dict[str, Any]:
        return {"layers": [saved_layer(self.job, self.layers, at) for at in self.order]}

    def _figures(self) -> dict[str, Any]:
        return super()._figures() | {name: getattr(self, name) for name in _TOTALS}

    def to_dict(self) -> dict[str, Any]:
        layers = [_layer_dict(layer) for layer in self.layers]
        return self._summary() | {
            "notes": list(self.notes),
            "search_s": self.search_s,
            "peak_memory_by_rank_gib": [size / GIB for size in self.peak_bytes_by_rank],
            "free_times": [
                {"ranks": format_ranks(free.ranks), "windows_s": list(map(list, free.windows_s))}
                for free in self.free_times
            ],
            "layers": layers,
        }

    def sections(self, *, every_op: bool = False) -> Sequence[Section]:
        return text.sections(self, every_op=every_op)


_PART_OF_KIND = {"forward": "compute", "backward": "compute", "send": "transfer"}
_TOTALS = (
    *("method", "overlap", "gpu_seconds", "free_gpu_seconds"),
    *("data_parallel_s", "data_parallel_gpu_seconds", "data_parallel_fits", "speedup"),
    *("amplification", "amplification_limit", "within_limit", "bound_is_best"),
)


def _layer_dict(layer: PlannedLayer) -> dict[str, Any]:
    return {
        "id": layer.id,
        "name": layer.name,
        "split": layer.split._asdict(),
        "ranks": list(layer.ranks),
        "start_s": layer.start_s,
        "finish_s": layer.finish_s,
        "backward_start_s": layer.backward_start_s,
        "backward_finish_s": layer.backward_finish_s,
        "transfer_s": layer.transfer_s,
        "compute_s": layer.compute_s,
        "sync_s": layer.sync_s,
        "one_gpu_s": layer.one_gpu_s,
        "amplification": layer.amplification,
        "exempt": layer.exempt,
        "origin": layer.origin.name.lower(),
    }
