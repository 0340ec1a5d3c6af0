"""A command imports only what it needs."""

import os
import subprocess
import sys

import pytest
from typer.main import get_command

from shardwright.cli import make_app
from shardwright.cli.commands import COMMANDS

JOB = "llama-3.1-8b --gpu h100 --gpus 8 --global-batch 8 --seq-len 512"
HEAVY = "numba llvmlite scipy pandas pyarrow matplotlib torch transformers huggingface_hub jinja2"
FOR_NO_PLAIN_JOB = f"""
    {HEAVY} yaml tree_sitter tomli_w html rich.table rich.progress
    .calibration .checking .sweeps .views .timeline .cli.check .cli.burst
    .planners.burst .planners.sharding .kernels.branches .kernels.engine .kernels.sharding
    .frameworks.exports .frameworks.reading .frameworks.torchtitan .frameworks.transformers
    .models.families.family .models.parts.mamba .models.parts.captured .models.graph.builder
    .models.parts.scan .models.graph.liveness .models.graph.modules
    .plans.saved .plans.version1 .planners.layouts.upgrades .pytorch.capture .pytorch.configs.cache
"""
SIMULATE = "sw.simulate('llama-3.1-8b', gpu='h100', gpus=8, global_batch=8, seq_len=512)"


def command(line):
    return f"sys.argv[1:] = {line.split()}; from shardwright.__main__ import run; run()"


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        pytest.param(command(f"plan {JOB} --tp 2"), FOR_NO_PLAIN_JOB, id="plan"),
        pytest.param(command(f"simulate {JOB} --json"), f"{FOR_NO_PLAIN_JOB} rich", id="simulate"),
        pytest.param(
            f"import shardwright as sw; {SIMULATE}", f"{FOR_NO_PLAIN_JOB} typer rich", id="library"
        ),
        pytest.param(command("--help"), "numpy pydantic .job", id="help"),
        pytest.param(command("--version"), "numpy pydantic rich .job", id="version"),
    ],
)
def test_nothing_needless_is_imported_and_any_encoding_prints(code, unwanted):
    """A name that starts with a dot is within shardwright."""
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = subprocess.run(
        [sys.executable, "-c", f"{listing}\n{code}"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    loaded = {name.removeprefix("shardwright") for name in done.stderr.split()}
    assert ".version" in loaded
    assert loaded & set(unwanted.split()) == set()


def test_the_list_of_commands_has_their_own_help():
    listed, loaded = (get_command(make_app(words)).commands for words in (["--help"], None))
    assert [listed[name].help for name in COMMANDS] == [loaded[name].help for name in COMMANDS]


@pytest.mark.parametrize(
    ("typed", "has_every_flag"),
    [
        ("--tp=2 --eager --json", False),
        ("--tp 2 --help", True),
        ("--tp 2 --set fused_optimizer=true", True),
        ("--tp 2 --precison fp8", True),
    ],
)
def test_a_command_builds_the_flags_that_a_call_may_need(typed, has_every_flag):
    flags = get_command(make_app(f"simulate {JOB} {typed}".split())).commands["simulate"].params
    names = {flag.name for flag in flags}
    assert {"model", "out", "tp"} <= names
    assert ("precision" in names) == has_every_flag
    assert "compiled" in names
