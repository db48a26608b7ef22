"""Simulated data with ground truth, and the paper's public data."""

from totalvi.datasets._public import malt, pbmc5k, pbmc10k, spleen_lymph
from totalvi.datasets._simulate import simulate

__all__ = ["malt", "pbmc5k", "pbmc10k", "simulate", "spleen_lymph"]
