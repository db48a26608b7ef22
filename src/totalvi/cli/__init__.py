"""The `totalvi` command."""

from totalvi.cli._main import main

__all__ = ["main"]
