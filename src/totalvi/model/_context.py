"""An AnnData or MuData with the cells that one model has read from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from totalvi.data import CellData, Container, SetupConfig
from totalvi.data.dataset import select_cells
from totalvi.data.setup import has_column

if TYPE_CHECKING:
    from totalvi.model._base import ModelBase


@dataclass(frozen=True)
class DataContext:
    """The validated cells of `container`.

    Queries and tools accept a context as `adata`, and then do not read `container` again.
    """

    model: "ModelBase"
    container: Container
    cells: CellData

    @cached_property
    def setup(self) -> SetupConfig:
        """The locations of the counts and covariates in `container`."""
        return self.model._resolve_setup(self.container)

    @property
    def is_model_data(self) -> bool:
        """Whether `container` is `model.adata`."""
        return self.container is self.model.adata

    @property
    def sample_key(self) -> str | None:
        """The set-up's column of biological replicates, if `container` has it."""
        setups = [self.model.setup, *self.model.previous_setups]
        keys = [setup.sample_key for setup in setups if setup.sample_key is not None]
        keys += [key.rpartition(":")[2] for key in keys]
        return next((key for key in keys if has_column(self.container, key)), None)

    def resolve_split_indices(self, indices: Any) -> Any:
        """Convert `train_indices`, `validation_indices` or `test_indices` to cell names.

        They index the cells at the time of the fit, which `model.adata` may no longer contain.
        Other `indices`, and those for another object, are returned unchanged.
        """
        model = self.model
        splits = model.train_indices, model.validation_indices, model.test_indices
        is_split = indices is not None and any(indices is split for split in splits)
        if not (is_split and self.is_model_data):
            return indices
        names = model._get_cells().container_names[indices]
        return names[names.isin(self.cells.names)]

    def select_rows(self, indices: Any) -> NDArray[np.intp]:
        """Return the rows of `cells` for the argument `indices` of a query."""
        return select_cells(self.container, self.cells, self.resolve_split_indices(indices))


type DataArgument = Container | DataContext | None
"""The argument `adata` of a query. `None` selects the model's own cells."""
