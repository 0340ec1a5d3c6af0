"""Measures a whole run of the command, from start-up to exit."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

import psutil

_SAMPLE_EVERY_S = 0.25


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    """Resident in the command and its workers together, sampled."""
    answer: dict[str, Any]


def run_command(*arguments: object) -> Run:
    command = [sys.executable, "-m", "shardwright", *map(str, arguments), "--json"]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while True:
            try:
                output, _ = process.communicate(timeout=_SAMPLE_EVERY_S)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, _resident_bytes(process.pid))
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(time.perf_counter() - began, peak, json.loads(output))


def _resident_bytes(pid: int) -> int:
    try:
        parent = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (parent, *parent.children(recursive=True)))
    except psutil.NoSuchProcess:
        return 0
