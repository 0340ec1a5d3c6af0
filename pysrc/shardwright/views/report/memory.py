"""Memory through a step, by category."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shardwright.errors import InputError
from shardwright.files.display import GIB, format_bytes
from shardwright.kernels.arrays import Floats
from shardwright.planners.sharding import MemoryTimeline
from shardwright.plans.plan import ROUNDING, Plan
from shardwright.timeline import Timeline
from shardwright.views.colours import GREY, INK, RED, SLATE, palette
from shardwright.views.phases import Excerpt
from shardwright.views.report import style
from shardwright.views.report.excerpts import TimeAxis, time_axis
from shardwright.views.report.subjects import caption, job_title

_HEIGHT_IN = 4.0
_MOST_STEPS = 2_000
_STEADY_FIRST = ("weights", "optimizer", "optimizer_state", "inputs", "gradients")


def draw_memory(
    subject: Plan | MemoryTimeline | Timeline, rank: int | None, *, whole: bool
) -> Figure:
    if isinstance(subject, MemoryTimeline):
        _check_rank(rank, 1)
        return _draw_samples(subject)
    timeline = subject if isinstance(subject, Timeline) else subject.timeline()
    devices, peaks = timeline.tasks.devices, timeline.peak_bytes
    _check_rank(rank, len(devices))
    device = max(devices, key=peaks.__getitem__) if rank is None else devices[rank]
    log = timeline.memory_log(device)
    if not len(log.time_s):
        raise InputError(f"no task on {device} allocates memory, so there is none to draw.")

    where = f" on {device}" if len(devices) > 1 else ""
    title = f"{job_title(subject)}: memory peaks at {format_bytes(peaks[device])}{where}"
    figure = style.new_figure(title, caption(subject), _HEIGHT_IN)
    by_rank = isinstance(subject, Plan) and len(devices) > 1
    panels = figure.subplots(
        1, 1 + by_rank, sharey=True, squeeze=False, width_ratios=[5, 2][: 1 + by_rank]
    )[0]
    highest = max(peaks.values()) if by_rank else peaks[device]
    unit = style.byte_unit(highest)
    axis = time_axis(timeline, whole=whole or isinstance(subject, Timeline))
    shown = axis.shows(log.time_s, np.append(log.time_s[1:], np.inf)) | (not axis.is_broken)
    if log.total_bytes[shown].max() < (1 - ROUNDING) * log.total_bytes.max():
        axis, shown = time_axis(timeline, whole=True), np.ones_like(shown)  # to show the peak
    sizes = {name: levels[shown] for name, levels in log.bytes_by_category.items()}
    colours = _stack(panels[0], log.time_s[shown], axis, sizes, unit)
    if isinstance(subject, Plan) and by_rank:
        panels[0].set_xlabel(f"{device} through the step")
        colours = _rank_peaks(panels[1], subject, devices, unit[0])
    limit, limited = None, list(panels)
    if isinstance(subject, Plan):
        limit = subject.memory_limit_bytes
        if subject.job.is_mixed:
            limit = subject.job_of_rank(devices.index(device)).room.allocation_limit_bytes
            limited = limited[:1]
    # A limit far above the peak would flatten the picture.
    if limit is not None and limit <= 2 * highest:
        _mark_limit(limited, limit, unit[0])
        highest = max(highest, limit)
    panels[0].set_ylim(0, 1.09 * highest / unit[0] or 1)
    style.add_legend(figure, style.swatches(colours))
    return figure


def _check_rank(rank: int | None, ranks: int) -> None:
    if rank is not None and rank not in range(ranks):
        raise InputError(f"rank is {rank!r}; it must be a whole number from 0 to {ranks - 1}.")


def _mark_limit(panels: list[Axes], limit_bytes: float, unit_bytes: float) -> None:
    for axes in panels:
        axes.axhline(limit_bytes / unit_bytes, color=RED, linewidth=1, linestyle=(0, (4, 3)))
    panels[-1].annotate(
        f"{format_bytes(limit_bytes)} may be allocated",
        (1, limit_bytes / unit_bytes),
        (0, 4),
        xycoords=("axes fraction", "data"),
        textcoords="offset points",
        ha="right",
        color=RED,
        size=style.SMALL_PT,
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 1},
    )


def _in_stacking_order(sizes: Mapping[str, Floats]) -> dict[str, Floats]:
    """What changes least lies lowest, and what is never held is left out."""
    names = dict.fromkeys([*_STEADY_FIRST, *sizes])
    return {name: sizes[name] for name in names if name in sizes and sizes[name].any()}


def _stack(
    axes: Axes, at: Floats, axis: TimeAxis, sizes: Mapping[str, Floats], unit: tuple[float, str]
) -> dict[str, str]:
    """Each level holds from its place in `at` until the next."""
    sizes = _in_stacking_order(sizes)
    colours, levels = palette(sizes), np.array(list(sizes.values())) / unit[0]
    if len(at) > _MOST_STEPS:
        at, levels = _thinned(at, axis.place(at), levels)
    at, levels = np.append(at, axis.end_s), np.column_stack([levels, levels[:, -1]])
    axis.apply(style.tidy(axes, grid=True))
    axes.stackplot(at, levels, colors=[colours[name] for name in sizes], step="post", linewidth=0)
    style.show_unit(axes.yaxis, unit[1])
    total = levels.sum(axis=0)
    # The outline shows peaks too brief to have an area.
    axes.step(at, total, where="post", color=SLATE, linewidth=0.5)
    axes.plot(at[total.argmax()], total.max(), marker=7, color=INK, clip_on=False, zorder=6)
    return {name: colours[name] for name in sizes}


def _thinned(at: Floats, places: Floats, levels: Floats) -> tuple[Floats, Floats]:
    """The highest and the last level of each slice of time, so that no peak is lost."""
    slices = np.floor(places * (_MOST_STEPS // 2 - 1))
    last = np.flatnonzero(np.append(np.diff(slices), 1))
    highest = np.lexsort((levels.sum(axis=0), slices))[last]
    kept = np.union1d(highest, last)
    return at[kept], levels[:, kept]


def _rank_peaks(axes: Axes, plan: Plan, names: Sequence[str], unit_bytes: float) -> dict[str, str]:
    ranks = plan.memory_by_stage_gib()
    holder = "set of GPUs" if plan.gpu_spans() else "pipeline rank"
    sizes = _in_stacking_order({name: np.array([r[name] for r in ranks]) for name in ranks[0]})
    colours, below = palette(sizes), np.zeros(len(ranks))
    for name, gib in sizes.items():
        height = gib * GIB / unit_bytes
        width = 0.8 if len(ranks) <= 32 else 1
        axes.bar(range(len(ranks)), height, width, below, color=colours[name])
        below = below + height
    style.tidy(axes, grid=True).set(xlabel=f"each {holder} at its peak")
    axes.set_xlim(-0.6, len(ranks) - 0.4)
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 10]))
    # Of "rank 3 (h100)" or "GPU 4-7".
    numbers: dict[float, str] = {
        at: name.partition(" ")[2].partition(" (")[0] for at, name in enumerate(names)
    }
    axes.xaxis.set_major_formatter(lambda at, _: style.one_line(numbers.get(at, ""), 9))
    return {name: colours[name] for name in sizes}


def _draw_samples(timeline: MemoryTimeline) -> Figure:
    """These have an order but no times, so each gets the same width."""
    samples, peak = timeline.samples, timeline.peak
    title = f"{job_title(timeline)}: memory peaks at {format_bytes(peak.peak_bytes)}"
    words = f"{caption(timeline)}. The peak is at {peak.name}, in {peak.phase}"
    figure = style.new_figure(title, words, _HEIGHT_IN)
    axes, unit = figure.subplots(), style.byte_unit(peak.peak_bytes)
    sizes = {str(name): np.array([s.during[name] for s in samples], float) for name in peak.during}
    in_order = TimeAxis([Excerpt(0, len(samples))])
    colours = _stack(axes, np.arange(len(samples), dtype=float), in_order, sizes, unit)
    axes.set(ylim=(0, 1.09 * peak.peak_bytes / unit[0]), xlabel="layers, in the order they run")

    phases = ["backward" if sample.phase == "recompute" else sample.phase for sample in samples]
    runs = [(phase, len(list(run))) for phase, run in groupby(phases)]
    ends = np.cumsum([length for _, length in runs])
    axes.set_xticks(ends - [length / 2 for _, length in runs], [phase for phase, _ in runs])
    axes.tick_params(bottom=False)
    for end in ends[:-1]:
        axes.axvline(end, color=GREY, linewidth=0.6, zorder=0)
    style.add_legend(figure, style.swatches(colours))
    return figure
