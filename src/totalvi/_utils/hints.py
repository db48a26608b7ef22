"""Hints in messages, worded for the interface that the user called."""

from contextvars import ContextVar

IS_COMMAND_LINE = ContextVar("is_command_line", default=False)
"""True while the `totalvi` command runs."""


def select_hint(*, python: str, command_line: str) -> str:
    """Return the wording for the current interface."""
    return command_line if IS_COMMAND_LINE.get() else python


def format_protein_argument() -> str:
    """Return the phrase that says how to pass a protein file."""
    return select_hint(python="as `protein`", command_line="with --protein")
