"""Runs the studies here and draws each beside it: `python examples/draw.py [NAME ...]`."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter

from shardwright import run_sweep

FOLDER = Path(__file__).parent
DEADLINE_DAYS = 30

Rows = list[dict[str, Any]]


def deadline(figure: Figure, rows: Rows) -> None:
    figure.suptitle(f"Mixtral 8x22B on four trillion tokens, within {DEADLINE_DAYS} days")
    time, price = figure.subplots(1, 2)
    for gpu, own in grouped(rows, "gpu").items():
        days, millions = column(own, "days"), [row["cost"] / 1e6 for row in own]
        [line] = time.plot(column(own, "gpus"), days, ".-", label=gpu)
        price.plot(days, millions, ".-")
        if in_time := [row for row in own if row["days"] <= DEADLINE_DAYS]:
            best = min(in_time, key=lambda row: row["cost"])
            spot = best["days"], best["cost"] / 1e6
            price.plot(*spot, "o", color=line.get_color(), markersize=9, fillstyle="none")
            line.set_label(f"{best['gpus']:,} × {gpu}: ${spot[1]:.2f}M")
    time.axhline(DEADLINE_DAYS, color="grey", linestyle=":")
    price.axvline(DEADLINE_DAYS, color="grey", linestyle=":")
    time.set(xlabel="GPUs", ylabel="days")
    price.set(xlabel="days", ylabel="cost, millions of dollars", ylim=(0, None))
    logarithmic(time, x=[128, 256, 512, 1024, 2048, 4096], y=[3, 10, 30, 100, 300])
    logarithmic(price, x=[3, 10, 30, 100, 300])
    price.legend(handles=time.get_lines()[:-1], title="cheapest in time (ringed)")


def network(figure: Figure, rows: Rows) -> None:
    figure.suptitle("What a faster network buys on 512 H100s, with the best layout for each")
    axes = figure.subplots()
    for model, own in grouped(rows, "model").items():
        axes.plot(column(own, "network_gbps"), column(own, "mfu"), ".-", label=model)
    axes.set(xlabel="network, Gb/s for each GPU", ylabel="MFU", ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    logarithmic(axes, x=column(rows, "network_gbps"))
    axes.legend()


def strong_scaling(figure: Figure, rows: Rows) -> None:
    figure.suptitle(f"One batch of {rows[0]['global_batch']} on ever more A100s")
    graphs = grouped(rows, "graph")
    panels = figure.subplots(1, len(graphs), sharey=True)
    for axes, (graph, own) in zip(panels, graphs.items(), strict=True):
        for label, name in (("burst", "step_time_s"), ("data parallel", "data_parallel_s")):
            gains = [own[0]["step_time_s"] / seconds for seconds in column(own, name)]
            axes.plot(column(own, "gpus"), gains, ".-", label=label)
        axes.set(title=graph, xlabel="GPUs")
        logarithmic(axes, x=column(own, "gpus"))
    panels[0].set(ylabel="times as fast as one GPU", ylim=(0, None))
    panels[-1].legend()


def grouped(rows: Rows, name: str) -> dict[Any, Rows]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[name]].append(row)
    return groups


def column(rows: Rows, name: str) -> list[Any]:
    return [row[name] for row in rows]


def logarithmic(axes: Axes, **ticks: Iterable[float]) -> None:
    for side, values in ticks.items():
        axes.set(**{f"{side}scale": "log"})
        axis = getattr(axes, f"{side}axis")
        axis.set_ticks(sorted(set(values)))
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_locator(NullLocator())


if __name__ == "__main__":
    pictures = {draw.__name__: draw for draw in (deadline, network, strong_scaling)}
    for name in sys.argv[1:] or pictures:
        table = run_sweep(FOLDER / f"{name}.toml", processes=True).table
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        pictures[name](figure, [row for row in table.to_pylist() if row["status"] == "ok"])
        for axes in figure.axes:
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(FOLDER / f"{name}.png", dpi=90, pil_kwargs={"optimize": True})
