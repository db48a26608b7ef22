"""Conversion of an AnnData or MuData to RNA and protein modalities with aligned rows."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray

from totalvi.data import Container, SetupConfig
from totalvi.data.dataset import match_protein_rows, read_protein_mask
from totalvi.data.matrix import load_table
from totalvi.data.setup import (
    discover_setup,
    get_protein_matrix,
    get_protein_var,
    get_rna_matrix,
    is_protein_only,
)


class Sample(NamedTuple):
    """The two modalities, and the setup that locates them in the input."""

    rna: AnnData
    """Its `obs` has the cell annotations of both modalities and of the container.
    It has no columns if the sample has no RNA. Matrices on disk stay there."""
    protein: AnnData
    """Dense, with the same rows. It has no columns if the sample has no proteins."""
    setup: SetupConfig


def _merge_obs(sample: Container, setup: SetupConfig, rna: AnnData) -> pd.DataFrame:
    """Merge the `obs` of a MuData and its two modalities, without mudata's prefixed copies."""
    if setup.rna_modality is None:
        return load_table(rna.obs).copy()
    prefixed_columns = [
        f"{name}:{key}" for name, modality in sample.mod.items() for key in modality.obs
    ]
    tables = {"mdata_": sample.obs.drop(columns=prefixed_columns, errors="ignore")}
    if setup.protein_key in sample.mod:
        tables["prot_"] = sample.mod[setup.protein_key].obs
    obs = load_table(rna.obs).copy()
    for prefix, table in tables.items():
        for key, column in table.reindex(obs.index).items():
            if key not in obs:
                obs[key] = column
            elif (column.astype(object) != obs[key].astype(object))[column.notna()].any():
                obs[prefix + key] = column
    return obs


def convert_to_sample(sample: Container, requested_setup: SetupConfig) -> Sample:
    """Find the counts under the keys of `requested_setup` or the defaults, and align the rows."""
    setup = discover_setup(sample, [requested_setup])
    if isinstance(sample, MuData) and is_protein_only(sample):
        cells = get_protein_matrix(sample, setup).cells
        source_rna = AnnData(np.empty((len(cells), 0)), pd.DataFrame(index=cells))
    else:
        cells = get_rna_matrix(sample, setup).cells
        source_rna = sample if setup.rna_modality is None else sample.mod[setup.rna_modality]
    rna = AnnData(
        source_rna.X,
        obs=_merge_obs(sample, setup, source_rna),
        var=load_table(source_rna.var).copy(),
        layers={key: values for key, values in source_rna.layers.items() if key is not None},
    )
    counts = get_protein_matrix(sample, setup, optional=True)
    if not counts.is_named:
        raise ValueError(f"{counts.location} has no protein names. Store it as a DataFrame.")
    rows = match_protein_rows(cells, counts) if len(counts.features) else np.full(len(cells), -1)

    is_paired = rows >= 0
    is_measured = (
        read_protein_mask(sample, setup, counts, rows[is_paired])
        if setup.protein_mask_key
        else True
    )

    def densify_matrix(matrix: Any) -> NDArray[np.float32]:
        values = np.full((len(cells), len(matrix.features)), np.nan, np.float32)
        if values.size:
            values[is_paired] = np.where(
                is_measured, matrix.to_csr()[rows[is_paired]].toarray(), np.nan
            )
        return values

    protein = AnnData(
        densify_matrix(counts), obs=rna.obs[[]], var=pd.DataFrame(index=counts.features)
    )
    if len(counts.features):
        protein.var = get_protein_var(sample, setup).reindex(counts.features)
    if counts.owner is not None:
        for key in set(counts.owner.layers) - {None, setup.protein_mask_key}:
            protein.layers[key] = densify_matrix(
                get_protein_matrix(sample, replace(setup, protein_layer=key))
            )
    return Sample(rna, protein, setup)
