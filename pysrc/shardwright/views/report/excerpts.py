"""A time axis with breaks between the excerpts of a long step."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, MaxNLocator
from numpy.typing import ArrayLike, NDArray

from shardwright.files.display import format_seconds
from shardwright.kernels.arrays import Floats
from shardwright.timeline import Timeline
from shardwright.views.colours import GREY, INK, MUTED
from shardwright.views.phases import Excerpt, excerpts_of
from shardwright.views.report import style

_BREAK_WIDTH = 0.024
"""Of the axis."""
_TICKS = 14


class TimeAxis:
    """Shows excerpts at one scale, and squeezes what lies between. The data stays in seconds."""

    def __init__(self, excerpts: Sequence[Excerpt]) -> None:
        self.excerpts, self.end_s = excerpts, excerpts[-1].finish_s or 1
        self.is_broken = len(excerpts) > 1
        self._edges_s = np.array([excerpt[:2] for excerpt in excerpts], float).ravel()
        self._edges_s[-1] = self.end_s
        widths = np.diff(self._edges_s)
        self.span_s = widths[::2].sum() / (1 - _BREAK_WIDTH * (len(excerpts) - 1))
        """The time that the axis's whole width would hold, at the excerpts' scale."""
        widths[1::2] = _BREAK_WIDTH * self.span_s
        self._places = np.append(0, np.cumsum(widths)) / self.span_s

    def place(self, at_s: ArrayLike) -> Floats:
        """From 0 at the left to 1 at the right."""
        return np.asarray(np.interp(np.asarray(at_s, float), self._edges_s, self._places))

    def time_s(self, place: ArrayLike) -> Floats:
        return np.asarray(np.interp(np.asarray(place, float), self._places, self._edges_s))

    def shows(self, start_s: Floats, finish_s: Floats) -> NDArray[np.bool_]:
        """Whether any of each span lies in an excerpt."""
        firsts_s, lasts_s = self._edges_s[::2, None], self._edges_s[1::2, None]
        return np.asarray(((start_s < lasts_s) & (finish_s > firsts_s)).any(axis=0))

    def apply(self, axes: Axes) -> None:
        if self.is_broken:
            axes.set_xscale("function", functions=(self.place, self.time_s))
            axes.xaxis.set_major_locator(FixedLocator(self._ticks_s()))
        axes.set_xlim(0, self.end_s)
        if self.is_broken:
            self._mark_breaks(axes)
        style.show_seconds(axes.xaxis, self.end_s)

    def _ticks_s(self) -> list[float]:
        """Evenly spaced, but not so near a break's far side that two labels would meet."""
        step_s = np.diff(MaxNLocator(_TICKS, steps=[1, 2, 5, 10]).tick_values(0, self.span_s))[0]
        ticks_s: list[float] = []
        for start_s, finish_s, _ in self.excerpts:
            for at_s in step_s * np.arange(np.ceil(start_s / step_s), finish_s / step_s):
                if not ticks_s or self.place(at_s) - self.place(ticks_s[-1]) > 0.85 / _TICKS:
                    ticks_s.append(at_s)
        return ticks_s

    def _mark_breaks(self, axes: Axes) -> None:
        over_axes = axes.get_xaxis_transform()
        for start_s, finish_s, name in self.excerpts:
            above: dict[str, Any] = {
                "xycoords": over_axes,
                "textcoords": "offset points",
                "ha": "center",
            }
            middle = ((start_s + finish_s) / 2, 1)
            axes.annotate(name, middle, (0, 4), size=style.SMALL_PT, color=INK, **above)
        for (_, start_s, _), (finish_s, _, _) in pairwise(self.excerpts):
            axes.axvspan(start_s, finish_s, facecolor="white", linewidth=0, zorder=4)
            for edge_s in (start_s, finish_s):
                axes.axvline(edge_s, color=GREY, linewidth=0.8, dashes=(3, 2), zorder=5)
            axes.text(
                (start_s + finish_s) / 2,
                0.5,
                f"{format_seconds(finish_s - start_s)} left out",
                transform=over_axes,
                rotation=90,
                ha="center",
                va="center",
                size=8,
                color=MUTED,
                zorder=5,
                clip_on=True,
            )


def time_axis(timeline: Timeline, *, whole: bool) -> TimeAxis:
    return TimeAxis([Excerpt(0, timeline.makespan_s)] if whole else excerpts_of(timeline))
