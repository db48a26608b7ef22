"""Chunked export of denoised expression that does not fit in memory."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._utils.files import check_free_space, check_not_input, write_atomically
from totalvi._utils.hdf5 import create_hdf5
from totalvi._utils.input_paths import find_input_paths
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import keys
from totalvi.model import TOTALVI, DataArgument
from totalvi.tl._common.context import create_context

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 2**24  # The number of matrix entries in a chunk.
_DENSE_ARRAY = {"encoding-type": "array", "encoding-version": "0.2.0"}


def write_denoised(
    model: TOTALVI,
    path: str | os.PathLike[str],
    mdata: DataArgument = None,
    *,
    indices: Any = None,
    transform_batch: Any = None,
    gene_list: Any = None,
    library_size: Any = 1,
    given_counts: bool = True,
    overwrite: bool = False,
) -> None:
    """Stream denoised RNA and protein to an .h5mu file, one chunk of cells at a time.

    Each modality's `X` is the result of :meth:`~totalvi.TOTALVI.get_normalized_expression`, and the
    proteins have the layer ``"foreground"``. Open it with ``totalvi.io.read(path, backed=True)``.

    Parameters
    ----------
    model
        A trained model.
    path
        The output path, which must end in ``.h5mu``. The file is written atomically.
    mdata, indices
        The cells. Defaults to all cells of the model's data.
    transform_batch, gene_list, library_size, given_counts
        As in that method. ``gene_list=[]`` omits the RNA.
    overwrite
        Replace an existing file, unless it is an input of the model or of `mdata`.

    Examples
    --------
    >>> write_denoised(model, "denoised.h5mu")
    >>> tv.io.read("denoised.h5mu", backed=True)["rna"].X[:10].shape
    (10, 60)
    """
    context = create_context(model, mdata, "write_denoised")
    container = context.container
    output_path = Path(path).expanduser()
    check_not_input(output_path, find_input_paths(model.adata, container))
    if output_path.suffix.lower() != ".h5mu":
        raise ValueError(
            f"`path` must end in .h5mu, got {output_path.name!r}: `write_denoised` writes a MuData "
            "in HDF5. For a CSV file, call `to_csv` on a table of "
            "`model.get_normalized_expression`."
        )
    if output_path.exists() and not overwrite:
        raise FileExistsError(
            f"{output_path} already exists. Choose another `path`, or pass `overwrite=True`."
        )

    def decode_chunk(names: pd.Index) -> dict[str, pd.DataFrame]:
        query_kwargs = {"adata": context, "indices": names, "transform_batch": transform_batch}
        rna, _ = model.get_normalized_expression(
            **query_kwargs, gene_list=gene_list, protein_list=[], library_size=library_size
        )
        protein, foreground = model.get_denoised_proteins(**query_kwargs, given_counts=given_counts)
        tables = {"rna/X": rna, "prot/X": protein, f"prot/layers/{keys.FOREGROUND}": foreground}
        return {
            dataset_path: pd.DataFrame(table)
            for dataset_path, table in tables.items()
            if table.shape[1]
        }

    with ExitStack() as stack:
        names = context.cells.names[context.select_rows(indices)].unique()
        columns = {
            dataset_path: table.columns for dataset_path, table in decode_chunk(names[:1]).items()
        }
        n_features = sum(map(len, columns.values()))
        check_free_space(output_path, np.float32().itemsize * n_features * len(names))
        temporary_path = stack.enter_context(write_atomically(output_path))
        empty_modalities = {
            name: AnnData(
                obs=pd.DataFrame(index=names), var=pd.DataFrame(index=columns[dataset_path])
            )
            for name in (keys.RNA, keys.PROTEIN)
            if (dataset_path := f"{name}/X") in columns
        }
        with suppress_warnings(MUDATA_WARNING_PATTERN):
            writer = stack.enter_context(create_hdf5(temporary_path, MuData(empty_modalities)))
        for key, features in columns.items():
            shape = len(names), len(features)
            writer.root.create_dataset(f"mod/{key}", shape, np.float32).attrs.update(_DENSE_ARRAY)
        with suppress_warnings(logger="totalvi", level=logging.ERROR):
            for start in range(0, len(names), cells_per_chunk := _CHUNK_SIZE // n_features + 1):
                for key, table in decode_chunk(names[start : start + cells_per_chunk]).items():
                    writer.write_rows(f"mod/{key}", start, table.to_numpy())
    logger.debug("Wrote %s.", output_path)
