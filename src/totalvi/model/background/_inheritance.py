"""A record of the background in the user's object, which a fit of a subset of its cells inherits.

A subset has no negative cells for its own markers, so it cannot estimate their background.
"""

import logging
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from totalvi.data import CellData, Container, SetupConfig, keys
from totalvi.data.matrix import load_table
from totalvi.model.background._lowest_population import Array
from totalvi.model.background._sample import predict_binding
from totalvi.model.posterior._sampler import Posterior
from totalvi.module import BATCH_TABLES, TotalVIModule

logger = logging.getLogger(__name__)


class InheritedBackground(NamedTuple):
    """An earlier fit's calibration, aligned to the cells and proteins of a subset."""

    binding: Array
    batch: NDArray[np.intp]
    """Each cell's batch in the earlier fit."""
    loading: Array
    """NaN for proteins that the earlier fit lacked."""
    tables: dict[str, Array]
    """Batches of the earlier fit x proteins, with NaN for proteins that it lacked."""


def _get_record_adata(container: Container, setup: SetupConfig) -> AnnData | None:
    """Return the AnnData whose `obsm` and `uns` hold the record."""
    return container if setup.rna_modality is None else container.mod.get(setup.protein_key)


def find_inherited_background(
    container: Container, setup: SetupConfig, cells: CellData
) -> InheritedBackground | None:
    """Return the record in `container`, if `cells` are a proper subset of its fit's cells."""
    adata = _get_record_adata(container, setup)
    if adata is None or keys.BACKGROUND not in adata.uns or keys.BACKGROUND not in adata.obsm:
        return None
    record = adata.uns[keys.BACKGROUND]
    values = pd.DataFrame(np.asarray(load_table(adata.obsm[keys.BACKGROUND])), adata.obs_names)
    fit_id, batch, binding, recorded_total = values.reindex(cells.names).to_numpy(float).T
    has_counts = cells.arrays.measured.any(1)
    if has_counts.sum() >= record["cell_count"] or (fit_id[has_counts] != record["fit_id"]).any():
        return None
    columns = pd.Index(record["proteins"]).get_indexer(cells.schema.proteins)
    has_all_proteins = (columns >= 0).sum() == len(record["proteins"])
    current_total = cells.arrays.protein.sum(1, np.float64, where=columns >= 0)
    if has_all_proteins and (current_total != recorded_total)[has_counts].any():
        return None  # The counts have changed.

    def align_proteins(table: NDArray[np.generic]) -> Array:
        return np.where(columns >= 0, np.asarray(table, float)[..., columns], np.nan)

    tables = {name: align_proteins(record[name]) for name in BATCH_TABLES}
    batch = np.nan_to_num(batch).astype(np.intp)
    return InheritedBackground(binding, batch, align_proteins(record["loading"]), tables)


def report_inheritance(setup: SetupConfig) -> None:
    """Log that the background is inherited, and how to prevent that."""
    location = "adata" if setup.rna_modality is None else f"mdata[{setup.protein_key!r}]"
    logger.info(
        "These cells are a subset of an earlier fit, whose protein background is kept. To estimate "
        "it from these cells alone, delete `%s.uns[%r]`.",
        location,
        keys.BACKGROUND,
    )


def write_background_record(
    module: TotalVIModule, container: Container, setup: SetupConfig, cells: CellData
) -> None:
    """Write the module's calibration to `container`, unless it has that of a larger fit."""
    calibration, adata = module.protein_decoder.calibration, _get_record_adata(container, setup)
    rows = np.flatnonzero(cells.arrays.measured.any(1))
    if calibration is None or adata is None or not len(rows):
        return
    if find_inherited_background(container, setup, cells) is not None:
        return
    fit_id = int(cells.counts_digest[:12], 16)
    columns = [
        np.full(len(rows), fit_id),
        cells.arrays.batch_index[rows],
        predict_binding(Posterior(module, cells, rows)),
        cells.arrays.protein.sum(1, np.float64)[rows],
    ]
    values = pd.DataFrame(np.column_stack(columns), cells.names[rows])
    adata.obsm[keys.BACKGROUND] = values.reindex(adata.obs_names).to_numpy(copy=True)
    adata.uns[keys.BACKGROUND] = {
        "fit_id": fit_id,
        "cell_count": len(rows),
        "batches": np.array(cells.schema.batches, object),
        "proteins": np.array(cells.schema.proteins, object),
        **{
            name: calibration.get_buffer(name).cpu().numpy().copy()
            for name in ("loading", *BATCH_TABLES)
        },
    }
