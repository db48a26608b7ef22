"""The paper's public data, downloaded once and cached."""

import os
from pathlib import Path
from typing import Literal

import pooch
from mudata import MuData
from scipy import sparse

from totalvi import io
from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import keys

OptionalPath = str | os.PathLike[str] | None

_SCVERSE_URL = "https://exampledata.scverse.org/scvi-tools/"
_MALT_URL = "https://cf.10xgenomics.com/samples/cell-exp/3.0.0/malt_10k_protein_v3/"
# The subclusters that the authors annotated as doublets or as cells of low quality.
_OUTLIER_SUBCLUSTERS = ["16,0", "17", "19", "21", "23", "24,0", "24,2", "25", "29"]


def _fetch_dataset(base_url: str, file_name: str, directory: OptionalPath) -> MuData:
    path = Path(directory or pooch.os_cache("totalvi")).expanduser() / file_name
    try:
        pooch.retrieve(base_url + file_name, None, fname=file_name, path=path.parent)
    except OSError as error:
        raise OSError(
            f"Could not download {base_url}{file_name}. Check the connection, or save it as {path}."
        ) from error
    mdata = io.read(path)
    mdata[keys.RNA].X = sparse.csr_matrix(mdata[keys.RNA].X)
    return mdata


@add_shared_parameters
def pbmc10k(save_path: OptionalPath = None) -> MuData:
    """Return 10x Genomics' PBMC10k as the paper's authors filtered it: 6,855 cells, 14 proteins.

    It is downloaded once to `save_path`, by default the user's cache directory.

    Returns
    -------
    The raw counts, in the modalities ``rna`` and ``prot``.

    Examples
    --------
    >>> mdata = tv.datasets.pbmc10k()  # doctest: +SKIP
    """
    return _fetch_dataset(_SCVERSE_URL, "pbmc_10k_protein_v3.h5ad", save_path)


@add_shared_parameters
def pbmc5k(save_path: OptionalPath = None) -> MuData:
    """Return 10x Genomics' PBMC5k as the paper's authors filtered it: 3,994 cells, 29 proteins.

    It is downloaded once to `save_path`, by default the user's cache directory.

    Returns
    -------
    The raw counts, in the modalities ``rna`` and ``prot``.

    Examples
    --------
    >>> mdata = tv.datasets.pbmc5k()  # doctest: +SKIP
    """
    return _fetch_dataset(_SCVERSE_URL, "pbmc_5k_protein_v3.h5ad", save_path)


@add_shared_parameters
def malt(save_path: OptionalPath = None) -> MuData:
    """Return 10x Genomics' MALT tumor as Cell Ranger wrote it, before the paper's filters.

    It is downloaded once to `save_path`, by default the user's cache directory.

    Returns
    -------
    The raw counts, in the modalities ``rna`` and ``prot``.

    Examples
    --------
    >>> mdata = tv.datasets.malt()  # doctest: +SKIP
    >>> tv.pp.filter_cells(mdata)  # doctest: +SKIP
    """
    return _fetch_dataset(_MALT_URL, "malt_10k_protein_v3_filtered_feature_bc_matrix.h5", save_path)


def spleen_lymph(
    save_path: OptionalPath = None,
    *,
    join: Literal["union", "intersection"] = "union",
    remove_outliers: bool = True,
) -> MuData:
    """Return the paper's mouse spleen and lymph nodes, SLN-all, with its authors' cell types.

    The RNA's `obs` has ``batch``, ``panel``, ``tissue`` and ``cell_types``.

    Parameters
    ----------
    save_path
        The directory to download it to, once. By default the user's cache directory.
    join
        Keep the proteins of either panel, with NaN where not measured, or those of both.
    remove_outliers
        Remove the clusters that the authors annotated as doublets or low-quality cells.

    Returns
    -------
    The raw counts, in the modalities ``rna`` and ``prot``.

    Examples
    --------
    >>> mdata = tv.datasets.spleen_lymph(join="intersection")  # doctest: +SKIP
    """
    panels = {
        f"SLN{size}": _fetch_dataset(_SCVERSE_URL, f"sln_{size}.h5ad", save_path)
        for size in (111, 208)
    }
    mdata = io.concat(panels, join=join, batch_key="panel")
    if not remove_outliers:
        return mdata
    with suppress_warnings(MUDATA_WARNING_PATTERN):
        return mdata[~mdata[keys.RNA].obs["leiden_subclusters"].isin(_OUTLIER_SUBCLUSTERS)].copy()
