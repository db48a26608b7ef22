"""Reading of pipeline output files, concatenation of samples, and export for R."""

from totalvi.io._concat import concat
from totalvi.io._export_for_r import export_for_r
from totalvi.io._read import read

__all__ = ["concat", "export_for_r", "read"]
