"""A job's best layouts and recipes."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from shardwright.errors import InputError, NothingFitsError, NoValidLayoutError
from shardwright.files.display import GIB, Displayed, Section, format_seconds, notes_sections
from shardwright.files.text import PathLike
from shardwright.job.job import Job
from shardwright.models.graph import LayerGraph
from shardwright.planners.layouts import search_text
from shardwright.planners.layouts.goals.contest import Contest
from shardwright.planners.layouts.goals.points import Track, points_of
from shardwright.planners.layouts.goals.survey import Survey
from shardwright.planners.layouts.listing.catalog import IDENTITY
from shardwright.planners.layouts.listing.space import Axes
from shardwright.planners.layouts.plan_rows import ranked_rows
from shardwright.planners.layouts.prediction import SETTLED_AXES, LayoutPlan
from shardwright.planners.layouts.searching.ranking import Candidate, Effort
from shardwright.planners.layouts.searching.recipes import (
    SEARCHED,
    Choices,
    RecipeJob,
    Recipes,
    recipes_of,
    split_choices,
)
from shardwright.planners.layouts.searching.relief import near_pace_s, with_relief
from shardwright.planners.layouts.searching.search_steps import Ranked, Rankings, leanest, rank
from shardwright.planners.layouts.searching.shortlist import (
    Pick,
    Shortlist,
    lacks_usual_rivals,
    shortlist,
)
from shardwright.planners.layouts.searching.switch_sets import SWITCHES
from shardwright.planners.layouts.second_thoughts import second_thoughts
from shardwright.planners.layouts.subsets import smaller_clusters, subset_note
from shardwright.planners.layouts.validity.gpu_orders import MOST_ORDERS, GpuOrders
from shardwright.plans import text

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwright.planners.layouts.upgrades import SearchAgain, Upgrades

WINNER_ONLY = Effort(top=1, trials=0)

_Found = TypeVar("_Found")


@dataclass(frozen=True, kw_only=True)
class LayoutSearch(Displayed):
    """What `plan` returns."""

    plans: tuple[LayoutPlan, ...]
    """Fastest first; over a range of batches, by tokens a second. Over several methods, clusters
    or lengths, each has one entry at most, and they are in the order of the goal."""
    recommended: LayoutPlan
    """The simplest layout that is not tight on memory and is within 2% of `best`, on its GPUs."""
    conventional: LayoutPlan | None
    """What an experienced user of the framework would launch first, if such a layout fits."""
    trials: tuple[LayoutPlan, ...]
    """Up to three layouts of different kinds, with `best` and `conventional` among them."""
    layouts_considered: int
    layouts_simulated: int
    """Over several methods, clusters or lengths, both count only those that got a full search."""
    search_s: float
    axes: Axes
    """The limits, with the winner's GPU count and length."""
    choices: Choices = ()
    best_subset: LayoutPlan | None = None
    """On a mixed cluster, the best plan that leaves out some kinds of GPU."""
    survey: Survey | None = None
    """What was asked, if that was a goal or a deadline, or several methods, clusters or lengths."""
    remarks: tuple[str, ...] = ()
    _again: "SearchAgain | None" = field(default=None, compare=False)
    recipe_notes: tuple[str, ...] = ()
    """Why some listed value was left out."""

    @property
    def best(self) -> LayoutPlan:
        return self.plans[0]

    @property
    def table(self) -> "pa.Table":
        """A row for each of `plans`, with the columns that a sweep has."""
        return ranked_rows(self.plans)

    @property
    def winners(self) -> dict[str, LayoutPlan]:
        """The best plan of each method that has one, best first."""
        winners: dict[str, LayoutPlan] = {}
        for plan in self.plans:
            winners.setdefault(plan.job.recipe.method, plan)
        return winners

    @property
    def left_out(self) -> dict[str, str]:
        """Each listed method or kind of GPU that has no plan, with the reason."""
        return dict(self.survey.left_out) if self.survey else {}

    @property
    def optimal(self) -> bool:
        return self.best.optimal

    @property
    def gap(self) -> float:
        """The winner's. It is above 0 only if the work cap left a promising layout untried."""
        return self.best.gap or 0.0

    @property
    def notes(self) -> tuple[str, ...]:
        capped = (
            f"The work cap stopped the search; the winner is within {self.gap:.1%} of the best."
        )
        notes = [*self._subset_notes(), *self.remarks, *self._cautions, *self.recipe_notes]
        notes += self.best.notes
        notes += [] if self.optimal else [capped]
        if self.survey and self.survey.goal == "longest-context":
            notes.append("This is what memory allows. Check that the model supports that length.")
        if not GpuOrders(self.best.job).tries_all(self.best.layout.pp):
            notes.append(
                f"The machines have over {MOST_ORDERS} orders, so only those were tried that keep "
                "each kind together, but for one end of the pipeline."
            )
        return tuple(notes)

    @cached_property
    def _cautions(self) -> list[str]:
        """They take more simulations, so they wait until they are read."""
        return second_thoughts(self.recommended) if self.trials else []

    def _subset_notes(self) -> list[str]:
        return [subset_note(self.best, self.best_subset)] if self.best_subset else []

    def why(self, **pins: Any) -> str:
        """Why plans with these values lost or were left out, such as `why(tp=4, loss="fused")`.

        It compares them with the winner, on the winner's GPUs.
        """
        of_recipe = {
            name: pins.pop(name) for name in ("method", *SEARCHED, *SWITCHES) if name in pins
        }
        said, listed = split_choices(of_recipe)
        choices = (*(each for each in self.choices if each[0] not in said), *listed)
        axes, job = self.axes.replace(**pins), open_job(self.best, self.choices)
        try:
            job = replace(job, default_framework=job.framework).changed(**said)
            other = search(job, axes, WINNER_ONLY, choices).best
        except (InputError, NothingFitsError) as error:
            return f"Excluded: {error}"
        return search_text.comparison(replace(other, chosen=(*other.chosen, *said)), self.best)

    def upgrades(self, more: float = 0.1) -> "Upgrades":
        """What that share more of each bandwidth, of compute or of memory would buy.

        Each is the same search again on the edited GPUs, so another layout may win.
        """
        from shardwright.planners.layouts.upgrades import find_upgrades

        return find_upgrades(self.best, self._again, more)

    def save(self, path: PathLike) -> None:
        """Saves `best`."""
        self.best.save(path)

    def to_dict(self) -> dict[str, Any]:
        extra = {"best_subset": self.best_subset.to_dict(detail=False)} if self.best_subset else {}
        if self.survey:
            winners = {name: plan.to_dict(detail=False) for name, plan in self.winners.items()}
            extra |= self.survey.to_dict() | {"winners": winners}
        return {
            **extra,
            "plans": [plan.to_dict(detail=plan is self.best) for plan in self.plans],
            "recommended": self.recommended.to_dict(),
            "conventional": self.conventional and self.conventional.to_dict(detail=False),
            "layouts_considered": self.layouts_considered,
            "layouts_simulated": self.layouts_simulated,
            "search_s": self.search_s,
            "trials": [plan.to_dict(detail=False) for plan in self.trials],
            "optimal": self.optimal,
            "gap": self.gap,
            "headroom": self.best.job.recipe.headroom,
            "notes": list(self.notes),
        }

    def legend(self) -> list[str]:
        """The lines below the ranking."""
        job, survey = self.best.job, self.survey
        work = f"Timed {self.layouts_simulated:,} of {self.layouts_considered:,} valid layouts"
        if survey and survey.points > 1:
            work = f"Ranked {survey.points:,} choices"
        return [
            f"≈ ties with the winner, within the prediction error of {job.time_error:.0%}.  "
            "! is tight on memory.",
            f"{work} in {format_seconds(self.search_s)}, "
            f"keeping {job.recipe.headroom:.0%} of memory free.",
        ]

    def sections(self) -> Sequence[Section]:
        survey, lines = self.survey, self.legend()
        roles = {"fastest": self.best, "recommended": self.recommended}
        trials = search_text.trial_lines(self.trials, roles | {"conventional": self.conventional})
        where = f", {search_text.point_title(self.best)}" if survey and survey.points > 1 else ""
        heading, leading = text.heading(self.best), self._subset_notes()
        outline, *tables = self.recommended.details(prefix=f"Recommended{where}: ")
        reasons = search_text.recommendation(self.recommended, self.best)
        return [
            replace(heading, lines=[*heading.lines, *leading]),
            *(search_text.survey_sections(survey, self.winners) if survey else []),
            replace(outline, lines=[*outline.lines, *reasons]),
            *tables,
            search_text.ranking_table(self.plans, lines, survey),
            *([] if self.recommended == self.best else self.best.details(f"Winner{where}: ")[:1]),
            Section(title="Worth a trial run", lines=trials),
            *notes_sections(self.notes[len(leading) :]),
        ]

    def __repr__(self) -> str:
        return f"<LayoutSearch of {self.layouts_considered:,} layouts; best {self.best!r}>"


def search(
    job: Job, axes: Axes, effort: Effort, choices: Choices = (), deadline_days: float | None = None
) -> LayoutSearch:
    """Raises NothingFitsError, with the nearest miss, if no valid layout fits."""
    return search_recipes(recipes_of(job, choices), axes, effort, deadline_days, choices)


def search_recipes(
    recipes: Recipes, axes: Axes, effort: Effort, deadline_days: float | None, choices: Choices = ()
) -> LayoutSearch:
    began = time.perf_counter()
    rankings = rank_each(recipes.jobs, axes, effort)
    if not (picks := _ranked_picks(rankings)[: effort.top]):
        nearest = nearest_miss(recipes.jobs, axes, effort.threads)
        raise NothingFitsError(search_text.shortfall(nearest), nearest)
    plans, short = _Plans(picks[0], rankings, axes), Shortlist(picks[0], None, [])
    if effort.trials:
        best = plans.of(picks[0])
        spare = deadline_days / best.days if deadline_days and best.days else math.inf
        slowest_s = picks[0].pace_s * max(spare, 1)
        usual = rankings
        if lacks_usual_rivals(picks[0]) and not axes.zero_stage:
            stages = picks[0].recipe.job.framework.rules.zero_stages[:1]
            with suppress(NoValidLayoutError):
                usual = rank_each(recipes.jobs, axes.replace(zero_stage=stages), WINNER_ONLY)
        short = shortlist(picks, rankings, usual, effort, is_tight=best.tight, slowest_s=slowest_s)
    return LayoutSearch(
        plans=tuple(map(plans.of, picks)),
        recommended=plans.of(short.recommended),
        conventional=short.conventional and plans.of(short.conventional),
        trials=tuple(map(plans.of, short.trials)),
        layouts_considered=sum(ranked.considered for _, ranked in rankings),
        layouts_simulated=sum(ranked.simulated for _, ranked in rankings),
        axes=axes,
        choices=choices,
        remarks=tuple(_switch_notes(picks[0], rankings)),
        recipe_notes=recipes.notes,
        search_s=time.perf_counter() - began,
    )


def _switch_notes(winner: Pick, rankings: Rankings) -> list[str]:
    """What the switches are worth, as each takes a library or some care to set up."""
    if not (names := [name for name in SWITCHES if name in winner.recipe.chosen]):
        return []
    note = f"The search chose {', '.join(names)}; state a value to pin one."
    plain = [each for each in rankings if not {*each[0].chosen} & {*SWITCHES}]
    for other in _ranked_picks(plain)[:1]:
        slowdown = other.pace_s / winner.pace_s - 1
        note += f" Without any, the best layout is {slowdown:.1%} slower: {other.candidate.layout}."
    return [note]


def rank_each(recipes: Iterable[RecipeJob], axes: Axes, effort: Effort) -> Rankings:
    recipes, found = list(recipes), list[tuple[RecipeJob, Ranked]]()
    if not any({*recipe.chosen} & {*SWITCHES} for recipe in recipes):
        return with_relief(_of_valid(recipes, lambda own: rank(own, axes, effort)), axes, effort)
    # The most switches are likely to win, and the others then need less refining.
    for recipe in recipes[::-1]:
        with suppress(NoValidLayoutError):
            found.append((recipe, rank(recipe, axes, effort, rival_s=near_pace_s(found))))
    return with_relief(found[::-1] or rank_each(recipes[:1], axes, effort), axes, effort)


def _of_valid(
    recipes: Iterable[RecipeJob], searched: Callable[[RecipeJob], _Found]
) -> list[tuple[RecipeJob, _Found]]:
    """For the recipes that have a valid layout. If none has, it raises the first one's error."""
    found, errors = [], []
    for recipe in recipes:
        try:
            found.append((recipe, searched(recipe)))
        except NoValidLayoutError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def merged(rankings: Rankings, axes: Axes, most: int | None = None) -> list[LayoutPlan]:
    picks = _ranked_picks(rankings)[:most]
    return list(map(_Plans(picks[0], rankings, axes).of, picks)) if picks else []


def _ranked_picks(rankings: Rankings) -> list[Pick]:
    """Each layout once, with its best recipe, fastest first. The earlier recipe wins a tie."""
    picks = [Pick(each, recipe) for recipe, ranked in rankings for each in ranked.candidates]
    if len(rankings) == 1:
        return picks
    firsts: dict[Any, Pick] = {}
    for pick in sorted(picks, key=lambda pick: pick.pace_s):
        firsts.setdefault(_identity(pick.candidate), pick)
    return list(firsts.values())


class _Plans:
    """Turns picks into plans, each once."""

    def __init__(self, winner: Pick, rankings: Rankings, axes: Axes) -> None:
        leaders = (each for _, ranked in rankings for each in ranked.candidates[:1])
        self._least = min(leaders, key=lambda each: each.lower_bound_s / each.global_batch)
        self._slowest_tie_s = winner.pace_s * (1 + winner.recipe.job.time_error)
        self._axes, self._jobs, self._made = axes, dict[Any, Job](), dict[Any, LayoutPlan]()

    def of(self, pick: Pick) -> LayoutPlan:
        candidate, recipe = pick
        batch = candidate.global_batch
        if (sized := (id(recipe), batch)) not in self._jobs:
            self._jobs[sized] = _sized(recipe.job, self._axes, batch)
        if (key := (sized, candidate.layout)) not in self._made:
            self._made[key] = _plan(
                self._jobs[sized],
                recipe,
                candidate,
                lower_bound_s=self._least.lower_bound_s * (batch / self._least.global_batch),
                ties_with_winner=pick.pace_s <= self._slowest_tie_s,
            )
        return self._made[key]


def nearest_miss(recipes: Iterable[RecipeJob], axes: Axes, threads: int | None) -> LayoutPlan:
    misses = _of_valid(recipes, lambda own: leanest(own, axes, threads))
    plans = [_plan(_sized(each.job, axes, miss.global_batch), each, miss) for each, miss in misses]
    return min(plans, key=fullness)


def fullness(plan: LayoutPlan) -> float:
    """The share that it needs of its fullest GPU's memory, or of the host's if that is more."""
    job, peak_bytes = plan.fullest_gpu()
    on_gpu = job.room.needed_bytes(peak_bytes) / GIB / job.hardware.memory_gib
    return float(
        max(on_gpu, plan.host_memory_gib / (plan.host_memory_gib + plan.free_host_memory_gib))
    )


def best_or_none(job: Job, axes: Axes, choices: Choices = ()) -> LayoutPlan | None:
    try:
        if len((recipes := recipes_of(job, choices)).jobs) > 1:
            track = Track(job, recipes, job.gpu.name, (axes.gpus,))
            contest = Contest(
                points_of([track], Survey(seq_lens=(axes.seq_len,))), axes, WINNER_ONLY
            )
            rankings = [each for entry in contest.run() for each in contest.rankings(entry.point)]
        else:
            rankings = list(rank_each(recipes.jobs, axes, WINNER_ONLY))
    except InputError:
        return None
    return next(iter(merged(rankings, axes, most=1)), None)


def best_subset(job: Job, axes: Axes, choices: Choices = ()) -> LayoutPlan | None:
    found = (best_or_none(*smaller, choices) for smaller in smaller_clusters(job, axes))
    plans = filter(None, found)
    return max(plans, key=lambda plan: plan.tokens_per_s_per_gpu * plan.gpus, default=None)


def open_job(plan: LayoutPlan, choices: Choices) -> Job:
    """The job of a plan from a search, with what the search chose unsaid again."""
    chosen = (*plan.chosen_recipe, *dict(choices), "global_batch", "seq_len")
    return plan.job.changed(**dict.fromkeys(chosen))


def _identity(candidate: Candidate) -> tuple[Any, ...]:
    """The variants and the recipes of a layout share this."""
    layout = candidate.layout
    values = dict(layout) | {"global_batch": candidate.global_batch}
    if layout.dp * layout.cp * layout.tp == 1:  # with nobody to share with, only offload sets it
        values["zero_stage"] = 0
    return tuple(values[name] for name in (*IDENTITY, "schedule", "virtual_stages"))


def _sized(job: Job, axes: Axes, global_batch: int) -> Job:
    seq_len = None if isinstance(job.model, LayerGraph) else axes.seq_len
    return job.changed(gpus=axes.gpus, global_batch=global_batch, seq_len=seq_len)


def _plan(job: Job, recipe: RecipeJob, candidate: Candidate, **more: Any) -> LayoutPlan:
    figures = {name: getattr(candidate, name) for name in ("layout", "step_time_s", "peak_bytes")}
    return LayoutPlan(job=job, chosen=(*SETTLED_AXES, *recipe.chosen), **figures, **more)
