"""Differential expression."""

from totalvi.model.differential._mixin import DifferentialMixin
from totalvi.model.differential._table import PAPER_THRESHOLD

__all__ = ["PAPER_THRESHOLD", "DifferentialMixin"]
