"""A chain with a dimension changed, against the same change to a Transformer and to a config."""

import pytest

from shardwright import InputError, load_model, simulate, simulate_many
from shardwright.job.edits import edited_model
from shardwright.models.transformer import MODELS
from shardwright.models.transformer.loading import from_config, same_units

WIDTHS = {"hidden": 1024, "vocab": 1000, "heads": 16, "kv_heads": 4, "head_dim": 32}
EXPERTS = {"experts": 32, "top_k": 3, "moe_ffn": 96}
KEYS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "vocab": "vocab_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "ffn": "intermediate_size",
    "top_k": "num_experts_per_tok",
    "moe_ffn": "moe_intermediate_size",
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", WIDTHS | {"layers": 1, "ffn": 64, "learned_positions": 9, "gated_mlp": True}),
        ("gemma-3-1b", WIDTHS | {"layers": 14, "sliding_window": 64, "tied_embeddings": False}),
        ("gpt-oss-20b", WIDTHS | EXPERTS | {"layers": 5}),
        ("deepseek-v3", EXPERTS | {"layers": 70, "ffn": 64, "shared_ffn": 32, "kv_lora_rank": 8}),
    ],
)
def test_a_chain_changes_as_its_transformer_does(name, changes):
    model = load_model(name)
    assert same_units(edited_model(model.chain, changes), edited_model(model, changes))


@pytest.mark.parametrize(
    ("name", "changes", "keys"),
    [
        ("olmoe-1b-7b", {"layers": 20, "experts": 128, "top_k": 2}, {"num_experts": 128}),
        ("qwen3-next-80b-a3b", {"hidden": 1024, "heads": 8, "kv_heads": 4, "moe_ffn": 64}, {}),
        ("nemotron-3-ultra-550b-a55b", {"hidden": 4096, "experts": 64}, {"n_routed_experts": 64}),
        ("deepseek-v3.2", {"layers": 9, "hidden": 1024, "ffn": 64, "q_lora_rank": 64}, {}),
        ("deepseek-v4-flash", {"hidden": 1024, "vocab": 1000, "top_k": 2}, {}),
        ("t5-base", {"hidden": 512, "ffn": 64}, {"d_model": 512, "d_ff": 64}),
    ],
)
def test_a_chain_changes_as_its_config_would(name, changes, keys):
    config = dict(MODELS.fields(name)["config"])
    said = {KEYS.get(key, key): value for key, value in changes.items()}
    config |= {key: value for key, value in said.items() if key in config} | keys
    model = edited_model(load_model(name), changes)
    assert same_units(model, from_config(config, name, name))
    assert model.checkpoint.model_type == config["model_type"]


def test_a_tower_stays_and_is_not_counted_among_the_layers():
    model = load_model("llama-4-scout")
    deep, tower = edited_model(model, {"layers": 96, "heads": 80}), model.tower_layers
    assert deep.blocks[:tower] == model.blocks[:tower]
    assert deep.layer_unit[tower:] == model.layer_unit[tower:] * 2


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("nemotron-3-nano-30b-a3b", {"layers": 60}, "follow no one pattern"),
        ("t5-base", {"layers": 12}, "follow no one pattern"),
        ("olmoe-1b-7b", {"layers": 0}, "from 1 to 4096"),
        ("olmoe-1b-7b", {"experts": 4}, "top_k"),
        ("olmoe-1b-7b", {"hidden": 0}, "hidden is 0"),
        ("gemma-4-31b", {"head_dim": 64}, "has 256 and 512"),
        ("falcon-mamba-7b", {"heads": 8}, "has no heads"),
    ],
)
def test_what_has_no_one_meaning_is_refused(name, changes, words):
    with pytest.raises(InputError, match=words):
        edited_model(load_model(name), changes)


def test_columns_of_a_chains_dimensions_are_priced_as_single_calls():
    job = {"gpu": "h100", "gpus": 8, "global_batch": 8, "seq_len": 512, "ep": 2}
    model, count = load_model("olmoe-1b-7b"), 24
    columns = {"experts": [16 + 8 * at for at in range(count)], "layers": [2, 3] * (count // 2)}
    columns["hidden"] = [512, 1024, 2048] * (count // 3)
    rows = simulate_many(model, columns, **job)
    for at in range(0, count, 5):
        alone = edited_model(model, {name: values[at] for name, values in columns.items()})
        assert rows["step_time_s"][at] == simulate(alone, **job).step_time_s
