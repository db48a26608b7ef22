"""Assignment of cells to samples by their hashtag counts."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.acc import A
from mudata import MuData

from totalvi._antibodies.names import parse_panel
from totalvi._antibodies.roles import parse_flags
from totalvi._utils.names import format_names, get_indices, to_name_list
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.setup import discover_setup, get_protein_matrix, get_protein_var
from totalvi.pp._counts import check_writable, compute_outlier_margin, remove_cells

logger = logging.getLogger(__name__)

NEGATIVE, DOUBLET = "Negative", "Doublet"
# An unused hashtag has a cell's highest count only by chance, and then by a small margin.
_MIN_FOLD_CHANGE, _MIN_CELLS_PER_HASHTAG = 3, 5


def _read_hashtag_counts(data: Container, requested_names: list[str]) -> pd.DataFrame:
    """Return the hashtag counts from the "hto" modality or `obsm` entry, else from the proteins."""
    setup = discover_setup(data, [SetupConfig(keys.HASHTAGS, keys.RNA), SetupConfig(keys.PROTEIN)])
    matrix = get_protein_matrix(data, setup, optional=True)
    names = requested_names or list(matrix.features)
    if not requested_names and setup.protein_key != keys.HASHTAGS:
        var = get_protein_var(data, setup).reindex(matrix.features)
        is_hashtag = pd.Series(
            [antibody.hashtag for antibody in parse_panel(names, var.get("gene_ids"))], names, bool
        )
        if keys.HASHTAG in var:
            is_hashtag = parse_flags(var[keys.HASHTAG]).fillna(is_hashtag).astype(bool)
        names = is_hashtag.index[is_hashtag].tolist()
    if len(names) < 2:
        raise ValueError(
            f"Demultiplexing requires at least 2 hashtags, got {format_names(names)}. Pass their "
            "names as `hashtags`, or read their file with `totalvi.io.read(..., protein=...)`."
        )
    columns = get_indices(names, matrix.features, error_prefix="Unknown names in `hashtags`")
    counts = matrix.read_counts(np.arange(len(matrix.cells)), columns, allow_nan=True).toarray()
    return pd.DataFrame(counts, matrix.cells, names).dropna()


def _drop_unused_hashtags(counts: pd.DataFrame) -> pd.DataFrame:
    """Drop unused hashtags, for which HashSolo would fit a signal distribution to noise."""
    sorted_counts = np.sort(counts.to_numpy(), axis=1)
    has_dominant_hashtag = sorted_counts[:, -1] + 1 > _MIN_FOLD_CHANGE * (sorted_counts[:, -2] + 2)
    n_cells = (
        counts[has_dominant_hashtag]
        .idxmax(axis=1)
        .value_counts()
        .reindex(counts.columns, fill_value=0)
    )
    unused_names = counts.columns[n_cells < _MIN_CELLS_PER_HASHTAG]
    if len(unused_names) > len(counts.columns) - 2:
        raise ValueError(
            f"The hashtags {format_names(unused_names)} are each dominant in fewer than "
            f"{_MIN_CELLS_PER_HASHTAG} cells, which leaves fewer than 2 hashtags. Check that the "
            "sample was hashed, or pass the names of the used hashtags as `hashtags`."
        )
    if len(unused_names):
        logger.warning(
            "Dropped the hashtags %s, which are each dominant in fewer than %d cells.",
            *(format_names(unused_names), _MIN_CELLS_PER_HASHTAG),
        )
    return counts.drop(columns=unused_names)


def _run_hashsolo(counts: pd.DataFrame, priors: tuple[float, float, float]) -> pd.Series:
    import scanpy as sc

    result = sc.pp.hashsolo(
        AnnData(obs=counts[[]], obsm={keys.HASHTAGS: counts}),
        A.obsm[keys.HASHTAGS],
        priors=priors,
        n_noise_barcodes=max(counts.shape[1] - 2, 1),
        out=True,
    )
    calls = result.classification.astype(object)
    return calls.where(_has_signal(counts, calls), NEGATIVE)


def _has_signal(counts: pd.DataFrame, calls: pd.Series) -> pd.Series:
    """Return whether each cell has a hashtag above its level in the other samples' cells.

    HashSolo treats every cell's highest count as signal, so it assigns most unstained cells.
    """
    log_counts, thresholds = np.log1p(counts), pd.Series(0.0, counts.columns)
    for tag, column in log_counts.items():
        positive_values = column[calls == tag]
        background_values = column[calls.isin(counts.columns.drop(tag))]
        if len(positive_values) and len(background_values):
            noise_threshold = background_values.median() + compute_outlier_margin(background_values)
            midpoint = (background_values.median() + positive_values.median()) / 2
            thresholds[tag] = min(
                max(noise_threshold, background_values.median() + np.log(_MIN_FOLD_CHANGE)),
                midpoint,
            )
    return (log_counts > thresholds).any(axis=1)


def _move_hashtags(data: Container, tags: pd.Index) -> None:
    """Move `tags` from the proteins to the "hto" entry, so that they are not modeled."""
    mapping = data.mod if isinstance(data, MuData) else data.obsm
    if keys.HASHTAGS in mapping:
        return
    key = discover_setup(data, [SetupConfig(keys.PROTEIN, keys.RNA)]).protein_key
    antibodies = mapping[key]
    if isinstance(antibodies, pd.DataFrame):
        mapping[keys.HASHTAGS], mapping[key] = antibodies[tags], antibodies.drop(columns=tags)
    elif isinstance(antibodies, AnnData):
        is_tag = antibodies.var_names.isin(tags)
        mapping[keys.HASHTAGS], mapping[key] = (
            antibodies[:, is_tag].copy(),
            antibodies[:, ~is_tag].copy(),
        )
        with suppress_warnings(MUDATA_WARNING_PATTERN):
            data.update()


def demultiplex(
    mdata: Container,
    hashtags: Any = None,
    *,
    priors: tuple[float, float, float] = (0.01, 0.8, 0.19),
    remove: bool = False,
    key_added: str = keys.HASHTAG,
    inplace: bool = True,
) -> pd.Series | None:
    """Label each cell with its hashtag, ``"Doublet"`` or ``"Negative"``, by scanpy's HashSolo.

    A cell is also negative if no hashtag is well above its level in the other samples' cells.
    Run it on one 10x lane at a time, after :func:`filter_cells` if there are empty droplets.

    Parameters
    ----------
    mdata
        Hashtag counts in the modality or `obsm` entry ``"hto"``, or among the proteins, in which
        case they are moved to ``"hto"``.
    hashtags
        The names of the used hashtags, or a dict from hashtag names to sample names. By default,
        all hashtags that are dominant in at least 5 cells.
    priors
        The expected fractions of negatives, singlets and doublets.
    remove
        Remove the doublets and negatives from all modalities.
    key_added
        The column of `obs` for the labels.
    inplace
        If false, return the labels and do not modify `mdata`.

    Returns
    -------
    `None`, or with `inplace=False` each cell's label.

    Examples
    --------
    >>> import totalvi as tv
    >>> adata = tv.datasets.simulate(90, 20, 4)["rna"]
    >>> tags = np.random.default_rng(0).poisson(10 + 500 * np.tile(np.eye(3), (30, 1)))
    >>> adata.obsm["hto"] = pd.DataFrame(tags, adata.obs_names, ["HTO1", "HTO2", "HTO3"])
    >>> demultiplex(adata, inplace=False)[:3].tolist()
    ['HTO1', 'HTO2', 'HTO3']
    """
    if len(priors) != 3 or min(priors) < 0 or not np.isclose(sum(priors), 1):
        raise ValueError(f"`priors` must be 3 non-negative fractions that sum to 1, got {priors}.")
    if inplace:
        check_writable(mdata, removes_cells=remove)
    counts = _read_hashtag_counts(mdata, to_name_list(hashtags))
    calls = _run_hashsolo(_drop_unused_hashtags(counts) if hashtags is None else counts, priors)
    if isinstance(hashtags, Mapping):
        calls = calls.map(lambda call: str(hashtags.get(call, call)))
    calls = calls.reindex(mdata.obs_names, fill_value=NEGATIVE).rename(key_added)
    if not inplace:
        return calls.astype("category")
    is_unassigned = calls.isin([NEGATIVE, DOUBLET])
    if remove:
        if is_unassigned.all():
            raise ValueError("No cell has a single hashtag, so none was removed. Check `hashtags`.")
        remove_cells(mdata, calls.index[is_unassigned])
    _move_hashtags(mdata, counts.columns)
    mdata.obs[key_added] = pd.Categorical(calls[mdata.obs_names])
    logger.info(
        "Assigned %d cells to %d samples in obs[%r]; %d are doublets and %d negative. Removed %d.",
        *((~is_unassigned).sum(), calls[~is_unassigned].nunique(), key_added),
        *((calls == DOUBLET).sum(), (calls == NEGATIVE).sum(), is_unassigned.sum() * remove),
    )
    return None
