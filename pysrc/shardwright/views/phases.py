"""The parts of a long step that are worth drawing."""

import re
from itertools import pairwise
from typing import NamedTuple

from shardwright.timeline import Timeline
from shardwright.timeline.tasks import SKIPPED

PASS = re.compile(r"(\d+)([A-Z])(\d+)")
"""A pass's stage, its kind of work and its micro-batch."""

_MOST_SHOWN = 0.65
"""Of the step. Breaks that leave more would gain too little."""
_STEADY_ROUNDS = 3
"""At least. Each rank of a pipeline runs about a forward and a backward in a round."""


class Excerpt(NamedTuple):
    start_s: float
    finish_s: float
    name: str = ""


def excerpts_of(timeline: Timeline) -> list[Excerpt]:
    """Warm-up, a slice of the steady state and cool-down. A short step is one whole excerpt."""
    end_s, kinds = timeline.makespan_s, timeline.tasks.kinds
    if SKIPPED in kinds:
        at = kinds.index(SKIPPED)
        return [
            Excerpt(0, timeline.start_s[at], "warm-up"),
            Excerpt(timeline.finish_s[at], end_s, "steady state, then cool-down"),
        ]
    phases = _phases(timeline)
    shown_s = sum(finish_s - start_s for start_s, finish_s, _ in phases)
    apart = all(one.finish_s < other.start_s for one, other in pairwise(phases))
    return phases if phases and apart and shown_s <= _MOST_SHOWN * end_s else [Excerpt(0, end_s)]


def _phases(timeline: Timeline) -> list[Excerpt]:
    """Warm-up ends once every rank has run a backward, and cool-down begins as forwards run out."""
    forwards: dict[int, list[float]] = {}
    backwards: dict[int, list[float]] = {}
    for (resource, name), (start_s, finish_s) in _passes(timeline).items():
        if "F" in name:
            forwards.setdefault(resource, []).append(start_s)
        elif "W" not in name:
            backwards.setdefault(resource, []).append(finish_s)
    if not forwards:
        return []
    warm_s = max(map(min, (backwards or forwards).values()))
    cool_s = min(map(max, forwards.values()))
    # Cuts fall where the first rank starts a forward, so that its passes stay whole.
    starts_s = sorted(s for s in forwards[min(forwards)] if warm_s <= s <= cool_s)
    ranks = len(forwards)
    rounds, lead = (max(_STEADY_ROUNDS, ranks // 3), 1) if ranks > 1 else (1, 0)
    middle = (len(starts_s) - rounds) // 2
    lead += ranks == 1 and not backwards  # with no backward, the first pass is the warm-up
    if middle <= lead:
        return []
    return [
        Excerpt(0, starts_s[lead], "warm-up"),
        Excerpt(starts_s[middle], starts_s[middle + rounds], "steady state"),
        Excerpt(starts_s[-1 - (ranks > 1)], timeline.makespan_s, "cool-down"),
    ]


def _passes(timeline: Timeline) -> dict[tuple[int, str], tuple[float, float]]:
    """The start and finish of each pass, by its resource and name. One may be several tasks."""
    tasks, passes = timeline.tasks, dict[tuple[int, str], tuple[float, float]]()
    columns = (tasks.resource.tolist(), timeline.start_s.tolist(), timeline.finish_s.tolist())
    for name, resource, start_s, finish_s in zip(tasks.names, *columns, strict=True):
        if found := PASS.match(name):
            first_s, last_s = passes.get((resource, found[0]), (start_s, finish_s))
            passes[resource, found[0]] = min(first_s, start_s), max(last_s, finish_s)
    return passes
