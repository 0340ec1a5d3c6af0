"""Lists the commands, and turns errors into exit codes."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from shardwright.cli.burst import burst
from shardwright.cli.compare import compare
from shardwright.cli.export import export
from shardwright.cli.interrupts import prompt_ctrl_c
from shardwright.cli.listing import list_built_ins
from shardwright.cli.memory import memory
from shardwright.cli.plan import plan
from shardwright.cli.plot import plot
from shardwright.cli.profile import profile
from shardwright.cli.report import report
from shardwright.cli.shard import shard
from shardwright.cli.simulate import simulate
from shardwright.cli.sweep import sweep
from shardwright.cli.validate import calibrate, validate
from shardwright.errors import InputError, ShardwrightError
from shardwright.version import VERSION

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Transformers": (plan, simulate),
    "Any model": (shard, memory, burst),
    "Saved plans": (export, compare, plot, report),
    "Your own measurements": (validate, calibrate, profile),
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.command(rich_help_panel="More")(sweep)
app.command("list", rich_help_panel="More")(list_built_ins)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"shardwright {VERSION}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Find the best way to split training over GPUs, and predict step time and memory.

    \b
    Examples:
      shardwright list
      shardwright plan llama-3.1-70b --gpu h100 --gpus 64 --global-batch 256 \\
        --seq-len 8192 --out plan.json
      shardwright export plan.json --to megatron
    """


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has × and µ
    try:
        with prompt_ctrl_c():
            app(args=arguments, prog_name="shardwright")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except ShardwrightError as error:
        print(error, file=sys.stderr)
        sys.exit(1)
    except MemoryError:
        print("error: this machine ran out of memory. Try a smaller job.", file=sys.stderr)
        sys.exit(2)
