"""`plan`: the best layouts of a job, or what would make one fit."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias, Unpack

from shardwright.errors import InputError, NothingFitsError
from shardwright.hardware.mixed import ClusterSource
from shardwright.job.checks import check_seq_len
from shardwright.job.job import Job
from shardwright.job.settings import UnlistedOptions
from shardwright.kernels.progress import Progress, reporting_to
from shardwright.models.graph import ShapeSource
from shardwright.models.loading import AnyModelSource, load_any_model
from shardwright.planners.layouts.advice import advice
from shardwright.planners.layouts.goal_search import TooLateError, search_points, too_late
from shardwright.planners.layouts.goals.asking import read_tracks
from shardwright.planners.layouts.goals.clusters import Prices, priced, read_clusters, read_prices
from shardwright.planners.layouts.goals.points import Track
from shardwright.planners.layouts.goals.ranges import Sizes
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.search import (
    LayoutSearch,
    best_or_none,
    best_subset,
    open_job,
    search,
)
from shardwright.planners.layouts.searching.ranking import Effort
from shardwright.planners.layouts.searching.recipes import (
    SEARCHED,
    Choices,
    recipes_of,
    split_choices,
)
from shardwright.planners.layouts.subsets import alone_note

Numbers: TypeAlias = int | Iterable[int] | None
Names: TypeAlias = str | Iterable[str] | None


def plan(
    model: AnyModelSource,
    *,
    gpu: ClusterSource | Iterable[ClusterSource],
    gpus: Sizes | None = None,
    global_batch: int | Iterable[int],
    seq_len: Sizes | None = None,
    input_shape: ShapeSource | None = None,
    top: int = 10,
    exhaustive: bool = False,
    threads: int | None = None,
    work_cap: int | None = None,
    progress: Progress | None = None,
    dp: Numbers = None,
    tp: Numbers = None,
    pp: Numbers = None,
    cp: Numbers = None,
    ep: Numbers = None,
    micro_batch: Numbers = None,
    grad_accum: Numbers = None,
    schedule: Names = None,
    virtual_stages: Numbers = None,
    zero_stage: Numbers = None,
    recompute: Names = None,
    expert_tp: Numbers = None,
    sequence_parallel: bool | None = None,
    cp_mode: Names = None,
    shard_group: Numbers = None,
    recompute_layers: Numbers = None,
    goal: str | None = None,
    deadline_days: float | None = None,
    gpu_hour_price: Prices | None = None,
    method: Names = None,
    offload: Names = None,
    loss: Names = None,
    kernels: Names = None,
    precision: Names = None,
    weight_precision: Names = None,
    optimizer: Names = None,
    **options: Unpack[UnlistedOptions],
) -> LayoutSearch:
    """Rank every layout that the framework can run and that fits, each with its best recipe.

    One value pins an axis, and a list or a range limits it. So it is with `offload`, `loss` and
    `kernels`. Other precisions and optimizers are tried only if they are listed. If nothing fits,
    `NothingFitsError` gives the nearest miss and what would make it fit. `gpu` may be a mixed
    cluster, such as "h100:32+a100:64" or a dict of counts; `gpus` is then their sum.

    If `method`, `gpu`, `gpus` or `seq_len` has several values, their combinations are ranked for
    the `goal`: "fastest", "cheapest", "fewest-gpus" or "longest-context". `gpu_hour_price` then
    has a price for each kind of GPU. `deadline_days` is the most that `tokens` may take.

    `progress` is called with the layouts settled so far and the total, which grows as the search
    opens further recipes and variants.

    >>> found = plan("llama-3.1-8b", gpu="h100", gpus=8, global_batch=32, seq_len=4096, tp=[1, 2])
    >>> found.best.fits, len(found.plans)
    (True, 10)
    >>> job = dict(gpu="h100", global_batch=32, seq_len=4096, goal="fewest-gpus")
    >>> plan("gpt2", gpus=range(1, 65), **job).best.gpus
    1
    """
    keywords = dict(locals())
    if progress is not None and not callable(progress):
        raise InputError(f"progress is {progress!r}; give a function of two counts, or None.")
    limits = {name: keywords[name] for name in Axes.model_fields}
    effort = Effort(top=top, exhaustive=exhaustive, threads=threads, work_cap=work_cap)
    survey = Survey().replace(goal="fastest" if goal is None else goal, deadline_days=deadline_days)
    clusters = read_clusters(gpu)
    prices = read_prices(gpu_hour_price, clusters)
    axes = Axes(**limits | {"gpus": 1, "seq_len": 1})
    loaded = load_any_model(model, input_shape, has_seq_len=seq_len is not None)
    check_seq_len(loaded, seq_len)
    said, choices = split_choices({name: keywords[name] for name in SEARCHED} | dict(options))
    tracks, survey = read_tracks(
        loaded, said, choices, survey, clusters, prices, method=method, gpus=gpus, seq_len=seq_len
    )
    with reporting_to(progress):
        try:
            found = _search_tracks(tracks, survey, axes, effort, choices)
        except TooLateError:
            raise
        except NothingFitsError as error:
            miss = error.nearest
            fixes = advice(miss, axes.replace(gpus=miss.gpus, seq_len=miss.seq_len or 1), choices)
            raise NothingFitsError(f"{error}{fixes}", miss) from None
        bare = [(track.job, track.kind, track.counts) for track in tracks]  # without their tables
        again = partial(_search_edited, bare, survey, axes, effort, choices)
        found = replace(found, choices=choices, _again=again)
        return _with_subset(_with_plain_rival(found), prices)


def _search_tracks(
    tracks: list[Track], survey: Survey, axes: Axes, effort: Effort, choices: Choices
) -> LayoutSearch:
    if survey.points > 1 or survey.left_out:
        return search_points(tracks, survey, axes, effort)
    return _at_one_point(tracks[0], survey, axes, effort, choices)


def _search_edited(
    bare: Iterable[tuple[Job, str, tuple[int, ...]]],
    survey: Survey,
    axes: Axes,
    effort: Effort,
    choices: Choices,
    edit: Callable[[Job], Job],
) -> LayoutPlan:
    edited = [(edit(job), kind, counts) for job, kind, counts in bare]
    tracks = [Track(job, recipes_of(job, choices), kind, counts) for job, kind, counts in edited]
    return _search_tracks(tracks, survey, axes, effort, choices).best


def _at_one_point(
    track: Track, survey: Survey, axes: Axes, effort: Effort, choices: Choices
) -> LayoutSearch:
    axes = axes.replace(gpus=track.counts[0], seq_len=(*survey.seq_lens, 1)[0])
    try:
        found = search(track.job, axes, effort, choices, survey.deadline_days)
    except InputError as error:
        if part := best_subset(track.job, axes, choices):
            raise InputError(f"{error} {alone_note(part)}") from None
        raise
    if not survey.deadline_days:
        return found if survey.goal == "fastest" else replace(found, survey=survey)
    if not (timely := [p for p in found.plans if (p.days or 0) <= survey.deadline_days]):
        raise too_late(found.best, survey)
    return replace(found, plans=tuple(timely), survey=survey)


def _with_plain_rival(found: LayoutSearch) -> LayoutSearch:
    """Offload often wins by less than the error, and people would rather do without it."""
    best = found.best
    if "offload" not in best.chosen or not best.job.recipe.offloads:
        return found
    others = tuple(each for each in found.choices if each[0] != "offload")
    job = open_job(best, found.choices).changed(offload="none")
    remark = "On these GPUs, nothing fits without offload."
    if rival := best_or_none(job, found.axes, others):
        slowdown = best.tokens_per_s_per_gpu / rival.tokens_per_s_per_gpu - 1
        remark = f"With --offload none, the best is {slowdown:.1%} slower: {rival.caption}."
    return replace(found, remarks=(remark, *found.remarks))


def _with_subset(found: LayoutSearch, prices: Mapping[str, float]) -> LayoutSearch:
    if not found.best.job.is_mixed:
        return found
    part = best_subset(open_job(found.best, found.choices), found.axes, found.choices)
    return replace(found, best_subset=part and replace(part, job=priced(part.job, prices)))
