"""`shardwright simulate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context

from shardwright.cli import options
from shardwright.cli.exporting import Exporting, ExportOut, ExportTo
from shardwright.cli.given import files_named, priced_by, protect, typed_flags
from shardwright.cli.settings import LAYOUT, with_settings
from shardwright.planners.layouts.listing.typed import parse_values
from shardwright.pytorch import layouts


@with_settings(framework="megatron", layout=LAYOUT)
def simulate(
    context: Context,
    model: Annotated[
        str, Argument(help=f"{options.MODEL_HELP} Or a saved plan, which flags then change.")
    ],
    gpu: Annotated[str | None, options.CLUSTER_GPUS] = None,
    gpus: Annotated[int | None, options.GPUS] = None,
    global_batch: Annotated[int | None, options.GLOBAL_BATCH] = None,
    seq_len: Annotated[int | None, options.SEQ_LEN] = None,
    input_shape: options.InputShape = None,
    out: options.Out = None,
    export: ExportTo = None,
    export_out: ExportOut = None,
    as_json: options.Json = False,
    **_: Any,
) -> None:
    """Predict the step time and memory of one layout. Axes that are left out are chosen.

    \b
    Examples:
      shardwright simulate llama-3.1-8b --gpu h100 --gpus 8 --global-batch 64 \\
        --seq-len 4096 --tp 2 --pp 2 --out plan.json
      shardwright simulate plan.json --recompute full
      shardwright simulate plan.json --schedule auto
      shardwright simulate plan.json --schedule pytorch_order.csv
    """
    flags = typed_flags(context, "model", "out", "export", "export_out", "as_json")
    exporting = Exporting(export, export_out, plan_file=out or Path(model))
    protect(out, None if priced_by(model) else model, *files_named(flags))
    protect(export_out, model, *files_named(flags))
    flags["layers_per_stage"] = parse_values("--layers-per-stage", flags.get("layers_per_stage"))
    plan = layouts.simulate(model, **flags)
    if out is not None:
        plan.save(out)
    exporting.show(plan, plan, as_json=as_json)
