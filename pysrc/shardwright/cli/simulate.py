"""`shardwright simulate`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from shardwright import layouts
from shardwright.cli import options
from shardwright.cli.export import Exporting, ExportOut, ExportTo
from shardwright.cli.values import parse_values
from shardwright.cli.workload import LAYOUT, MODEL_HELP, with_workload_options

SCHEDULE_HELP = (
    "1f1b, gpipe, interleaved, looped_bfs, zb1p, interleaved_zb, zbv or dualpipev; auto, to build "
    "one for this layout; or a PyTorch pipeline CSV file."
)


def _layout(help: str) -> Any:
    return Option(help=help, rich_help_panel=LAYOUT)


@with_workload_options
def simulate(
    model: Annotated[str, Argument(help=f"{MODEL_HELP} Or a saved plan, which flags then change.")],
    gpu: Annotated[str | None, options.GPU] = None,
    gpus: Annotated[int | None, options.GPUS] = None,
    global_batch: Annotated[int | None, Option(help="Sequences in a step.")] = None,
    seq_len: Annotated[int | None, Option(help="Tokens in a sequence.")] = None,
    tp: Annotated[int | None, _layout("Tensor-parallel degree.")] = None,
    pp: Annotated[int | None, _layout("Pipeline-parallel degree.")] = None,
    cp: Annotated[int | None, _layout("Context-parallel degree.")] = None,
    ep: Annotated[int | None, _layout("Expert-parallel degree.")] = None,
    dp: Annotated[int | None, _layout("Data-parallel degree: the GPUs that are left.")] = None,
    micro_batch: Annotated[int | None, _layout("Sequences in one pass.")] = None,
    schedule: Annotated[str | None, _layout(SCHEDULE_HELP)] = None,
    virtual_stages: Annotated[int | None, _layout("Chunks of the model on each rank.")] = None,
    layers_per_stage: Annotated[str | None, _layout("Such as 7,9,9,7; chosen if unset.")] = None,
    zero_stage: Annotated[int | None, _layout("0 to 3; the framework's usual if unset.")] = None,
    shard_group: Annotated[int | None, _layout("Shard over groups of this many ranks.")] = None,
    recompute: Annotated[str | None, _layout("none, selective, selective_op or full.")] = None,
    expert_tp: Annotated[int | None, _layout("Within an expert; the better of 1 and tp.")] = None,
    cp_mode: Annotated[str | None, _layout("ring or all_to_all.")] = None,
    sequence_parallel: Annotated[bool | None, _layout("On where it can be, if unset.")] = None,
    out: options.Out = None,
    export: ExportTo = None,
    export_out: ExportOut = None,
    as_json: options.Json = False,
    **workload: Any,
) -> None:
    """Predict the step time and memory of one layout.

    \b
    Examples:
      shardwright simulate llama-3.1-8b --gpu h100 --gpus 8 --global-batch 64 --seq-len 4096 --tp 2
      shardwright simulate plan.json --recompute full

    shardwright simulate plan.json --schedule auto
    """
    exporting = Exporting(export, export_out, plan_file=out or Path(model))
    split: Any = parse_values("--layers-per-stage", layers_per_stage)
    plan = layouts.simulate(
        model,
        gpu=gpu,
        gpus=gpus,
        global_batch=global_batch,
        seq_len=seq_len,
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        dp=dp,
        micro_batch=micro_batch,
        schedule=schedule,
        virtual_stages=virtual_stages,
        layers_per_stage=split,
        zero_stage=zero_stage,
        shard_group=shard_group,
        recompute=recompute,
        expert_tp=expert_tp,
        cp_mode=cp_mode,
        sequence_parallel=sequence_parallel,
        **workload,
    )
    if out is not None:
        plan.save(out)
    exporting.show(plan, plan, as_json=as_json)
