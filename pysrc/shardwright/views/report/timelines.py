"""Who does what, and when."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise

import numpy as np
from matplotlib.figure import Figure

from shardwright.files.display import format_seconds
from shardwright.plans.plan import GpuSpan, Plan
from shardwright.timeline import Timeline
from shardwright.views.colours import IDLE, palette
from shardwright.views.phases import PASS, Excerpt
from shardwright.views.report import style
from shardwright.views.report.boxes import PLOT_WIDTH_PT, Box, draw_boxes, draw_shares
from shardwright.views.report.excerpts import TimeAxis, time_axis
from shardwright.views.report.subjects import caption, job_title

_MOST_ROWS_NAMED = 16
_LINK_HEIGHT = 0.2
"""Of the compute stream's."""
_THINNEST_PT = 2.5
"""A band with more boxes than one for each such width is drawn as shares of the time."""
_LINK_WINDOW = 1 / 80
"""Of the axis: wide enough to hold several of a link's collectives."""


def draw_timeline(subject: Plan | Timeline, *, whole: bool) -> Figure:
    if isinstance(subject, Plan) and (spans := subject.gpu_spans()):
        return _draw_gpus(subject, spans)
    timeline = subject if isinstance(subject, Timeline) else subject.timeline()
    axis = time_axis(timeline, whole=whole or isinstance(subject, Timeline))
    words = ""
    if isinstance(subject, Plan) and subject.micro_batches > 1:
        words = f"; {subject.micro_batches:,} micro-batches"
    if isinstance(subject, Plan) and any(map(PASS.match, timeline.tasks.names)):
        return _draw_pipeline(subject, timeline, axis, words)
    rows, boxes = _stream_boxes(timeline)
    return _draw(subject, words, rows, axis, _shown(boxes, axis))


def _draw_pipeline(plan: Plan, timeline: Timeline, axis: TimeAxis, words: str) -> Figure:
    rows, bands = _bands(timeline)
    boxes = _shown(_pipeline_boxes(timeline, bands), axis)
    passes = [box for box in boxes if box.label]
    pass_s = float(np.mean([box.finish_s - box.start_s for box in passes]))
    if pass_s / axis.span_s * PLOT_WIDTH_PT < _THINNEST_PT:
        # A window of whole rounds of forward and backward shows no ripple in the steady state.
        window_s = max(2 * pass_s * len({box.kind for box in passes}), axis.span_s / 250)
        return _draw(
            plan, f"{words}. Heights are shares of the time", rows, axis, [], boxes, window_s
        )
    words += ", paler after a rank's first chunk" * any(box.paleness for box in boxes)
    counts = Counter(box.top for box in boxes if not box.label)
    dense = {top for top, count in counts.items() if count > PLOT_WIDTH_PT / _THINNEST_PT}
    dense -= {box.top for box in passes}
    words += ". A link's height is the share of the time that it is busy" * bool(dense)
    plain, thin = ([box for box in boxes if (box.top in dense) == flag] for flag in (False, True))
    return _draw(plan, words, rows, axis, plain, thin, _LINK_WINDOW * axis.span_s)


def _shown(boxes: list[Box], axis: TimeAxis) -> list[Box]:
    start_s, finish_s = np.array([box[:2] for box in boxes]).reshape(-1, 2).T
    return list(compress(boxes, axis.shows(start_s, finish_s)))


def _draw_gpus(plan: Plan, spans: list[GpuSpan]) -> Figure:
    shown = max(span.gpus.stop for span in spans) if plan.gpus > _MOST_ROWS_NAMED else plan.gpus
    words = f". The other {plan.gpus - shown:,} GPUs stay free" * (shown < plan.gpus)
    boxes = []
    for start_s, finish_s, gpus, kind, label, holds_gpus in _joined(spans):
        # One GPU of a thousand would be thinner than a pixel.
        top, height = gpus.start - 0.5, max(len(gpus), shown / 150)
        boxes.append(
            Box(start_s, finish_s, top, top + height, kind, label, 0.55 * (not holds_gpus))
        )
    boxes.sort(key=lambda box: -box.paleness)  # so that they lie underneath
    rows, axis = [f"GPU {rank}" for rank in range(shown)], TimeAxis([Excerpt(0, plan.step_time_s)])
    return _draw(plan, words, rows, axis, boxes, tallest_in=4.0)


def _joined(spans: list[GpuSpan]) -> list[GpuSpan]:
    """The same work on neighbouring GPUs is one span."""
    joined: list[GpuSpan] = []
    for span in sorted(spans, key=lambda span: (*span[:2], span.gpus.start)):
        last = joined[-1] if joined else None
        if last and last.gpus.stop == span.gpus.start and last._replace(gpus=span.gpus) == span:
            joined[-1] = last._replace(gpus=range(last.gpus.start, span.gpus.stop))
        else:
            joined.append(span)
    return joined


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


def _pipeline_boxes(timeline: Timeline, bands: dict[int, tuple[float, float]]) -> list[Box]:
    """The tasks of a pass that run with no wait between them are one box."""
    boxes: list[Box] = []
    chunks: dict[int, list[str]] = {}
    open_pass = None
    for resource, name, kind, start_s, finish_s in _timed_tasks(timeline):
        if (found := PASS.match(name)) is None:
            boxes.append(Box(start_s, finish_s, *bands[resource], kind))
        elif found[0] == open_pass and start_s <= boxes[-1].finish_s:
            boxes[-1] = boxes[-1]._replace(finish_s=finish_s)
        else:
            if found[1] not in (seen := chunks.setdefault(resource, [])):
                seen.append(found[1])
            paleness = 0.5 * (1 - 0.3 ** seen.index(found[1]))
            boxes.append(Box(start_s, finish_s, *bands[resource], kind, found[3], paleness))
        open_pass = found and found[0]
    return boxes


def _bands(timeline: Timeline) -> tuple[list[str], dict[int, tuple[float, float]]]:
    """The rows' names, and the top and bottom of each resource.

    A rank has a row, with its links as thin strips below its passes. A lone rank has one for each.
    """
    tasks = timeline.tasks
    owners = tasks.resource_device.tolist()
    streams = [
        name.removeprefix(f"{tasks.devices[rank]} ")
        for name, rank in zip(tasks.resources, owners, strict=True)
    ]
    busy = np.unique(tasks.resource[tasks.duration_s > 0]).tolist()
    used = [name for name in dict.fromkeys(streams) if name in {streams[at] for at in busy}]
    if len(tasks.devices) == 1:
        return used, {at: (row - 0.42, row + 0.42) for row, at in enumerate(busy)}
    shares = np.array([1, *[_LINK_HEIGHT] * (len(used) - 1)])
    edges = (0.88 * np.append(0, np.cumsum(shares)) / shares.sum() - 0.44).tolist()
    strips = dict(zip(used, pairwise(edges), strict=True))
    bands = {}
    for at in busy:
        top, bottom = strips[streams[at]]
        bands[at] = owners[at] + top, owners[at] + bottom
    return list(tasks.devices), bands


def _draw(
    subject: Plan | Timeline,
    words: str,
    rows: list[str],
    axis: TimeAxis,
    boxes: Sequence[Box],
    thin: Sequence[Box] = (),
    window_s: float = 0,
    tallest_in: float = 8.0,
) -> Figure:
    """`thin` boxes are drawn as shares of the time in a sliding window."""
    title, count = job_title(subject), max(len(rows), 1)
    if isinstance(subject, Plan):
        title += f": {format_seconds(subject.step_time_s)} a step"
    height_in = min(max(0.42 * count, 1.2), 4.6 + 0.04 * count, tallest_in)
    figure = style.new_figure(
        title, caption(subject) + words, height_in + 0.75 + 0.2 * axis.is_broken
    )

    axes = style.tidy(figure.subplots())
    axes.set(ylim=(count - 0.5, -0.5), facecolor=IDLE)
    axis.apply(axes)
    stride = 1 << ((count - 1) // _MOST_ROWS_NAMED).bit_length()
    axes.set_yticks(range(0, len(rows), stride), [style.one_line(n, 24) for n in rows[::stride]])
    colours = palette(box.kind for box in (*boxes, *thin))
    if boxes:
        draw_boxes(axes, boxes, colours, axis, row_pt=72 * height_in / count)
    if thin:
        draw_shares(axes, thin, colours, axis, window_s)
    style.add_legend(figure, style.swatches(colours | {"idle": IDLE}))
    return figure
