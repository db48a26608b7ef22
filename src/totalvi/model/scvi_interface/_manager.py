"""scvi-tools' `AnnDataManager` for a model's aligned copy of the data."""

from dataclasses import asdict
from typing import Any

import pandas as pd
import rich.pretty  # noqa: F401  # scvi-tools prints the setup with it, without importing it
from anndata import AnnData
from scipy import sparse
from scvi import REGISTRY_KEYS
from scvi.data import AnnDataManager, fields

from totalvi._utils.limits import check_memory
from totalvi._utils.warning_filters import suppress_warnings
from totalvi.data import CellArrays, CellData, Schema, SetupConfig
from totalvi.data.matrix import DiskRows


class _AlignedDataManager(AnnDataManager):
    """A manager that never returns the placeholder values of :func:`_create_adata_view`."""

    cells: CellData | None

    def get_from_registry(self, registry_key: str) -> Any:
        if self.cells is None:
            raise ValueError("This model was loaded without data. Set `model.adata` first.")
        rna = self.cells.arrays.rna
        if registry_key == REGISTRY_KEYS.X_KEY and isinstance(rna, DiskRows):
            check_memory(4 * rna.nnz, location="Reading the RNA counts", hint="Use fewer cells.")
            return sparse.csr_matrix(rna[:])
        return super().get_from_registry(registry_key)


def get_setup_arguments(setup: SetupConfig) -> dict[str, Any]:
    """Return the fields of `setup`, and their values under the setup methods' argument names."""
    arguments = asdict(setup) | {
        "categorical_covariate_keys": setup.categorical_keys or None,
        "continuous_covariate_keys": setup.continuous_keys or None,
    }
    if setup.rna_modality is None:
        return arguments | {
            "layer": setup.rna_layer,
            "protein_expression_obsm_key": setup.protein_key,
            "protein_names_uns_key": setup.protein_names_key,
        }
    modalities = {"rna_layer": setup.rna_modality, "protein_layer": setup.protein_key}
    return arguments | {"modalities": modalities}


def _create_adata_view(schema: Schema, setup: SetupConfig, cells: CellData | None) -> AnnData:
    """Wrap the aligned arrays, not copies of them, in an AnnData.

    Without cells it has one blank row, since scvi-tools' fields need one. RNA on disk is blank.
    """
    arrays = cells.arrays if cells else CellArrays.create_empty(schema)
    is_on_disk = isinstance(arrays.rna, DiskRows)
    view = AnnData(
        sparse.csr_matrix(arrays.rna.shape if is_on_disk else arrays.rna),
        obs=pd.DataFrame(index=cells.names if cells else ["blank"]),
        var=pd.DataFrame(index=schema.genes),
        obsm={"protein": arrays.protein},
        uns={"protein_names": schema.proteins},
    )
    for index, key in enumerate([setup.batch_key or "_batch", *setup.categorical_keys]):
        levels = pd.Index(schema.levels[index] + (cells.unknown_levels[index][1] if cells else []))
        view.obs[key] = pd.Categorical.from_codes(arrays.level_codes[:, index], levels)
    for index, key in enumerate(setup.continuous_keys):
        mean, standard_deviation = schema.continuous_scaling[index][:2]
        view.obs[key] = arrays.continuous[:, index].astype(float) * standard_deviation + mean
    return view


def create_manager(schema: Schema, setup: SetupConfig, cells: CellData | None) -> AnnDataManager:
    """Register `cells`, or only the names in `schema`, with scvi-tools."""
    method_name = "setup_anndata" if setup.rna_modality is None else "setup_mudata"
    manager = _AlignedDataManager(
        [
            fields.LayerField(
                REGISTRY_KEYS.X_KEY, None, is_count_data=False, correct_data_format=False
            ),
            fields.ObsmField(
                REGISTRY_KEYS.PROTEIN_EXP_KEY,
                "protein",
                colnames_uns_key="protein_names",
                correct_data_format=False,
            ),
            fields.CategoricalObsField(REGISTRY_KEYS.BATCH_KEY, setup.batch_key or "_batch"),
            fields.CategoricalJointObsField(
                REGISTRY_KEYS.CAT_COVS_KEY, setup.categorical_keys or None
            ),
            fields.NumericalJointObsField(
                REGISTRY_KEYS.CONT_COVS_KEY, setup.continuous_keys or None
            ),
        ],
        setup_method_args={
            "model_name": "TOTALVI",
            "setup_method_name": method_name,
            "setup_args": get_setup_arguments(setup),
        },
    )
    manager.cells = cells
    with suppress_warnings("Category .* has fewer than 3 cells", logger="scvi"):
        manager.register_fields(_create_adata_view(schema, setup, cells))
    return manager
