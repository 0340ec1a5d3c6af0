"""The table of a job's plans, with what each one is."""

from dataclasses import asdict
from textwrap import shorten
from typing import Any

from shardwright.checking.suggestions import Suggestion
from shardwright.explorer.solving import Solution
from shardwright.planners.layouts import search_text
from shardwright.planners.layouts.prediction import LayoutPlan, settings_text


def ranking(solution: Solution, picked: LayoutPlan) -> dict[str, Any]:
    plans, found = solution.plans, solution.search
    legend = found.legend() if found else []
    table = asdict(search_text.ranking_table(plans, legend, found.survey if found else None))
    ranked = len(found.plans) if found else 0
    unchanged = "none" if solution.check else ""
    for plan, cells in zip(plans[ranked:], table["rows"][ranked:], strict=True):
        change = _suggestion(solution, plan)
        words = settings_text(change.change) if change else unchanged
        cells[0] = shorten(words, 24, placeholder="…")
    table["columns"][0] = "#" if found else "change" * bool(solution.check)
    table["first"] = solution.first if solution.first >= ranked else 0
    table["plans"] = [
        {
            "caption": plan.caption,
            "roles": _roles(solution, plan),
            "is_comparable": (plan.job.size, plan.job.gpu) == (picked.job.size, picked.job.gpu),
            "step_time_s": plan.step_time_s,
            "peak_memory_gib": plan.peak_memory_gib,
        }
        for plan in plans
    ]
    return table


def _roles(solution: Solution, plan: LayoutPlan) -> list[str]:
    if found := solution.search:
        roles = {"recommended": found.recommended, "conventional": found.conventional}
        return [role for role, holder in roles.items() if holder == plan]
    if solution.check is None:
        return ["nearest miss"]
    if plan is solution.check.plan:
        return ["your launch"]
    is_safe = any(each.plan is plan for each in solution.check.suggestions)
    return ["suggested" if is_safe else "alters learning"]


def _suggestion(solution: Solution, plan: LayoutPlan) -> Suggestion | None:
    found = solution.check
    suggestions = (*found.suggestions, *found.learning_changes) if found else ()
    return next((each for each in suggestions if each.plan is plan), None)
