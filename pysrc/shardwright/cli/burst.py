"""`shardwright burst`"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Argument, Option

from shardwright.burst import BURST_KIND, BurstPlan, FrontierPoint, load_burst_plan, plan_burst
from shardwright.cli import options
from shardwright.cli.options import CLUSTER, OUTPUT
from shardwright.cli.output import show
from shardwright.errors import InputError
from shardwright.files.display import Displayed, Section, format_seconds
from shardwright.files.text import read_json
from shardwright.pytorch import resolve_graph

SEARCH = "Search"


def _option(panel: str, text: str, default: str | bool = False) -> Any:
    """Unset options stay None, so that a saved plan keeps its own values."""
    return Option(help=text, show_default=default, rich_help_panel=panel)


def burst(
    graph: Annotated[
        str,
        Argument(
            help="A built-in graph (vgg16, resnet50, ...), a layer profile, a saved graph, "
            "package.module:factory, or a saved burst plan to price again."
        ),
    ],
    gpus: Annotated[int | None, _option(CLUSTER, "How many GPUs.")] = None,
    global_batch: Annotated[int | None, Option(help="Samples in one optimizer step.")] = None,
    input_shape: Annotated[
        str | None, Option("--input", help="One sample's shape, such as 3x224x224.")
    ] = None,
    precision: Annotated[str | None, Option(help="mixed or fp32.", show_default="mixed")] = None,
    gpu: Annotated[str | None, _option(CLUSTER, "A built-in GPU or a TOML file.", "a100")] = None,
    gpus_per_node: options.GpusPerNode = None,
    network_gbps: Annotated[
        float | None,
        _option(CLUSTER, "Gigabits a second between any two GPUs, in place of the GPU's links."),
    ] = None,
    latency_us: Annotated[float | None, _option(CLUSTER, "That network's latency.")] = None,
    calibration: options.CalibrationFile = None,
    amplification: Annotated[
        float | None,
        _option(SEARCH, "Limit on a layer's GPU-time over its time on one GPU, or inf.", "2"),
    ] = None,
    exempt_us: Annotated[
        float | None, _option(SEARCH, "Layers this short on one GPU have no limit.", "300")
    ] = None,
    splits: Annotated[
        str | None, _option(SEARCH, "Any of sample, spatial and filter, with commas.", "sample")
    ] = None,
    every_count: Annotated[
        bool | None,
        Option("--every-count", help="Try every number of GPUs.", rich_help_panel=SEARCH),
    ] = None,
    work_cap: Annotated[int | None, _option(SEARCH, "Steps before the search gives up.")] = None,
    baseline: Annotated[
        str | None, _option(SEARCH, "Price data-parallel, sequential or random instead.")
    ] = None,
    seed: Annotated[int | None, _option(SEARCH, "For the random baseline.", "0")] = None,
    frontier: Annotated[
        bool,
        Option("--frontier", help="Add step time against GPU-time.", rich_help_panel=OUTPUT),
    ] = False,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Give each layer its own GPUs, for the shortest step within a limit on wasted GPU-time.

    \b
    Examples:
      shardwright burst vgg16 --gpus 8 --global-batch 32 --frontier
      shardwright burst unet --gpus 8 --global-batch 2 --splits sample,spatial
      shardwright burst resnet50 --gpus 16 --global-batch 64 --out plan.json
      shardwright burst plan.json --gpu h100
    """
    flags: dict[str, Any] = {
        "gpus": gpus,
        "global_batch": global_batch,
        "precision": precision,
        "gpu": gpu,
        "gpus_per_node": gpus_per_node,
        "network_gbps": network_gbps,
        "latency_us": latency_us,
        "calibration": calibration,
        "amplification": amplification,
        "exempt_us": exempt_us,
        "splits": splits,
        "every_count": every_count,
        "work_cap": work_cap,
        "baseline": baseline,
        "seed": seed,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    if _is_saved_plan(graph):
        if (input_shape, baseline, seed) != (None, None, None):
            raise InputError(
                f"{graph} fixes its graph and its layers' GPUs; leave out --input, --baseline "
                "and --seed."
            )
        plan = load_burst_plan(graph, **given)
    elif gpus is None or global_batch is None:
        raise InputError("planning needs both --gpus and --global-batch; add what is missing.")
    else:
        plan = plan_burst(resolve_graph(graph, input_shape=input_shape), **given)
    if out is not None:
        plan.save(out)
    show(_WithFrontier(plan, plan.frontier()) if frontier else plan, as_json=as_json)


def _is_saved_plan(source: str) -> bool:
    document = read_json(source) if os.path.isfile(source) else None
    return isinstance(document, dict) and document.get("kind") == BURST_KIND


@dataclass(frozen=True)
class _WithFrontier(Displayed):
    plan: BurstPlan
    points: tuple[FrontierPoint, ...]

    def to_dict(self) -> dict[str, Any]:
        return self.plan.to_dict() | {"frontier": list(map(asdict, self.points))}

    def sections(self) -> Sequence[Section]:
        rows = [
            (
                f"{point.amplification:g}",
                *map(format_seconds, (point.step_time_s, point.lower_bound_s, point.gpu_seconds)),
            )
            for point in self.points
        ]
        columns = ("amplification", "step time", "lower bound", "GPU-time")
        return [*self.plan.sections(), Section(title="Frontier", columns=columns, rows=rows)]
