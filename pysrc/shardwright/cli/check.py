"""`shardwright check`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from shardwright.cli import options
from shardwright.cli.given import files_named, protect, typed_flags
from shardwright.cli.output import show
from shardwright.cli.progress import progress_bar
from shardwright.cli.settings import LAYOUT, with_settings
from shardwright.files.text import recording_reads
from shardwright.kernels.progress import reporting_to
from shardwright.planners.layouts.listing.typed import parse_values

_RUN = "What happened"


@with_settings(framework="The files'", layout=LAYOUT)
def check(
    context: Context,
    files: Annotated[
        list[Path], Argument(help="The scripts and configs of one job, or Megatron-LM's log.")
    ],
    gpu: Annotated[str, options.CLUSTER_GPUS],
    gpus: Annotated[int | None, options.GPUS] = None,
    model: Annotated[
        str | None,
        Option(help="A built-in name, a config.json or its folder, or a Hugging Face id."),
    ] = None,
    global_batch: Annotated[int | None, options.GLOBAL_BATCH] = None,
    seq_len: Annotated[int | None, options.SEQ_LEN] = None,
    log: Annotated[
        Path | None,
        Option(help="The run's log, or its trainer_state.json.", rich_help_panel=_RUN),
    ] = None,
    trace: Annotated[
        Path | None, Option(help="A PyTorch profiler trace of the run.", rich_help_panel=_RUN)
    ] = None,
    out: options.Out = None,
    as_json: options.Json = False,
    **_: Any,
) -> None:
    """Say whether a launch that you have fits, how fast it is, and what to change in it.

    Flags override the files, which are never run or changed. Exits with 1 if the job does not fit.

    \b
    Examples:
      shardwright check train.sh --gpu h100
      shardwright check qlora.yaml --gpu rtx4090 --gpus 2 --log train.log
      shardwright check train.sh --gpu h100 --gpus 64 && sbatch train.sh
    """
    from shardwright.pytorch import launches

    flags = typed_flags(context, "files", "out", "as_json")
    protect(out, *files, model, log, trace, *files_named(flags))
    flags["layers_per_stage"] = parse_values("--layers-per-stage", flags.get("layers_per_stage"))
    with recording_reads() as read, progress_bar("Layouts") as progress, reporting_to(progress):
        found = launches.check(*files, **flags)
    if out is not None:
        protect(out, *read)
        found.save(out)
    show(found, as_json=as_json)
    if not found.fits:
        raise Exit(1)
