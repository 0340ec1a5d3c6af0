"""Measures a list of cases, and keeps each time on disk at once, so that a run can resume."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from shardwright.errors import InputError
from shardwright.pytorch.profiling.cases import Case
from shardwright.pytorch.profiling.settings import Progress
from shardwright.pytorch.profiling.stopwatch import Seconds, Stopwatch
from shardwright.version import VERSION


def measure(
    cases: Iterable[Case], stopwatch: Stopwatch, cache: Path | bool, progress: Progress
) -> dict[Case, Seconds | None]:
    """None is out of memory. That is not kept, since another process may have held the memory."""
    times: dict[Case, Seconds | None] = dict.fromkeys(cases)
    conditions = (VERSION, *stopwatch.conditions)
    keys = {case: repr((conditions, case)) for case in times if stopwatch.could_hold(case)}
    with _database(cache) as database:
        for case, key in keys.items():
            query = "SELECT forward_s, backward_s FROM times WHERE key = ?"
            times[case] = database.execute(query, (key,)).fetchone()
        for case in progress([case for case in keys if times[case] is None]):
            times[case] = seconds = stopwatch.time_case(case)
            if seconds is not None:
                database.execute("REPLACE INTO times VALUES (?, ?, ?)", (keys[case], *seconds))
    return times


@contextmanager
def _database(cache: Path | bool) -> Iterator[sqlite3.Connection]:
    path = user_cache_path("shardwright") / "times.sqlite" if cache is True else cache
    try:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path or ":memory:", isolation_level=None)) as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS times (key TEXT PRIMARY KEY, forward_s, backward_s)"
            )
            yield database
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"cannot use the cache {path}: {error}. Give another file with --cache, or --no-cache."
        ) from error
