"""PyTorch is an optional dependency."""

from importlib.util import find_spec

from shardwright.errors import InputError


def require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise InputError(
            f"{purpose} needs PyTorch, which is not installed. "
            "Run: pip install 'shardwright[torch]'"
        )
