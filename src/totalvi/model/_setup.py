"""Registering data with the model, and with scvi-tools."""

from collections.abc import Mapping
from typing import Any

from anndata import AnnData
from mudata import MuData
from scvi.data import AnnDataManager

from totalvi._utils.names import check_choice
from totalvi.data import Container, Keys
from totalvi.data.setup import create_anndata_setup, create_mudata_setup
from totalvi.model._base import ModelBase
from totalvi.model._prepared_data import prepare_data
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments, create_unsupported_method
from totalvi.model.scvi_interface._manager import create_manager


class SetupMixin(ModelBase):
    """`setup_anndata`, `setup_mudata`, and scvi-tools' data registry."""

    register_manager = create_unsupported_method("Call `setup_anndata` or `setup_mudata`.")
    update_setup_method_args = create_unsupported_method(
        "Set the object up again, and assign `model.adata`."
    )

    @classmethod
    @accept_scvi_arguments
    def setup_anndata(
        cls,
        adata: AnnData,
        protein_expression_obsm_key: str | None = None,
        protein_names_uns_key: str | None = None,
        batch_key: str | None = None,
        *,
        layer: str | None = None,
        categorical_covariate_keys: Keys = None,
        continuous_covariate_keys: Keys = None,
        gene_mask_key: str | None = None,
        protein_mask_key: str | None = None,
        sample_key: str | None = None,
        labels_key: str | None = None,
        unlabeled_category: Any = None,
        keep_protein_only: bool = False,
        isotype_controls: Keys = None,
        ambient: Any = None,
        background_prior: Any = None,
    ) -> None:
        """Validate an AnnData and register it for modeling. The object is not modified.

        Parameters
        ----------
        adata
            Raw RNA counts in `.X` or `layer`, and raw protein counts in `obsm`.
        protein_expression_obsm_key
            The `obsm` entry with the proteins. Required unless it has a standard name, such as
            ``"protein_expression"``. NaN there means not measured.
        protein_names_uns_key
            The `uns` entry with the proteins' names, if the counts are not a DataFrame.
        batch_key
            The column of `obs` with the batch labels.
        layer
            The layer with the RNA counts, if `.X` does not hold them.
        categorical_covariate_keys, continuous_covariate_keys
            Additional columns of `obs` whose effect is removed from the latent space.
        gene_mask_key
            A boolean column of `var` that marks the genes to model. By default, all genes.
        protein_mask_key
            An `obsm` entry that is true where a protein was measured. Counts elsewhere are ignored,
            and no zero is inferred to be unmeasured.
        sample_key
            The column of biological replicates, such as donors, for
            :meth:`differential_expression`. It is not a covariate of the networks.
        labels_key
            A column of cell types, from which the fit also trains a classifier for :meth:`predict`.
        unlabeled_category
            The labels that, like NaN, denote an unlabeled cell. By default placeholders such as
            ``"unknown"``.
        keep_protein_only
            Keep every cell that has protein and no RNA. By default they are kept only if their
            whole batch has no RNA.
        isotype_controls, ambient, background_prior
            As in :meth:`setup_mudata`. The controls are by default those that
            :func:`totalvi.pp.annotate_antibodies` has marked in ``uns["antibodies"]``.

        Examples
        --------
        >>> adata = mdata["rna"].copy()
        >>> adata.obsm["protein_expression"] = mdata["prot"].to_df()
        >>> tv.TOTALVI.setup_anndata(adata, batch_key="batch")
        """
        setup = create_anndata_setup(
            adata,
            protein_expression_obsm_key=protein_expression_obsm_key,
            protein_names_uns_key=protein_names_uns_key,
            batch_key=batch_key,
            layer=layer,
            categorical_covariate_keys=categorical_covariate_keys,
            continuous_covariate_keys=continuous_covariate_keys,
            gene_mask_key=gene_mask_key,
            protein_mask_key=protein_mask_key,
            sample_key=sample_key,
            labels_key=labels_key,
            unlabeled_category=unlabeled_category,
            keep_protein_only=keep_protein_only,
        )
        prepare_data(
            adata,
            setup,
            isotype_controls=isotype_controls,
            ambient=ambient,
            background_prior=background_prior,
        )

    @classmethod
    @accept_scvi_arguments
    def setup_mudata(
        cls,
        mdata: MuData,
        rna_layer: str | None = None,
        protein_layer: str | None = None,
        batch_key: str | None = None,
        *,
        categorical_covariate_keys: Keys = None,
        continuous_covariate_keys: Keys = None,
        modalities: Mapping[str, str | None] | None = None,
        gene_mask_key: str | None = None,
        protein_mask_key: str | None = None,
        sample_key: str | None = None,
        labels_key: str | None = None,
        unlabeled_category: Any = None,
        keep_protein_only: bool = False,
        isotype_controls: Keys = None,
        ambient: Any = None,
        background_prior: Any = None,
    ) -> None:
        """Validate a MuData and register it for modeling. The object is not modified.

        Parameters
        ----------
        mdata
            Raw counts in an RNA and a protein modality. Cells are paired by name.
        rna_layer, protein_layer
            The layers with the counts, if `.X` does not hold them. NaN in protein means not
            measured.
        batch_key
            The column with the batch labels, in the `obs` of `mdata` or of a modality.
        categorical_covariate_keys, continuous_covariate_keys
            Additional columns whose effect is removed from the latent space.
        modalities
            The modality of each argument above, such as ``{"rna_layer": "rna_subset"}``.
            Required only if the modalities have nonstandard names.
        gene_mask_key
            A boolean column of the RNA's `var` that marks the genes to model. By default, all.
        protein_mask_key
            A layer of the proteins that is true where one was measured. Counts elsewhere are
            ignored, and no zero is inferred to be unmeasured.
        sample_key
            The column of biological replicates, such as donors, for
            :meth:`differential_expression`. It is not a covariate of the networks.
        labels_key
            A column of cell types, from which the fit also trains a classifier for :meth:`predict`.
        unlabeled_category
            The labels that, like NaN, denote an unlabeled cell. By default placeholders such as
            ``"unknown"``.
        keep_protein_only
            Keep every cell that has protein and no RNA. By default they are kept only if their
            whole batch has no RNA.
        isotype_controls
            Antibodies without a specific target: names, a mask, or a dict of each antibody's
            control. By default those that are true in the proteins' ``var["isotype_control"]``.
        ambient
            Empty droplets, as an AnnData, a MuData or a droplets x proteins DataFrame, or their
            mean counts as a Series. For several batches, a dict of these, or droplets that have
            the batch column. Each protein's background is then constrained near its ambient level.
        background_prior
            Known mean background counts in cells: a Series or dict by protein, a dict of those
            by batch, or a batch x protein DataFrame. It overrides `ambient`, and may cover a subset
            of the proteins.

        Examples
        --------
        >>> tv.TOTALVI.setup_mudata(mdata, batch_key="batch")
        """
        setup = create_mudata_setup(
            mdata,
            rna_layer=rna_layer,
            protein_layer=protein_layer,
            batch_key=batch_key,
            categorical_covariate_keys=categorical_covariate_keys,
            continuous_covariate_keys=continuous_covariate_keys,
            modalities=modalities,
            gene_mask_key=gene_mask_key,
            protein_mask_key=protein_mask_key,
            sample_key=sample_key,
            labels_key=labels_key,
            unlabeled_category=unlabeled_category,
            keep_protein_only=keep_protein_only,
        )
        prepare_data(
            mdata,
            setup,
            isotype_controls=isotype_controls,
            ambient=ambient,
            background_prior=background_prior,
        )

    @property
    def summary_string(self) -> str:
        """The model's dimensions, configuration and training status."""
        return repr(self)

    @property
    def adata_manager(self) -> AnnDataManager:
        """scvi-tools' registry of the model's aligned copy of the data."""
        return self._manager

    def deregister_manager(self, adata: Container | None = None) -> None:
        """Do nothing: no data is registered beyond the lifetime of the model."""

    def get_anndata_manager(self, adata: Container, required: bool = False) -> AnnDataManager:
        """Return scvi-tools' registry for `adata`, aligned to the model."""
        if adata is self.adata:
            return self._manager
        return create_manager(self.schema, self._resolve_setup(adata), self._read_cells(adata))

    @accept_scvi_arguments
    def transfer_fields(self, adata: Container) -> AnnDataManager:
        """Return :meth:`get_anndata_manager` of `adata`, which is not modified."""
        return self.get_anndata_manager(adata)

    def data_registry(self, registry_key: str) -> Any:
        """Return one field of the model's own cells, such as ``"X"`` or ``"proteins"``.

        Rows follow `obs_names`, and columns the model's features. Unmeasured counts are zero.
        """
        check_choice(registry_key, self._manager.data_registry, description="`registry_key`")
        return self._manager.get_from_registry(registry_key)

    def _validate_anndata(
        self, adata: Container | None = None, copy_if_view: bool = True
    ) -> Container:
        """Validate `adata` for scvi-tools' utilities, without writing its fields into `adata`."""
        return self._create_context(adata).container
