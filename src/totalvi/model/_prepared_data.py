"""An object that has been read and validated for a new model."""

from dataclasses import dataclass
from typing import Any

from totalvi.data import CellData, Container, SetupConfig, read_cells
from totalvi.data.dataset import add_background_setup
from totalvi.data.matrix import get_cached_disk_rows
from totalvi.data.setup import read_labels
from totalvi.model._registry import register_setup


@dataclass(frozen=True)
class PreparedData:
    """An argument of `TOTALVI` that replaces `container`, which is then not read again."""

    container: Container
    setup: SetupConfig
    cells: CellData


def prepare_data(
    container: Container,
    setup: SetupConfig,
    *,
    isotype_controls: Any = None,
    ambient: Any = None,
    background_prior: Any = None,
) -> PreparedData:
    """Read and validate `container`, and register its setup."""
    cells = read_cells(container, setup)
    if setup.sample_key is not None:
        read_labels(container, setup.sample_key, cells.names)  # Raises if it is missing or has NaN.
    setup = add_background_setup(
        setup,
        container,
        cells,
        isotype_controls=isotype_controls,
        ambient=ambient,
        background_prior=background_prior,
    )
    register_setup(container, setup, get_cached_disk_rows(cells.arrays.rna))
    return PreparedData(container, setup, cells)
