"""The part of a step's timeline that is in view, in as much detail as a chart can draw.

That is every task, else whole passes, else each kind's share of equal slices of the time. A rank's
links have far more tasks than its passes, so they turn into shares on their own.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.errors import InputError
from shardwright.explorer import limits
from shardwright.explorer.question import Question
from shardwright.explorer.solving import picked_plan
from shardwright.kernels.arrays import Counts, Flags, Floats
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.timeline import Tasks
from shardwright.views.colours import palette
from shardwright.views.phases import Excerpt, excerpts_of

_MOST_BOXES = 2500
_THINNEST_BOX_PX, _THINNEST_SLICE_PX = 2.5, 14
_FEWEST_SLICES = 12
_LINK_HEIGHT = 0.25
"""Of the compute stream's."""
_PART = re.compile(r"\.\d+$")


class Boxes(NamedTuple):
    """Lane by lane, in the order of time."""

    lane: Counts
    kind: Counts
    start_s: Floats
    finish_s: Floats
    name: Any

    def where(self, kept: Any) -> "Boxes":
        return Boxes(*(column[kept] for column in self))


class Step(NamedTuple):
    tasks: Boxes
    passes: Boxes
    kinds: list[str]
    ranks: tuple[str, ...]
    lane_top: Floats
    lane_height: Floats
    is_link: Flags
    """For each lane."""
    phases: list[Excerpt]


class Drawn(NamedTuple):
    boxes: Boxes
    above: Floats
    """For each box, the share of its lane's height that is above it."""
    share: Floats


class _View(NamedTuple):
    low_s: float
    high_s: float
    width_px: int

    def of(self, boxes: Boxes) -> Boxes:
        return boxes.where((boxes.finish_s > self.low_s) & (boxes.start_s < self.high_s))

    def finest(self, **levels: Boxes) -> tuple[str, Drawn]:
        """The first level whose boxes can be told apart, or else the shares of the tasks."""
        for name, boxes in levels.items():
            count, in_one_lane = len(boxes.lane), np.bincount(boxes.lane).max(initial=0)
            if count <= _MOST_BOXES and in_one_lane * _THINNEST_BOX_PX <= self.width_px:
                return name, Drawn(boxes, np.zeros(count), np.ones(count))
        tasks = levels["tasks"]
        slices = _slices(tasks, most=self.width_px // _THINNEST_SLICE_PX)
        return "shares", _shares(tasks, np.linspace(self.low_s, self.high_s, slices + 1))


def window(question: Question) -> dict[str, Any]:
    plan = picked_plan(question)
    step = _step(plan)
    low, high = question.window_s or (0, plan.step_time_s)
    if not low < high:
        raise InputError(f"window_s is {low:g} to {high:g}; give its start, then a later end.")
    view = _View(low, high, question.width_px)
    tasks = view.of(step.tasks)
    on_link = step.is_link[tasks.lane]
    work = tasks.where(~on_link)
    passes = _joined(view.of(step.passes), wait_s=(high - low) / view.width_px)
    detail, of_work = view.finest(tasks=work, passes=passes)
    _, of_links = view.finest(tasks=tasks.where(on_link))
    boxes, above, share = _together(of_work, of_links)
    columns = {
        "start_s": boxes.start_s,
        "duration_s": boxes.finish_s - boxes.start_s,
        "top": step.lane_top[boxes.lane] + above * step.lane_height[boxes.lane],
        "height": share * step.lane_height[boxes.lane],
        "name": boxes.name,
    }
    colours = palette(step.kinds)
    return {
        "step_time_s": plan.step_time_s,
        "window_s": [low, high],
        "detail": detail,
        "pass_s": _pass_near(step.passes, (low + high) / 2),
        "phases": {name: [start_s, finish_s] for start_s, finish_s, name in step.phases if name},
        "ranks": step.ranks,
        "kinds": [
            {"kind": kind, "colour": colours[kind]}
            | {name: column[boxes.kind == at].tolist() for name, column in columns.items()}
            for at, kind in enumerate(step.kinds)
        ],
    }


@lru_cache(maxsize=1)
def _step(plan: LayoutPlan) -> Step:
    blocks = sum(plan.layout.layers_per_stage) * plan.micro_batches
    if blocks > limits.MAX_TIMELINE_BLOCKS:
        raise InputError(
            f"layers × micro-batches is {blocks:,}, and the explorer draws at most "
            f"{limits.MAX_TIMELINE_BLOCKS:,}. Use a smaller batch, or export a Perfetto trace."
        )
    timeline = plan.timeline()
    tasks = timeline.tasks
    order = np.lexsort((timeline.start_s, tasks.resource))
    order = order[tasks.duration_s[order] > 0]
    kinds = list(palette(sorted({tasks.kinds[task] for task in order})))
    kind = np.array([kinds.index(tasks.kinds[task]) for task in order])
    lane, names = tasks.resource[order].astype(np.int64), np.array(tasks.names, object)[order]
    boxes = Boxes(lane, kind, timeline.start_s[order], timeline.finish_s[order], names)
    top, height, is_link = _bands(tasks, lane)
    work = boxes.where(~is_link[lane])
    work = work._replace(name=np.array([_PART.sub("", name) for name in work.name], object))
    passes = _joined(work, wait_s=0)
    return Step(boxes, passes, kinds, tasks.devices, top, height, is_link, excerpts_of(timeline))


def _bands(tasks: Tasks, busy: Counts) -> tuple[Floats, Floats, Flags]:
    """Each lane's top and height, and if it is a link. All ranks have the same bands."""
    owners = tasks.resource_device
    stream = np.array([np.count_nonzero(owners[:lane] == own) for lane, own in enumerate(owners)])
    weights = np.zeros(stream.max() + 1)
    weights[stream[busy]] = _LINK_HEIGHT
    weights[0] = 1  # compute
    heights = 0.88 * weights / weights.sum()
    return owners - 0.44 + (np.cumsum(heights) - heights)[stream], heights[stream], stream > 0


def _joined(parts: Boxes, wait_s: float) -> Boxes:
    """The parts of a pass become one box, unless a longer wait is between them."""
    if not len(parts.lane):
        return parts
    joins = (parts.name[1:] == parts.name[:-1]) & (parts.lane[1:] == parts.lane[:-1])
    firsts = np.append(True, ~joins | (parts.start_s[1:] > parts.finish_s[:-1] + wait_s))
    lasts = np.append(firsts[1:], True)
    return parts.where(firsts)._replace(finish_s=parts.finish_s[lasts])


def _together(*parts: Drawn) -> Drawn:
    boxes, above, share = zip(*parts, strict=True)
    columns = map(np.concatenate, zip(*boxes, strict=True))
    return Drawn(Boxes(*columns), np.concatenate(above), np.concatenate(share))


def _pass_near(passes: Boxes, time_s: float) -> tuple[float, float]:
    """When the nearest pass starts and finishes, with any waits inside it."""
    distance_s = np.maximum(passes.start_s - time_s, time_s - passes.finish_s)
    name = next(name for name in passes.name[np.argsort(distance_s)] if name[0].isdigit())
    parts = passes.where(passes.name == name)
    return float(parts.start_s.min()), float(parts.finish_s.max())


def _slices(tasks: Boxes, most: int) -> int:
    """A kind that is rare in a lane shows in few of them."""
    counts = np.bincount(tasks.lane * (tasks.kind.max() + 1) + tasks.kind)
    frequent = max(int(np.sum(counts > most)), int(np.sum(counts > 0)) // 3, 1)
    return max(min(_MOST_BOXES // frequent, most), _FEWEST_SLICES)


def _shares(tasks: Boxes, edges_s: Floats) -> Drawn:
    """A box for each lane, kind and slice."""
    lanes, kinds, above, shares = [], [], [], []
    for lane in np.unique(tasks.lane):
        of_lane, filled = tasks.where(tasks.lane == lane), np.zeros(len(edges_s) - 1)
        for kind in np.unique(of_lane.kind):
            own = of_lane.where(of_lane.kind == kind)
            times_s = np.column_stack([own.start_s, own.finish_s]).ravel()
            worked_s = np.append(0, np.cumsum(own.finish_s - own.start_s)).repeat(2)[1:-1]
            share = np.diff(np.interp(edges_s, times_s, worked_s)) / np.diff(edges_s)
            lanes.append(lane)
            kinds.append(kind)
            above.append(filled)
            shares.append(share)
            filled = filled + share
    share, slices = np.concatenate(shares), len(edges_s) - 1
    boxes = Boxes(
        np.repeat(lanes, slices),
        np.repeat(kinds, slices),
        np.tile(edges_s[:-1], len(lanes)),
        np.tile(edges_s[1:], len(lanes)),
        np.array([f"{each:.0%} of this time" for each in share], object),
    )
    kept = share > 0
    return Drawn(boxes.where(kept), np.concatenate(above)[kept], share[kept])
