"""Redraws docs/pictures/. Run it after a change to the constants, the pictures or the explorer."""

import io
import sys
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image

from shardwright import plan, plan_burst, plan_sharding, plot, simulate

FOLDER = Path(__file__).parents[1] / "docs" / "pictures"
DPI = 130


def figures() -> dict[str, Figure]:
    job = {"gpu": "h100", "gpus": 64, "global_batch": 24, "seq_len": 8192}
    pipeline = simulate("llama-3.1-70b", **job, tp=4, pp=8)
    search = plan("llama-3.1-70b", **job, top=6)
    long = job | {"global_batch": 256}
    large = {"gpu": "h100", "gpus": 1024, "global_batch": 256, "seq_len": 4096}
    deep = simulate("llama-3.1-405b", **large, tp=8, pp=64)
    burst = plan_burst("vgg16", gpus=8, global_batch=32)
    sharding = plan_sharding("llama-3.1-8b", gpus=16, global_batch=16, seq_len=8192, cap_gib=40)
    return {
        "timeline": plot(pipeline, "timeline"),
        "long": plot(simulate("llama-3.1-70b", **long, tp=4, pp=8), "timeline"),
        "accumulation": plot(plan("llama-3.1-70b", **long), "timeline"),
        "deep": plot(deep, "timeline"),
        "memory": plot(pipeline, "memory"),
        "breakdown": plot(pipeline, "breakdown"),
        "frontier": plot(pipeline, "frontier"),
        "ranking": plot(search, "breakdown"),
        "burst": plot(burst, "timeline"),
        "sharding": plot(sharding, "frontier"),
    }


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DPI)
    return file.getvalue()


def explorer() -> bytes:
    """The page as it opens."""
    sys.path.append(str(FOLDER.parents[1]))
    from benchmarks.browser import SETTLED, chromium, serving

    with serving() as server, chromium() as browser:
        page = browser.new_page(viewport={"width": 1360, "height": 900})
        page.goto(server.address)
        page.wait_for_selector(SETTLED)
        return page.screenshot(full_page=True)


def save_small(png: bytes, path: Path) -> None:
    """A palette keeps the files small."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
        path, optimize=True
    )


if __name__ == "__main__":
    for name, figure in figures().items():
        save_small(as_png(figure), FOLDER / f"{name}.png")
    save_small(explorer(), FOLDER / "explorer.png")
