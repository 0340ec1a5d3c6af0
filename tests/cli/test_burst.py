import pytest

VGG = "burst vgg16 --gpus 8 --global-batch 32"


def test_json_has_the_promised_fields(run):
    result = run(VGG, "--network-gbps 2128 --latency-us 40 --frontier --json").json
    assert result["optimal"]
    assert 0 < result["lower_bound_s"] == result["step_time_s"] < result["gpu_seconds"]
    assert result["search_s"] > 0
    assert {"id", "ranks", "start_s", "finish_s", "amplification"} <= result["layers"][0].keys()
    assert result["frontier"][-1]["step_time_s"] < result["step_time_s"]


def test_the_tables_show_each_cost_and_the_totals(run):
    text = run(VGG, "--frontier --amplification inf").out
    for part in ("samples/8", "sync", "free for other jobs", "over data parallelism", "Frontier"):
        assert part in text


def test_a_saved_plan_is_priced_again_on_any_cluster(run, tmp_path):
    path = tmp_path / "plan.json"
    planned = run(VGG, "--gpu h100 --amplification 3 --json --out", path).json
    again, slower = (run("burst", path, "--json", flags).json for flags in ("", "--gpu a100"))
    assert again["layers"] == planned["layers"]
    assert again["amplification_limit"] == 3
    assert slower["step_time_s"] > planned["step_time_s"]
    assert [row["ranks"] for row in slower["layers"]] == [row["ranks"] for row in again["layers"]]
    assert run("burst", path, "--baseline random").code == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("burst vgg16 --gpus 8", "--global-batch"),
        ("burst vgg61 --gpus 8 --global-batch 8", "Did you mean 'vgg16'"),
        ("burst absent.json --gpus 8 --global-batch 8", "cannot read"),
        (f"{VGG} --amplification 0.5", "amplification is 0.5"),
        (f"{VGG} --precision fp8", "precision is 'fp8'"),
    ],
)
def test_bad_input_exits_with_2(run, command, message):
    outcome = run(command)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
