"""File formats, one in each module, and the dispatch by file name."""

from pathlib import Path

import h5py

from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container
from totalvi.io._features import DUPLICATE_NAMES_PATTERN
from totalvi.io.formats._excel import read_workbook
from totalvi.io.formats._matrix_market import MATRIX_FILE, read_matrix_market
from totalvi.io.formats._stores import read_hdf5, read_zarr
from totalvi.io.formats._table import Table, parse_table
from totalvi.io.formats._text import iterate_text_chunks

_HDF5_SUFFIXES = {".h5", ".h5ad", ".h5mu", ".hdf5"}
_UNSUPPORTED_SUFFIX_HINTS = {
    **dict.fromkeys([".xls", ".xlsb", ".ods"], "Save the sheet as .xlsx or CSV."),
    **dict.fromkeys(
        [".rds", ".rda", ".rdata", ".h5seurat", ".loom"],
        "Export the counts as a matrix directory, as .h5mu, or as two tables.",
    ),
}


def open_file(path: Path) -> Container | Table:
    """Return the contents of a file or zarr store, not yet split into modalities."""
    suffix = path.suffix.lower()
    if hint := _UNSUPPORTED_SUFFIX_HINTS.get(suffix):
        raise ValueError(f"Files of type {path.suffix} are not supported. {hint}")
    if suffix in (".gz", ".bz2", ".xz") and Path(path.stem).suffix.lower() in _HDF5_SUFFIXES:
        raise ValueError("A compressed HDF5 file cannot be opened. Decompress it first.")
    with suppress_warnings(f"{DUPLICATE_NAMES_PATTERN}|{MUDATA_WARNING_PATTERN}"):
        if path.is_dir():
            return read_zarr(path)
        if suffix in _HDF5_SUFFIXES or h5py.is_hdf5(path):
            return read_hdf5(path)
        if MATRIX_FILE.fullmatch(path.name):
            return read_matrix_market(path)
    if suffix in (".xlsx", ".xlsm"):
        return read_workbook(path)
    return parse_table(iterate_text_chunks(path))
