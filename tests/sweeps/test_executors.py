import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from shardwright import ShardwrightError
from shardwright.sweeps.executors import as_finished, local_processes


@pytest.mark.filterwarnings("error")
def test_busy_processes_end_quietly_with_the_sweep():
    """Were they waited for, this would take hours."""
    with local_processes(2) as executor:
        answers = as_finished(executor, time.sleep, iter([0, *[3600] * 20]), 8, borrowed=False)
        with closing(answers):
            assert next(answers) == (0, None)


def test_a_worker_that_dies_gives_a_message():
    with pytest.raises(ShardwrightError, match="resume"), local_processes(1) as executor:
        list(as_finished(executor, os._exit, iter([1]), 8, borrowed=False))


def test_jobs_left_on_a_borrowed_executor_are_cancelled():
    started, released = [], threading.Event()

    def work(job):
        started.append(job)
        return job == 0 or released.wait()

    with ThreadPoolExecutor(1) as executor:
        with closing(as_finished(executor, work, iter(range(20)), 8, borrowed=True)) as answers:
            next(answers)
        released.set()
    assert started in ([0], [0, 1])
