"""AnnData or MuData as validated arrays, aligned by name."""

from totalvi.data.dataset import CellArrays, CellData, Schema, read_cells
from totalvi.data.setup import Container, Keys, SetupConfig

__all__ = ["CellArrays", "CellData", "Container", "Keys", "Schema", "SetupConfig", "read_cells"]
