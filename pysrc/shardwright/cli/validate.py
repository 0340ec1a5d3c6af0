"""`shardwright validate` and `shardwright calibrate`."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Argument, Context, Option

from shardwright.calibration import calibrating, validation
from shardwright.cli import options
from shardwright.cli.given import files_named, protect, typed_flags
from shardwright.cli.output import show
from shardwright.cli.settings import LAYOUT, with_settings
from shardwright.files.text import recording_reads
from shardwright.planners.layouts.listing.typed import parse_values

AllOnGpu: TypeAlias = Annotated[
    str | None, Option(help="A built-in GPU or a TOML file, in place of what the rows say.")
]
AllWithFramework: TypeAlias = Annotated[
    str | None, Option(help="A framework or a TOML file, in place of what the rows say.")
]

_LAUNCHES = "For launches, as in check"
Logs: TypeAlias = Annotated[
    list[Path] | None,
    Option(help="A launch's log. Repeat it for each, in order.", rich_help_panel=_LAUNCHES),
]
Model: TypeAlias = Annotated[
    str | None, Option(help="The model, in place of theirs.", rich_help_panel=_LAUNCHES)
]
Size: TypeAlias = Annotated[
    int | None, Option(help="In place of theirs.", rich_help_panel=_LAUNCHES)
]
_with_launch_settings = with_settings(framework="The runs'", shown=(), layout=LAYOUT)


@_with_launch_settings
def validate(
    context: Context,
    runs: Annotated[
        list[Path], Argument(help="A CSV with one training run in each row, or launch files.")
    ],
    out: Annotated[
        Path | None, Option(help="Write the rows, with predictions, to this CSV.")
    ] = None,
    calibration: options.CalibrationFile = None,
    gpu: AllOnGpu = None,
    framework: AllWithFramework = None,
    log: Logs = None,
    model: Model = None,
    gpus: Size = None,
    global_batch: Size = None,
    seq_len: Size = None,
    as_json: options.Json = False,
    **_: Any,
) -> None:
    """Predict a table of runs, and compare with what was measured.

    \b
    Examples:
      shardwright validate runs.csv --out rows.csv
      shardwright validate runs.csv --calibration mine.toml
      shardwright validate a.sh a.log b.sh b.log --gpu h100
    """
    flags = _flags(context)
    protect(out, *runs, *log or (), model, *files_named(flags))
    with recording_reads() as read:
        found = validation.validate(runs, **flags)
    if out is not None:
        protect(out, *read)
        found.save(out)
    show(found, as_json=as_json)


@_with_launch_settings
def calibrate(
    context: Context,
    out: Annotated[Path, Option(help="Write the calibration to this TOML file.")],
    runs: Annotated[
        list[Path] | None, Argument(help="A CSV of measured training runs, or launch files.")
    ] = None,
    nccl_tests: Annotated[
        list[Path] | None, Option(help="The output of an nccl-tests program. May be repeated.")
    ] = None,
    ranks: Annotated[
        int | None, Option(help="GPUs in all, for nccl-tests tables with no 'Rank' lines.")
    ] = None,
    nodes: Annotated[int | None, Option(help="The machines that those GPUs were in.")] = None,
    calibration: options.CalibrationFile = None,
    gpu: AllOnGpu = None,
    framework: AllWithFramework = None,
    log: Logs = None,
    model: Model = None,
    gpus: Size = None,
    global_batch: Size = None,
    seq_len: Size = None,
    as_json: options.Json = False,
    **_: Any,
) -> None:
    """Fit the constants to your own runs and collectives.

    \b
    Examples:
      shardwright calibrate runs.csv --out mine.toml
      shardwright calibrate train.sh --log train.log --gpu h100 --out mine.toml
      shardwright calibrate --nccl-tests nccl.txt --gpu h100 --out mine.toml
    """
    flags = _flags(context)
    # The new calibration may replace the one that it starts from.
    inputs = files_named(flags | {"calibration": None})
    protect(out, *runs or (), *log or (), *nccl_tests or (), model, *inputs)
    with recording_reads() as read:
        found = calibrating.calibrate(runs, **flags)
    protect(out, *read - {Path(flags.get("calibration") or "")})
    found.save(out)
    show(found, as_json=as_json)


def _flags(context: Context) -> dict[str, Any]:
    flags = typed_flags(context, "runs", "out", "as_json")
    flags["layers_per_stage"] = parse_values("--layers-per-stage", flags.get("layers_per_stage"))
    return flags
