"""Plans made from a config, each of which peaks on something that its sizes do not show."""

import warnings

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from scripts.architectures import DECODERS
from scripts.track_sharding import configured, fake_ranks, tracked_peak
from shardwright import apply_sharding, memory_timeline, plan_sharding, simulate
from shardwright.planners.sharding.chain import chain_of
from shardwright.planners.sharding.messages import Decisions
from shardwright.planners.sharding.search import solve


def decoder(name, attention="flash", seq_len=128, vocab=50, **sizes):
    usual = DECODERS[name].attending(attention, seq_len, vocab)
    return usual._replace(sizes=usual.sizes | {"num_hidden_layers": 2} | sizes)


def planned(architecture, gpus=2, seq_len=128, **settings):
    job = {"gpus": gpus, "global_batch": 4 * gpus, "micro_batch": 4, "shard_group": gpus}
    return plan_sharding(configured(architecture), seq_len=seq_len, work_cap=0, **job, **settings)


def check(name, attention="flash", *, seq_len=128, vocab=50, recompute=False, **settings):
    """Each unit is a message that regathers."""
    architecture = decoder(name, attention, seq_len, vocab)
    job = planned(architecture, seq_len=seq_len, attention=attention, **settings).job
    root, *units = chain_of(job).units
    messages = [{"units": [root.name], "mode": "keep"}]
    for unit in units:
        again = [unit.name] * (recompute and unit.recomputed is not None)
        messages.append({"units": [unit.name], "mode": "regather", "recompute": again})
    plan = solve(job, Decisions(messages=messages, **dict(job.pins)))
    assert 0.97 * plan.peak_bytes < tracked_peak(architecture, plan) <= plan.peak_bytes


def test_norms_keep_statistics_and_the_last_one_has_temporaries():
    check("qwen3")


def test_a_mask_is_kept_by_each_block_with_repeated_keys():
    check("llama", "efficient", packed=False)


def test_capped_scores_are_kept_once_more():
    check("gemma2", "unfused")


def test_a_softmax_may_stay_in_16_bits():
    check("gpt2", "unfused")


def test_attention_s_backward_runs_once_the_mlp_is_freed():
    check("llama", "unfused", seq_len=256, recompute=True)


def test_joined_queries_make_the_output_projection_copy():
    check("gpt_neox")


@pytest.mark.parametrize("name", ["gpt2", "opt", "nemotron"])
def test_an_activation_has_temporaries(name):
    check(name, recompute=True)


def test_a_norm_after_its_branch_runs_backward_while_all_is_saved():
    check("gemma3", recompute=True)


def test_fp32_logits_are_not_cast():
    check("llama", seq_len=32, vocab=2000, precision="fp32")


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_rows_are_padded_to_the_ranks(name):
    check(name, seq_len=16, vocab=1025, gpus=64)


@pytest.mark.parametrize(
    ("name", "attention", "sizes", "needed"),
    [
        ("llama", "unfused", {}, "unfused"),
        ("mistral", "flash", {"sliding_window": 64}, "efficient"),
        ("falcon", "flash", {}, "efficient"),
    ],
)
def test_attention_that_keeps_more_than_was_priced_is_warned_of(name, attention, sizes, needed):
    architecture = decoder(name, attention, **sizes)
    with fake_ranks(2):
        with pytest.warns(UserWarning, match=f"Plan again with attention {needed}"):
            apply_sharding(architecture.build(), planned(architecture))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The plan prices")
            apply_sharding(architecture.build(), planned(architecture, attention=needed))


def test_a_note_says_when_the_default_attention_keeps_more():
    def notes(name, seq_len, **settings):
        job = {"gpus": 8, "global_batch": 8, "cap_gib": 70, "work_cap": 0}
        return str(plan_sharding(name, seq_len=seq_len, **job, **settings).notes)

    assert "give attention unfused" in notes("gemma-2-2b", 512)
    assert "give attention" not in notes("gemma-2-2b", 512, attention="unfused")
    assert "give attention efficient" in notes("gemma-3-1b", 1024)
    assert "give attention" not in notes("gemma-3-1b", 256)  # within its window


def test_falcon_is_masked_with_no_padding():
    flash, efficient = (planned(decoder("falcon"), attention=a) for a in ("flash", "efficient"))
    assert efficient.baselines[0].peak_bytes > flash.baselines[0].peak_bytes


@pytest.mark.parametrize(("shard_group", "is_padded"), [(8, False), (16, True)])
def test_every_planner_notes_padded_experts(shard_group, is_padded):
    job = {"gpu": "h100", "gpus": 16, "seq_len": 512, "framework": "fsdp", "micro_batch": 1}
    job |= {"shard_group": shard_group}
    results = (
        plan_sharding("mixtral-8x7b", global_batch=16, cap_gib=1000, work_cap=0, **job),
        simulate("mixtral-8x7b", global_batch=16, zero_stage=3, **job),
        memory_timeline("mixtral-8x7b", **job),
    )
    assert ["pads them to 16" in str(each.notes) for each in results] == [is_padded] * 3
