import math
import os

import pytest

from shardwright.files import cpus
from shardwright.planners.layouts.searching.ranking import Effort

V1 = "cpu,cpuacct"


@pytest.mark.parametrize(
    ("listed", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "100000 50000", "a/b/cpu.max": "400000 100000"}, 2),
        ("0::/not/mounted", {"cpu.max": "50000 100000"}, 0.5),
        (f"3:{V1}:/", {f"{V1}/cpu.cfs_quota_us": "300", f"{V1}/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
        ("2:cpuset:/", {"cpuset/cpu.max": "1 1"}, math.inf),
        ("nonsense", {"cpu.max": ""}, math.inf),
    ],
)
def test_the_tightest_quota_counts(tmp_path, listed, files, quota):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": listed}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.cgroup_quota(tmp_path) == quota


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpus.cgroup_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "threads"), [(math.inf, 6), (2.5, 3), (0.1, 1), (40, 6)])
def test_a_search_takes_the_lesser_of_affinity_and_quota(monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setattr(cpus, "cgroup_quota", lambda: quota)
    assert Effort().thread_count == threads
