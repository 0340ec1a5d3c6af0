import json
import re

import numpy as np
import pytest

from pipeline_jobs import NAMED, plain_job, slow_replay
from shardwright import InputError, load_plan, simulate
from shardwright.errors import ArrayError
from shardwright.frameworks.pipeline import schedule_csv
from shardwright.planners.layouts.validity.order import Order, names_by_rank, read_order

JOB = {"gpu": "h100", "gpus": 8, "global_batch": 16, "seq_len": 4096, "framework": "torchtitan"}
ROWS = ("0F0,0F1,0B0,0B1", "1F0,1B0,1F1,1I1,1W1")
FOR_ROWS = JOB | {"global_batch": 8}


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        (tmp_path / "order.csv").write_text(text, encoding="utf-8", newline="")
        return tmp_path / "order.csv"

    return saved


@pytest.mark.parametrize("name", [*NAMED, "auto"])
def test_an_exported_schedule_reads_back_with_the_same_figures(name, saved):
    named = simulate("llama-3.1-8b", schedule=name, pp=4, **JOB)
    split, path = named.layout.layers_per_stage, saved(schedule_csv(named))
    custom = simulate("llama-3.1-8b", schedule=path, layers_per_stage=split, **JOB)
    assert (custom.layout.pp, custom.layout.schedule) == (4, "custom")
    assert custom.order() == named.order()
    assert custom.step_time_s == named.step_time_s == custom.timeline().makespan_s
    assert custom.peak_memory_gib == named.peak_memory_gib


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff0F0,0F1,0B0,0B1,\r\n1F0,1B0,1F1,1I1,1W1\r\n,,,,\r\n",
        "0F0;0F1;;0B0;0B1\n\n;1F0;1B0;1F1;1I1;1W1",
        '"0f0"\t "0f1"\t0b0\t0b1\n1f0\t1b0\t1f1\t1i1\t1w1\n',
        "My 1F1B\nrank,step 0,step 1\nRank 0,0F0,0F1,0B0,0B1\n# a note\nrank 1,1F0,1B0,1F1,1I1,1W1",
        "0F0,0F1,0B0,0B1,0REDUCE_GRAD\n1F0,1B0,1F1,1I1,1W1",
        "0UNSHARD,0F0,0SEND_F0,0F1,0RECV_B0,0B0,0B1,0RESHARD\n1RECV_F0,1F0,1B0,1F1,1I1,1W1",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text, saved):
    assert read_order(saved(text)) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no passes"),
        ("0F0,0X0", "the row of rank 0 has the cell '0X0'"),
        ("0F0,0B0,0F0", "0F0 appears twice"),
        ("0F1,0B1", "0F0 is missing"),
        ("0F0,0B0\n1F0", "1B0 is missing"),
        ("0F0,0I0", "0W0 is missing"),
        ("0F0,0B0,0W0", "0B0 and 0W0 both appear"),
        ("0F0,1B0\n1F0,0B0", "1F0 is on rank 1, but stage 1 is on rank 0"),
        ("0F0,2F0,2B0,0B0\n1F0,1B0", "3 stages and 2 rows"),
        ("0F0,1F0,1B0,0B0\n1UNSHARD", "rank 1 has no pass"),
        ("rank 1,1F0,1B0\nrank 0,0F0,0B0", "row 1 is labelled rank 1"),
        ("0F999999999", "at most 1048576 forward passes"),
        ("0F0,(0B0;0F1)OVERLAP_F_B,0B1", "0B0 opens an overlap, which must hold an F and then"),
        ("(0F0;0B0)OVERLAP_F_B\n1F0,1B0", "0F0, paired with 0B0, waits for 1B0"),
        ("0F0,0W0,0I0", "0W0 waits for 0I0, which rank 0 runs after 0W0"),
    ],
)
def test_a_broken_file_is_explained(text, message, saved):
    with pytest.raises(InputError, match=f"order.csv: .*{message}".replace(".*", "(?s:.*)")):
        read_order(saved(text))


def test_a_pair_survives_a_spreadsheet_that_saves_with_semicolons(saved):
    rows = read_order(saved('0F0;"(0F1; 0B0)OVERLAP_F_B";0B1\n(1F0;1B0)OVERLAP_F_B;1F1;1B1'))
    assert rows == ("0F0,(0F1;0B0)OVERLAP_F_B,0B1", "(1F0;1B0)OVERLAP_F_B,1F1,1B1")


def test_a_deadlock_names_the_circle_and_no_bystander(saved, run):
    """Rank 0 is stuck too, but only because ranks 1 and 2 are."""
    path = saved("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2I0,2W0,2B1")
    failed = run("simulate gpt2 --gpu h100 --gpus 3 --global-batch 2 --seq-len 64 --schedule", path)
    assert failed.code == 2
    assert re.findall(r"\w+ waits for .*", failed.err) == [
        "1B0 waits for 2I0, which rank 2 runs after 2F1",
        "2F1 waits for 1F1, which rank 1 runs after 1B0",
    ]


@pytest.mark.parametrize("seed", range(60))
def test_a_shuffled_order_deadlocks_or_runs_as_in_the_slow_replay(seed):
    rng = np.random.default_rng(seed)
    job = plain_job(["zbv", "interleaved", "dualpipev"][seed % 3], 2, 2, 4, (2, 3, 1))
    passes = job.first_order()
    for i in rng.integers(len(passes) - 1, size=4):
        if passes[i, 0] == passes[i + 1, 0] and not passes[max(i - 1, 0) : i + 2, 4].any():
            passes[[i, i + 1]] = passes[[i + 1, i]]
    rows = names_by_rank(passes)
    try:
        makespan, peaks = slow_replay(rows, (2, 3, 1))
    except AssertionError:
        with pytest.raises(InputError, match="deadlocks"):
            Order.from_rows([",".join(row) for row in rows])
    else:
        found = job.held_to(passes).evaluate()
        assert (found.step_time[0], found.peak[0]) == (makespan, max(peaks))


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("value", [-1, 4, 2**31 - 1])
def test_the_core_refuses_an_order_out_of_range(column, value):
    job = plain_job("zbv", 2, 2, 4)
    passes = job.first_order()
    passes[5, column] = value
    with pytest.raises(ArrayError, match="outside the pipeline"):
        job.held_to(passes).evaluate()


def test_a_saved_plan_carries_the_order_without_its_file(saved, tmp_path):
    path, plan_path = saved("\n".join(ROWS)), tmp_path / "plan.json"
    custom = simulate("llama-3.1-8b", schedule=str(path), **FOR_ROWS)
    custom.save(plan_path)
    path.unlink()
    assert json.loads(plan_path.read_text())["layout"]["order"] == list(ROWS)
    assert load_plan(plan_path) == custom
    assert simulate(plan_path, recompute="full").order() == custom.order()
    assert "order" not in simulate(plan_path, schedule="zbv").to_dict()["layout"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pp": 4}, "has 2 ranks with 1 stages on each, but pp is 4"),
        ({"global_batch": 16}, "has 2 micro-batches.*use a global batch of 8"),
    ],
)
def test_a_layout_that_contradicts_the_file_is_explained(changes, message, saved):
    with pytest.raises(InputError, match=message):
        simulate("llama-3.1-8b", schedule=saved("\n".join(ROWS)), **FOR_ROWS | changes)


def test_an_order_without_backward_serves_only_inference(saved):
    path = saved("0F0,0F1\n1F0,1F1")
    assert simulate("llama-3.1-8b", schedule=path, forward_only=True, **FOR_ROWS).fits
    with pytest.raises(InputError, match="no backward passes"):
        simulate("llama-3.1-8b", schedule=path, **FOR_ROWS)


def test_an_order_that_pytorch_would_train_wrongly_gets_a_note(saved):
    path = saved("0F0,0F1,0B0,0B1\n1F1,1F0,1B0,1B1")
    assert "mix up the losses" in simulate("llama-3.1-8b", schedule=path, **FOR_ROWS).notes[-1]
