"""Reading of protein counts and of the mask of measured entries."""

import logging
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.limits import check_memory
from totalvi._utils.names import format_names, get_indices
from totalvi.data.matrix import NamedMatrix
from totalvi.data.setup import Container, SetupConfig, get_protein_matrix

logger = logging.getLogger(__name__)


def read_protein_mask(
    container: Container, setup: SetupConfig, protein: NamedMatrix, rows: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return `rows` of the mask at `setup.protein_mask_key`, with the columns of `protein`."""
    assert setup.protein_mask_key is not None
    if setup.rna_modality is None:
        mask_setup = replace(setup, protein_key=setup.protein_mask_key, protein_names_key=None)
    else:
        mask_setup = replace(setup, protein_layer=setup.protein_mask_key)
    mask = get_protein_matrix(container, mask_setup)
    if isinstance(mask.values, pd.DataFrame):
        columns = get_indices(
            protein.features, mask.features, error_prefix=f"{mask.location} lacks proteins"
        )
    elif mask.values.shape == protein.values.shape:
        columns = np.arange(len(protein.features))
    else:
        raise ValueError(
            f"{mask.location} must have the shape of {protein.location}, {protein.values.shape}, "
            f"got {mask.values.shape}."
        )
    measured = np.zeros((len(rows), len(columns)), bool)
    for indices, window, window_rows in mask.iterate_windows(rows, will_densify=True):
        values = np.nan_to_num(window.to_csr()[window_rows][:, columns].toarray())
        if not np.isin(values, (0, 1)).all():
            raise ValueError(
                f"{mask.location} must be True where a protein was measured and False elsewhere, "
                f"got {values[~np.isin(values, (0, 1))][0]:g}."
            )
        measured[indices] = values == 1
    return measured


def match_protein_rows(cells: pd.Index, protein: NamedMatrix) -> NDArray[np.intp]:
    """Return the row of `protein` for each of `cells`, or -1, and log the unpaired cells."""
    rows = protein.cells.get_indexer(cells)
    is_paired = rows >= 0
    if not is_paired.any():
        raise ValueError(
            f"RNA and protein have no barcodes in common: RNA has {format_names(cells, 2)}, "
            f"{protein.location} has {format_names(protein.cells, 2)}. Use the same `obs_names` "
            "in both; they often differ by a suffix such as '-1'."
        )
    if n_without_protein := int((~is_paired).sum()):
        logger.warning(
            "%d cells have RNA but no protein row; their proteins are treated as unmeasured.",
            n_without_protein,
        )
    if n_without_rna := len(protein.cells) - int(is_paired.sum()):
        logger.warning(
            "%d cells have protein but no RNA; they are excluded. To keep them, set up with "
            "`keep_protein_only=True`.",
            n_without_rna,
        )
    return rows


def read_proteins(
    container: Container,
    setup: SetupConfig,
    protein: NamedMatrix,
    *,
    names: list[str],
    cells: pd.Index,
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the counts of `cells` and proteins `names`, zero where unmeasured, and the mask.

    An all-true mask is a read-only broadcast view, which takes no memory.
    """
    hint = "Fit fewer cells or proteins; only RNA counts are streamed from disk."
    check_memory(len(cells) * len(names) * 5 // 4, location="The proteins", hint=hint)
    counts = np.zeros((len(cells), len(names)), np.float32)
    columns = protein.features.get_indexer(names)
    is_present = columns >= 0
    if not is_present.any():
        return counts, np.zeros(counts.shape, bool)
    rows = match_protein_rows(cells, protein)
    paired_rows = np.flatnonzero(rows >= 0)
    rows, columns, ignored = rows[paired_rows], columns[is_present], None
    if setup.protein_mask_key is not None:
        ignored = ~read_protein_mask(container, setup, protein, rows)[:, columns]
    # The OS allocates the pages of a zero array only when they are written.
    is_missing = np.zeros(counts.shape, bool)
    is_missing[np.delete(np.arange(len(cells)), paired_rows)] = is_missing[:, ~is_present] = True
    for indices, window, window_rows in protein.iterate_windows(rows, will_densify=True):
        window_counts = window.read_dense_counts(
            window_rows, columns, ignored=None if ignored is None else ignored[indices]
        )
        target_index = (
            paired_rows[indices] if is_present.all() else np.ix_(paired_rows[indices], is_present)
        )
        if (is_nan := np.isnan(window_counts)).any():
            window_counts, is_missing[target_index] = np.where(is_nan, 0, window_counts), is_nan
        counts[target_index] = window_counts
    if not is_missing.any():
        return counts, np.broadcast_to(True, counts.shape)
    return counts, np.logical_not(is_missing, out=is_missing)
