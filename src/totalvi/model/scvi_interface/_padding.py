"""`prepare_query_anndata` and `prepare_query_mudata`, for scripts written for scvi-tools."""

import os
from typing import Any, Self

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from scipy import sparse

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data.dataset import check_shared_genes
from totalvi.data.setup import discover_setup, is_on_disk
from totalvi.model._base import ModelBase
from totalvi.model._mapping import resolve_reference


def _pad_genes(rna: AnnData, genes: pd.Index) -> AnnData:
    if is_on_disk(rna):
        raise ValueError("A query on disk cannot be padded. Pass it directly to `load_query_data`.")
    check_shared_genes(genes, rna.var_names, owner="the reference", other="the query")
    missing_genes = genes.difference(rna.var_names)

    def create_zeros(template: Any) -> Any:
        zero_matrix = sparse.csr_matrix((rna.n_obs, len(missing_genes)), dtype=template.dtype)
        return (
            zero_matrix
            if sparse.issparse(template)
            else np.zeros(zero_matrix.shape, template.dtype)
        )

    padded = rna
    if len(missing_genes):
        layers = {
            key: create_zeros(values) for key, values in rna.layers.items() if key is not None
        }
        padding = AnnData(
            None if rna.X is None else create_zeros(rna.X),
            rna.obs[[]],
            pd.DataFrame(index=missing_genes),
            layers=layers,
        )
        options = {"join": "outer", "merge": "first", "uns_merge": "first"}
        padded = anndata.concat([rna, padding], axis=1, **options)
        padded.obsp, padded.raw = rna.obsp, rna.raw and rna.raw.to_adata()
    return padded[:, genes].copy()


class PaddingMixin(ModelBase):
    """Padding a query to the genes of its reference."""

    @classmethod
    @add_shared_parameters
    def prepare_query_anndata(
        cls,
        adata: AnnData,
        reference_model: str | os.PathLike[str] | Self,
        return_reference_var_names: bool = False,
        inplace: bool = True,
    ) -> AnnData | pd.Index | None:
        """Align `adata` to the reference's genes: drop extra genes, and zero-fill missing ones.

        :meth:`load_query_data` does not require this, and identifies the missing genes exactly
        without it. With `return_reference_var_names=True`, only return the reference's genes.

        Parameters
        ----------
        adata
            The query.
        inplace
            If false, return an aligned copy.

        Returns
        -------
        `None`, the aligned copy, or the reference's genes.

        Examples
        --------
        >>> tv.TOTALVI.prepare_query_anndata(mdata["rna"][:, 5:], model, inplace=False).n_vars
        60
        """
        genes = resolve_reference(cls, reference_model).get_var_names()
        if return_reference_var_names:
            return genes
        padded = _pad_genes(adata, genes)
        if not inplace:
            return padded
        adata._init_as_actual(padded)  # As scvi-tools does; anndata has no public API for it.
        return None

    @classmethod
    @add_shared_parameters
    def prepare_query_mudata(
        cls,
        mdata: MuData,
        reference_model: str | os.PathLike[str] | Self,
        return_reference_var_names: bool = False,
        inplace: bool = True,
    ) -> MuData | dict[str, pd.Index] | None:
        """Apply :meth:`prepare_query_anndata` to the RNA modality. Proteins are not modified.

        Parameters
        ----------
        mdata
            The query.
        inplace
            If false, return an aligned copy.

        Returns
        -------
        `None`, the aligned copy, or the reference's features by modality.

        Examples
        --------
        >>> list(tv.TOTALVI.prepare_query_mudata(mdata, model, return_reference_var_names=True))
        ['rna', 'prot']
        """
        reference = resolve_reference(cls, reference_model)
        setup, genes = discover_setup(mdata, [reference.setup]), reference.get_var_names()
        rna_modality = str(setup.rna_modality)
        if return_reference_var_names:
            return {rna_modality: genes, setup.protein_key: pd.Index(reference.schema.proteins)}
        padded = _pad_genes(mdata.mod[rna_modality], genes)
        with suppress_warnings(MUDATA_WARNING_PATTERN):
            target = mdata if inplace else mdata.copy()
            target.mod[rna_modality] = padded
            target.update()
        return None if inplace else target
