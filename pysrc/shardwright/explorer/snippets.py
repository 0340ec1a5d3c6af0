"""What to copy: the launch files, and the command and the call that give the page's answer."""

import json
import shlex
from typing import Any

from shardwright.explorer.controls import controls_by_name
from shardwright.explorer.question import Question, TypedJob
from shardwright.explorer.solving import Solution, solve
from shardwright.files.display import printable
from shardwright.planners.layouts.prediction import LayoutPlan


def launch(question: Question) -> dict[str, Any]:
    job, solution = question.job, solve(question.job)
    row = solution.row_of(question.pick)
    return {
        "snippets": [
            *_launch_files(solution.plans[row]),
            {"title": "The command", "code": _command(job), "notes": _place(solution, row)},
            {"title": "The Python call", "code": _call(job, solution, row), "notes": []},
        ]
    }


def _launch_files(plan: LayoutPlan) -> list[dict[str, Any]]:
    snippets = [
        {
            "title": f"The launch, for {target}",
            "code": code,
            "notes": list(map(printable, notes if code else [words])),
        }
        for target, (words, code, notes) in plan.launches().items()
    ]
    return sorted(snippets, key=lambda snippet: not snippet["code"])


def _inputs(job: TypedJob) -> list[str]:
    names = job.launch_files if job.mode == "check" else [job.fields["model"].strip()]
    return [f"./{name}" if name.startswith("-") else name for name in names]


def _keywords(job: TypedJob) -> dict[str, Any]:
    return {k: v for k, v in job.keywords().items() if (job.mode, k) != ("plan", "model")}


def _command(job: TypedJob) -> str:
    words = ["shardwright", job.mode, *_inputs(job)]
    for name in _keywords(job):
        text = job.fields[name].strip()
        is_switch = controls_by_name()[name].kind is bool
        words += ["--set", f"{name}={text}"] if is_switch else [f"--{name.replace('_', '-')}", text]
    return shlex.join(words)


def _place(solution: Solution, row: int) -> list[str]:
    """The command gives the whole answer, whichever row is picked."""
    if row == solution.first:
        return []
    if (found := solution.search) is None:
        return ["It checks your launch, and lists the picked layout among its changes."]
    place = f"number {row + 1}" if row < len(found.plans) else "the conventional one"
    return [f"It prints this ranking, in which the picked layout is {place}."]


def _call(job: TypedJob, solution: Solution, row: int) -> str:
    arguments = [*map(_literal, _inputs(job))]
    arguments += [f"{name}={_literal(value)}" for name, value in _keywords(job).items()]
    lines = ["import shardwright", "", f"found = shardwright.{job.mode}("]
    lines += [*(f"    {argument}," for argument in arguments), ")"]
    if found := solution.search:
        role = "recommended" if row == solution.first else "conventional"
        is_listed = row < len(found.plans) and row != solution.first
        lines.append(f"plan = found.plans[{row}]" if is_listed else f"plan = found.{role}")
    return "\n".join(lines)


def _literal(value: Any) -> str:
    return repr(value) if isinstance(value, bool) else json.dumps(value, ensure_ascii=False)
