"""The page's files, and the questions that it may ask."""

import json
import re
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from shardwright.errors import InputError, ShardwrightError
from shardwright.explorer import answers, fit_map, limits, snippets, timeline
from shardwright.explorer.controls import controls
from shardwright.explorer.question import Question, problem_of
from shardwright.explorer.worker import Worker
from shardwright.files.sandbox import only_these_files

STATIC = Path(__file__).with_name("static")

_ANSWERS: dict[str, Callable[[Question], Any]] = {
    "controls": lambda _: controls(),
    "answer": answers.answer,
    "notes": answers.notes,
    "frontier": answers.frontier,
    "why": answers.why,
    "compare": answers.compare,
    "timeline": timeline.window,
    "fits": fit_map.column,
    "launch": snippets.launch,
}
_MAP_STYLE = re.compile(rb'\.id="([0-9a-f]{64})",\w+\.textContent=`\.maplibregl')
"""Plotly adds a style sheet for maps, which the policy forbids, unless this id is taken."""


def application(worker: Worker) -> Starlette:
    plotly = Path(str(files("plotly") / "package_data" / "plotly.min.js"))
    found = _MAP_STYLE.search(plotly.read_bytes())
    page = (STATIC / "index.html").read_text(encoding="utf-8")
    page = page.replace("PLOTLY_MAP_STYLE", found[1].decode() if found else "unused")

    async def ask(request: Request) -> Response:
        if (name := request.path_params["name"]) not in _ANSWERS:
            return Response(status_code=404)
        try:
            question = await _question(request)
            text = await worker.result(lambda: reply(name, question), request.receive())
        except InputError as error:
            text = json.dumps({"problem": problem_of(error)})
        except ClientDisconnect:
            text = None
        return Response(text, media_type="application/json")

    return Starlette(
        routes=[
            Route("/", lambda _: HTMLResponse(page)),
            Route("/plotly.js", lambda _: FileResponse(plotly, media_type="text/javascript")),
            Route("/api/{name}", ask, methods=["POST"]),
            Mount("/static", StaticFiles(directory=STATIC)),
        ]
    )


async def _question(request: Request) -> Question:
    body, size = bytearray(), 0
    async for chunk in request.stream():  # to its end, or the sender would not read the reply
        size += len(chunk)
        body += chunk if size <= limits.MAX_REQUEST_BYTES else b""
    if size > limits.MAX_REQUEST_BYTES:
        raise InputError(
            f"the request holds {size / 2**20:,.1f} MiB; the limit is "
            f"{limits.MAX_REQUEST_BYTES >> 20} MiB. Give only the launch's own files."
        )
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not valid JSON: {error}. Reload the page.") from None
    return Question.parse(document, "the request")


def reply(name: str, question: Question) -> str:
    """Bad input is an answer like any other, as the page shows it."""
    try:
        with only_these_files({}):
            answer = _ANSWERS[name](question)
    except ShardwrightError as error:
        answer = {"problem": problem_of(error)}
    except MemoryError:
        answer = {"problem": problem_of(InputError("memory ran out. Try a smaller job."))}
    return json.dumps(answer, allow_nan=False)
