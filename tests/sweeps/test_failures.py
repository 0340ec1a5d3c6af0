"""Real processes, stopped in the middle of a sweep."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pyarrow.parquet as pq
import pytest

from shardwright import run_sweep

STUDY = """
[inputs]
model = "llama-3.1-8b"
gpu = "h100"
global_batch = 32
seq_len = 2048

[grid]
gpus = [1, 8, 16]
network_gbps = { first = 10, last = 250, step = 10 }
"""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.toml"
    path.write_text(STUDY)
    return path


@pytest.fixture(scope="module")
def local_rows(study):
    return run_sweep(study, workers=1).table


@contextmanager
def started(*arguments, stderr=subprocess.DEVNULL):
    command = [sys.executable, "-m", *map(str, arguments)]
    # A shell's background job ignores SIGINT, and would pass that on.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, stderr=stderr, text=True, start_new_session=True)
    signal.signal(signal.SIGINT, earlier)
    with process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_resumes_with_no_row_lost_or_doubled(tmp_path, study, local_rows, stop):
    command = ("shardwright", "sweep", study, "--out", tmp_path, "--workers", 2)
    with started(*command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: list(tmp_path.glob("parts/part-*")))
        if stop == signal.SIGINT:
            os.killpg(process.pid, stop)  # as a terminal does
        else:
            process.kill()
        # The workers share this pipe, so it closes only when they have ended too.
        _, messages = process.communicate(timeout=60)
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert "again to resume" in messages and "Traceback" not in messages

    saved = len(pq.read_table(tmp_path / "parts"))
    resumed = run_sweep(study, out=tmp_path, workers=1)
    assert 0 < saved == resumed.reused < len(resumed)
    assert resumed.table == local_rows
    assert sorted(pq.read_table(tmp_path / "parts")["point"].to_pylist()) == list(range(75))


def test_dask_gives_the_same_rows_though_a_worker_is_killed(tmp_path, study, local_rows):
    distributed = pytest.importorskip("distributed")
    contact = tmp_path / "scheduler.json"
    loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    with ExitStack() as stack:
        stack.enter_context(
            started("dask", "scheduler", *loopback, "--port", 0, "--scheduler-file", contact)
        )
        wait_until(lambda: contact.exists() and contact.read_text().endswith("}"))
        address = json.loads(contact.read_text())["address"]
        alone = ("--nthreads", 1, "--no-nanny", "--local-directory", tmp_path)
        victim, _ = (
            stack.enter_context(
                started("dask", "worker", address, *loopback, *alone, "--name", name)
            )
            for name in ("victim", "survivor")
        )
        client = stack.enter_context(distributed.Client(address, set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        [victims_address] = (
            at
            for at, seen in client.scheduler_info()["workers"].items()
            if seen["name"] == "victim"
        )
        killed_at = []

        def kill_while_it_works(done, _total):
            if done >= 10 and not killed_at and client.processing()[victims_address]:
                victim.kill()
                killed_at.append(done)

        sweep = run_sweep(study, scheduler=address, progress=kill_while_it_works)
        assert killed_at and killed_at[0] < len(sweep)
        assert len(client.nthreads()) == 1
    assert sweep.table == local_rows
