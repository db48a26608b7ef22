"""A registry of setups that neither modifies nor strongly references their containers."""

import weakref

from anndata import AnnData
from mudata import MuData

from totalvi.data import Container, SetupConfig
from totalvi.data.matrix import DiskRows

_SETUPS_BY_ID: dict[int, tuple[SetupConfig, DiskRows | None]] = {}


def register_setup(container: Container, setup: SetupConfig, disk_rows: DiskRows | None) -> None:
    """Store `setup`, and keep the cached `disk_rows` alive, for the lifetime of `container`."""
    if id(container) not in _SETUPS_BY_ID:
        weakref.finalize(container, _SETUPS_BY_ID.pop, id(container), None)
    _SETUPS_BY_ID[id(container)] = setup, disk_rows


def is_set_up(container: Container) -> bool:
    """Return whether `container`, compared by identity, has been set up."""
    return id(container) in _SETUPS_BY_ID


def get_setup(container: Container) -> SetupConfig:
    """Return the latest setup of `container`, compared by identity."""
    if not isinstance(container, AnnData | MuData):
        raise TypeError(f"`adata` must be an AnnData or a MuData, got {type(container).__name__}.")
    if not is_set_up(container):
        method_name = "setup_mudata" if isinstance(container, MuData) else "setup_anndata"
        raise ValueError(
            f"Call `TOTALVI.{method_name}` on `adata` first. A copy or subset needs its own setup."
        )
    return _SETUPS_BY_ID[id(container)][0]
