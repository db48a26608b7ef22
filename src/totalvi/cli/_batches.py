"""Batch assignment for a command-line input that contains several samples."""

import logging

import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._utils.names import format_label
from totalvi.data import keys
from totalvi.data.setup import has_column, read_obs_column

logger = logging.getLogger(__name__)

_UNASSIGNED_LABEL = "unassigned"
_ORIGINAL_BATCH_KEY = "batch_in_file"


def get_primary_modality(mdata: MuData) -> AnnData:
    """Return the RNA, or the proteins if there is no RNA."""
    return mdata[keys.RNA if keys.RNA in mdata.mod else keys.PROTEIN]


def read_text_column(mdata: MuData, key: str) -> pd.Series:
    """Return a column of `obs` as text or NaN, for the cells with RNA."""
    column = read_obs_column(mdata, key, get_primary_modality(mdata).obs_names, allow_missing=True)
    return column.map(format_label, na_action="ignore").astype("str")


def write_column(mdata: MuData, key: str, labels: pd.Series) -> None:
    """Write `labels` to `mdata.obs`, and to each modality that has a column `key`."""
    for data in (mdata, *(adata for adata in mdata.mod.values() if key in adata.obs)):
        column = labels.reindex(data.obs_names)
        data.obs[key] = column if column.dtype.kind == "f" else column.astype("category")


def has_complete_samples(mdata: MuData) -> bool:
    """Return whether ``obs["sample"]`` assigns a sample to every barcode."""
    return has_column(mdata, keys.SAMPLE) and bool(
        read_text_column(mdata, keys.SAMPLE).notna().all()
    )


def assign_batches(mdata: MuData, input_name: str | None, batch_key: str | None) -> None:
    """Assign one batch to each value of ``obs["sample"]``, and one to cells without a sample.

    Without `batch_key`, the batches are written to ``obs["batch"]``, and split by that column's
    original values. With ``batch_key="sample"``, the missing values of that column are filled in;
    one of several inputs that lacks the column gets `input_name`.
    """
    if not has_column(mdata, keys.SAMPLE):
        if batch_key == keys.SAMPLE and input_name is not None:
            write_column(mdata, keys.SAMPLE, pd.Series(input_name, mdata.obs_names))
        return
    if batch_key not in (None, keys.SAMPLE):
        return
    samples = read_text_column(mdata, keys.SAMPLE)
    labels = samples.fillna(_UNASSIGNED_LABEL)
    if batch_key is None and labels.nunique() == 1:
        return
    if batch_key is None and has_column(mdata, keys.BATCH):
        batches = read_text_column(mdata, keys.BATCH)
        if (labels.groupby(batches).nunique() == 1).all():
            return
        write_column(mdata, _ORIGINAL_BATCH_KEY, batches)
        if (batches.groupby(labels).nunique() > 1).any():
            labels = labels + "-" + batches
    write_column(mdata, batch_key or keys.BATCH, labels)
    logger.info(
        "The %d samples in obs[%r] are fitted as batches; %d cells without a sample get %r.",
        *(samples.nunique(), keys.SAMPLE, samples.isna().sum(), _UNASSIGNED_LABEL),
    )
