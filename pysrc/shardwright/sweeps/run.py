"""`run_sweep`: from a study to its table."""

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import Field

from shardwright.errors import InputError
from shardwright.files.checked import Checked
from shardwright.files.cpus import usable_cpus
from shardwright.files.text import PathLike, read_toml
from shardwright.hardware.cost_model import CostModel
from shardwright.job.edits import FIGURES
from shardwright.kernels.arrays import Counts
from shardwright.sweeps import executors
from shardwright.sweeps.batches import Batch, cut_into_batches, run_batch
from shardwright.sweeps.keys import point_keys
from shardwright.sweeps.labels import point_labels
from shardwright.sweeps.planners import planner_named
from shardwright.sweeps.points import Points
from shardwright.sweeps.result import Sweep
from shardwright.sweeps.sources import Sources
from shardwright.sweeps.store import Store, claimed, save_tables
from shardwright.sweeps.study import Study

if TYPE_CHECKING:
    import pyarrow as pa

_WAITING_PER_WORKER = 4
_ASSUMED_REMOTE_WORKERS = 512


def run_sweep(
    study: Mapping[str, Any] | PathLike,
    *,
    out: PathLike | None = None,
    workers: int | None = None,
    processes: bool = False,
    scheduler: str | None = None,
    executor: Executor | None = None,
    cost_model: CostModel | None = None,
    allow_code: bool = False,
    progress: Callable[[int, int], object] | None = None,
) -> Sweep:
    """Run a planner at every point of a study. The rows do not depend on where they are run.

    Args:
        study: A TOML file, or the same keys in a dict, where `points` may be a data frame.
        out: The folder that rows stream to. Rows there that still hold are not run again.
        workers: How many local threads or processes; one for each core by default.
        processes: Faster than threads, but a script then needs `if __name__ == "__main__":`.
        scheduler: The address of a Dask scheduler to run on instead.
        executor: Any executor to run on instead. It is left open.
        cost_model: Your own times, at every point. It may be an input or an axis instead.
        allow_code: Let a study file name a `module:factory` or a cost model, which is then run.
        progress: Called with the points done and the total, as they finish.

    >>> job = {"model": "llama-3.1-70b", "gpu": "h100", "global_batch": 64, "seq_len": 4096}
    >>> sweep = run_sweep({"inputs": job, "grid": {"gpus": [8, 64]}})
    >>> sweep.table["status"].to_pylist()
    ['does_not_fit', 'ok']
    """
    began = time.perf_counter()
    venue = _Venue(workers=workers, processes=processes, scheduler=scheduler, executor=executor)
    if scheduler is not None and executor is not None:
        raise InputError("scheduler and executor each say where to run; pass only one.")
    work = _Work(study, cost_model, allow_code=allow_code)
    folder = None if out is None else Path(out)
    with claimed(folder) if folder else nullcontext():
        reused, rows = work.complete(folder, venue, progress or (lambda *_: None))
        ranked = work.labelled(rows, np.arange(len(work.points))).drop_columns("key")
        ranked = work.with_labels(ranked)
        plans = ranked if work.study.top > 1 else None
        best = ranked if plans is None else plans.filter(plans["rank"].to_numpy() == 1)
        table = best.drop_columns("rank")
        if folder:
            save_tables(folder, table, plans, work.varied())
    return Sweep(
        table=table,
        plans=plans,
        varied=work.varied(),
        reused=reused,
        elapsed_s=time.perf_counter() - began,
        out=folder,
    )


class _Venue(Checked):
    workers: Annotated[int, Field(ge=1, le=4096)] | None
    processes: bool
    scheduler: str | None
    executor: Any

    def results(
        self, batches: Iterator[Batch], points: int
    ) -> Generator[tuple[Batch, "pa.Table"], None, None]:
        is_local = self.scheduler is None and self.executor is None
        workers = self.workers or (usable_cpus() if is_local else _ASSUMED_REMOTE_WORKERS)
        workers = min(workers, points)
        if is_local and workers == 1:
            yield from ((batch, run_batch(batch)) for batch in batches)
            return
        with ExitStack() as stack:
            executor = self.executor
            if self.scheduler is not None:
                executor = stack.enter_context(executors.dask_cluster(self.scheduler))
            elif is_local:
                pool = executors.local_processes if self.processes else executors.local_threads
                executor = stack.enter_context(pool(workers))
            room, borrowed = workers * _WAITING_PER_WORKER, executor is self.executor
            yield from executors.as_finished(executor, run_batch, batches, room, borrowed=borrowed)


class _Work:
    """A study that has been checked in full, with all that it names loaded."""

    def __init__(
        self,
        source: Mapping[str, Any] | PathLike,
        cost_model: CostModel | None,
        *,
        allow_code: bool,
    ) -> None:
        if isinstance(source, Mapping):
            fields, title, folder, allow_code = source, "study", Path(), True
        else:
            fields, title, folder = read_toml(source), str(source), Path(source).parent
        study = Study.parse(fields, title)
        if cost_model is not None:
            if "cost_model" in study.inputs:
                raise InputError(f"{title} has a cost_model of its own; keep one.")
            study = study.model_copy(update={"inputs": study.inputs | {"cost_model": cost_model}})
        self.study = study
        planner = planner_named(study.planner)
        self._sources = Sources(study.planner, folder, allow_code=allow_code)
        try:
            self.points = Points(study, planner.inputs, self._sources.gpus_in)
            for name in planner.required:
                if None in self.points.values(name):
                    raise InputError(f"{name} is missing; give it to every point, as in [inputs].")
            if (
                edits := [n for n in FIGURES if n in self.points.names]
            ) and None in self.points.values("gpu"):
                raise InputError(f"{edits[0]} changes a GPU, but gpu is missing; name one.")
            self._keys = point_keys(study, self.points, self._sources)
        except InputError as error:
            raise InputError(f"{title}: {error}") from None
        self._schema = planner.schema()
        self._inputs = self.points.arrays()

    def complete(
        self, folder: Path | None, venue: _Venue, progress: Callable[[int, int], object]
    ) -> tuple[int, "pa.Table"]:
        """How many points had rows already, and the rows of all."""
        keys, first, copies = np.unique(self._keys, return_index=True, return_counts=True)
        store = Store(folder, keys, self._schema)
        reused = done = int(copies[~store.missing].sum())
        progress(done, len(self.points))
        if not store.missing.any():
            return reused, store.rows()

        pending = np.sort(first[store.missing])
        batches = cut_into_batches(self.study, self.points, self._sources, self._keys, pending)
        try:
            with closing(venue.results(batches, len(pending))) as results:
                for batch, rows in results:
                    store.add(rows, self.labelled(rows, batch.points) if folder else None)
                    done += int(copies[np.searchsorted(keys, np.sort(batch.keys))].sum())
                    progress(done, len(self.points))
        finally:
            store.save()
        return reused, store.rows()

    def labelled(self, rows: "pa.Table", points: Counts) -> "pa.Table":
        """The rows of these points, in their order, behind their inputs."""
        import pyarrow as pa

        keys = rows["key"].to_numpy()
        order = np.argsort(keys, kind="stable")  # a point's rows come together, best first
        # Keys are hashes, and looking them up in order spares the cache.
        wanted, which = np.unique(self._keys[points], return_inverse=True)
        start, end = (np.searchsorted(keys[order], wanted, s)[which] for s in ("left", "right"))
        counts = end - start
        places = np.repeat(start - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        points = np.repeat(points, counts)
        inputs = {
            self._column_name(name): values.take(self.points.codes(name, points))
            for name, values in self._inputs.items()
        }
        results = dict(zip(rows.column_names, rows.take(order[places]).columns, strict=True))
        return pa.table({"point": points, **inputs, **results})

    def with_labels(self, rows: "pa.Table") -> "pa.Table":
        """A point that the study does not label is named by the inputs that set it apart."""
        is_labelled, names = "label" in self._inputs, self.points.varied
        if is_labelled and not rows["label"].null_count:
            return rows
        if is_labelled:  # like the others, it then keeps its name over the whole grid
            names = [name for name in names if name not in ("label", *self.study.grid)]
        points = rows["point"].to_numpy()
        varied = {name: (self._inputs[name], self.points.codes(name, points)) for name in names}
        labels = point_labels(varied, len(rows))
        if is_labelled:
            labels, rows = rows["label"].fill_null(labels), rows.drop_columns("label")
        return rows.add_column(1, "label", labels)

    def varied(self) -> tuple[str, ...]:
        return tuple(map(self._column_name, self.points.varied))

    def _column_name(self, name: str) -> str:
        """A search's `tp` is what it chose; `allowed_tp` is what it could choose from."""
        return f"allowed_{name}" if name in self._schema.names else name
