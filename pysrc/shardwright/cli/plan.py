"""`shardwright plan`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from shardwright.cli import options
from shardwright.cli.exporting import Exporting, ExportOut, ExportTo
from shardwright.cli.given import files_named, priced_by, protect, typed_flags
from shardwright.cli.options import CLUSTER, SEARCH
from shardwright.cli.progress import progress_bar
from shardwright.cli.settings import LIMITS, with_settings
from shardwright.errors import InputError
from shardwright.files.display import Displayed, Section
from shardwright.job.layout import AXES
from shardwright.job.topics import BUDGET, TUNING
from shardwright.kernels.progress import reporting_to
from shardwright.planners.layouts import LayoutPlan, LayoutSearch
from shardwright.planners.layouts.listing.typed import parse_pins, parse_values
from shardwright.pytorch import layouts

if TYPE_CHECKING:
    from shardwright.planners.layouts.upgrades import Upgrades

_PICKS = {"best": "fastest", "recommended": "recommended", "conventional": "conventional"}


@dataclass(frozen=True)
class _WithAnswers(Displayed):
    found: LayoutSearch
    answers: dict[str, str]
    taken: list[str]
    upgrades: "Upgrades | None"

    def to_dict(self) -> dict[str, Any]:
        asked = {"why": self.answers, "upgrades": self.upgrades and self.upgrades.to_dict()}
        return self.found.to_dict() | {name: own for name, own in asked.items() if own}

    def sections(self) -> Sequence[Section]:
        answers = [Section(title=f"Why not {q}?", lines=[a]) for q, a in self.answers.items()]
        written = [Section(title="Written", lines=[line]) for line in self.taken]
        upgrades = self.upgrades.sections() if self.upgrades else []
        return [*self.found.sections(), *answers, *upgrades, *written]


@with_settings(framework="megatron", layout=LIMITS)
def plan(
    context: Context,
    model: Annotated[str, Argument(help=options.MODEL_HELP)],
    gpu: Annotated[
        str,
        Option(
            help="A built-in GPU, a TOML file, a mix like h100:32+a100:64, or a list: h100,b200.",
            rich_help_panel=CLUSTER,
        ),
    ],
    global_batch: Annotated[str, Option(help="Sequences in a step, or a range such as 240-272.")],
    gpus: Annotated[
        str | None, Option(help="How many, a list, or a range: 8-512.", rich_help_panel=CLUSTER)
    ] = None,
    seq_len: Annotated[
        str | None, Option(help="Tokens in a sequence, a list, or a range: 4096-131072.")
    ] = None,
    input_shape: options.InputShape = None,
    goal: Annotated[
        str | None,
        Option(help="fastest, cheapest, fewest-gpus or longest-context.", rich_help_panel=SEARCH),
    ] = None,
    deadline_days: Annotated[
        float | None, Option(help="The most that --tokens may take.", rich_help_panel=BUDGET)
    ] = None,
    gpu_hour_price: Annotated[
        str | None,
        Option(help="Of one GPU for one hour: 2.5, or h100=2.5,b200=4.", rich_help_panel=BUDGET),
    ] = None,
    method: Annotated[
        str | None,
        Option(help="full, lora or qlora; list several to compare.", rich_help_panel=TUNING),
    ] = None,
    top: Annotated[int, Option(help="How many layouts to rank.", rich_help_panel=SEARCH)] = 10,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Time every layout that fits.", rich_help_panel=SEARCH)
    ] = False,
    threads: Annotated[
        int | None, Option(help="One for each usable CPU if unset.", rich_help_panel=SEARCH)
    ] = None,
    work_cap: Annotated[
        int | None, Option(help="Stop after timing about this many.", rich_help_panel=SEARCH)
    ] = None,
    why: Annotated[
        list[str] | None,
        Option(
            help="Say why layouts like tp=4,pp=2 lost or were left out.", rich_help_panel=SEARCH
        ),
    ] = None,
    upgrades: Annotated[
        bool,
        Option(
            "--upgrades",
            help="Say what 10% more bandwidth, compute or memory would buy.",
            rich_help_panel=SEARCH,
        ),
    ] = False,
    pick: Annotated[
        str,
        Option(
            help="What --out and --export take: best, recommended or conventional.",
            rich_help_panel=options.OUTPUT,
        ),
    ] = "best",
    out: options.Out = None,
    export: ExportTo = None,
    export_out: ExportOut = None,
    as_json: options.Json = False,
    **_: Any,
) -> None:
    """Rank the ways to split a model's training over a cluster.

    \b
    Examples:
      shardwright plan llama-3.1-70b --gpu h100 --gpus 96 --global-batch 384 \\
        --seq-len 8192 --out plan.json --export megatron --export-out launch.sh
      shardwright plan mixtral-8x7b --gpu b200 --gpus 96 --seq-len 4096 \\
        --global-batch 480-576 --tp 1,2 --tokens 2e12
      shardwright plan llama-3.1-70b --gpu h100:32+a100:64 --global-batch 384 \\
        --seq-len 8192
      shardwright plan llama-3.1-8b --gpu rtx4090 --gpus 1-8 --global-batch 16 \\
        --seq-len 2048 --method full,lora,qlora --goal fewest-gpus
    """
    if owner := priced_by(model):
        raise InputError(f"{model} is a saved plan, not a model; use `shardwright {owner}` on it.")
    if pick not in _PICKS:
        raise InputError(f"--pick is {pick!r}; use one of {', '.join(_PICKS)}.")
    of_output = ("why", "upgrades", "pick", "out", "export", "export_out", "as_json")
    flags = typed_flags(context, "model", *of_output)
    for written in (out, export_out):
        protect(written, model, *files_named(flags), *gpu.split(","))
    exporting = Exporting(export, export_out, plan_file=out)
    if "calibration" not in flags:
        flags = exporting.settings | flags
    for name in ("global_batch", "grad_accum", *AXES):
        if isinstance(flags.get(name), str):
            flags[name] = parse_values(f"--{name.replace('_', '-')}", flags[name])
    questions = {question: parse_pins("--why", question) for question in why or ()}
    with progress_bar("Layouts") as progress, reporting_to(progress):
        found = layouts.plan(model, **flags)
        answers = {question: found.why(**pins) for question, pins in questions.items()}
        gains = found.upgrades() if upgrades else None
    if (picked := getattr(found, pick)) is None:
        raise InputError("no conventional layout fits within these limits; use --pick recommended.")
    if out is not None:
        picked.save(out)
    taken = [] if out is None and export is None else [_taken(pick, picked, found)]
    shown = _WithAnswers(found, answers, taken, gains)
    exporting.show(shown, picked, as_json=as_json)
    if export is not None and export_out is None and not as_json:  # it replaced the tables
        print(f"note: {taken[0]}", file=sys.stderr)


def _taken(pick: str, picked: LayoutPlan, found: LayoutSearch) -> str:
    line = f"This is the {_PICKS[pick]} layout: {picked.caption}."
    if pick != "best" or picked == found.recommended:
        return line
    return f"{line} --pick recommended takes {found.recommended.caption}."
