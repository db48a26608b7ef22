"""Writing cells x proteins results into a user's object, by name."""

import logging
from collections.abc import Mapping
from typing import Any

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, SetupConfig
from totalvi.data.keys import RNA_IMPUTED
from totalvi.data.setup import get_protein_matrix, get_rna_matrix, is_on_disk, record_setup
from totalvi.model import TOTALVI
from totalvi.tl._common.latent_space import record_latent_space

logger = logging.getLogger(__name__)


def write_latent(model: TOTALVI, mdata: Container, key: str) -> None:
    """Write the latent representation of the model's own cells; cells without RNA get NaN."""
    latent = pd.DataFrame(model.get_latent_representation(), index=model.obs_names)
    mdata.obsm[key] = latent.reindex(mdata.obs_names).to_numpy(copy=True)
    if model.schema.has_missing_rna and model.schema.genes:
        mdata.obs[RNA_IMPUTED] = model.is_rna_imputed.reindex(mdata.obs_names, fill_value=False)
    record_latent_space(model, mdata, key, latent)
    record_setup(mdata, model.setup)
    logger.debug("Wrote the latent representation to obsm[%r].", key)


def check_output_keys(setup: SetupConfig, keys: list[str], *, in_obsm: bool = False) -> None:
    """Raise if `keys` has duplicates, or the key of the protein counts or of their mask."""
    if setup.rna_modality is None:
        reserved_keys = [setup.protein_key, setup.protein_mask_key]
    else:
        reserved_keys = [] if in_obsm else [setup.protein_layer, setup.protein_mask_key]
    for key in keys:
        if key in reserved_keys:
            raise ValueError(f"{key!r} holds the protein counts. Choose another `key_added`.")
        if keys.count(key) > 1:
            raise ValueError(f"Two results have the same output key {key!r}. Use distinct keys.")


def _create_unmeasured_block(
    template: AnnData, cells: pd.Index, proteins: pd.Index, mask_key: Any
) -> AnnData:
    """Return a block with the layers of `template`: False in masks, and NaN elsewhere."""
    shape = (len(cells), len(proteins))

    def create_fill_array(values: Any, *, is_mask: bool = False) -> Any:
        if is_mask or values.dtype == bool:
            return np.zeros(shape, values.dtype)
        return np.full(shape, np.nan, np.float32)

    return AnnData(
        None if template.X is None else create_fill_array(template.X),
        obs=pd.DataFrame(index=cells),
        var=pd.DataFrame(index=proteins),
        layers={
            key: create_fill_array(values, is_mask=key == mask_key)
            for key, values in template.layers.items()
            if key is not None
        },
    )


def _pad_protein_modality(
    mdata: MuData, setup: SetupConfig, cells: pd.Index, proteins: pd.Index
) -> AnnData:
    """Return the protein modality, with unmeasured rows and columns for the names it lacks."""
    protein = mdata.mod.get(setup.protein_key)
    if protein is None:
        return _create_unmeasured_block(AnnData(np.zeros((0, 0))), cells, proteins, None)
    options = {"join": "outer", "merge": "first", "uns_merge": "first", "pairwise": True}
    mask_key, raw = setup.protein_mask_key, protein.raw and protein.raw.to_adata()
    if len(missing_names := proteins[~proteins.isin(protein.var_names)]):
        columns = _create_unmeasured_block(protein, protein.obs_names, missing_names, mask_key)
        protein = anndata.concat([protein, columns], axis=1, **options)
    if len(missing_names := cells[~cells.isin(protein.obs_names)]):
        rows = _create_unmeasured_block(protein, missing_names, protein.var_names, mask_key)
        if raw is not None:
            rows.raw = _create_unmeasured_block(raw, missing_names, raw.var_names, None)
            protein.raw = raw
        protein = anndata.concat([protein, rows], **options)
        return protein[mdata.obs_names[mdata.obs_names.isin(protein.obs_names)]].copy()
    if raw is not None:
        protein.raw = raw
    return protein


def write_protein_tables(
    mdata: Container, setup: SetupConfig, tables: Mapping[str, pd.DataFrame], *, pad: bool = False
) -> None:
    """Write tables of the same cells and proteins to the protein layers, or to an AnnData's `obsm`.

    With `pad`, cells and proteins that the object lacks are added as unmeasured. Without it, such
    cells are skipped. Entries that the tables lack are NaN, or false.
    """
    cells, proteins = next(iter(tables.values())).axes
    protein = get_protein_matrix(mdata, setup, optional=True)
    has_proteins = proteins.isin(protein.features).all()
    has_cells = (cells.isin(get_rna_matrix(mdata, setup).cells) | cells.isin(protein.cells)).all()
    if not has_cells or not (has_proteins or pad):
        raise ValueError(
            "Cells or proteins have been renamed or removed since the fit. Pass the object as "
            "`mdata`, with the model's protein names, or use `inplace=False`."
        )
    if setup.rna_modality is None:
        destination, rows = mdata.obsm, mdata.obs_names
        columns = protein.features.append(proteins[~proteins.isin(protein.features)])
        as_dataframe = isinstance(protein.values, pd.DataFrame) or not has_proteins
    else:
        if pad and not (has_proteins and cells.isin(protein.cells).all()):
            if mdata.is_view or is_on_disk(mdata):
                raise ValueError(
                    "`mdata` is a view or is backed, so rows or columns cannot be added to its "
                    "protein modality. Pass a copy in memory, or use `inplace=False`."
                )
            mdata.mod[setup.protein_key] = _pad_protein_modality(mdata, setup, cells, proteins)
            boolean_columns = mdata.var.select_dtypes(bool).columns
            with suppress_warnings(MUDATA_WARNING_PATTERN):
                mdata.update()
            # New proteins add NaN to these columns, and the resulting dtype cannot be written.
            for key in boolean_columns.intersection(mdata.var.select_dtypes(exclude=bool).columns):
                mdata.var[key] = mdata.var[key].astype("boolean")
        modality = mdata.mod[setup.protein_key]
        destination, rows, columns = modality.layers, modality.obs_names, modality.var_names
        as_dataframe = False
    for key, table in tables.items():
        fill_value = False if (table.dtypes == "bool").all() else np.nan
        aligned = table.reindex(index=rows, columns=columns, fill_value=fill_value)
        values = aligned.to_numpy()
        values.flags.writeable = True  # The tables are temporary, so this view needs no copy.
        destination[key] = aligned if as_dataframe else values
    record_setup(mdata, setup)
    location = "obsm" if setup.rna_modality is None else "the protein layers"
    logger.debug("Wrote %s to %s.", ", ".join(map(repr, tables)), location)
