"""The explorer in Chromium. `python -m benchmarks.explorer` prints every figure."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import psutil

from .browser import CHROMIUM, SETTLED, Server, chromium, serving
from .process import as_installed

JOB = "mode=plan&model=llama-3.1-70b&gpu=h100&gpus=128&global_batch=256&seq_len=8192"

# From the change to the frame after the one with the ranking, notes, breakdown and both charts.
CHANGE = """(fields) => new Promise((resolve) => {
  const began = performance.now();
  const painted = () => setTimeout(() => resolve(performance.now() - began));
  const changed = (selector, what) => new Promise((done) => {
    const observer = new MutationObserver(() => done(observer.disconnect()));
    observer.observe(document.querySelector(selector), what);
  });
  const charts = changed("#overview", { attributeFilter: ["data-shows"] });
  const notes = changed("#notes ul", { childList: true });
  Promise.all([charts, notes]).then(() => requestAnimationFrame(painted));
  for (const [name, value] of Object.entries(fields)) {
    const input = document.getElementById(`control-${name}`);
    input.value = value;
    input.dispatchEvent(new Event("change"));
  }
})"""


@contextmanager
def _page() -> Iterator[tuple[Any, Server]]:
    with (
        as_installed(cores=2) as environment,
        serving(environment) as server,
        chromium() as browser,
    ):
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(120_000)
        page.goto(f"{server.address}#{JOB}")
        page.wait_for_selector(SETTLED)
        yield page, server


def _changes_ms(*, lets_frontier_finish: bool) -> list[float]:
    """From 128 GPUs to 256. Each has a new batch, so that no answer is remembered."""
    times_ms = []
    with _page() as (page, _):
        for batch in range(512, 2560, 256):
            page.evaluate(CHANGE, {"gpus": 128, "global_batch": batch})
            if lets_frontier_finish:
                page.wait_for_selector(SETTLED)
            times_ms.append(page.evaluate(CHANGE, {"gpus": 256}))
    return times_ms


class Explorer:
    timeout = 600

    def setup(self) -> None:
        if CHROMIUM is None:
            raise NotImplementedError("needs Chromium")

    def track_change_to_screen(self) -> float:
        """The median. Target: 300."""
        return median(_changes_ms(lets_frontier_finish=True))

    def track_change_during_a_search(self) -> float:
        """The same while the last job's frontier is still searched. Target: 300."""
        return median(_changes_ms(lets_frontier_finish=False))

    def track_memory_growth(self) -> float:
        """Of the server, over 200 changes to new jobs, once 200 others have filled its caches."""
        resident = []
        with _page() as (page, server):
            for first in (4096, 8192):
                for seq_len in range(first, first + 200 * 16, 16):
                    page.evaluate(CHANGE, {"gpus": 256, "seq_len": seq_len})
                page.wait_for_selector(SETTLED)
                resident.append(psutil.Process(server.process.pid).memory_info().rss)
        return (resident[1] - resident[0]) / 2**20

    track_change_to_screen.unit = "ms"  # type: ignore[attr-defined]
    track_change_during_a_search.unit = "ms"  # type: ignore[attr-defined]
    track_memory_growth.unit = "MiB"  # type: ignore[attr-defined]


if __name__ == "__main__":
    for name, track in vars(Explorer).items():
        if name.startswith("track_"):
            print(
                f"{name.removeprefix('track_')}: {track(Explorer()):.1f} {track.unit}", flush=True
            )
