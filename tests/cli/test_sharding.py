import csv

from shardwright import memory_timeline, plan_sharding


def test_memory_gives_the_librarys_peak_and_a_csv(run, tmp_path):
    flags = "--batch 16 --input 3x80x80 --precision fp32 --optimizer adam --keep-gradients"
    result = run("memory resnet50", flags, "--json --out", tmp_path / "memory.csv").json
    timeline = memory_timeline("resnet50", batch=16, input_shape="3x80x80", keep_gradients=True)
    assert result["peak_bytes"] == timeline.peak_bytes

    with (tmp_path / "memory.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows[:2] + rows[-2:]] == ["conv1", "bn1", "conv1", "optimizer"]
    assert max(int(row["peak_bytes"]) for row in rows) == timeline.peak_bytes
    assert "The peak is" in run("memory resnet50", flags).out


def test_shard_saves_a_plan_and_prices_it_again(run, tmp_path):
    path = tmp_path / "plan.json"
    flags = "--gpus 16 --global-batch 64 --cap-gib 0.6 --work-cap 99999 --wrap blocks.0.*"
    first = run("shard vit_b", flags, "--json --out", path).json
    plan = plan_sharding(
        "vit_b", gpus=16, global_batch=64, cap_gib=0.6, work_cap=99999, wrap="blocks.0.*"
    )
    assert (
        first["step_time_s"] == plan.step_time_s == run("shard", path, "--json").json["step_time_s"]
    )

    slower = run("shard", path, "--network-gbps 10 --json").json
    assert slower["messages"] == first["messages"]
    assert slower["step_time_s"] > first["step_time_s"]
    assert all(name in run("shard", path).out for name in ("DDP", "ZeRO-2", "ZeRO-3"))


def test_exit_codes(run):
    tight = run("shard vgg16 --gpus 8 --global-batch 64 --cap-gib 0.1")
    assert tight.code == 1
    assert "over the cap" in tight.out
    assert "The least memory that would do" in tight.err
    assert run("shard vgg16 --gpus 8").code == 2
    assert run("memory vgg16 --batch 0").code == 2


def test_a_plan_too_large_for_the_host_is_not_said_to_fit(run):
    job = "shard gpt2 --gpus 2 --global-batch 2 --seq-len 128 --offload weights --work-cap 0"
    roomy, full = run(job), run(job, "--host-memory-gib 1")
    assert (roomy.code, full.code) == (0, 1)
    assert "Fits:" in roomy.out and "(likely " in roomy.out
    assert "Fits:" not in full.out and "Does not fit in host memory" in full.out
