"""How a search's results read."""

from collections.abc import Mapping, Sequence

from shardwright.files.display import GIB, Section, format_duration, format_money, format_seconds
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.prediction import LayoutPlan, settings_text
from shardwright.planners.layouts.searching.recipes import SEARCHED
from shardwright.planners.layouts.searching.shortlist import NEAR, PRICE_OF_ROOM
from shardwright.planners.layouts.searching.switch_sets import SWITCHES


def ranking_table(
    plans: Sequence[LayoutPlan], lines: Sequence[str], survey: Survey | None = None
) -> Section:
    """Columns that would say nothing are left out."""
    cells = [
        {"#": f"{i}{'≈' if i > 1 and p.ties_with_winner else ' '}"} for i, p in enumerate(plans, 1)
    ]
    speed = "tok/s/GPU" if plans[0].seq_len else "samples/s/GPU"
    chosen = [name for name in SEARCHED if any(name in plan.chosen for plan in plans)]
    distinct = filter(None, dict.fromkeys(map(_switches, plans)))
    switch_sets = {words: _letter(place) for place, words in enumerate(distinct)}
    lines = [*(f"Switches {letter}: {words}." for words, letter in switch_sets.items()), *lines]
    for row, plan in zip(cells, plans, strict=True):
        layout, recipe = plan.layout, plan.job.recipe
        row |= {"method": recipe.method, "cluster": plan.job.cluster_title}
        row |= {"length": f"{plan.seq_len or 1:,}"}
        row |= {"batch": f"{plan.global_batch}", "dp": f"{layout.dp}", "tp": f"{layout.tp}"}
        row |= {"pp": f"{layout.pp}", "cp": f"{layout.cp}", "ep": f"{layout.ep}"}
        row |= {"etp": f"{layout.expert_tp}", "mb": f"{layout.micro_batch}"}
        row |= {"schedule": layout.schedule_label, "ZeRO": layout.zero_label}
        row |= {"recompute": layout.recompute_label, "GPUs": layout.gpu_order_label}
        row |= {name: getattr(recipe, name) for name in chosen}
        row |= {"switches": switch_sets.get(_switches(plan), "")}
        row |= {"step": format_seconds(plan.step_time_s)}
        row |= {speed: f"{plan.tokens_per_s_per_gpu:,.0f}", "MFU": f"{plan.mfu:.1%}"}
        row |= {"GiB": f"{plan.peak_memory_gib:.1f}{'!' if plan.tight else ' '}"}
        row |= {} if plan.days is None else {"duration": format_duration(plan.days * 86_400)}
        if plan.cost is not None:
            row["cost"] = format_money(plan.cost)
        elif survey and survey.goal == "cheapest" and recipe.gpu_hour_price is not None:
            gpu_hours = 1e9 / plan.tokens_per_s_per_gpu / recipe.goodput / 3600
            row["cost/1B"] = format_money(gpu_hours * recipe.gpu_hour_price)

    usual = {name: cells[0][name] for name in ("method", "cluster", "length", "batch")}
    usual |= {"cp": "1", "ep": "1", "etp": "1", "GPUs": "", "switches": ""}
    if plans[0].job.chain.cuts("experts") and "ep" in plans[0].framework.rules.parallelism:
        del usual["ep"]
    if not plans[0].framework.rules.parallelism and (survey or chosen):
        usual |= {"tp": "1", "pp": "1", "schedule": "-"}
    columns = [name for name in cells[0] if any(row[name] != usual.get(name) for row in cells)]
    if survey and survey.points > 1:  # these would push what was asked for off the line
        columns = [name for name in columns if name not in ("dp", "MFU", speed)]
    return Section(columns=columns, rows=[[row[c] for c in columns] for row in cells], lines=lines)


def _switches(plan: LayoutPlan) -> str:
    return settings_text({n: v for n, v in plan.chosen_recipe.items() if n in SWITCHES})


def _letter(place: int) -> str:
    return chr(ord("A") + place % 26) * (place // 26 + 1)


def recommendation(plan: LayoutPlan, winner: LayoutPlan) -> list[str]:
    """Why it was put first."""
    slowdown = winner.tokens_per_s_per_gpu / plan.tokens_per_s_per_gpu - 1
    line = f"This is the simplest layout within {NEAR:.0%} of the fastest"
    if plan.tight and plan.layout.schedule == "auto":
        line += ". It is tight, as auto uses all memory but the headroom; raise that for more room."
    elif plan.tight:
        line += f". Every layout within {PRICE_OF_ROOM:.0%} is tight on memory, so try it first."
    elif slowdown > NEAR:
        line = f"Every layout within {NEAR:.0%} of the fastest is tight on memory, and this is not."
    else:
        line += " that is not tight on memory."
    if plan == winner:
        return [line, "It is also the winner of the ranking."]
    batch = f", with a batch of {plan.global_batch:,}" * (plan.global_batch != winner.global_batch)
    pace = f"{slowdown:.1%} slower than" if slowdown >= 0.0005 else "as fast as"
    return [
        line,
        f"It is {pace} the winner{batch}. --out and --export take "
        "the winner, unless you add --pick recommended.",
    ]


def trial_lines(trials: Sequence[LayoutPlan], roles: Mapping[str, LayoutPlan | None]) -> list[str]:
    lines = []
    for plan in trials:
        own = ", ".join([*(role for role in roles if roles[role] == plan), *["tight"] * plan.tight])
        lines.append(
            f"{format_seconds(plan.step_time_s)}: {plan.caption}" + f" ({own})" * bool(own)
        )
    return lines


def survey_sections(survey: Survey, winners: Mapping[str, LayoutPlan]) -> list[Section]:
    lines = [*survey.ranges]
    if len(survey.methods) > 1:
        lines += [f"{outline(plan)}." for plan in winners.values()]
    lines += [f"{name}: {reason}" for name, reason in survey.left_out]
    return [Section(title=survey.title, lines=lines)]


def point_title(plan: LayoutPlan) -> str:
    length = f" at {plan.seq_len:,} tokens" if plan.seq_len else ""
    return f"{plan.job.recipe.method} on {plan.job.cluster_title}{length}"


def on_host(plan: LayoutPlan) -> str:
    return f" and {plan.host_memory_gib:,.0f} GiB of host memory" if plan.host_memory_gib else ""


def outline(plan: LayoutPlan) -> str:
    parts = [point_title(plan), f"{format_seconds(plan.step_time_s)} a step"]
    parts += [f"{plan.peak_memory_gib:.1f} GiB{on_host(plan)}"]
    parts += [] if plan.days is None else [format_duration(plan.days * 86_400)]
    parts += [] if plan.cost is None else [f"costing {format_money(plan.cost)}"]
    return ", ".join(parts)


def shortfall(plan: LayoutPlan, where: str = "") -> str:
    gpu, headroom = plan.fullest_gpu()[0].hardware, plan.job.recipe.headroom
    capacity, owner = gpu.memory_gib, gpu.name if plan.job.is_mixed else "GPU"
    opening = f"no layout fits in memory. The nearest{where} is {plan.caption}."
    if plan.is_short_of_host_memory and plan.peak_bytes <= plan.memory_limit_bytes:
        limit_gib = plan.job.room.host_limit_bytes() / GIB
        return (
            f"{opening} It needs {plan.host_memory_gib:,.1f} GiB of host memory on each machine; "
            f"{limit_gib:,.1f} GiB may be used, at {headroom:.0%} headroom."
        )
    return (
        f"{opening} It needs "
        f"{capacity - plan.free_memory_gib:,.1f} GiB with allocator slack and runtime overhead; "
        f"{capacity * (1 - headroom):.1f} of the {owner}'s {capacity:.1f} GiB may be used, at "
        f"{headroom:.0%} headroom."
    )


def comparison(other: LayoutPlan, winner: LayoutPlan) -> str:
    if (other.layout, other.job) == (winner.layout, winner.job):
        return f"It won: {winner.caption}."
    slowdown = winner.tokens_per_s_per_gpu / other.tokens_per_s_per_gpu - 1
    opening = (
        f"The best such layout is {other.caption}. It takes {format_seconds(other.step_time_s)}"
    )
    if slowdown < 0:
        return f"{opening}, which beats the winner, but the search's limits left it out."
    if slowdown == 0 and other.job.recipe != winner.job.recipe:
        return f"{opening}, as the winner does, and the recipe with fewer changes wins a tie."
    scale, baseline = other.global_batch / winner.global_batch, winner.time_breakdown_s()
    extra = {p: s - scale * baseline.get(p, 0) for p, s in other.time_breakdown_s().items()}
    causes = [
        f"{part} (+{format_seconds(extra[part])})"
        for part in sorted(extra, key=lambda part: -extra[part])[:3]
        if extra[part] >= 0.0005 * other.step_time_s
    ]
    reason = f" It loses on {', '.join(causes)}." if causes else ""
    return f"{opening}, {slowdown:.1%} slower than the winner.{reason}"
