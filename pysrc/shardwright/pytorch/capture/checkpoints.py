"""Runs a model's own checkpoints as plain calls, since they would hide what their ops save."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch.utils import checkpoint

from shardwright.pytorch.capture.chance import replaced


@contextmanager
def checkpoints_opened(opened: list[Callable[..., Any]]) -> Iterator[None]:
    """Adds each checkpointed function to `opened`.

    Models import `checkpoint` by name, so this replaces the two things that it calls.
    """

    def reentrant(function: Callable[..., Any], _preserves_rng: bool, *args: Any) -> Any:
        opened.append(function)
        return function(*args)

    def around(function: Callable[..., Any], /, *_: Any, **__: Any) -> Iterator[None]:
        opened.append(function)
        yield

    with (
        replaced(checkpoint, "CheckpointFunction", SimpleNamespace(apply=reentrant)),
        replaced(checkpoint, "_checkpoint_without_reentrant_generator", around),
    ):
        yield
