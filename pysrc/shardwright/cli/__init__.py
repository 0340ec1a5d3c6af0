"""The `shardwright` command."""

from shardwright.cli.app import main, make_app

__all__ = ["main", "make_app"]
