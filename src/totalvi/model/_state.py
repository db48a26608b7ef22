"""The state of a model, apart from its data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data import Schema, SetupConfig
from totalvi.model._prototypes import Prototypes
from totalvi.module import TotalVIModule

SPLIT_NAMES = ("train_indices", "validation_indices", "test_indices")
"""Attributes of scvi-tools' base class, and keys of the saved file."""


@dataclass(frozen=True, kw_only=True)
class ModelState:
    """Everything that `save` writes. A new, a loaded and a mapped model are built from one.

    The fields are documented on the attributes of the same name of :class:`ModelBase`.
    """

    module: TotalVIModule
    schema: Schema
    setup: SetupConfig
    seed: int
    imputation_quality: pd.DataFrame
    previous_setups: Sequence[SetupConfig] = ()
    is_trained: bool = False
    stopped_early: bool = False
    history: dict[str, pd.DataFrame] | None = None
    split: Mapping[str, NDArray[np.intp]] = field(default_factory=dict)
    """Keyed by the names in `SPLIT_NAMES`; empty before training."""
    cells_digest: str | None = None
    """The digest of the names of the cells that `split` indexes."""
    counts_digest: str | None = None
    """The digest of the counts of the model's cells."""
    prototypes: Prototypes | None = None


def create_history_table(name: str, values: Sequence[Sequence[float]]) -> pd.DataFrame:
    """Return (epoch, value) pairs as one of the tables in `model.history`."""
    return pd.DataFrame(values, columns=["epoch", name]).set_index("epoch")
