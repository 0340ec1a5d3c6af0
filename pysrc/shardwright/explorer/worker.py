"""Does the planning, one task at a time, and stops a task that nobody waits for.

It runs on the main thread, as only that one takes signals, and the core stops for nothing else.
"""

import _thread
import asyncio
import contextvars
import queue
import signal
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn

from shardwright.errors import InputError
from shardwright.explorer import limits

_STOP = getattr(signal, "SIGUSR1", signal.SIGABRT)
_STOP_AGAIN_S = 0.02
_LEFT_HALF_DONE = (
    "importlib",
    "_frozen_importlib",
    "pydantic._internal",
    "contextlib",
    "threading",
)
"""A stop within these would leave a module or a class broken, or a lock or a context open."""


class _Stopped(BaseException):
    """As with Ctrl-C, no `except Exception` catches it."""


@dataclass
class _Task:
    work: Callable[[], Any]
    result: "Future[Any]" = field(default_factory=Future)
    is_wanted: bool = True


class Worker:
    def __init__(self) -> None:
        self._waiting: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._running: _Task | None = None
        self._open = 0

    def run_forever(self) -> NoReturn:
        earlier = signal.signal(_STOP, self._stop_if_unwanted)
        report = sys.unraisablehook
        # A stop that lands in a finalizer is lost, and is simply sent again.
        sys.unraisablehook = lambda lost: None if lost.exc_type is _Stopped else report(lost)
        try:
            while True:
                task = self._waiting.get()
                if task.result.set_running_or_notify_cancel():
                    self._run(task)
        finally:
            while not self._waiting.empty():
                if (result := self._waiting.get().result).set_running_or_notify_cancel():
                    result.set_result(None)
            sys.unraisablehook = report
            signal.signal(_STOP, earlier)

    def _run(self, task: _Task) -> None:
        try:
            try:
                self._running = task
                value = contextvars.copy_context().run(task.work)
            finally:
                self._running = None
        except _Stopped:
            task.result.set_result(None)
        except KeyboardInterrupt:
            task.result.set_result(None)
            raise
        except Exception as error:
            task.result.set_exception(error)
        else:
            task.result.set_result(value)

    def _stop_if_unwanted(self, _: int, frame: FrameType | None) -> None:
        if self._running is None or self._running.is_wanted:
            return
        if isinstance(sys.exception(), _Stopped):  # it is cleaning up already
            return
        modules = [caller.f_globals.get("__name__", "") for caller, _ in walk_stack(frame)]
        # In this module's own frames, the task has not begun or has ended.
        if modules[0] != __name__ and not any(m.startswith(_LEFT_HALF_DONE) for m in modules):
            raise _Stopped

    async def result(self, work: Callable[[], Any], abandoned: Awaitable[Any]) -> Any:
        """For the server's thread. None if `abandoned` finishes first."""
        leaving, task = asyncio.ensure_future(abandoned), _Task(work)
        done = asyncio.wrap_future(task.result)
        self._open += 1
        try:
            if self._open > limits.MAX_WAITING:
                raise InputError(f"{limits.MAX_WAITING} requests are waiting already. Try again.")
            self._waiting.put(task)
            await asyncio.wait(
                [done, leaving], timeout=limits.MAX_WORK_S, return_when=asyncio.FIRST_COMPLETED
            )
            if done.done():
                return done.result()
            if leaving.done():
                return None
            raise InputError(
                f"this took over {limits.MAX_WORK_S} s, the explorer's limit. Narrow a range or "
                "pin an axis, or use the command, which has no such limit."
            )
        finally:
            self._open -= 1
            leaving.cancel()
            done.cancel()
            self._drop(task)

    def _drop(self, task: _Task) -> None:
        task.is_wanted = False
        if not task.result.cancel() and not task.result.done():
            _thread.interrupt_main(_STOP)
            asyncio.get_running_loop().call_later(_STOP_AGAIN_S, self._drop, task)
