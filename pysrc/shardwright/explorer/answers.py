"""What the page shows of a job's plans, in the library's own words and figures."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from shardwright.errors import InputError, suggestion
from shardwright.explorer.question import Question
from shardwright.explorer.ranking import ranking
from shardwright.explorer.solving import Solution, picked_plan, solve
from shardwright.files.display import GIB, Section, format_seconds, printable
from shardwright.job.layout import AXES
from shardwright.job.settings import SETTINGS
from shardwright.planners.layouts import search_text
from shardwright.planners.layouts.listing.typed import parse_pins
from shardwright.planners.layouts.prediction import LayoutPlan
from shardwright.planners.layouts.searching.alternatives import frontier_of
from shardwright.planners.layouts.simulation import simulate
from shardwright.plans import text
from shardwright.plans.comparison import PlanComparison
from shardwright.plans.plan import Alternative
from shardwright.views.colours import palette


def answer(question: Question) -> dict[str, Any]:
    solution = solve(question.job)
    row = solution.row_of(question.pick)
    plan = solution.plans[row]
    figures, heading = plan.to_dict(), text.heading(plan)
    return {
        "plan": figures,
        "row": row,
        "title": heading.title,
        "subtitle": heading.lines[0],
        "caption": plan.caption,
        "verdict": solution.verdict(plan),
        "taken": _taken(solution, plan),
        "key_figures": _key_figures(plan),
        "leading": list(map(printable, _leading(solution, plan))),
        "ranking": ranking(solution, plan),
        "sections": _plain(_sections(solution)),
        "time": asdict(text.time_table(plan)),
        "frontier_of": repr([heading.title, plan.job.values]),
        "memory_limit_gib": plan.memory_limit_bytes / GIB,
        "colours": palette(figures["time_breakdown_s"])
        | palette(figures["memory_by_stage_gib"][0]),
    }


def notes(question: Question) -> dict[str, Any]:
    """Some take more simulations, which run while the page draws the answer."""
    solution, plan = solve(question.job), picked_plan(question)
    found, leading = solution.search, _leading(solution, plan)
    of_best = found.best.notes if found else ()
    of_search = [note for note in found.notes if note not in of_best] if found else []
    every = [*of_search, *plan.notes, plan.range_basis, *text.heading(plan).lines[1:]]
    return {"notes": [printable(note) for note in dict.fromkeys(every) if note not in leading]}


def frontier(question: Question) -> dict[str, Any]:
    solution = solve(question.job)
    plan = solution.plans[solution.row_of(question.pick)]
    found = solution.search
    leaders = [
        Alternative(each.peak_memory_gib, each.step_time_s, each.caption)
        for each in (solution.plans if found else ())
        if each.job.values == plan.job.values and each.job.hardware == plan.job.hardware
    ]
    points = frontier_of(plan.job, plan.sized_axes(found.axes if found else None), leaders)
    return {
        "frontier": [
            point._asdict() | {"headroom": _headroom(plan, point.use) if found else None}
            for point in points
        ],
    }


def _headroom(plan: LayoutPlan, peak_gib: float) -> float:
    """With this much kept free, a search may use that peak and hardly more."""
    job = plan.fullest_gpu()[0]
    share = job.room.free_gib(peak_gib * GIB) / job.hardware.memory_gib
    return max(math.floor(share * 1000), 0) / 1000


def why(question: Question) -> dict[str, Any]:
    """Without a search, the pins change the picked plan."""
    solution, plan = solve(question.job), picked_plan(question)
    pins: dict[str, Any] = parse_pins("the layout", question.pins)
    for name in pins.keys() - SETTINGS.keys():
        raise InputError(f"{name} is no setting. {suggestion(name, AXES)}")
    if solution.search:
        return {"lines": [printable(solution.search.why(**pins))]}
    other = simulate(plan, **pins)
    lines = [f"{other.caption}.", text.speed_line(other), *text.memory_table(other).lines]
    return {"lines": [*lines, *other.broken_rules(other.framework)]}


def compare(question: Question) -> dict[str, Any]:
    if question.pinned is None:
        raise InputError("no layout is pinned. Pin one, then pick another or change the job.")
    comparison = PlanComparison.of(picked_plan(question.pinned), picked_plan(question))
    return {"sections": _plain(comparison.sections())}


def _taken(solution: Solution, plan: LayoutPlan) -> dict[str, str]:
    """What each empty control shows."""
    values = plan.recipe | {"model": plan.job.model.name, "framework": plan.framework.name}
    taken = {name: _typed(value) for name, value in values.items() if value is not None}
    if solution.check:
        return taken
    return taken | {name: f"any: {taken.get(name, 'none')}" for name in AXES} | {"goal": "fastest"}


def _typed(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _key_figures(plan: LayoutPlan) -> list[dict[str, str]]:
    low, high = map(format_seconds, plan.step_time_range_s)
    figures = [{"label": label, "value": value} for label, value in plan.key_figures().items()]
    figures[0]["label"] += f", likely {low} to {high}"
    return figures


def _leading(solution: Solution, plan: LayoutPlan) -> list[str]:
    """What is read first."""
    leading = list(text.memory_table(plan).lines)
    if solution.shortfall:
        reason = solution.shortfall.splitlines()[0]
        leading = [reason[0].upper() + reason[1:]]
    elif (found := solution.search) and plan == found.recommended:
        leading.append(search_text.recommendation(plan, found.best)[0])
    elif solution.check and plan is solution.check.plan:
        leading = [line for line in solution.check.answer_lines() if line != text.speed_line(plan)]
    return leading + text.budget_lines(plan)


def _sections(solution: Solution) -> list[Section]:
    if advice := solution.shortfall.splitlines()[1:]:
        title, *fixes = (line.strip(" -:") for line in advice)
        return [Section(title=title, lines=fixes) if fixes else Section(lines=advice)]
    if solution.check:
        return solution.check.advice_sections()
    if (found := solution.search) and found.survey:
        return search_text.survey_sections(found.survey, found.winners)
    return []


def _plain(sections: Iterable[Section]) -> list[dict[str, Any]]:
    return [asdict(section) for section in sections if section.rows or section.lines]
