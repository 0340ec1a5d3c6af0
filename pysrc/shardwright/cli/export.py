"""`shardwright export`, and the same from `plan` and `simulate`."""

import sys
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import Option

from shardwright.cli import options
from shardwright.cli.output import Result, print_json, show
from shardwright.errors import InputError
from shardwright.export import FRAMEWORK_TARGETS, TARGETS, PlanSource, export_plan, target_name

_TARGETS = f"{', '.join(TARGETS)}."

ExportTo: TypeAlias = Annotated[
    str | None,
    Option(metavar="TARGET", help=f"Export the plan: {_TARGETS}", rich_help_panel=options.OUTPUT),
]
ExportOut: TypeAlias = Annotated[
    Path | None,
    Option(
        help="Write the export to this file. Without it, the export replaces the tables.",
        rich_help_panel=options.OUTPUT,
    ),
]


class Exporting:
    """A command's export flags, checked before it does any work."""

    def __init__(self, target: str | None, out: Path | None, *, plan_file: Path | None) -> None:
        if out is not None and target is None:
            raise InputError(f"--export-out needs --export, with one of: {_TARGETS}")
        if out is not None and plan_file is not None and out.resolve() == plan_file.resolve():
            raise InputError(f"the export would replace the plan, {out}. Name another file.")
        self._target, self._out = None if target is None else target_name(target), out

    @property
    def framework(self) -> str | None:
        return self._target if self._target in FRAMEWORK_TARGETS else None

    def show(self, result: Result, plan: PlanSource, *, as_json: bool) -> None:
        """Stdout gets the JSON, or else the export if it has no file, or else the tables."""
        if self._target is None:
            show(result, as_json=as_json)
        elif as_json:
            print_json(result.to_dict() | {"export": self.write(plan, as_json=True)})
        else:
            if self._out is not None:
                show(result, as_json=False)
            self.write(plan, as_json=False)

    def write(self, plan: PlanSource, *, as_json: bool) -> dict[str, Any]:
        """Returns the export as --json shows it. Without --json, its notes go to stderr."""
        export = export_plan(plan, str(self._target))
        if self._out is not None:
            export.save(self._out)
        if not as_json:
            sys.stdout.write(export if self._out is None else "")
            sys.stderr.writelines(f"note: {note}\n" for note in export.notes)
        where = {"text": export} if self._out is None else {"file": str(self._out)}
        return {"to": self._target, **where, "notes": list(export.notes)}


def export(
    plan: options.SavedPlan,
    to: Annotated[str, Option(metavar="TARGET", help=_TARGETS)],
    out: Annotated[Path | None, Option(help="Write to this file, not to stdout.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a saved plan for a training framework, a trace viewer or Graphviz.

    Notes on what was assumed go to stderr.

    \b
    Examples:
      shardwright export plan.json --to megatron --out launch.sh
      shardwright export plan.json --to perfetto --out trace.json
    """
    described = Exporting(to, out, plan_file=plan).write(plan, as_json=as_json)
    if as_json:
        print_json(described)
