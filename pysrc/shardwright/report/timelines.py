"""Who does what, and when."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from shardwright.burst import BurstPlan, PlannedLayer
from shardwright.export import Plan
from shardwright.files.display import format_seconds
from shardwright.layouts import LayoutPlan
from shardwright.report import style
from shardwright.report.subjects import caption, job_title
from shardwright.timeline import Timeline

_PLOT_WIDTH_PT = 72 * (style.WIDTH_IN - 1)
_LABEL_PT = 7
_LETTER_PT = 0.64 * _LABEL_PT
_MOST_ROWS_NAMED = 16
_MOST_VECTOR_BOXES = 5_000
_MAIN_STREAM_SHARE = 4
_PASS = re.compile(r"(\d+)[FBIW](\d+)")


class Box(NamedTuple):
    start_s: float
    finish_s: float
    top: float
    """In rows. Row r reaches from r − 0.5 to r + 0.5."""
    bottom: float
    kind: str
    label: str = ""
    paleness: float = 0.0


def draw_timeline(subject: Plan | Timeline) -> Figure:
    title, words = job_title(subject), caption(subject)
    if not isinstance(subject, Timeline):
        title += f": {format_seconds(subject.step_time_s)} a step"
    if isinstance(subject, BurstPlan):
        return _draw_burst(subject, title, words)

    timeline = subject if isinstance(subject, Timeline) else subject.timeline()
    if isinstance(subject, LayoutPlan):
        rows, boxes = list(timeline.tasks.devices), _pipeline_boxes(timeline)
        words += f"; {subject.micro_batches:,} micro-batches"
        words += ", paler after a rank's first chunk" * (subject.layout.virtual_stages > 1)
    else:
        rows, boxes = _stream_boxes(timeline)
    height_in = min(max(0.42 * len(rows), 1.2), 4.6 + 0.04 * len(rows), 8.0)
    return _draw(title, words, boxes, rows, timeline.makespan_s, height_in)


def _draw_burst(plan: BurstPlan, title: str, words: str) -> Figure:
    used = 1 + max(max(layer.ranks) for layer in plan.layers)
    shown = used if plan.gpus > max(2 * used, _MOST_ROWS_NAMED) else plan.gpus
    if shown < plan.gpus:
        words += f". The other {plan.gpus - shown:,} GPUs stay free"
    boxes = [box for layer in plan.layers for box in _layer_boxes(layer, shown)]
    boxes.sort(key=lambda box: -box.paleness)  # so that they lie underneath
    rows = [f"GPU {rank}" for rank in range(shown)]
    return _draw(title, words, boxes, rows, plan.step_time_s, min(0.6 + 0.35 * shown, 4.0))


def _timed_tasks(timeline: Timeline) -> Iterator[tuple[int, str, str, float, float]]:
    """The resource, name, kind, start and finish of each task that takes time, lane by lane."""
    tasks = timeline.tasks
    order = np.lexsort((timeline.start_s, tasks.resource))
    order = order[tasks.duration_s[order] > 0]
    columns = (order, tasks.resource[order], timeline.start_s[order], timeline.finish_s[order])
    for task, resource, start_s, finish_s in zip(*(c.tolist() for c in columns), strict=True):
        yield resource, tasks.names[task], tasks.kinds[task], start_s, finish_s


def _stream_boxes(timeline: Timeline) -> tuple[list[str], list[Box]]:
    """A row for each resource, and a last one if some tasks need none."""
    rows = list(timeline.tasks.resources)
    if ((timeline.tasks.resource < 0) & (timeline.tasks.duration_s > 0)).any():
        rows.append("no resource")
    boxes = []
    for resource, name, kind, start_s, finish_s in _timed_tasks(timeline):
        row, label = resource % len(rows), name.removeprefix(f"{kind} ")
        boxes.append(Box(start_s, finish_s, row - 0.42, row + 0.42, kind, label))
    return rows, boxes


def _pipeline_boxes(timeline: Timeline) -> list[Box]:
    """A row for each rank: its passes, with its links as thin strips below."""
    bands = _bands(timeline)
    boxes: list[Box] = []
    chunks: dict[int, list[str]] = {}
    open_pass = None
    for resource, name, kind, start_s, finish_s in _timed_tasks(timeline):
        if (found := _PASS.match(name)) is None:
            boxes.append(Box(start_s, finish_s, *bands[resource], kind))
        elif found[0] == open_pass and start_s <= boxes[-1].finish_s:
            boxes[-1] = boxes[-1]._replace(finish_s=finish_s)
        else:
            if found[1] not in (seen := chunks.setdefault(resource, [])):
                seen.append(found[1])
            paleness = 0.5 * (1 - 0.3 ** seen.index(found[1]))
            boxes.append(Box(start_s, finish_s, *bands[resource], kind, found[2], paleness))
        open_pass = found and found[0]
    return boxes


def _bands(timeline: Timeline) -> dict[int, tuple[float, float]]:
    """The top and bottom of each resource. Every rank has the same streams, compute first."""
    tasks = timeline.tasks
    streams = len(tasks.resources) // len(tasks.devices)
    used = np.unique(tasks.resource[tasks.duration_s > 0] % streams)
    shares = np.where(used == 0, _MAIN_STREAM_SHARE, 0.8)
    edges = (0.88 * np.append(0, np.cumsum(shares)) / shares.sum() - 0.44).tolist()
    return {
        rank * streams + stream: (rank + edges[at], rank + edges[at + 1])
        for rank in range(len(tasks.devices))
        for at, stream in enumerate(used.tolist())
    }


def _layer_boxes(layer: PlannedLayer, gpus: int) -> Iterator[Box]:
    ranks = np.sort(layer.ranks)
    synced_from_s = layer.finish_s - layer.sync_s
    computed_from_s = synced_from_s - layer.compute_s
    for run in np.split(ranks, np.flatnonzero(np.diff(ranks) > 1) + 1):
        # One GPU of a thousand would be thinner than a pixel.
        top, height = run[0] - 0.5, max(len(run), gpus / 150)
        if len(layer.input_transfers_s) == 1 and layer.transfer_s:
            yield Box(layer.start_s, computed_from_s, top, top + height, "transfer")
        elif layer.transfer_s:  # a join's inputs arrive while its GPUs are free for other work
            sent_s = layer.start_s - layer.transfer_s
            yield Box(sent_s, layer.start_s, top, top + height, "transfer", paleness=0.55)
        if layer.compute_s:
            yield Box(computed_from_s, synced_from_s, top, top + height, "compute", layer.name)
        if layer.sync_s:
            yield Box(synced_from_s, layer.finish_s, top, top + height, "sync")


def _draw(
    title: str, words: str, boxes: list[Box], rows: list[str], end_s: float, height_in: float
) -> Figure:
    figure = style.new_figure(title, words, height_in + 0.75)
    axes = style.tidy(figure.subplots())
    axes.set(xlim=(0, end_s or 1), ylim=(max(len(rows), 1) - 0.5, -0.5), facecolor=style.IDLE)
    style.show_seconds(axes.xaxis, end_s)
    stride = 1 << (max(len(rows) - 1, 0) // _MOST_ROWS_NAMED).bit_length()
    names = [style.one_line(name, 24) for name in rows[::stride]]
    axes.set_yticks(range(0, len(rows), stride), names)

    colours = style.palette(box.kind for box in boxes)
    tint = cache(style.lighter)
    fills = [tint(colours[box.kind], box.paleness) for box in boxes]
    points_per = (_PLOT_WIDTH_PT / (end_s or 1), 72 * height_in / max(len(rows), 1))
    if boxes:
        _fill(axes, boxes, fills, points_per)
    for box, fill in zip(boxes, fills, strict=True):
        if box.label:
            _write_label(axes, box, style.text_colour_on(fill), points_per)
    style.add_legend(figure, style.swatches(colours | {"idle": style.IDLE}))
    return figure


def _fill(
    axes: Axes,
    boxes: list[Box],
    fills: list[tuple[float, float, float]],
    points_per: tuple[float, float],
) -> None:
    start, finish, top, bottom = np.array([box[:4] for box in boxes]).T
    corners = np.array([(start, top), (finish, top), (finish, bottom), (start, bottom)])
    roomy = ((finish - start) * points_per[0] > 4) & ((bottom - top) * points_per[1] > 4)
    shapes = PolyCollection(
        list(corners.transpose(2, 0, 1)),
        facecolors=fills,
        edgecolors="white",
        linewidths=np.where(roomy, 0.4, 0).tolist(),
        snap=False,
        rasterized=len(boxes) > _MOST_VECTOR_BOXES,
    )
    axes.add_collection(shapes, autolim=False)


def _write_label(axes: Axes, box: Box, colour: str, points_per: tuple[float, float]) -> None:
    """Along the box or across it, where it fits."""
    width_pt = (box.finish_s - box.start_s) * points_per[0]
    height_pt = (box.bottom - box.top) * points_per[1]
    length_pt = _LETTER_PT * min(len(box.label), 40) + 1
    along = length_pt <= width_pt and height_pt >= _LABEL_PT
    across = length_pt <= height_pt and width_pt >= _LABEL_PT + 1 and not box.label.isdigit()
    if along or across:
        axes.text(
            (box.start_s + box.finish_s) / 2,
            (box.top + box.bottom) / 2,
            style.one_line(box.label, 40),
            size=_LABEL_PT,
            color=colour,
            rotation=0 if along else 90,
            ha="center",
            va="center_baseline" if along else "center",
            in_layout=False,
            clip_on=True,
        )
