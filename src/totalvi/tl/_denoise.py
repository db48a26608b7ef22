"""Protein levels without the antibody background."""

from typing import Any

import pandas as pd

from totalvi.data import keys
from totalvi.model import TOTALVI, DataArgument
from totalvi.tl._common.context import create_context, select_present_proteins
from totalvi.tl._common.writers import check_output_keys, write_protein_tables


def denoise(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    transform_batch: Any = None,
    n_samples: int | None = None,
    given_counts: bool = True,
    key_added: str = keys.DENOISED,
    foreground_key: str = keys.FOREGROUND,
    inplace: bool = True,
) -> tuple[pd.DataFrame, pd.DataFrame] | None:
    """Write each protein's denoised level and its foreground probability.

    The results are written to the layers of the protein modality, or to the `obsm` of an AnnData,
    in the shape of the protein counts. Proteins that the model lacks, and excluded cells, get
    NaN. So do proteins in batches that did not measure them; see :func:`impute`.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells to denoise. Defaults to the model's data.
    transform_batch
        Decode all cells in this batch, or average over several. By default each cell is decoded
        in its own batch, on that batch's count scale.
    n_samples
        The means are at least as accurate as those of this many posterior samples.
    given_counts
        Condition both results on the cell's observed count. If false, they are functions of z
        alone: the paper's (1 - π)βα and 1 - π.
    key_added, foreground_key
        The output keys of the denoised levels and of the foreground probabilities.
    inplace
        If false, return the two tables and write nothing.

    Returns
    -------
    `None`, or with `inplace=False` the denoised levels and the foreground probabilities, as cells x
    proteins.

    Examples
    --------
    >>> denoise(model, mdata)
    >>> mdata["prot"].layers["denoised"].shape
    (300, 8)
    """
    context = create_context(model, mdata, "denoise")
    container = context.container
    denoised, foreground = model.get_denoised_proteins(
        context, transform_batch=transform_batch, given_counts=given_counts, n_samples=n_samples
    )
    if not inplace:
        return denoised, foreground

    setup = context.setup
    check_output_keys(setup, [key_added, foreground_key])
    proteins = select_present_proteins(context)
    denoised, foreground = denoised[proteins], foreground[proteins]
    write_protein_tables(container, setup, {key_added: denoised, foreground_key: foreground})
    return None
