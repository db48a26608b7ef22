"""Joining separate files by barcode."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.limits import check_memory
from totalvi._utils.names import format_names
from totalvi.io.formats._text import MEMORY_HINT

logger = logging.getLogger(__name__)

# Two unrelated 10x runs share up to a few percent of their barcodes.
_MIN_OVERLAP_FRACTION = 0.1
# One or two reagents, such as tetramers, can be zero in most cells.
_MIN_ANTIBODIES_FOR_COVERAGE = 3


def normalize_barcodes(barcodes: pd.Index) -> pd.Index:
    """Convert R's "." to "-", and remove a final "-1". Other suffixes identify other runs."""
    return barcodes.str.upper().str.replace(".", "-", regex=False).str.removesuffix("-1")


def match_barcodes(barcodes: pd.Index, requested: pd.Index) -> NDArray[np.intp]:
    """Return the index in `barcodes` of each `requested` barcode, or -1."""
    indices = barcodes.get_indexer(requested)
    if (indices < 0).any():
        normalized, normalized_requested = (
            normalize_barcodes(barcodes),
            normalize_barcodes(requested),
        )
        if normalized.is_unique and normalized_requested.is_unique:
            return normalized.get_indexer(normalized_requested)
    return indices


def align_barcodes(adata: AnnData, barcodes: pd.Index, file_name: str) -> AnnData:
    """Return the rows of `adata` for the RNA's `barcodes`, in their order and spelling."""
    indices = match_barcodes(adata.obs_names, barcodes)
    is_shared = indices >= 0
    shared_count = is_shared.sum()
    if not shared_count > _MIN_OVERLAP_FRACTION * min(len(barcodes), adata.n_obs):
        raise ValueError(
            f"The RNA and {file_name} have {f'only {shared_count:,}' if shared_count else 'no'} "
            f"barcodes in common: the RNA has {len(barcodes):,}, such as "
            f"{format_names(barcodes[:2])}, and the file has {adata.n_obs:,}, such as "
            f"{format_names(adata.obs_names[:2])}. Check that both are from the same sample, with "
            "the same prefix or suffix. TotalSeq-B barcodes from CITE-seq-Count must first be "
            "translated to the RNA barcodes."
        )
    logger.warning(
        "%s has %d of the RNA's %d barcodes. Dropped its %d other barcodes.",
        *(file_name, shared_count, len(barcodes), adata.n_obs - shared_count),
    )
    aligned = adata[indices[is_shared]].copy()
    aligned.obs_names = barcodes[is_shared]
    return aligned


def _get_matrices(adata: AnnData) -> dict[str | None, Any]:
    """Return the layers by name, and `X` under `None` if it is set."""
    return {key: values for key, values in adata.layers.items() if values is not None}


def get_counts(adata: AnnData) -> Any:
    """Return the layer "counts" if there is one, else `X`, which may be `None`."""
    return adata.layers.get("counts", adata.X)


def merge_antibodies(tables: list[AnnData], barcodes: pd.Index) -> AnnData:
    """Merge `tables` by barcode and protein name. Entries that are in no table are NaN."""
    if len(tables) == 1:
        return tables[0]
    var = pd.concat([table.var for table in tables])
    var = var[~var.index.duplicated()].dropna(axis=1)
    layer_names = {key for table in tables for key in _get_matrices(table)}
    shape = len(barcodes), len(var)
    check_memory(len(layer_names) * shape[0] * shape[1], location="`protein`", hint=MEMORY_HINT)
    layers = {key: np.full(shape, np.nan, np.float32) for key in layer_names}
    for table in tables:
        index = np.ix_(
            barcodes.get_indexer(table.obs_names), var.index.get_indexer(table.var_names)
        )
        matrices = _get_matrices(table)
        for key, merged in layers.items():
            if len(duplicates := table.var_names[~np.isnan(merged[index]).all(0)]):
                raise ValueError(
                    f"Two files in `protein` have counts of {format_names(duplicates)} for the "
                    "same cells. Pass one of them, or read each sample and use `totalvi.io.concat`."
                )
            # A file with one matrix, such as a table, supplies it to every layer.
            values = matrices.get(
                key, next(iter(matrices.values())) if len(matrices) == 1 else None
            )
            if values is None:
                raise ValueError(
                    f"Not all files in `protein` have {'`X`' if key is None else repr(key)}. "
                    "Save them with the same layers, or with only the counts."
                )
            merged[index] = values.toarray() if sparse.issparse(values) else values
    is_covered = np.any([~np.isnan(values).all(1) for values in layers.values()], axis=0)
    layers = {key: values[is_covered] for key, values in layers.items()}
    obs = pd.DataFrame(index=barcodes[is_covered])
    return AnnData(layers.pop(None, None), obs, var, layers=layers)


def check_antibody_coverage(adata: AnnData, cells: pd.Index, paths: list[Path]) -> None:
    """Raise if most `cells` have no antibody count, as with an untranslated whitelist."""
    counts = get_counts(adata)
    if counts is None or adata.n_vars < _MIN_ANTIBODIES_FOR_COVERAGE:
        return
    totals = np.asarray(abs(counts[adata.obs_names.isin(cells)]).sum(1)).ravel()
    if 2 * (zero_count := (totals == 0).sum()) > len(totals):
        raise ValueError(
            f"Most cells have no antibody count in {format_names(paths)}: {zero_count:,} of "
            f"{len(totals):,}. The barcodes may need translation: TotalSeq-B barcodes differ from "
            "the RNA's, so rerun CITE-seq-Count with a translated whitelist, and translate its "
            "barcodes back. If those cells were not stained, remove them from the file."
        )
