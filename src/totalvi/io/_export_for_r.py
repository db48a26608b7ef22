"""Export of counts and results, with an R script that reads them."""

import gzip
import os
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import io, sparse

from totalvi._utils.files import check_not_input, replace_files
from totalvi._utils.input_paths import find_input_paths
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.dataset import (
    COUNTS,
    get_protein_layer,
    get_protein_layer_names,
    read_protein_layer,
)
from totalvi.data.matrix import read_genes
from totalvi.data.setup import get_rna_matrix, load_obs_tables, read_stored_setup

_RESULT_LAYERS = [keys.DENOISED, keys.FOREGROUND, keys.STANDARDIZED, keys.IMPUTED]
_R_CLASSES = {"b": "logical", "i": "numeric", "u": "numeric", "f": "numeric"}
_RNA_FILE, _SCRIPT_FILE = "rna_counts.mtx.gz", "read_totalvi.R"


def _collect_metadata(mdata: Container) -> pd.DataFrame:
    """Return the columns of every `obs`. A modality's has its prefix only if another differs."""
    tables, columns = load_obs_tables(mdata), {}
    prefixes = tuple(filter(None, tables))
    for prefix, table in tables.items():
        for name, column in table.reindex(mdata.obs_names).items():
            if (
                not prefix
                and str(name).startswith(prefixes)
                and any(str(name).removeprefix(other) in tables[other] for other in prefixes)
            ):
                continue  # MuData's copy of a modality's column.
            if name not in columns:
                columns[name] = column
            elif not column.astype(object).equals(columns[name].astype(object)):
                columns[f"{prefix}{name}"] = column
    return pd.DataFrame(columns, mdata.obs_names).convert_dtypes()


def _describe_columns(metadata: pd.DataFrame) -> pd.DataFrame:
    """Return each column's R class, with a row for each level of a factor."""
    rows = []
    for name, dtype in metadata.dtypes.items():
        if isinstance(dtype, pd.CategoricalDtype) and len(dtype.categories):
            rows += [(name, "factor", level) for level in dtype.categories]
        else:
            rows.append((name, _R_CLASSES.get(dtype.kind, "character"), ""))
    return pd.DataFrame(rows, columns=["column", "class", "level"], dtype=object)


def _iterate_matrices(mdata: Container, setup: SetupConfig) -> Iterator[tuple[str, str, str]]:
    """Yield the kind, the key and the R name of each protein layer and embedding."""
    layers = get_protein_layer_names(mdata, setup)
    if setup.protein_key in setup.get_protein_mapping(mdata):
        yield "protein", COUNTS, "ADT"
    yield from (("protein", layer, layer) for layer in _RESULT_LAYERS if layer in layers)
    for key, values in mdata.obsm.items():
        if key.startswith("X_") and not sparse.issparse(values):
            yield "embedding", key, key.removeprefix("X_")


def _read_matrix(mdata: Container, setup: SetupConfig, kind: str, key: str) -> pd.DataFrame:
    if kind == "embedding":
        return pd.DataFrame(np.asarray(mdata.obsm[key], np.float32))
    return read_protein_layer(
        mdata, setup, key, list(get_protein_layer(mdata, setup, key).features)
    )


def export_for_r(
    mdata: Container,
    directory: str | os.PathLike[str],
    *,
    rna_layer: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the counts and results, and an R script that reads them.

    In R, ``source("DIRECTORY/read_totalvi.R")`` defines ``read_seurat("DIRECTORY")`` and
    ``read_sce("DIRECTORY")``. Both return the RNA and protein counts, the denoised, foreground,
    standardized and imputed layers, the columns of `obs`, and the entries of `obsm` that start with
    ``X_``. Unmeasured proteins are NA. Cells without RNA have zero counts, and ``has_rna`` false.

    Parameters
    ----------
    mdata
        The data, with any results of :mod:`totalvi.tl`.
    directory
        The output directory. Files of other names in it are kept.
    rna_layer
        The layer with the RNA counts. By default that of the fit.
    overwrite
        Whether to replace an earlier export.

    Returns
    -------
    The path of the R script.

    Examples
    --------
    >>> export_for_r(mdata, "for_r").name
    'read_totalvi.R'
    """
    setup, directory = read_stored_setup(mdata), Path(directory).expanduser()
    setup = setup if rna_layer is None else replace(setup, rna_layer=rna_layer)
    matrices = pd.DataFrame(_iterate_matrices(mdata, setup), columns=["kind", "key", "name"])
    matrices["file"] = matrices["kind"] + "_" + (matrices.index + 1).astype(str) + ".csv.gz"
    table_files = [f"{name}.csv.gz" for name in ("cells", "columns", "genes", "matrices")]
    paths = [
        directory / name for name in (*table_files, *matrices["file"], _RNA_FILE, _SCRIPT_FILE)
    ]
    for path in paths:
        check_not_input(path, find_input_paths(mdata), argument="`directory`")
        if path.exists() and not overwrite:
            raise FileExistsError(
                f"{path} already exists. Choose another `directory`, or pass `overwrite=True`."
            )
    rna, metadata = get_rna_matrix(mdata, setup), _collect_metadata(mdata)
    cell_indices = mdata.obs_names.get_indexer(rna.cells)
    rows = np.flatnonzero(cell_indices >= 0)
    counts = sparse.coo_array(read_genes(rna, rows, np.arange(len(rna.features)))[:])
    counts = sparse.coo_array(
        (counts.data.astype(np.int64), (counts.col, cell_indices[rows][counts.row])),
        (len(rna.features), mdata.n_obs),
    )
    if len(rows) < mdata.n_obs:
        metadata["has_rna"] = mdata.obs_names.isin(rna.cells)
    tables = [
        metadata.reset_index(names="", allow_duplicates=True),
        _describe_columns(metadata),
        pd.DataFrame({"gene": rna.features}),
        matrices,
    ]
    with replace_files(paths) as temporary_paths:

        def write_table(table: pd.DataFrame, name: str) -> None:
            compression = {"method": "gzip", "compresslevel": 1}
            table.to_csv(temporary_paths[directory / name], index=False, compression=compression)

        for table, name in zip(tables, table_files, strict=True):
            write_table(table, name)
        for row in matrices.itertuples():
            write_table(_read_matrix(mdata, setup, row.kind, row.key), row.file)
        with gzip.open(temporary_paths[directory / _RNA_FILE], "wb", compresslevel=1) as file:
            io.mmwrite(file, counts, symmetry="general")
        script = (files(__package__) / _SCRIPT_FILE).read_bytes()
        temporary_paths[directory / _SCRIPT_FILE].write_bytes(script)
    return directory / _SCRIPT_FILE
