"""Starts `shardwright explore` and a Chromium, for the benchmark and the tests."""

import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .process import COMMAND

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
SETTLED = "main[data-state=ready] #views[data-state=ready]"
"""Selects the page once it has every answer."""


class Server(NamedTuple):
    address: str
    """As printed, with its token."""
    process: "subprocess.Popen[str]"

    @property
    def origin(self) -> str:
        return self.address.partition("/?")[0]


@contextmanager
def serving(
    environment: Mapping[str, str] | None = None, folder: Path | None = None, errors: Any = None
) -> Iterator[Server]:
    command = [sys.executable, *COMMAND, "explore", "--no-browser"]
    with subprocess.Popen(
        command, env=environment, cwd=folder, stdout=subprocess.PIPE, stderr=errors, text=True
    ) as process:
        try:
            assert process.stdout
            yield Server(process.stdout.readline().strip(), process)
        finally:
            process.send_signal(signal.SIGTERM)


@contextmanager
def chromium() -> Iterator[Any]:
    """The system's own. It resolves no name, so it can reach nothing but loopback."""
    from playwright.sync_api import sync_playwright

    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
        try:
            yield browser
        finally:
            browser.close()
