"""Texts that stand in for the disk, for input from someone who may not name its files.

Code that follows a path in a job or a launch asks here whether it exists, and `read_text` reads it.
"""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from shardwright.errors import InputError

_TEXTS: ContextVar[dict[str, str] | None] = ContextVar("texts", default=None)


def only_these_files(texts: Mapping[str, str]) -> AbstractContextManager[None]:
    """Meanwhile, there is no other file and no folder.

    >>> with only_these_files({"train.sh": "echo"}):
    ...     is_file("./train.sh"), given_text("train.sh"), is_file(__file__)
    (True, 'echo', False)
    """
    # Windows line ends become "\n", as when a file is read.
    read = {name: io.StringIO(text, newline=None).read() for name, text in texts.items()}
    return _using({os.path.abspath(name): text for name, text in read.items()})


def on_disk() -> AbstractContextManager[None]:
    """For a path that Shardwright chose, such as a built-in model's."""
    return _using(None)


def given_text(path: Any) -> str | None:
    """None if the disk is in use."""
    if (texts := _TEXTS.get()) is None:
        return None
    if not is_file(path):
        raise InputError(f"cannot read {path}: only the files that you gave are read here. Add it.")
    return texts[os.path.abspath(path)]


def is_file(path: Any) -> bool:
    texts = _TEXTS.get()
    return os.path.isfile(path) if texts is None else os.path.abspath(path) in texts


def is_folder(path: Any) -> bool:
    return _TEXTS.get() is None and os.path.isdir(path)


def exists(path: Any) -> bool:
    return os.path.exists(path) if _TEXTS.get() is None else is_file(path)


def size_of(path: Any) -> int:
    text = given_text(path)
    return os.path.getsize(path) if text is None else len(text)


def real_path(path: Any) -> str:
    return str(os.path.realpath(path) if _TEXTS.get() is None else os.path.abspath(path))


@contextmanager
def _using(texts: dict[str, str] | None) -> Iterator[None]:
    token = _TEXTS.set(texts)
    try:
        yield
    finally:
        _TEXTS.reset(token)
