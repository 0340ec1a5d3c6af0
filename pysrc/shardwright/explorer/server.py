"""Starts the server, and plans for it until Ctrl-C."""

import os
import secrets
import socket
import threading
import webbrowser
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated, NoReturn

from pydantic import Field

from shardwright.errors import InputError
from shardwright.files.checked import Checked

_EXTRA = ("starlette", "uvicorn", "plotly")
_MOST_EXIT_S = 2


class _Options(Checked):
    port: Annotated[int, Field(ge=0, le=65535)]
    browser: bool


def explore(*, port: int = 0, browser: bool = True) -> None:
    """Serve the explorer on this machine, and print its address. It needs the `web` extra.

    It runs until Ctrl-C, or a notebook's interrupt. Then it frees the port and returns.

    Args:
        port: 0 takes a free one.
        browser: Open the page too.
    """
    with suppress(KeyboardInterrupt):
        serve(port=port, browser=browser)


def serve(*, port: int, browser: bool) -> NoReturn:
    _Options(port=port, browser=browser)
    if threading.current_thread() is not threading.main_thread():
        raise InputError(
            "the explorer stops stale searches by a signal, which only the main thread takes. "
            "Call it there, or run `shardwright explore`."
        )
    if missing := [package for package in _EXTRA if find_spec(package) is None]:
        raise InputError(
            f"the explorer needs {', '.join(missing)}. Run: pip install 'shardwright[web]'"
        )
    from shardwright.explorer.guard import LOOPBACK

    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. Give another --port, "
            "or leave it out."
        ) from None
    port, token = listener.getsockname()[1], secrets.token_urlsafe(24)
    address = f"http://{LOOPBACK}:{port}/?token={token}"
    with listener:
        print(f"{address}\nThe explorer is at that address. Ctrl-C stops it.", flush=True)
        _run(listener, token, address if browser else None)


def _run(listener: socket.socket, token: str, opened: str | None) -> NoReturn:
    import uvicorn

    from shardwright.explorer.guard import Guard
    from shardwright.explorer.routes import application
    from shardwright.explorer.worker import Worker

    worker = Worker()
    app = Guard(application(worker), port=listener.getsockname()[1], token=token)
    # An access log would hold the token.
    config = uvicorn.Config(app, access_log=False, log_level="warning", lifespan="off", ws="none")
    # Without this, a reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    serving = threading.Thread(target=server.run, args=([listener],), daemon=True)
    serving.start()
    try:
        if opened:
            threading.Thread(target=webbrowser.open, args=(opened,), daemon=True).start()
        worker.run_forever()
    finally:
        server.should_exit = True
        serving.join(_MOST_EXIT_S)
