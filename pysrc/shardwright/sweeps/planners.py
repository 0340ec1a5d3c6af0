"""The planners that a study can name: what each takes, and what its rows hold."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from shardwright.files.frames import Fields, arrow_schema
from shardwright.hardware import Hardware
from shardwright.job.edits import DIMENSIONS, FIGURES, SHAPE_FLAGS
from shardwright.job.layout import Layout
from shardwright.job.settings import ALIASES, Options
from shardwright.models.model import Model
from shardwright.models.transformer import Transformer
from shardwright.planners.burst import plan_burst
from shardwright.planners.layouts import plan, simulate
from shardwright.planners.layouts.plan_rows import Row
from shardwright.planners.sharding import plan_sharding
from shardwright.sweeps import searches
from shardwright.sweeps.fixed import SIMULATE_FIELDS
from shardwright.sweeps.inputs import Input, inputs_of
from shardwright.sweeps.searches import Search

if TYPE_CHECKING:
    import pyarrow as pa

_JOB = ("gpus", "global_batch")
_TRANSFORMER_JOB = ("model", "gpu", *_JOB, "seq_len")


@dataclass(frozen=True)
class Planner:
    inputs: Mapping[str, Input]
    required: tuple[str, ...]
    fields: Fields
    search: Callable[[Sequence[Row]], Search] | None
    """Makes the search for a batch of points. None where points are priced as columns."""

    def schema(self) -> "pa.Schema":
        """Of a worker's rows."""
        own = {"key": int, "rank": int, "status": str}
        return arrow_schema({**own, **self.fields, "error": str, "notes": str})


@cache
def planner_named(name: str) -> Planner:
    """With the inputs that a study adds to any planner's keywords."""
    planner = _with_keywords(name)
    own, of_gpu = planner.inputs, inputs_of(Hardware)
    subject = planner.required[0]
    inputs = {"label": Input(str), subject: own[subject]}
    inputs |= dict.fromkeys(DIMENSIONS, Input(int)) | dict.fromkeys(SHAPE_FLAGS, Input(bool))
    for key, kind in own.items():
        inputs |= (
            {"batch_per_gpu": Input(float), key: kind} if key == "global_batch" else {key: kind}
        )
    inputs |= {alias: own[key] for alias, key in ALIASES.items() if key in own}
    return replace(planner, inputs=inputs | {key: of_gpu[key] for key in FIGURES})


def _with_keywords(name: str) -> Planner:
    model = {"model": Input(str, objects=(Transformer, Model))}
    gpu = {"gpu": Input(str, objects=(Hardware,))}
    match name:
        case "plan":
            unused = ("model", "input_shape", "top", "threads", "progress", "goal", "deadline_days")
            # A study has its own grid, so each point has one cluster, length and recipe.
            single = inputs_of(
                simulate, Options, without=("global_batch", "grad_accum", *Layout.model_fields)
            )
            listed = inputs_of(plan, Options, without=unused)
            inputs = {name: single.get(name, kind) for name, kind in listed.items()}
            inputs = model | inputs | gpu
            return Planner(inputs, _TRANSFORMER_JOB, searches.PLAN_FIELDS, searches.LayoutSearches)
        case "simulate":
            inputs = inputs_of(simulate, Options, without=("model", "input_shape", "gpu_order"))
            inputs = model | inputs | gpu
            return Planner(inputs, _TRANSFORMER_JOB, SIMULATE_FIELDS, None)
        case "burst":
            inputs = inputs_of(plan_burst, Options, without=("times_s", "time_batches", "layers"))
            return Planner(
                inputs, ("graph", *_JOB), searches.BURST_FIELDS, lambda _: searches.burst_rows
            )
    inputs = inputs_of(plan_sharding, Options)
    return Planner(inputs, ("model", *_JOB), searches.SHARD_FIELDS, lambda _: searches.shard_rows)
