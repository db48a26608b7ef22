"""Discovery of the counts in an object that is not set up and may have no protein."""

from collections.abc import Iterable, Sequence

from anndata import AnnData
from mudata import MuData

from totalvi.data import keys
from totalvi.data.setup._config import (
    DEFAULT_MODALITY_NAMES,
    Container,
    SetupConfig,
    find_default_name,
    find_modality,
)
from totalvi.data.setup._obs import has_column


def discover_setup(container: Container, candidate_setups: Sequence[SetupConfig]) -> SetupConfig:
    """Resolve each key from its values in `candidate_setups`, then from the default names.

    A missing layer falls back to `.X`, and a missing batch column or mask to `None`.
    """
    if not isinstance(container, AnnData | MuData):
        raise TypeError(f"The data must be an AnnData or a MuData, got {type(container).__name__}.")
    is_mudata = isinstance(container, MuData)
    entries = container.mod if is_mudata else container.obsm

    def find_first_present(field: str, available_names: Iterable[object]) -> str | None:
        names = (getattr(setup, field) for setup in candidate_setups)
        return next((name for name in names if name is not None and name in available_names), None)

    def resolve_column_key(key: str) -> str:
        return key if has_column(container, key) else key.rpartition(":")[2]

    protein_key = find_first_present("protein_key", entries)
    if protein_key is None and any(
        name.casefold() in DEFAULT_MODALITY_NAMES["protein"] for name in entries
    ):
        protein_key = find_default_name(
            "protein", entries, location="the entries", argument="`protein_key`"
        )
    rna_modality, rna, protein_layers = None, container, ()
    if is_mudata:
        rna_modality = find_first_present("rna_modality", entries) or find_modality(
            container, "rna_layer", None
        )
        rna = entries.get(rna_modality, AnnData())
        protein_layers = entries[protein_key].layers if protein_key else ()
    batch_keys = (
        resolve_column_key(setup.batch_key) for setup in candidate_setups if setup.batch_key
    )
    return SetupConfig(
        protein_key=protein_key or (keys.PROTEIN if is_mudata else keys.PROTEIN_IN_OBSM),
        rna_modality=rna_modality,
        rna_layer=find_first_present("rna_layer", rna.layers),
        protein_layer=find_first_present("protein_layer", protein_layers),
        protein_names_key=None
        if is_mudata
        else find_first_present("protein_names_key", container.uns),
        batch_key=next((key for key in batch_keys if has_column(container, key)), None),
        categorical_keys=[resolve_column_key(key) for key in candidate_setups[0].categorical_keys],
        continuous_keys=[resolve_column_key(key) for key in candidate_setups[0].continuous_keys],
        keep_protein_only=candidate_setups[0].keep_protein_only,
        zeros_are_counts=candidate_setups[0].zeros_are_counts,
        protein_mask_key=find_first_present(
            "protein_mask_key", protein_layers if is_mudata else entries
        ),
    )
