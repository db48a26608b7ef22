"""Splitting the contents of a file into RNA, protein and hashtags."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._utils.limits import check_size
from totalvi._utils.names import format_names
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.setup import (
    DEFAULT_MODALITY_NAMES,
    discover_setup,
    get_protein_matrix,
    get_protein_var,
)
from totalvi.io._features import find_feature_types, split_antibodies, split_features
from totalvi.io._orientation import convert_table_to_anndata
from totalvi.io.formats._table import Table

logger = logging.getLogger(__name__)

_MAX_PANELS = 10


def _split_mudata(mdata: MuData) -> dict[str, AnnData]:
    modalities: dict[str, AnnData] = {}
    for name, adata in mdata.mod.items():
        if name.casefold() in DEFAULT_MODALITY_NAMES["protein"]:
            new_modalities = split_antibodies(adata)
        elif name.casefold() in DEFAULT_MODALITY_NAMES["RNA"]:
            has_feature_types = find_feature_types(adata.var) is not None and len(mdata.mod) == 1
            new_modalities = split_features(adata) if has_feature_types else {keys.RNA: adata}
        else:
            new_modalities = {keys.HASHTAGS if name.casefold() == keys.HASHTAGS else name: adata}
        if duplicates := sorted(new_modalities.keys() & modalities.keys() - {keys.HASHTAGS}):
            raise ValueError(
                f"Two of the modalities {format_names(mdata.mod)} map to {duplicates[0]!r}. "
                "Rename one."
            )
        modalities |= new_modalities
    if keys.RNA not in modalities and modalities.keys() - {keys.PROTEIN, keys.HASHTAGS}:
        raise ValueError(
            f"No modality is named 'rna', got {format_names(mdata.mod)}. Rename the RNA modality."
        )
    return modalities


def _extract_obsm_antibodies(adata: AnnData) -> dict[str, AnnData]:
    default_setup = SetupConfig(keys.PROTEIN_IN_OBSM, protein_names_key="protein_names")
    setup = discover_setup(adata, [default_setup])
    if isinstance(adata.obsm[setup.protein_key], pd.DataFrame):
        setup = SetupConfig(setup.protein_key)
    counts = get_protein_matrix(adata, setup)
    if not counts.is_named:
        raise ValueError(
            f"{counts.location} has no protein names. Store it as a DataFrame, or list them in "
            "uns['protein_names']."
        )
    var = get_protein_var(adata, setup).reindex(counts.features)
    values = adata.obsm.pop(setup.protein_key)
    if isinstance(values, pd.DataFrame):
        values = values.to_numpy(np.float32, na_value=np.nan)
    return split_antibodies(AnnData(values, adata.obs[[]], var))


def _has_scattered_nans(protein: AnnData) -> bool:
    """Return whether the NaN entries have more than `_MAX_PANELS` distinct row patterns."""
    return len(np.unique(np.isnan(protein.X.toarray()), axis=0)) > _MAX_PANELS


def split_modalities(
    content: Container | Table, other_barcodes: list[pd.Index], *, as_protein: bool = False
) -> dict[str, AnnData]:
    """Split `content` by modality. `other_barcodes`, from other files, orient a table."""
    if isinstance(content, MuData):
        return _split_mudata(content)
    adata = (
        convert_table_to_anndata(content, other_barcodes) if isinstance(content, Table) else content
    )
    check_size(adata.n_obs, "cells", location="The file")
    if not adata.obs_names.is_unique:
        raise ValueError(
            "The file has duplicate barcodes: "
            f"{format_names(adata.obs_names[adata.obs_names.duplicated()])}. If they are from "
            "different samples, add the sample name to each."
        )
    has_obsm_proteins = any(
        name.casefold() in DEFAULT_MODALITY_NAMES["protein"] for name in adata.obsm
    )
    modalities = (
        {keys.RNA: adata} | _extract_obsm_antibodies(adata)
        if has_obsm_proteins
        else split_features(adata, as_protein=as_protein)
    )
    for name, values in adata.obsm.items():
        if isinstance(values, pd.DataFrame) and name.casefold() in (keys.HASHTAGS, "htos"):
            modalities[keys.HASHTAGS] = AnnData(values.astype(np.float32))
        elif isinstance(values, pd.DataFrame) and keys.PROTEIN not in modalities:
            logger.warning(
                "If obsm[%r] contains the proteins, rename it 'protein_expression'.", name
            )
    for name, modality in modalities.items() if isinstance(content, Table) else ():
        if len(nan_columns := modality.X.indices[np.isnan(modality.X.data)]):
            feature_label = "gene" if name == keys.RNA else "antibody"
            first_name = modality.var_names[nan_columns[0]]
            has_no_zero = modality.X.nnz == modality.n_obs * modality.n_vars
            # In a table without zeros, scattered empty fields probably represent zeros.
            if name == keys.RNA or (has_no_zero and _has_scattered_nans(modality)):
                raise ValueError(
                    f"The table has empty or NA counts of the {feature_label} {first_name!r}. "
                    "Write zero counts as 0, and check that the file is not truncated."
                )
            logger.warning(
                "%d empty or NA antibody counts are treated as unmeasured.", len(nan_columns)
            )
    return modalities


def describe_modalities(modalities: dict[str, AnnData]) -> str:
    """Summarize the features of each modality for a message."""
    feature_labels = {keys.RNA: "genes", keys.PROTEIN: "antibodies", keys.HASHTAGS: "hashtags"}
    descriptions = [
        f"{adata.n_vars:,} {feature_labels.get(name, name)} ({format_names(adata.var_names[:2])})"
        for name, adata in modalities.items()
    ]
    return " and ".join(descriptions) or "no gene or antibody"
