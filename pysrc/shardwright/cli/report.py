"""`shardwright report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from shardwright.report import write_report


def report(
    plan: Annotated[Path, Argument(help="A plan saved by plan, simulate, burst or shard.")],
    out: Annotated[Path, Option(help="The HTML file to write.")],
) -> None:
    """Put a saved plan's pictures, inputs, assumptions and launch command in one offline page.

    \b
    Examples:
      shardwright report plan.json --out plan.html
    """
    write_report(plan, out)
