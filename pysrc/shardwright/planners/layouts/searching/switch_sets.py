"""The switches of a large run that a search may turn on. None changes what is learned."""

from collections.abc import Iterable, Mapping
from typing import Any

from shardwright.errors import InputError
from shardwright.job.job import Job
from shardwright.job.tuning import members
from shardwright.models.model import Model
from shardwright.planners.layouts.columns import AUTO, NO_RECOMPUTE, Columns
from shardwright.planners.layouts.validity.launch_rules import launch_rules
from shardwright.planners.layouts.validity.offload_rules import offload_rules
from shardwright.planners.layouts.validity.switch_rules import switch_rules

SWITCHES = (
    *("dispatcher", "fused_grouped_mlp", "shared_expert_overlap", "ep_overlap"),
    *("cuda_graphs", "recompute_modules", "offload_layers"),
)

_EXPERT_GROUP = 8


def open_switches(job: Job) -> list[str]:
    """Those that the framework has, that matter to the model, and that the user left unsaid."""
    offers = _offers(job)
    if not offers or job.recipe.forward_only or not isinstance(job.chain, Model):
        return []
    closed = {*job.given, *job.without_effect}
    if not job.recipe.packed:  # a graph needs fixed shapes
        closed.add("cuda_graphs")
    return [name for name in SWITCHES if name in offers and name not in closed]


def expert_sets(job: Job) -> list[dict[str, Any]]:
    """What can only speed experts up, as one set with each way to hide their traffic.

    Each set rules out some layouts, so the job is also searched without any.
    """
    if not job.chain.cuts("experts"):
        return []
    common = first_allowed(job, {}, "dispatcher", fast_dispatchers(job))
    common |= first_allowed(job, common, "fused_grouped_mlp", [True])
    # Beside the launches, this saves the wait for each expert's count. Few recipes allow it.
    common |= first_allowed(job, common, "cuda_graphs", ["full_iteration"])
    plain = common | first_allowed(job, common, "shared_expert_overlap", [True])
    paired = first_allowed(job, common, "ep_overlap", [True])
    return [own for own in (plain, paired and common | paired) if own]


def fast_dispatchers(job: Job) -> tuple[str, ...]:
    """The two are priced alike. DeepEP is the usual one before Blackwell."""
    return ("hybridep", "deepep")[:: 1 if job.hardware.has_microscaling else -1]


def first_allowed(
    job: Job, taken: Mapping[str, Any], name: str, values: Iterable[Any]
) -> dict[str, Any]:
    """The first value that an ordinary layout could add to the `taken` switches, if any."""
    if name not in open_switches(job):
        return {}
    offered = {*_offers(job)[name]}
    before = _refusals(job.changed(**taken) if taken else job)
    for value in values:
        try:
            is_offered = (members(value, " ") if isinstance(value, str) else {True}) <= offered
            if is_offered and _refusals(job.changed(**taken, **{name: value})) <= before:
                return {name: value}
        except InputError:
            continue
    return {}


def _offers(job: Job) -> dict[str, tuple[bool | str, ...]]:
    rules = job.framework.rules
    offers = {str(name): values for name, values in (rules.switches or {}).items()}
    return offers | ({"offload_layers": (True,)} if rules.offload_layers else {})


def _refusals(job: Job) -> set[str]:
    ep = _EXPERT_GROUP if job.chain.cuts("experts") else 1
    modes = {"zero_stage": job.framework.rules.zero_stages[0], "recompute": NO_RECOMPUTE}
    c = Columns.of(gpus=_EXPERT_GROUP, ep=ep, shard_group=AUTO, **modes)
    rules = (*switch_rules(job, c), *launch_rules(job, c), *offload_rules(job, c))
    return {rule.text for rule in rules if not rule.holds[0]}
