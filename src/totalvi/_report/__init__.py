"""The HTML report."""

from totalvi._report._page import report

__all__ = ["report"]
