"""The units of work: how points are cut into them, and what a worker does with one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwright.errors import InputError, NothingFitsError, ShardwrightError
from shardwright.hardware.cost_model import CostModel
from shardwright.kernels.arrays import Counts
from shardwright.planners.layouts.listing.given import COLUMNS
from shardwright.planners.layouts.plan_rows import Row
from shardwright.planners.layouts.recorded.inputs import number_named
from shardwright.sweeps.fixed import FixedLayouts
from shardwright.sweeps.keys import edition
from shardwright.sweeps.planners import planner_named
from shardwright.sweeps.points import Points
from shardwright.sweeps.searches import LIMITS, NOT_RULED, Search
from shardwright.sweeps.sources import Sources
from shardwright.sweeps.study import Study

if TYPE_CHECKING:
    import pyarrow as pa

# A batch should take a second or two at most, and far longer than its journey to a worker.
_SEARCHES_AT_ONCE = 8
_NEIGHBOURS_AT_ONCE = 200
_LAYOUTS_AT_ONCE = 1 << 14
_WORKLOADS_AT_ONCE = 64
_TAPED_WORKLOADS_AT_ONCE = 256
_FEWEST_BATCHES = 64

_FEW_LAYOUTS = 32
"""A job with more is worth tables of its own."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """All that a worker needs."""

    edition: str
    planner: str
    top: int
    points: Counts
    keys: Counts
    jobs: Sequence[Any]
    """A search's keywords for each point, or `FixedLayouts` for each run of them."""
    cost_models: Sequence[tuple[CostModel, str]] = ()
    """Those in `jobs`, each with the digest that it has where the sweep was started."""


def cut_into_batches(
    study: Study, points: Points, sources: Sources, keys: Counts, rows: Counts
) -> Iterator[Batch]:
    if planner_named(study.planner).search is None:
        cut = _fixed_layouts(points, sources, rows)
    elif study.planner == "plan":
        cut = _searches(points, sources, _with_neighbours(points, rows), _NEIGHBOURS_AT_ONCE)
    else:
        cut = _searches(points, sources, rows, _SEARCHES_AT_ONCE)
    for taken, jobs in cut:
        yield Batch(
            edition=edition(),
            planner=study.planner,
            top=study.top,
            points=taken,
            keys=keys[taken],
            jobs=jobs,
            cost_models=_cost_models(jobs),
        )


def run_batch(batch: Batch) -> "pa.Table":
    import pyarrow as pa

    if batch.edition != edition():
        raise InputError(
            f"a worker has Shardwright {edition()}, but this sweep was started with "
            f"{batch.edition}. Install the same one on every machine."
        )
    for model, digest in batch.cost_models:
        if model.digest != digest:
            raise InputError(
                f"a worker has other code or values for the cost model {model.name!r}, as its "
                "module differs there. Pass values to its functions in closures, or use threads."
            )
    planner = planner_named(batch.planner)
    schema = planner.schema()
    if isinstance(batch.jobs[0], FixedLayouts):
        keys = np.split(batch.keys, np.cumsum([len(job) for job in batch.jobs]))
        tables = [_fixed_table(*pair, schema) for pair in zip(batch.jobs, keys, strict=False)]
        return pa.concat_tables(tables).combine_chunks()
    assert planner.search is not None
    search = planner.search(batch.jobs)
    rows = [
        row | {"key": key, "rank": rank, "notes": row.get("notes") or None}
        for key, point in zip(batch.keys.tolist(), batch.jobs, strict=True)
        for rank, row in enumerate(_search(search, point, batch.top), start=1)
    ]
    return pa.Table.from_pylist(rows, schema)


def _cost_models(jobs: Sequence[Any]) -> list[tuple[CostModel, str]]:
    keywords = (job.shared if isinstance(job, FixedLayouts) else job for job in jobs)
    models = {own["cost_model"] for own in keywords if "cost_model" in own}
    return [(model, model.digest) for model in models]


def _with_neighbours(points: Points, rows: Counts) -> Counts:
    """The rows in an order that puts layout searches next to those that they share work with."""
    of_job = [name for name in points.names if name not in (*LIMITS, *NOT_RULED)]
    limits = [name for name in points.names if name in LIMITS]
    _, place = points.groups(rows, [*of_job, "seq_len", *limits])
    return rows[np.argsort(place, kind="stable")]


def _searches(
    points: Points, sources: Sources, rows: Counts, most: int
) -> Iterator[tuple[Counts, list[Any]]]:
    size = min(most, len(rows) // _FEWEST_BATCHES + 1)
    for start in range(0, len(rows), size):
        taken = rows[start : start + size]
        yield taken, [sources.loaded(points.at(row, points.names)) for row in taken.tolist()]


def _fixed_layouts(
    points: Points, sources: Sources, rows: Counts
) -> Iterator[tuple[Counts, list[Any]]]:
    columns = list(COLUMNS)
    of_job = [name for name in points.names if name not in COLUMNS]
    _, job = points.groups(rows, of_job, same_presence=COLUMNS)
    most_jobs = _WORKLOADS_AT_ONCE
    if numeric := _numbers_for_tapes(points, of_job, len(rows) / (job.max(initial=0) + 1)):
        columns, most_jobs = [*columns, *numeric], _TAPED_WORKLOADS_AT_ONCE
    shared = [name for name in points.names if name not in columns]
    group = points.groups(rows, shared, same_presence=columns)[1] if numeric else job
    # Layouts of one length share their ops' prices, so a batch takes few lengths.
    _, length = points.groups(rows, ["seq_len"])
    order = np.lexsort((length, job, group))
    rows, group = rows[order], group[order]
    job = np.cumsum(np.diff(job[order], prepend=-1) != 0)
    start = 0
    while start < len(rows):
        end = min(start + _LAYOUTS_AT_ONCE, int(np.searchsorted(job, job[start] + most_jobs)))
        runs = np.split(rows[start:end], np.flatnonzero(np.diff(group[start:end])) + 1)
        jobs = [
            FixedLayouts(
                shared=sources.loaded(points.at(run[0], shared)),
                columns={name: _used(points, name, run) for name in points.at(run[0], columns)},
            )
            for run in runs
        ]
        yield rows[start:end], jobs
        start = end


def _numbers_for_tapes(points: Points, of_job: Sequence[str], layouts_a_job: float) -> list[str]:
    """The varied inputs of a job that are better priced as columns, such as a model's width."""
    if layouts_a_job > _FEW_LAYOUTS or "grad_accum" in points.names:
        return []
    return [name for name in of_job if name in points.varied and number_named(name)]


def _used(points: Points, name: str, rows: Counts) -> tuple[list[Any], Counts]:
    codes, which = np.unique(points.codes(name, rows), return_inverse=True)
    values = points.values(name)
    return [values[code] for code in codes.tolist()], which.astype(np.int16)


def _search(search: Search, point: Row, top: int) -> list[Row]:
    try:
        return [row | {"status": "ok"} for row in search(dict(point), top)]
    except ShardwrightError as error:
        status = "does_not_fit" if isinstance(error, NothingFitsError) else "invalid"
        return [{"status": status, "error": str(error)}]


def _fixed_table(layouts: FixedLayouts, keys: Counts, schema: "pa.Schema") -> "pa.Table":
    import pyarrow as pa

    found = layouts.results()
    invalid = found["status"] == "invalid"
    columns = {"key": keys, "rank": np.ones_like(keys)}
    for field in list(schema)[len(columns) :]:
        if (values := found.get(field.name)) is None:
            columns[field.name] = pa.nulls(len(keys), field.type)
        else:
            empty = values == "" if values.dtype == object else invalid
            columns[field.name] = pa.array(values, field.type, mask=empty)
    return pa.table(columns, schema)
