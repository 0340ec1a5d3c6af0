"""Turns layouts as users give them into columns, with what they left out chosen for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardwright.costs.offload import least_zero_stage
from shardwright.errors import InputError, suggestion
from shardwright.hardware.spec import MAX_GPUS
from shardwright.job.declaring import plain_name
from shardwright.job.job import Job
from shardwright.job.layout import AXES, MAX_BATCH, MAX_SEQ_LEN, GivenLayout, schedule_name
from shardwright.job.schedules import TRAITS
from shardwright.kernels.arrays import Counts, as_indices
from shardwright.models.graph import LayerGraph
from shardwright.planners.layouts.columns import AUTO, NAMED_VALUES, Columns, implied_recompute
from shardwright.planners.layouts.listing.context_modes import launched_mode

COLUMNS = ("gpus", "global_batch", "seq_len", *(name for name in AXES if name != "dp"))
"""What may differ between the layouts of one job."""

_RANGES = {
    "global_batch": (1, MAX_BATCH),
    "micro_batch": (1, MAX_BATCH),
    "seq_len": (1, MAX_SEQ_LEN),
    "zero_stage": (0, 3),
    "recompute_layers": (0, MAX_GPUS),
    "sequence_parallel": (0, 1),
}


def layout_numbers(job: Job, given: Any) -> dict[str, int]:
    """The row of `Columns` for a `GivenLayout`."""
    rules = job.framework.rules
    schedule = given.schedule or ("interleaved" if (given.virtual_stages or 1) > 1 else "1f1b")
    virtual_stages = _usual_virtual_stages(schedule)
    if virtual_stages == AUTO and given.layers_per_stage:
        virtual_stages = max(len(given.layers_per_stage) // (given.pp or 1), 1)
    defaults = {name: axis.about.default or AUTO for name, axis in AXES.items() if name != "dp"}
    defaults |= {"schedule": schedule, "virtual_stages": virtual_stages}
    least = least_zero_stage(job)
    stage = next((stage for stage in rules.zero_stages if stage >= least), least)
    defaults |= {"zero_stage": stage, "cp_mode": rules.cp_modes[0]}
    if isinstance(job.model, LayerGraph) and not job.framework_named:  # plain DDP
        defaults["zero_stage"] = least if least in rules.zero_stages else stage
    row = defaults | {
        name: value for name, value in given if name in defaults and value is not None
    }
    if given.cp_mode is None or row["cp"] > 1:
        mode: Any = row["cp_mode"]
        row["cp_mode"] = launched_mode(job, mode)
    row |= {name: names.index(row[name]) for name, names in NAMED_VALUES.items()}
    return row | {"recompute": int(implied_recompute(row["recompute"], row["recompute_layers"]))}


def with_tower(job: Job, split: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """A split of the decoder's layers alone puts the tower on the first stage."""
    if split and sum(split) + job.tower_layers == job.chain.layers:
        return (split[0] + job.tower_layers, *split[1:])
    return split


def wrong_dp(gpus: int, given: int, dp: int) -> str:
    return (
        f"dp × tp × pp × cp must equal the {gpus} GPUs, but dp is {given}. "
        f"Use dp {dp}, or leave it out."
    )


def as_columns(job: Job, given: Mapping[str, NDArray[Any]]) -> Columns:
    """What is left out is chosen as `simulate` chooses it."""
    defaults, numbers = layout_numbers(job, GivenLayout()), dict(given)
    if "schedule" in numbers:
        usual = np.array([_usual_virtual_stages(name) for name in NAMED_VALUES["schedule"]])
        numbers.setdefault("virtual_stages", usual[numbers["schedule"]])
    elif "virtual_stages" in numbers:
        interleaved = NAMED_VALUES["schedule"].index("interleaved")
        looped = numbers["virtual_stages"] > 1
        numbers["schedule"] = np.where(looped, interleaved, defaults["schedule"])
    if isinstance(job.model, LayerGraph):  # one pass
        numbers.setdefault("micro_batch", np.maximum(numbers["global_batch"] // numbers["gpus"], 1))
    if "cp_mode" in numbers:
        modes: Any = NAMED_VALUES["cp_mode"]
        launched = np.array([modes.index(launched_mode(job, mode)) for mode in modes])
        numbers["cp_mode"] = launched[numbers["cp_mode"]]
    return Columns.of(**{**defaults, **numbers}).with_implied_recompute()


def as_numbers(name: str, values: ArrayLike) -> NDArray[Any]:
    """One value or a column, checked, with indices in place of names."""
    if np.ndim(values) > 1:
        raise InputError(f"{name} has {np.ndim(values)} axes; give one value or a column.")
    if names := NAMED_VALUES.get(name):
        spellings, which = np.unique(np.asarray(values, dtype=str), return_inverse=True)
        plain = [(schedule_name if name == "schedule" else plain_name)(s) for s in spellings]
        for unknown in set(plain) - set(names):
            raise InputError(f"{name} has the value {unknown!r}. {suggestion(unknown, names)}")
        return np.array([names.index(spelling) for spelling in plain], np.int64)[which]
    column = as_indices(name, values).reshape(np.shape(values))
    low, high = _RANGES.get(name, (1, MAX_GPUS))
    for row in np.flatnonzero((column < low) | (column > high))[:1]:
        where = f"{name}[{row}]" if column.ndim else name
        raise InputError(f"{where} is {column.flat[row]}; it must be from {low} to {high}.")
    return column


def numbers_or_reasons(name: str, values: Sequence[Any]) -> tuple[Counts, NDArray[Any]]:
    """The same for distinct values. A bad one gets a reason, and 1 stands in for it."""
    numbers, reasons = np.ones(len(values), np.int64), np.full(len(values), "", object)
    try:
        numbers[:] = as_numbers(name, values)
    except InputError:
        for index, value in enumerate(values):
            try:
                numbers[index] = as_numbers(name, value)
            except InputError as error:
                reasons[index] = str(error)
    return numbers, reasons


def _usual_virtual_stages(schedule: str) -> int:
    if schedule == "auto":
        return AUTO
    return 2 if TRAITS[NAMED_VALUES["schedule"].index(schedule)].looped else 1
