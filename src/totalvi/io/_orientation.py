"""Inference of whether a table has cells in its rows or in its columns."""

import re

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from totalvi._antibodies.antigens import load_antigens
from totalvi._utils.names import format_names
from totalvi._utils.warning_filters import suppress_warnings
from totalvi.io._barcodes import normalize_barcodes
from totalvi.io._features import DUPLICATE_NAMES_PATTERN, has_antibody_names
from totalvi.io.formats._table import Table

_MAX_SAMPLED_NAMES = 500


def _is_known_feature(names: pd.Index) -> np.ndarray:
    table = load_antigens()
    known_names = pd.Index([*table.index, *table["human"], *table["mouse"]]).str.upper()
    feature_pattern = r"ENS[A-Z]*G\d|MT-|RP[LS]\d+$|(GENE|PROTEIN|ADT)[_-]?\d+$|.*\|PABO$|UNMAPPED$"
    return names.str.upper().isin(known_names) | names.str.upper().str.match(feature_pattern)


def _compute_barcode_fraction(names: pd.Index) -> float:
    """Return the mean fraction of a name that is nucleotides. A name like "cell_7" scores 1."""
    sampled_names = names[:: len(names) // _MAX_SAMPLED_NAMES + 1]
    matches = (re.search(r"[ACGT]{8,}|^(?i:cell)[\W_]?\d+.*|^\d+$", name) for name in sampled_names)
    return float(np.mean([len(match[0]) / len(match.string) if match else 0 for match in matches]))


def _has_cells_in_rows(table: Table, other_barcodes: list[pd.Index]) -> bool:
    axes = table.rows, table.columns
    n_features = [_is_known_feature(axis).sum() for axis in axes]
    n_shared = [
        max(
            (
                normalize_barcodes(axis).isin(normalize_barcodes(other)).sum()
                for other in other_barcodes
            ),
            default=0,
        )
        for axis in axes
    ]
    # Genes and antibodies share names too, such as CD4.
    n_shared = [
        shared_count * (shared_count > 2 * feature_count)
        for shared_count, feature_count in zip(n_shared, n_features, strict=True)
    ]
    barcode_fractions = [_compute_barcode_fraction(axis) for axis in axes]
    for evidence in (
        n_shared[0] - n_shared[1],
        n_features[1] - n_features[0],
        np.trunc(10 * (barcode_fractions[0] - barcode_fractions[1])),
        int(has_antibody_names(axes[1])) - int(has_antibody_names(axes[0])),
        bool(re.search("cell|barcode", table.corner, re.IGNORECASE))
        - bool(re.search("gene|feature|protein|antibody", table.corner, re.IGNORECASE)),
    ):
        if evidence:
            return bool(evidence > 0)
    raise ValueError(
        f"Cannot infer whether the rows ({format_names(axes[0], 2)}) or the columns "
        f"({format_names(axes[1], 2)}) are the cells. Name the first column 'barcode' or 'gene'."
    )


def convert_table_to_anndata(table: Table, other_barcodes: list[pd.Index]) -> AnnData:
    """Return `table` with cells as rows. Overlap with `other_barcodes` is the first criterion."""
    values, cells, features = table.values, table.rows, table.columns
    is_data_column = re.search("[ACGT]{8}", table.corner) or (
        table.corner and _is_known_feature(pd.Index([table.corner]))[0]
    )
    if is_data_column and table.rows.str.fullmatch(r"\d+(\.0+)?").all():
        raise ValueError(
            f"The first column, {table.corner!r}, contains counts, so the rows have no names. "
            "Save the table with its row names."
        )
    if not _has_cells_in_rows(table, other_barcodes):
        values, cells, features = values.T, features, cells
    with suppress_warnings(DUPLICATE_NAMES_PATTERN):
        return AnnData(
            sparse.csr_matrix(values), pd.DataFrame(index=cells), pd.DataFrame(index=features)
        )
