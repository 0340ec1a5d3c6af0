import pytest

from shardwright import InputError, load_plan, plan_burst, plan_sharding, simulate


@pytest.mark.parametrize(
    "make",
    [
        lambda: simulate("gpt2", gpu="h100", gpus=8, global_batch=32, seq_len=1024, pp=2),
        lambda: plan_burst("vgg16", gpus=8, global_batch=32),
        lambda: plan_sharding("vgg16", gpus=8, global_batch=32, work_cap=1000),
    ],
)
def test_any_planners_file_opens(make, tmp_path):
    plan = make()
    plan.save(path := tmp_path / "plan.json")
    again = load_plan(path)
    assert (type(again), again.step_time_s) == (type(plan), pytest.approx(plan.step_time_s))
    assert load_plan(path, global_batch=64).step_time_s > plan.step_time_s


def test_another_kind_of_file_is_named(tmp_path):
    (path := tmp_path / "other.json").write_text('{"format_version": 1, "kind": "graph"}')
    with pytest.raises(InputError, match=r"has kind 'graph'.*layout-plan"):
        load_plan(path)
