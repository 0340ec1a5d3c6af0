"""What holds for every command."""

import re

import pytest
from typer.main import get_command

from shardwright.cli import make_app

COMMANDS = get_command(make_app()).commands
JOB = "--gpu h100 --gpus 8 --global-batch 8 --seq-len 512"


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_that_fit_80_columns(run, name):
    text = COMMANDS[name].help if name else get_command(make_app()).help
    examples = [line for line in text.partition("Examples:")[2].splitlines() if line[:2] == "  "]
    assert f"shardwright {name}" in examples[0]
    assert max(map(len, examples)) <= 78
    assert run(name, "--help").code == 0


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_explained_and_examples_use_only_those(name):
    command = COMMANDS[name]
    assert [flag.name for flag in command.params if not flag.help] == []
    known = {spelling for flag in command.params for spelling in flag.opts}
    lines = re.findall(rf"shardwright {name} (.*)", command.help.replace("\\\n", ""))
    assert set(re.findall(r"--[\w-]+", " ".join(lines))) <= known


def test_a_flag_is_a_switch_everywhere_or_nowhere():
    kinds = {}
    for command in COMMANDS.values():
        for flag in command.params:
            for spelling in flag.opts + flag.secondary_opts:
                kinds.setdefault(spelling, set()).add(bool(getattr(flag, "is_flag", False)))
    # A graph's blocks have one way to recompute, and a transformer's have three.
    assert [spelling for spelling in kinds if len(kinds[spelling]) > 1] == ["--recompute"]


@pytest.mark.parametrize(
    ("command", "usual", "other"),
    [
        (f"simulate gpt2 {JOB}", "--precision bf16", "--precision mixed"),
        (f"simulate gpt2 {JOB}", "--optimizer adam", "--optimizer AdamW"),
        ("memory vgg16 --batch 2", "--precision mixed", "--precision bf16"),
        ("shard vgg16 --gpus 2 --global-batch 2", "--precision mixed", "--precision BF16"),
    ],
)
def test_one_commands_names_serve_in_another(run, command, usual, other):
    first, second = (run(command, flags, "--json").json for flags in (usual, other))
    assert first | {"search_s": 0} == second | {"search_s": 0}


@pytest.mark.parametrize("command", ["burst", "shard", f"plan {JOB}"])
def test_another_planners_plan_names_its_command(run, tmp_path, command):
    run("simulate gpt2", JOB, "--out", tmp_path / "plan.json")
    refused = run(command, tmp_path / "plan.json")
    assert refused.code == 2
    assert "`shardwright simulate`" in refused.err


@pytest.mark.parametrize(
    ("command", "missing"),
    [
        ("burst vgg16 --gpus 8", "--global-batch."),
        ("shard vgg16", "--gpus, --global-batch."),
    ],
)
def test_missing_flags_are_named_together(run, command, missing):
    refused = run(command)
    assert refused.code == 2
    assert f"missing {missing}" in refused.err


@pytest.mark.parametrize(
    "command",
    [
        f"plan config.json {JOB} --out",
        f"plan . {JOB} --export megatron --export-out",
        f"simulate config.json {JOB} --out",
        "shard config.json --gpus 8 --global-batch 8 --seq-len 512 --out",
        "burst config.json --gpus 8 --global-batch 8 --out",
        "memory vgg16 --batch 1 --trace config.json --out",
        "validate config.json --out",
        "calibrate --nccl-tests config.json --out",
    ],
)
def test_no_output_replaces_an_input(run, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (config := tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    refused = run(command, config)
    assert refused.code == 2
    assert "would replace an input" in refused.err
    assert config.read_text() == '{"model_type": "gpt2"}'


def test_a_saved_plan_can_be_updated_in_place(run, tmp_path):
    plan = tmp_path / "plan.json"
    run("simulate gpt2", JOB, "--out", plan)
    run("simulate", plan, "--tp 2 --out", plan)
    assert run("simulate", plan, "--json").json["layout"]["tp"] == 2
