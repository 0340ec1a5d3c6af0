"""The server's answers, without the server."""

import json
import shlex

import numpy as np
import pytest

import shardwright
from shardwright.explorer.controls import controls_by_name
from shardwright.explorer.question import Question
from shardwright.explorer.routes import reply
from shardwright.explorer.solving import _SOLVED
from shardwright.job.settings import SETTINGS

JOB = {"model": "gpt2", "gpu": "h100", "gpus": "2", "global_batch": "4", "seq_len": "128"}
AXOLOTL = "base_model: {}\nsequence_len: 128\nmicro_batch_size: 1\nbf16: true\n"
MEGATRON = (
    "torchrun --nproc_per_node 2 pretrain_gpt.py --num-layers 2 --hidden-size 64 --seq-length 64 "
    "--num-attention-heads 2 --vocab-size 128 --micro-batch-size 1 "
    "--global-batch-size ${BATCH:-2}\n"
)


def ask(name="answer", job=None, **question):
    job = {"fields": JOB} if job is None else job
    return json.loads(reply(name, Question(job=job, **question)))


def planned(**fields):
    return {"fields": JOB | fields}


def pasted(name, text):
    return {"mode": "check", "fields": {"gpu": "h100", "gpus": "2"}, "files": {name: text}}


def test_every_setting_has_one_control():
    names = [each["name"] for group in ask("controls")["groups"] for each in group["controls"]]
    assert len(names) == len(set(names))
    assert set(SETTINGS) <= set(names)


def test_no_text_in_any_control_makes_the_server_fail():
    for name in controls_by_name().keys() - {"model", "teacher", "framework"}:
        for text in ("<b>", "nan"):
            job = pasted("a.sh", MEGATRON) if name.endswith(("_stage", "_order")) else planned()
            job["fields"] = job["fields"] | {name: text}
            assert name in ask(job=job)["problem"]["controls"], (name, text)


def naming_jobs(folder):
    """Each would be answered otherwise if the file that it names were read, or looked for."""
    titan = (
        '[model]\nname = "llama3"\nflavor = "8B"\n[parallelism]\npipeline_parallel_degree = 2\n'
        f'pipeline_parallel_schedule_csv = "{folder}/order.csv"'
    )
    return [
        *(planned(model=f"{folder}/{name}") for name in ("tiny", "tiny/config.json", "gpu.toml")),
        planned(model=f"{folder}/factory.py:build"),
        planned(model="factory:build"),
        planned(gpu=f"{folder}/gpu.toml"),
        planned(gpu=f"{folder}/gpu"),
        planned(gpu=f"{folder}/gpu.toml:1+a100:1"),
        planned(gpu_hour_price=f"{folder}/gpu=1,h100=2"),
        planned(framework=f"{folder}/framework.toml"),
        planned(calibration=f"{folder}/gpu.toml"),
        planned(objective="distill", teacher=f"{folder}/tiny"),
        pasted("a.sh", f"source {folder}/env.sh\n{MEGATRON}"),
        pasted("a.sh", f"BATCH=$(cat {folder}/batch)\n{MEGATRON}"),
        pasted("a.sh", f"[ -f {folder}/batch ] && BATCH=8\n{MEGATRON}"),
        pasted("a.sh", f"bash {folder}/train.sh"),
        pasted("a.sh", f"axolotl train {folder}/train.yaml"),
        pasted("train.yaml", AXOLOTL.format(f"{folder}/tiny")),
        pasted("train.yaml", AXOLOTL.format("gpt2") + f"deepspeed: {folder}/ds.json"),
        pasted("a.toml", titan),
        pasted("a.sh", MEGATRON) | {"fields": {"gpu": "h100", "schedule": f"{folder}/order.csv"}},
    ]


def test_no_request_reads_or_even_finds_a_file_of_the_server(tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: 1 / 0)
    # The last one looks like a Hugging Face id.
    jobs = [*naming_jobs(tmp_path / "here"), planned(model="here/tiny")]

    def answers():
        _SOLVED.clear()
        replies = [ask(job=job) for job in jobs]
        replies.append(ask("why", pasted("a.sh", MEGATRON), pins="schedule=here/order.csv"))
        return [each.get("problem") or each["plan"] for each in replies]

    without = answers()
    texts = {
        "here/tiny/config.json": config,
        **dict.fromkeys(("here/gpu.toml", "here/gpu"), 'base = "a100"'),
        "here/framework.toml": 'base = "megatron"',
        "here/env.sh": "BATCH=8",
        "here/batch": "8",
        "here/train.sh": MEGATRON,
        "here/train.yaml": AXOLOTL.format("gpt2"),
        "here/ds.json": '{"zero_optimization": {"stage": 3}}',
        "here/order.csv": "0F0,0B0",
        **dict.fromkeys(("here/factory.py", "factory.py"), "open('ran', 'w')"),
    }
    (tmp_path / "here" / "tiny").mkdir(parents=True)
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    assert answers() == without
    assert not (tmp_path / "ran").exists()


def test_the_files_of_a_launch_find_each_other():
    job = pasted("train.sh", f"source ./env.sh\n{MEGATRON}")
    job["files"]["env.sh"] = "BATCH=8"
    assert ask(job=job)["plan"]["global_batch"] == 8
    job = pasted("train.yaml", AXOLOTL.format("gpt2") + "deepspeed: configs/ds.json")
    job["files"]["ds.json"] = '{"zero_optimization": {"stage": 3}}'
    assert ask(job=job)["plan"]["layout"]["zero_stage"] == 3


def test_a_dropped_script_may_have_windows_line_ends():
    script = MEGATRON.replace(" --", " \\\n  --")
    unix, windows = (pasted("a.sh", script.replace("\n", end)) for end in ("\n", "\r\n"))
    assert ask(job=windows)["plan"] == ask(job=unix)["plan"]


def test_when_nothing_fits_the_nearest_miss_is_shown():
    job = planned(memory_gib="1", gpus="1")
    answer = ask(job=job)
    assert answer["verdict"] == "does_not_fit"
    assert answer["leading"][0].startswith("No layout fits")
    (advice,) = answer["sections"]
    assert advice["title"] == "It would fit with"
    assert advice["lines"]
    assert all(line[0].isalnum() for line in advice["lines"])
    assert "Does not fit" in ask("why", job, pins="recompute=none")["lines"][2]
    assert ask("fits", job)["cells"][0]["verdict"] == "does_not_fit"


def test_each_cell_of_the_map_is_what_a_search_of_its_own_finds():
    job = {"gpu": "h100", "gpus": 2, "memory_gib": 10, "tp": 2, "global_batch": 8}
    shown = ask("fits", planned(memory_gib="10", tp="2", seq_len="2048"), batch=8)
    assert {cell["verdict"] for cell in shown["cells"]} >= {"fits", "does_not_fit"}
    for seq_len, cell in zip(shown["lengths"], shown["cells"], strict=True):
        try:
            speed = shardwright.plan(
                "gpt2", **job, seq_len=seq_len, top=1
            ).best.tokens_per_s_per_gpu
        except shardwright.NothingFitsError:
            assert cell["verdict"] == "does_not_fit"
        else:
            assert cell["speed"] == f"{speed:,.0f}"
    odd = ask("fits", planned(dp="2"), batch=1)["cells"][0]
    assert (odd["verdict"], "batch" in odd["words"]) == ("invalid", True)


def test_a_length_that_the_job_forbids_spoils_only_its_own_cell():
    cells = ask("fits", planned(mean_seq_len="50", tp="2"))["cells"]
    assert [cell["verdict"] for cell in cells[:3]] == ["invalid", "fits", "fits"]
    assert "mean_seq_len is 50" in cells[0]["words"]


def test_the_page_and_its_map_doubt_the_same_launch():
    job = pasted("train.yaml", AXOLOTL.format("gpt2") + "rl: grpo")
    assert ask(job=job)["verdict"] == "may_not_fit"
    assert ask("fits", job)["cells"][2]["verdict"] == "may_not_fit"


def test_a_plan_that_misses_only_its_deadline_is_called_slow():
    assert ask(job=planned(tokens="1e12", deadline_days="1"))["verdict"] == "too_slow"


def test_the_python_call_gives_the_picked_plan():
    job = planned(tp="1,2", tp_overlap="true", method="full", tokens="1e9")
    *_, command, call = ask("launch", job, pick=2)["snippets"]
    names = {}
    exec(call["code"], names)
    assert names["plan"].to_dict() == ask(job=job, pick=2)["plan"]
    assert shlex.split(command["code"])[:3] == ["shardwright", "plan", "gpt2"]
    assert "is number 3" in command["notes"][0]


def test_the_notes_are_the_searchs_own():
    found = shardwright.plan("gpt2", gpu="rtx4090", gpus=2, global_batch=4, seq_len=128, tp=2)
    notes = ask("notes", planned(gpu="rtx4090", tp="2"))["notes"]
    assert found.notes
    assert {*found.notes, found.best.range_basis} <= set(notes)


def test_the_frontier_shows_no_layout_of_another_gpu():
    ranking = ask(job=planned(gpu="a100,h100"), pick=0)["ranking"]
    shown = [each["is_comparable"] for each in ranking["plans"]]
    assert shown == [any("h100" in cell for cell in row) for row in ranking["rows"]]
    assert not all(shown)


def test_a_point_of_the_frontier_has_the_headroom_that_plans_it():
    job = planned(seq_len="4096", global_batch="16", memory_gib="24")
    points = ask("frontier", job)["frontier"]
    assert len(points) > 1
    job["fields"]["headroom"] = str(points[0]["headroom"])
    plan = ask(job=job, pick=0)["plan"]
    assert plan["peak_memory_gib"] < points[0]["use"] + 0.03 < points[-1]["use"]
    assert plan["step_time_s"] <= points[0]["step_time_s"]


@pytest.mark.parametrize(("batch", "detail"), [(4, "tasks"), (4096, "shares")])
def test_the_timeline_holds_each_kinds_time_at_any_detail(batch, detail):
    pins = {"pp": 2, "micro_batch": 1, "schedule": "1f1b", "zero_stage": 1, "recompute": "none"}
    job = planned(global_batch=str(batch), **{name: str(value) for name, value in pins.items()})
    found = shardwright.plan("gpt2", gpu="h100", gpus=2, global_batch=batch, seq_len=128, **pins)
    tasks = found.best.timeline().tasks
    shown = ask("timeline", job, pick=0)
    assert shown["detail"] == detail

    areas = {k["kind"]: np.dot(k["duration_s"], k["height"]) for k in shown["kinds"]}
    times_s = {k: tasks.duration_s[np.array(tasks.kinds) == k].sum() for k in areas}
    assert areas["forward"] / areas["backward"] == pytest.approx(
        times_s["forward"] / times_s["backward"]
    )
    assert ask("timeline", job, pick=0, window_s=shown["pass_s"])["detail"] == "tasks"


def test_a_narrow_timeline_has_no_more_boxes_than_it_can_show():
    job = planned(global_batch="64", pp="2", micro_batch="1", schedule="1f1b")
    wide, narrow = (ask("timeline", job, width_px=width) for width in (1000, 250))
    assert (wide["detail"] != "shares", narrow["detail"]) == (True, "shares")
    (forward,) = (kind for kind in narrow["kinds"] if kind["kind"] == "forward")
    assert min(forward["duration_s"]) > narrow["step_time_s"] / 250
    steady = ask("timeline", job, width_px=250, window_s=narrow["phases"]["steady state"])
    assert steady["detail"] == "tasks"
