"""Lists the commands, and turns errors into exit codes."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from shardwright.cli.burst import burst
from shardwright.cli.compare import compare
from shardwright.cli.export import export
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
app.command()(plan)
app.command()(simulate)
app.command()(validate)
app.command()(calibrate)
app.command()(burst)
app.command()(profile)
app.command()(shard)
app.command()(memory)
app.command()(export)
app.command()(compare)
app.command()(plot)
app.command()(report)
app.command()(sweep)
app.command("list")(list_built_ins)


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
    """Find the best way to split training over GPUs, and predict step time and memory."""


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has × and µ
    try:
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
