"""The options that `plan` and `simulate` share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from shardwright.cli import options
from shardwright.cli.options import TRAINING

BUDGET = "Days and cost"
LAYOUT = "Layout"

MODEL_HELP = (
    "A name from `shardwright list`, a config.json or its folder, a TOML file, or a Hugging Face "
    "id."
)

AXIS_HELP = {
    "dp": "Data-parallel degree.",
    "tp": "Tensor-parallel degree.",
    "pp": "Pipeline-parallel degree.",
    "cp": "Context-parallel degree.",
    "ep": "Expert-parallel degree.",
    "micro_batch": "Sequences in one pass.",
    "schedule": "1f1b, gpipe, interleaved, looped_bfs, zb1p, interleaved_zb, zbv or dualpipev.",
    "virtual_stages": "Chunks of the model on each rank.",
    "zero_stage": "0 to 3.",
    "shard_group": "Shard over groups of this many ranks.",
    "recompute": "none, selective, selective_op or full.",
    "expert_tp": "Tensor-parallel degree within an expert.",
    "cp_mode": "ring or all_to_all.",
    "sequence_parallel": "Whether tp also splits the norms.",
}


def _text(help: str) -> Any:
    return Annotated[str | None, Option(help=help, rich_help_panel=TRAINING)]


def _switch(flag: str, help: str) -> Any:
    return Annotated[bool | None, Option(flag, help=help, rich_help_panel=TRAINING)]


def _number(help: str, panel: str) -> Any:
    return Annotated[float | None, Option(help=help, rich_help_panel=panel)]


_SHARED = {
    "gpus_per_node": options.GpusPerNode,
    "network_gbps": options.NetworkGbps,
    "latency_us": options.LatencyUs,
    "memory_gib": options.MemoryGib,
    "calibration": options.CalibrationFile,
    "headroom": _number("Share of memory that a plan keeps free; 0.05 if unset.", options.CLUSTER),
    "framework": _text("megatron if unset. `shardwright list` shows the others; or a TOML file."),
    "precision": _text("Of the linear layers: bf16 if unset, fp16, fp8 or fp4."),
    "attention": _text("flash or unfused."),
    "loss": _text("plain, fused or chunked."),
    "optimizer": _text("adam, adam_bf16, adam_8bit, muon, momentum, sgd or adafactor."),
    "gradient_precision": _text("fp32 or bf16."),
    "compiled": _switch("--compiled/--eager", "Whether element-wise kernels are fused."),
    "tp_overlap": _switch("--tp-overlap/--no-tp-overlap", "Hide tensor traffic behind products."),
    "routing_imbalance": _number("Tokens at the busiest expert rank, over the mean.", TRAINING),
    "forward_only": _switch("--forward-only", "Batch inference: no backward, no optimizer."),
    "tokens": _number("Tokens to train on, such as 15e12.", BUDGET),
    "goodput": _number("Share of the time that goes into useful steps.", BUDGET),
    "gpu_hour_price": _number("The price of one GPU for one hour.", BUDGET),
}


def with_workload_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the shared options in place of the command's `**workload`."""

    @functools.wraps(command)
    def shown(**arguments: Any) -> None:
        command(**arguments)

    *own, _ = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _SHARED.items()
    ]
    shown.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    shown.__annotations__ = command.__annotations__ | _SHARED
    return shown
