"""The `shardwright` command."""

from shardwright.cli.app import app, main

__all__ = ["app", "main"]
