"""The sample of each cell, from barcode suffixes, BD sample tags or ``cellranger multi``."""

import re
from collections.abc import Iterable
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from totalvi.io._locate import get_matrix_path, get_sample_directory
from totalvi.io.formats._matrix_market import read_names
from totalvi.io.formats._text import read_annotations

RUN_SPECIFIC_LABEL = re.compile(r"library\d+(_\d+)?|SampleTag\d+_\w+")
"""Numbered labels that are unique only within a run; other runs reuse them."""
_LIBRARY_SUFFIX = r"^[ACGTN]{8,}[-.](\d+(?:_\d+)?)$"  # "-2" by cellranger aggr, "-1_2" by Seurat.


def read_library_names(matrix: Path) -> list[str]:
    """Return the names that ``cellranger aggr`` assigned to the barcode suffixes 1, 2, etc."""
    if h5py.is_hdf5(matrix):
        with h5py.File(matrix) as file:
            if "library_ids" in file.attrs:
                names = np.atleast_1d(file.attrs["library_ids"])
                return [name.decode() if isinstance(name, bytes) else str(name) for name in names]
    matrix_path = get_matrix_path(matrix)
    directory = matrix_path.parents[1] if matrix_path.parent.name == "count" else matrix_path.parent
    if "bc_matri" in matrix_path.name and (path := directory / "aggregation.csv").is_file():
        table = read_annotations(path)
        return next(
            (table[key].tolist() for key in ("sample_id", "library_id") if key in table), []
        )
    return []


def label_libraries(barcodes: pd.Index, library_names: list[str]) -> pd.Series | None:
    """Label each barcode by its suffix, if all have one and there are several."""
    if not barcodes[:1].str.match(_LIBRARY_SUFFIX).any():
        return None
    suffixes = barcodes.to_series().str.extract(_LIBRARY_SUFFIX, expand=False)
    if suffixes.isna().any() or suffixes.nunique() < 2:
        return None
    labels = {
        str(number): name if library_names.count(name) == 1 else f"{name}-{number}"
        for number, name in enumerate(library_names, 1)
    }
    return suffixes.map(labels) if suffixes.isin(labels).all() else "library" + suffixes


def read_sample_tags(matrix: Path) -> list[pd.Series]:
    """Read BD's ``Sample_Tag_Calls.csv`` files next to `matrix`, indexed by ``Cell_Index``."""
    tables = [
        read_annotations(path)
        for directory in {matrix.parent, get_matrix_path(matrix).parent}
        for path in sorted(directory.glob("[!.]*Sample_Tag_Calls.csv*"))
        if path.suffix in (".csv", ".gz")
    ]
    return [
        table.get("Sample_Name", table["Sample_Tag"])
        .mask(table["Sample_Tag"].isin(["Undetermined", "Multiplet"]))
        .set_axis(table["Cell_Index"])
        for table in tables
    ]


def read_multi_samples(matrices: Iterable[Path]) -> pd.Series | None:
    """Return the sample of each barcode in the per-sample `matrices` of ``cellranger multi``."""
    labels = []
    for matrix in matrices:
        if matrix.suffix == ".h5":
            with h5py.File(matrix) as file:
                barcodes = file["matrix/barcodes"].asstr()[:]
        else:
            paths = sorted(matrix.parent.glob("barcodes.tsv*"))
            barcodes = read_names(paths[0])[0].to_numpy() if paths else []
        if directory := get_sample_directory(matrix):
            labels.append(pd.Series(directory.name, barcodes))
    return pd.concat(labels) if labels else None


def match_sample_tags(barcodes: pd.Index, calls: list[pd.Series]) -> pd.Series | None:
    """Join the `calls` of this run to `barcodes`. Another run shares few cell indices with it."""
    matches = [
        labels.reindex(barcodes)
        for labels in calls
        if 2 * labels.index.isin(barcodes).sum() > min(len(labels), len(barcodes))
    ]
    if not all(labels.equals(matches[0]) for labels in matches):
        raise ValueError(
            f"{len(matches)} Sample_Tag_Calls.csv files in the matrix's directory assign its cells "
            "to different samples. Keep only the file of this run in that directory."
        )
    return matches[0] if matches else None
