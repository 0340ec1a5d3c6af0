"""Reads `plan`'s lists and ranges into the tracks to search."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardwright.errors import InputError
from shardwright.job.framework import ADAPTER_FRAMEWORK, load_framework
from shardwright.job.job import Job
from shardwright.models.loading import AnyModel
from shardwright.planners.layouts.goals import ranges
from shardwright.planners.layouts.goals.clusters import Cluster, priced
from shardwright.planners.layouts.goals.points import Track
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.searching.recipes import Choices, listed, recipes_of


def read_tracks(
    model: AnyModel,
    options: Mapping[str, Any],
    choices: Choices,
    survey: Survey,
    clusters: Sequence[Cluster],
    prices: Mapping[str, float],
    *,
    method: Any,
    gpus: ranges.Sizes | None,
    seq_len: ranges.Sizes | None,
) -> tuple[list[Track], Survey]:
    """With `survey` filled in. A method or a GPU that cannot run the job is left out."""
    methods = listed("method", method)
    if gpus is None and not all(cluster.gpus for cluster in clusters):
        raise InputError("gpus is missing; give their number, or a gpu with counts, like h100:8.")
    counts = None if gpus is None else ranges.read_sizes("gpus", gpus)
    lengths = None if seq_len is None else ranges.read_sizes("seq_len", seq_len)
    ladder = ranges.FINE_LENGTHS if survey.goal == "longest-context" else ranges.POWERS_OF_TWO
    _check_goal(survey, options, unpriced=len(clusters) > 1 and not prices)

    usual = load_framework(ADAPTER_FRAMEWORK) if len(methods) > 1 else None
    tracks, refusals = [], dict[tuple[Any, str], InputError]()
    kinds_by_ladder: dict[ranges.Ladder, dict[str, None]] = {}
    for cluster in clusters:
        for one in methods:
            try:
                job = Job(model, {}, usual).changed(gpu=cluster.gpu, method=one, **options)
                job = priced(job, prices)
                recipes = recipes_of(job, choices)
            except InputError as error:
                refusals[one, cluster.name] = error
                continue
            machines = ranges.machines(job.hardware.gpus_per_node)
            tried = _counts(cluster, counts.values(machines) if counts else (), len(clusters))
            if not cluster.gpus:
                kinds_by_ladder.setdefault(machines, {})[cluster.name] = None
            tracks.append(Track(job, recipes, cluster.name, tried))
    if not tracks:
        raise next(iter(refusals.values()))

    lines = []
    for machines, kinds in kinds_by_ladder.items():
        whose = f" of {', '.join(kinds)}" * (len(kinds_by_ladder) > 1)
        lines += counts.explained(machines, whose) if counts else []
    left_out = {name: str(error) for pair, error in refusals.items() for name in pair if name}
    running = {name for track in tracks for name in (track.method, track.kind)}
    survey = survey.replace(
        methods=tuple(dict.fromkeys(methods if methods[1:] else [tracks[0].method])),
        gpus=tuple({track.kind: track.counts for track in tracks}.items()),
        seq_lens=lengths.values(ladder) if lengths else (),
        ranges=(*lines, *(lengths.explained(ladder) if lengths else [])),
        left_out=tuple(item for item in left_out.items() if item[0] not in running),
    )
    ranges.check_points(survey.points)
    return tracks, survey


def _check_goal(survey: Survey, options: Mapping[str, Any], *, unpriced: bool) -> None:
    if survey.deadline_days and options.get("tokens") is None:
        raise InputError(
            f"deadline_days is {survey.deadline_days:g}, but tokens is missing. "
            "Give the number of tokens to train on, such as 2e9."
        )
    if survey.goal == "cheapest" and unpriced:
        raise InputError(
            "the goal is cheapest over several kinds of GPU, but gpu_hour_price is missing. "
            "Give your price for each, like h100=2.5,b200=4."
        )


def _counts(cluster: Cluster, counts: tuple[int, ...], clusters: int) -> tuple[int, ...]:
    if cluster.gpus is None:
        return counts
    if clusters == 1 and counts not in ((), (cluster.gpus,)):
        shown = counts[0] if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        raise InputError(
            f"gpus is {shown}, but the counts in gpu add up to {cluster.gpus}; leave it out."
        )
    return (cluster.gpus,)
