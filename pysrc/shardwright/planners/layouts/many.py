"""`simulate_many`: a table of jobs in, the same table with their results out."""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import InputError
from shardwright.files.frames import Frame
from shardwright.hardware import load_hardware
from shardwright.job.checks import check_seq_len
from shardwright.job.edits import take
from shardwright.job.given import SOURCES, loaded
from shardwright.job.job import Job
from shardwright.job.layout import GivenLayout
from shardwright.job.settings import ALIASES, Cluster, Recipe, partial_recipe
from shardwright.kernels.arrays import Counts, grouped
from shardwright.models.loading import load_any_model
from shardwright.planners.layouts.columns import NAMED_VALUES, Columns
from shardwright.planners.layouts.given_rows import OF_LAYOUT, GivenRows
from shardwright.planners.layouts.listing.given import (
    as_columns,
    as_numbers,
    numbers_or_reasons,
    with_tower,
    wrong_dp,
)
from shardwright.planners.layouts.pricing.evaluation import Evaluation, Split, evaluate, launch_note
from shardwright.planners.layouts.recorded.inputs import Call, Number, number_named
from shardwright.planners.layouts.results import Results, earlier_results
from shardwright.planners.layouts.searching.ranking import Effort
from shardwright.planners.layouts.validity.rules import strictest_tier
from shardwright.plans.figures import derived_figures

_ROWS_AT_ONCE = 1 << 17


def simulate_many(
    model: Any = None,
    layouts: Any = None,
    *,
    gpu: Any = None,
    threads: int | None = None,
    **keywords: Any,
) -> Any:
    """Time many jobs. Each row gets the figures that `simulate` gives it.

    A column sets one of `simulate`'s keywords, a dimension of the model or a figure of the GPU.
    Columns come in `layouts` (a dict, a pandas data frame or an Arrow table), as keywords, or both.
    A single value stands for every row. The result is a table of the same kind: the columns of
    `layouts` (of a dict, those that set nothing), then the figures. An invalid row has NaN
    figures, and its reason in `error`.

    If the columns of a dict or a data frame are only a layout's and its size, the result has the
    figures alone, to be joined to them, and a cell that no layout could have raises `InputError`.

    >>> rows = simulate_many("gpt2", gpu="a100", gpus=8, global_batch=64, seq_len=512, tp=[1, 2, 8])
    >>> rows["dp"][:2], rows["error"][2]
    (array([8, 4]), "tp must divide the model's 12 attention heads")
    """
    frame = Frame(layouts)
    frame = frame.without(earlier_results(frame.names))
    given = GivenRows(frame, {"model": model, "gpu": gpu, **keywords})
    results = price_given(given, Effort(threads=threads).thread_count)
    if given.are_layouts_alone:
        return frame.figures_alone(results.columns(given.note))
    return given.carried.with_columns(results.columns(given.note), given.count)


def price_given(given: GivenRows, threads: int = 1) -> Results:
    return _Pricer(given, threads).price()


class _Pricer:
    """Rows that share a job are priced as columns of layouts, and many jobs on a few tapes."""

    def __init__(self, given: GivenRows, threads: int) -> None:
        self._given, self._threads, self._results = given, threads, Results(given.count, given)
        self._of_job = [name for name in given.columns if name not in OF_LAYOUT]
        self._layouts: dict[str, Counts] = {}
        """The layouts' columns, with indices in place of names."""
        _check_shared(given)

    def price(self) -> Results:
        if not self._given.count:
            return self._results
        given, rows = self._given, self._well_formed_rows()
        named = ((name, number_named(name)) for name, c in given.columns.items() if c.is_numeric)
        numeric = {name: number for name, number in named if number}
        if numeric.keys() & set(self._of_job):
            alike = grouped(rows, given.kinds(rows, given.columns.keys() - numeric.keys()))
            rows = np.concatenate(
                [rows[:0], *(self._price_on_tapes(own, numeric) for own in alike)]
            )
        for own in grouped(rows, given.kinds(rows, self._of_job)):
            try:
                self._price_job(own)
            except InputError as error:
                if not self._of_job and len(own) == len(rows):
                    raise
                self._results.put(own, {"error": str(error)})
        return self._results

    def _well_formed_rows(self) -> Counts:
        is_good = np.ones(self._given.count, np.bool_)
        for name, column in self._given.columns.items():
            if name not in OF_LAYOUT:
                continue
            values = column.values.tolist()
            for at in np.flatnonzero(column.is_empty):  # those rows take the default instead
                values[at] = NAMED_VALUES.get(name, [1])[0]
            numbers, reasons = numbers_or_reasons(name, values)
            if self._given.are_layouts_alone and reasons.any():
                as_numbers(name, [values[at] for at in column.which])  # raises, and names the row
            self._layouts[name] = numbers[column.which]
            bad = np.flatnonzero(is_good & (reasons != "")[column.which])
            self._results.put(bad, {"error": reasons[column.which[bad]]})
            is_good[bad] = False
        return np.flatnonzero(is_good)

    def _price_on_tapes(self, rows: Counts, numeric: Mapping[str, Number]) -> Counts:
        """Returns those that are left."""
        from shardwright.planners.layouts.recorded.rows import price_rows

        given, values = self._given, self._given.at(rows[0])
        try:
            call = _call(values)
        except InputError:
            return rows
        columns = {numeric[name]: given.columns[name] for name in numeric if name in values}
        numbers = {number: own.values[own.which[rows]] for number, own in columns.items()}
        jobs = given.kinds(rows, self._of_job)
        return price_rows(call, numbers, rows, jobs, self._results, self._threads)

    def _price_job(self, rows: Counts) -> None:
        model, gpu, keywords = _call(self._given.at(rows[0])).with_numbers({})
        options = dict(keywords)
        layout = take(options, *OF_LAYOUT)
        split = GivenLayout(**take(options, "layers_per_stage")).layers_per_stage
        job = Job.of(model, gpu=gpu, **options)
        check_seq_len(model, layout.get("seq_len"))
        if len(rows) > _ROWS_AT_ONCE and "seq_len" in self._layouts:
            # Layouts of one length share their ops' prices, so each part takes few lengths.
            rows = rows[np.argsort(self._layouts["seq_len"][rows], kind="stable")]
        for some in np.split(rows, range(_ROWS_AT_ONCE, len(rows), _ROWS_AT_ONCE)):
            numbers = {
                name: self._layouts[name][some]
                if name in self._layouts
                else as_numbers(name, value)
                for name, value in layout.items()
            }
            numbers["gpus"] = np.broadcast_to(numbers["gpus"], len(some))
            dp = numbers.pop("dp", None)
            columns = as_columns(job, numbers)
            found = price_columns(job, columns, split=with_tower(job, split), threads=self._threads)
            reasons = other_reasons(job, columns, dp, found["error"])
            good = reasons == ""
            self._results.put(some, {"error": reasons})
            own = {name: np.broadcast_to(v, len(some))[good] for name, v in found.items()}
            self._results.put(some[good], own | {"parameters": job.chain.parameters})


def _check_shared(given: GivenRows) -> None:
    """What is wrong for every row is an error of the call."""
    _require(given)
    shared = {ALIASES.get(name, name): value for name, value in given.shared.items()}
    for name, value in shared.items():
        if name in OF_LAYOUT:
            as_numbers(name, value)
        elif name == "model":
            load_any_model(value, has_seq_len="seq_len" in given)
        elif name == "gpu":
            load_hardware(value)
        elif name in SOURCES:
            loaded(name, value)
    partial_recipe({name: shared[name] for name in Recipe.model_fields if name in shared})
    Cluster(**{name: shared[name] for name in Cluster.model_fields if name in shared})


def _require(given: Container[str]) -> None:
    for name in ("model", "gpu", "gpus", "global_batch"):
        if name not in given:
            raise InputError(f"{name} is missing; give one value or a column.")


def _call(values: Mapping[str, Any]) -> Call:
    _require(values)
    keywords = dict(values)
    model = load_any_model(keywords.pop("model"), has_seq_len="seq_len" in values)
    return Call(model, load_hardware(keywords.pop("gpu")), keywords)


def other_reasons(job: Job, c: Columns, dp: Any, errors: NDArray[Any]) -> NDArray[Any]:
    """With `errors`, those that `simulate` finds in a job's length and in a given dp."""
    reasons = errors.copy()
    if job.given.keys() & {"mean_seq_len", "encoder_tokens"}:
        lengths = np.unique(c.seq_len).tolist()
        for seq_len, error in job.refused_lengths(lengths, gpus=1, global_batch=1).items():
            reasons[c.seq_len == seq_len] = str(error)
    if dp is not None:
        dp = np.broadcast_to(dp, len(c))
        for at in np.flatnonzero((dp != c.dp) & (reasons == "")):
            reasons[at] = wrong_dp(c.gpus[at], dp[at], c.dp[at])
    return reasons


def price_columns(
    job: Job, columns: Columns, *, split: Split | None = None, threads: int = 1
) -> dict[str, NDArray[Any]]:
    """`split` holds for every row."""
    job.require_one_kind()
    splits = None if split is None else [split] * len(columns)
    found = evaluate(job, columns, strictest_tier(job), splits, threads)
    step_time_s = peak_bytes = np.full(len(columns), np.nan)
    if found.outcomes is not None:
        step_time_s = np.where(found.valid, found.outcomes.step_time[found.outcome], np.nan)
        peak_bytes = np.where(found.valid, found.outcomes.peak[found.outcome], np.nan)
    texts = np.array([*(rule.text for rule in found.rules), ""], dtype=object)
    figures = derived_figures(job, columns, step_time_s, peak_bytes, found.host_bytes(job))
    figures["verdict"][~found.valid] = ""
    return {
        "dp": columns.dp * found.valid,
        "step_time_s": step_time_s,
        **figures,
        "error": texts[found.broken_rule],
        "note": _notes(found),
    }


def _notes(found: Evaluation) -> NDArray[Any]:
    """For a valid row, the first feature that it uses and the default framework lacks."""
    notes = np.full(len(found.variant), "", object)
    for rule in reversed(found.rules):
        if note := launch_note(rule):
            notes[found.valid & ~rule.holds[found.variant]] = note
    return notes
