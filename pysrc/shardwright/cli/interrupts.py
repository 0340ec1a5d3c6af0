"""Makes Ctrl-C work while Numba compiles."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_INTERRUPTED = 128 + signal.SIGINT


@contextmanager
def prompt_ctrl_c() -> Iterator[None]:
    """The compiler's callbacks and finalisers swallow KeyboardInterrupt, or fail because of it.

    No output file is open while it runs, so there the process just ends.
    """
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _stop(_: int, frame: FrameType | None) -> None:
    modules = (caller.f_globals.get("__name__", "") for caller, _ in walk_stack(frame))
    if any(module.startswith(("numba.", "llvmlite.")) for module in modules):
        os._exit(_INTERRUPTED)
    raise KeyboardInterrupt
