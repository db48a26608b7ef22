"""The locations of counts, covariates and annotations in an AnnData or MuData."""

from totalvi.data.setup._accessors import (
    get_cell_names,
    get_protein_matrix,
    get_rna_matrix,
    has_counts,
    is_on_disk,
)
from totalvi.data.setup._antibody_roles import (
    find_hashtags,
    find_isotype_controls,
    get_protein_var,
    select_modeled_proteins,
)
from totalvi.data.setup._antibody_table import (
    describe_antibodies,
    describe_antigens,
    find_species,
    get_rna_var,
)
from totalvi.data.setup._config import (
    DEFAULT_MODALITY_NAMES,
    Container,
    Keys,
    SetupConfig,
    create_anndata_setup,
    create_mudata_setup,
    find_default_name,
    find_modality,
    is_protein_only,
)
from totalvi.data.setup._discovery import discover_setup
from totalvi.data.setup._obs import (
    copy_column,
    find_obs_columns,
    has_column,
    is_copied_column,
    load_obs_tables,
    read_labels,
    read_numbers,
    read_obs_column,
)
from totalvi.data.setup._stored_setup import find_sample_key, read_stored_setup, record_setup

__all__ = [
    "DEFAULT_MODALITY_NAMES",
    "Container",
    "Keys",
    "SetupConfig",
    "copy_column",
    "create_anndata_setup",
    "create_mudata_setup",
    "describe_antibodies",
    "describe_antigens",
    "discover_setup",
    "find_default_name",
    "find_hashtags",
    "find_isotype_controls",
    "find_modality",
    "find_obs_columns",
    "find_sample_key",
    "find_species",
    "get_cell_names",
    "get_protein_matrix",
    "get_protein_var",
    "get_rna_matrix",
    "get_rna_var",
    "has_column",
    "has_counts",
    "is_copied_column",
    "is_on_disk",
    "is_protein_only",
    "load_obs_tables",
    "read_labels",
    "read_numbers",
    "read_obs_column",
    "read_stored_setup",
    "record_setup",
    "select_modeled_proteins",
]
