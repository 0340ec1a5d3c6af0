"""Checks that an installed Shardwright has all of its files, and runs its main jobs."""

import json
import subprocess
import sysconfig
import tempfile
from importlib import import_module
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import shardwright

SOURCE = Path(__file__).resolve().parents[1] / "pysrc" / "shardwright"
INSTALLED = Path(shardwright.__file__).resolve().parent
COMMAND = Path(sysconfig.get_path("scripts")) / "shardwright"
NOT_SHIPPED = (".pyc", ".pyx", ".so", ".nbi", ".nbc")
JOB = "llama-3.1-70b --gpu h100 --gpus 64 --global-batch 256 --seq-len 8192"
FINE_TUNE = "llama-3.1-8b --gpu rtx4090 --gpus 1 --global-batch 16 --seq-len 2048 --method qlora"


def missing_files() -> list[Path]:
    files = [path.relative_to(SOURCE) for path in SOURCE.rglob("*") if path.is_file()]
    return [f for f in files if f.suffix not in NOT_SHIPPED and not (INSTALLED / f).is_file()]


def run(arguments: str, folder: str) -> str:
    return subprocess.check_output([COMMAND, *arguments.split()], cwd=folder, text=True)


def explore(folder: str) -> None:
    """Asks the explorer for its page, Plotly and an answer."""
    command = [COMMAND, "explore", "--no-browser"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as server:
        try:
            origin, _, token = server.stdout.readline().strip().partition("/?token=")
            opener = build_opener(ProxyHandler({}))
            for path in ("/", "/static/views/overview.js", "/plotly.js"):
                assert opener.open(f"{origin}{path}?token={token}").read()
            size = {"gpus": "2", "global_batch": "8", "seq_len": "512"}
            fields = {"model": "gpt2", "gpu": "h100", **size}
            body = json.dumps({"job": {"fields": fields}}).encode()
            asking = Request(f"{origin}/api/answer", body, {"Authorization": f"Bearer {token}"})
            assert json.load(opener.open(asking))["plan"]["fits"]
        finally:
            server.terminate()


def main() -> None:
    assert INSTALLED != SOURCE, "this is the checkout, not an install"
    assert not missing_files(), missing_files()
    import_module("shardwright.kernels.native")
    with tempfile.TemporaryDirectory() as folder:
        run(f"plan {JOB} --framework megatron --out plan.json", folder)
        assert json.loads(run("simulate plan.json --json", folder))["step_time_s"] > 0
        assert "--tensor-model-parallel-size" in run("export plan.json --to megatron", folder)
        assert "Fits" in run(f"plan {FINE_TUNE}", folder)
        assert "Fits" in run("check examples/train.sh --gpu h100", str(SOURCE.parents[1]))
        run("report plan.json --out plan.html", folder)
        assert "<img" in Path(folder, "plan.html").read_text(encoding="utf-8")
        explore(folder)


if __name__ == "__main__":
    main()
