"""Matrix Market files, with the name files of Cell Ranger, bustools, alevin-fry and Parse."""

import csv
import re
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from anndata import AnnData
from scipy import io, sparse

from totalvi._utils.limits import check_memory, check_size
from totalvi.data import keys
from totalvi.io.formats._text import MEMORY_HINT, iterate_text_chunks, read_annotations

MATRIX_FILE = re.compile(r"(.*?)(matrix)?\.mtx(\.gz)?", re.IGNORECASE)
NAMES_FILE = re.compile(
    r".*(barcodes|features|genes(\.names)?|quants_mat_(rows|cols)|cell_metadata)"
    r"\.(tsv|txt|csv)(\.gz)?",
    re.IGNORECASE,
)
_PARSE_MATRIX = re.compile(r"(.*)(?:count_matrix|DGE)\.mtx(?:\.gz)?", re.IGNORECASE)
_ALEVIN_MATRIX = re.compile(r"(.*quants_mat)\.mtx(?:\.gz)?", re.IGNORECASE)
_PEAK_VALUES_PER_ENTRY = 8  # In units of 4 bytes: SciPy's COO arrays, and the CSR copies.


class _Axes(NamedTuple):
    obs: pd.DataFrame
    var: pd.DataFrame
    cells_in_rows: bool
    """The pipeline's convention, which determines the orientation of a square matrix."""


def _find_sibling(matrix: Path, stems: list[str], suffixes: str = "tsv txt") -> Path | None:
    files = {file.name.casefold(): file for file in matrix.parent.iterdir()}
    names = (
        f"{stem}.{suffix}{compression}".casefold()
        for stem in stems
        for suffix in suffixes.split()
        for compression in (".gz", "")
    )
    return next((files[name] for name in names if name in files), None)


def _require_sibling(matrix: Path, stems: list[str], suffixes: str = "tsv txt") -> Path:
    if (file := _find_sibling(matrix, stems, suffixes)) is None:
        name = f"{stems[0]}.{suffixes.split()[0]}"
        raise ValueError(f"{name}(.gz) is missing from the directory of {matrix.name}. Add it.")
    return file


def read_names(path: Path) -> pd.DataFrame:
    """Read a tab-separated file of barcodes or features, which has no header."""
    return read_annotations(path, sep="\t", header=None, quoting=csv.QUOTE_NONE)


def _read_index(path: Path) -> pd.DataFrame:
    return pd.DataFrame(index=read_names(path)[0].to_numpy())


def _make_var(names: pd.Series, ids: pd.Series) -> pd.DataFrame:
    return pd.DataFrame({"gene_ids": ids.to_numpy()}, names.mask(names == "", ids).to_numpy())


def _read_parse_axes(matrix: Path, cell_file: Path, prefix: str) -> _Axes:
    cells = read_annotations(cell_file)
    gene_file = _require_sibling(matrix, [f"{prefix}all_genes", f"{prefix}genes"], "csv")
    genes = read_annotations(gene_file)
    if "bc_wells" not in cells or not {"gene_id", "gene_name"} <= set(genes):
        raise ValueError(
            f"{cell_file.name} must have the column 'bc_wells', and {gene_file.name} the columns "
            "'gene_id' and 'gene_name', as Parse Biosciences' pipeline writes them."
        )
    obs = pd.DataFrame(index=cells["bc_wells"].to_numpy())
    if "sample" in cells and cells["sample"].nunique() > 1:
        obs[keys.SAMPLE] = pd.Categorical(cells["sample"].mask(cells["sample"] == ""))
    return _Axes(obs, _make_var(genes["gene_name"], genes["gene_id"]), cells_in_rows=True)


def _read_mex_axes(matrix: Path, prefix: str) -> _Axes:
    barcode_file = _require_sibling(matrix, [f"{prefix}barcodes"])
    features = read_names(_require_sibling(matrix, [f"{prefix}features", f"{prefix}genes"]))
    if symbol_file := _find_sibling(matrix, [f"{prefix}genes.names"], "txt"):
        symbols = read_annotations(symbol_file, sep="\t", names=[0], skip_blank_lines=False)[0]
        if len(symbols) != len(features):
            raise ValueError(
                f"{symbol_file.name} has {len(symbols):,} names for {len(features):,} genes. "
                "The file is truncated, or is from another run."
            )
        features[1] = symbols
    var = _make_var(features[1], features[0]) if 1 in features else features.set_index(0)
    if 2 in features:
        var["feature_types"] = features[2].to_numpy()
    is_bustools = "cells_x_" in prefix or ".barcodes.txt" in barcode_file.name
    return _Axes(_read_index(barcode_file), var.rename_axis(None), cells_in_rows=is_bustools)


def _read_axes(matrix: Path) -> _Axes:
    if match := _ALEVIN_MATRIX.fullmatch(matrix.name):
        files = [_require_sibling(matrix, [match[1] + axis], "txt") for axis in ("_rows", "_cols")]
        return _Axes(_read_index(files[0]), _read_index(files[1]), cells_in_rows=True)
    if match := _PARSE_MATRIX.fullmatch(matrix.name):
        cell_file = _find_sibling(matrix, [f"{match[1]}cell_metadata"], "csv")
        if cell_file is not None:
            return _read_parse_axes(matrix, cell_file, match[1])
    # kb's cells_x_genes.total.mtx and cells_x_genes.mature.mtx share their name files.
    if match := re.match(r".*cells_x_\w+\.", matrix.name):
        return _read_mex_axes(matrix, match[0])
    prefix = MATRIX_FILE.sub(lambda match: match[1] + "." * (not match[2]), matrix.name)
    return _read_mex_axes(matrix, prefix)


def _sum_splicing_states(adata: AnnData) -> AnnData:
    """Sum the spliced, ``-U`` and ``-A`` columns that alevin-fry writes in USA mode."""
    gene_count = adata.n_vars // 3
    genes = adata.var_names[:gene_count]
    if not adata.var_names.equals(genes.append([genes + "-U", genes + "-A"])):
        return adata
    summation = sparse.vstack([sparse.identity(gene_count, "float32")] * 3, format="csr")
    return AnnData((adata.X @ summation).sorted_indices(), adata.obs, adata.var[:gene_count].copy())


def read_matrix_market(path: Path) -> AnnData:
    """Read a matrix and its name files. scanpy's reader supports only Cell Ranger's layout."""
    with closing(iterate_text_chunks(path)) as chunks:
        next(chunks, None)  # SciPy reads the header without a limit on the line length.
    row_count, column_count, entry_count = io.mminfo(path)[:3]
    if entry_count > row_count * column_count:
        raise ValueError(
            f"The header declares {entry_count:,} entries, and the limit for a {row_count:,} x "
            f"{column_count:,} matrix is {row_count * column_count:,}. The file is corrupt; copy "
            "or download it again."
        )
    check_size(entry_count, "stored counts", location="The matrix")
    check_memory(_PEAK_VALUES_PER_ENTRY * entry_count, location="The matrix", hint=MEMORY_HINT)
    obs, var, cells_in_rows = _read_axes(path)
    if sorted([row_count, column_count]) != sorted([len(obs), len(var)]):
        raise ValueError(
            f"The matrix has {row_count:,} rows and {column_count:,} columns, but there are "
            f"{len(var):,} features and {len(obs):,} barcodes. A file is truncated, "
            "has a header, or is from another run."
        )
    if row_count != column_count:
        cells_in_rows = row_count == len(obs)
    try:
        values = io.mmread(path, spmatrix=False)
    except (ValueError, OverflowError) as error:
        raise OSError(error) from error
    adata = AnnData(
        sparse.csr_matrix(values if cells_in_rows else values.T, dtype="float32"), obs, var
    )
    return _sum_splicing_states(adata) if _ALEVIN_MATRIX.fullmatch(path.name) else adata
