"""`plan` turns on the switches of a large run where they help."""

import itertools

import pytest

from shardwright import NothingFitsError, load_model, plan, simulate
from shardwright.job.framework import load_framework
from shardwright.planners.layouts.searching.switch_sets import SWITCHES

EXPERTS = load_model("qwen3-30b-a3b").replace(layers=8)
JOB = {"gpu": "h100", "gpus": 16, "global_batch": 64, "seq_len": 4096}
SPREAD = JOB | {"ep": 16, "tp": 1, "cp": 1, "pp": 1, "zero_stage": 1, "micro_batch": 1}
OFF = dict.fromkeys(SWITCHES, False) | {"dispatcher": "alltoall", "offload_layers": 0}
OFF |= {"cuda_graphs": "none", "recompute_modules": "none"}
PARTIAL_GRAPHS = "attn moe_router moe_preprocess"


def needed_gib(one):
    return one.gpu.memory_gib - one.free_memory_gib


@pytest.fixture(scope="module")
def found():
    return plan(EXPERTS, **SPREAD)


def test_experts_across_nodes_get_the_switches_that_help_and_no_others(found):
    best, plain = found.best, plan(EXPERTS, **SPREAD, **OFF).best
    assert best.chosen_recipe.items() >= {"dispatcher": "deepep", "ep_overlap": True}.items()
    assert best.step_time_s < plain.step_time_s
    assert (plain.chosen_recipe, best.optimal) == ({}, True)
    assert {name for name, value in plain.job.recipe if value != best.recipe[name]} <= {*SWITCHES}
    assert f"layout is {best.tokens_per_s_per_gpu / plain.tokens_per_s_per_gpu - 1:.1%}" in str(
        found.notes
    )
    assert not any(entry.broken_rules(entry.framework) for entry in (*found.plans, *found.trials))
    assert "--overlap-moe-expert-parallel-comm" in best.launch().code
    assert "loses on" in found.why(ep_overlap="false")


def test_no_stated_switches_beat_the_winner(found):
    values = {
        "dispatcher": ["alltoall", "deepep", "hybridep"],
        "ep_overlap": [False, True],
        "cuda_graphs": ["none", PARTIAL_GRAPHS],
    }
    for each in itertools.product(*values.values()):
        other = simulate(EXPERTS, **SPREAD, **dict(zip(values, each, strict=True)))
        assert found.best.step_time_s <= other.step_time_s, each


@pytest.mark.parametrize(
    ("changes", "dispatcher"),
    [
        ({"gpu": "gb200"}, "hybridep"),
        ({"gpu": "mi300x"}, "alltoall"),
        ({"framework": "general"}, "alltoall"),
        ({"dispatcher": "allgather"}, "allgather"),
    ],
)
def test_the_dispatcher_is_one_that_the_gpu_the_framework_and_the_user_allow(changes, dispatcher):
    assert plan(EXPERTS, **SPREAD | changes).best.recipe["dispatcher"] == dispatcher


def test_blackwell_in_fp8_gets_fused_experts_in_a_graph_of_the_whole_step():
    chosen = plan(EXPERTS, **SPREAD | {"gpu": "gb200", "precision": "fp8"}).best.chosen_recipe
    assert chosen.items() >= {"fused_grouped_mlp": True, "cuda_graphs": "full_iteration"}.items()


def test_a_saved_plan_keeps_its_switches_until_a_change_rules_one_out(found, tmp_path):
    found.save(path := tmp_path / "plan.json")
    again = simulate(path)
    assert (again, again.chosen_recipe) == (found.best, found.best.chosen_recipe)
    for changes in ({"ep": 1}, {"framework": "general"}, {"gpu": "mi300x"}):
        changed = simulate(path, **changes)
        assert changed.recipe["dispatcher"] == "alltoall"
        assert not any("dispatcher" in rule for rule in changed.broken_rules(changed.framework))


def test_the_modules_that_are_recomputed_are_the_cheapest_that_fit():
    job = SPREAD | {"ep": 8, "gpus": 8, "micro_batch": 4, "global_batch": 32, "headroom": 0}
    job |= {name: OFF[name] for name in SWITCHES if name not in SWITCHES[-2:]}
    job["memory_gib"] = 1.001 * needed_gib(simulate(EXPERTS, **job, recompute_modules="moe_act"))
    sets = ["none", "layernorm", "moe_act", "layernorm moe_act", "moe"]
    fitting = [p for own in sets if (p := simulate(EXPERTS, **job, recompute_modules=own)).fits]
    cheapest = min(fitting, key=lambda one: one.step_time_s)
    assert cheapest.recipe["recompute_modules"] != "none"
    assert plan(EXPERTS, **job).best.step_time_s == cheapest.step_time_s
    with pytest.raises(NothingFitsError):
        plan(EXPERTS, **job, recompute="none")


def test_layers_are_offloaded_where_the_host_link_hides_it():
    job = {"gpu": "gb200", "gpus": 4, "global_batch": 16, "seq_len": 16384, "headroom": 0}
    job |= {"tp": 1, "pp": 1, "cp": 1, "zero_stage": 1, "micro_batch": 1}
    job["memory_gib"] = 1.001 * needed_gib(simulate("llama-3.1-8b", **job, offload_layers=8))
    assert plan("llama-3.1-8b", **job).best.chosen_recipe == {"offload_layers": 8}


def test_a_dense_model_gets_graphs_only_if_it_waits_for_the_host():
    job = {"gpu": "h100", "gpus": 8, "global_batch": 64, "micro_batch": 1}
    waiting = plan("gpt2", **job, seq_len=128)
    assert waiting.best.chosen_recipe == {"cuda_graphs": "layers"}
    assert plan("gpt2", **job, seq_len=128, mean_seq_len=100).best.chosen_recipe == {}
    easy = job | {"gpu": "h200", "seq_len": 8192}
    counts = [plan("llama-3.1-8b", **easy, **own).layouts_considered for own in ({}, OFF)]
    assert counts[0] == counts[1]


def test_a_search_over_sizes_gives_its_choices_their_switches():
    job = {"gpu": "h100", "global_batch": 64, "seq_len": 128, "micro_batch": 1, "tp": 1, "pp": 1}
    each = [plan("gpt2", gpus=gpus, **job).best for gpus in (2, 4)]
    assert list(plan("gpt2", gpus=[2, 4], **job).plans) == sorted(each, key=lambda p: p.step_time_s)
    assert "cuda_graphs" in each[0].chosen


LARGE = {"gpu": "gb200", "gpus": 256, "global_batch": 8192, "seq_len": 4096}


def is_expert_parallel(layout):
    recomputes_all = layout.recompute == "full" and not layout.recompute_layers
    return layout.ep > 1 and layout.zero_stage < 3 and not recomputes_all


@pytest.fixture(scope="module")
def large():
    return plan("qwen3-235b-a22b", **LARGE, top=1)


@pytest.mark.parametrize("ep", [8, 32])
def test_qwen3_235b_on_gb200_is_no_slower_than_as_nvidia_runs_it(large, ep):
    tuned = {"dispatcher": "hybridep", "cuda_graphs": PARTIAL_GRAPHS}
    theirs = simulate("qwen3-235b-a22b", **LARGE, pp=8, ep=ep, **tuned)
    assert large.best.step_time_s <= large.conventional.step_time_s <= theirs.step_time_s
    assert is_expert_parallel(large.conventional.layout)
    assert (large.best.layout.ep > 1, large.best.layout.recompute) == (True, "none")


def test_qwen3_235b_on_gb200_is_expert_parallel_if_routing_costs_nothing():
    megatron = load_framework("megatron")
    free = megatron.constants.replace(routing_stall_us=0, routing_spread=0)
    job = LARGE | {"framework": megatron.replace(constants=free), "cp": 1, "tp": [1, 2]}
    assert is_expert_parallel(plan("qwen3-235b-a22b", **job, top=1).best.layout)


def test_qwen3_235b_on_gb200_needs_no_zero_3(large):
    assert is_expert_parallel(large.best.layout)
