"""Runs the search for a job, and turns what it finds into a plan."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from shardwright.costs.graph_advice import speed_notes
from shardwright.costs.state import padding_notes
from shardwright.errors import NothingFitsError
from shardwright.files.display import format_seconds
from shardwright.kernels.sharding import Mode, price
from shardwright.models.graph.folding import FoldedGraph
from shardwright.planners.sharding.contest import Contest, Pick
from shardwright.planners.sharding.job import ShardingJob
from shardwright.planners.sharding.messages import Decisions, baselines, to_choices, to_messages
from shardwright.planners.sharding.plan import ShardingPlan
from shardwright.planners.sharding.points import Point
from shardwright.planners.sharding.shortfall import shortfall
from shardwright.planners.sharding.variants import Variant, accumulation_notes

_FRONTIER_POINTS = 64


def solve(job: ShardingJob, given: Decisions | None = None) -> ShardingPlan:
    """The best plan found or, if one is `given`, that one."""
    began = time.perf_counter()
    if isinstance(job.chain, FoldedGraph):
        job.chain.check_trainable()
    contest = Contest(job)
    best = contest.best
    pick = _priced(contest, job, given) if given else best or contest.leanest
    assert pick is not None
    chain, chosen = pick.candidate.chain, pick.plan
    gains = speed_notes(job, chain.variant.micro_batch)
    changes = accumulation_notes(job, chain.variant.micro_batch)
    notes = list(dict.fromkeys((*changes, *gains, *chain.notes, *job.notes)))
    notes += padding_notes(job, chain.variant.shard_group)
    if best and chosen.step_time_s > best.plan.step_time_s:
        faster = format_seconds(best.plan.step_time_s)
        notes.append(f"The search finds a plan of {faster} that fits.")
    # An edited plan may lie outside the space that was searched, and beat its bound.
    bound = min(contest.bound_s, chosen.step_time_s if _fits(pick, job) else math.inf)
    plan = ShardingPlan(
        job=job,
        micro_batch=chain.variant.micro_batch,
        shard_group=chain.variant.shard_group,
        messages=to_messages(chain, chosen.choices),
        reduce_buffers=chosen.choices.reduce_buffers,
        reshard_after_backward=not chosen.choices.stays_gathered,
        step_time_s=chosen.step_time_s,
        peak_bytes=math.ceil(chosen.peak_bytes),
        host_bytes=pick.candidate.state.host_bytes_of(chosen.choices),
        lower_bound_s=bound if best else None,
        frontier=tuple(_point("searched", each, job) for each in _frontier(contest, job.cap_bytes)),
        baselines=tuple(_baselines(contest, job, chain.variant)),
        search_s=time.perf_counter() - began,
        remarks=tuple(notes),
    )
    if not (best or given):
        raise NothingFitsError(shortfall(plan, contest.bound_bytes), plan)
    return plan


def _priced(contest: Contest, job: ShardingJob, given: Decisions) -> Pick:
    variant = Variant(given.micro_batch or job.batch, given.shard_group or job.size.gpus)
    job.check_variant(*variant)
    candidate = contest.candidate(variant)
    return Pick(candidate, price(candidate.tables(), [to_choices(candidate.chain, given)])[0])


def _fits(pick: Pick, job: ShardingJob) -> bool:
    host_bytes = pick.candidate.state.host_bytes_of(pick.plan.choices)
    return pick.plan.peak_bytes <= job.cap_bytes and bool(host_bytes <= job.room.host_limit_bytes())


def _baselines(contest: Contest, job: ShardingJob, chosen: Variant) -> Iterator[Point]:
    """Each at the largest micro-batch with which it fits or, if there is none, at the plan's."""
    group = Variant.of(job).shard_group
    usual = contest.candidate(Variant(chosen.micro_batch, group))
    others = [each for each in contest.candidates if each.chain.variant.shard_group == group]
    plans = baselines(usual.chain)
    rows = [
        [Pick(each, priced) for priced in price(each.tables(), list(plans.values()))]
        for each in (*others, usual)
    ]
    for name, picks in zip(plans, zip(*rows, strict=True), strict=True):
        yield _point(name, next((pick for pick in picks if _fits(pick, job)), picks[-1]), job)


def _frontier(contest: Contest, cap: int) -> Sequence[Pick]:
    """The fastest plan found under the cap, and under each of a ladder of others."""
    searched = [each for each in contest.candidates if each.results]
    hosted = [each for each in searched if each.fits_host(Mode.KEEP)] or searched
    results = [(each, found) for each in hosted for found in each.results]
    least = min(found.peak_bytes[0] for _, found in results)
    most = max(found.peak_bytes[-1] for _, found in results)
    caps = np.sort([*np.geomspace(max(least, 1), max(most, 1), _FRONTIER_POINTS), max(cap, least)])
    places = np.array([found.peak_bytes.searchsorted(caps, "right") - 1 for _, found in results])
    seconds = [
        np.append(found.step_time_s, np.inf)[at]
        for (_, found), at in zip(results, places, strict=True)
    ]
    picks: list[Pick] = []
    for column, row in enumerate(np.argmin(seconds, axis=0).tolist()):
        if not picks or seconds[row][column] < picks[-1].plan.step_time_s:
            candidate, found = results[row]
            picks.append(Pick(candidate, found.plan(places[row, column])))
    return picks


def _point(name: str, pick: Pick, job: ShardingJob) -> Point:
    units = pick.plan.choices.units[1:]
    modes = Counter(choice.mode for choice in units)
    return Point(
        name=name,
        step_time_s=pick.plan.step_time_s,
        peak_bytes=math.ceil(pick.plan.peak_bytes),
        fits=_fits(pick, job),
        replicated=modes[Mode.REPLICATE],
        kept=modes[Mode.KEEP],
        regathered=modes[Mode.REGATHER],
        recomputed=sum(choice.recompute for choice in units),
        **pick.candidate.chain.variant._asdict(),
    )
