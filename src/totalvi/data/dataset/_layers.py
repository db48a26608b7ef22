"""Reading of protein counts and of the layers computed from them, without a model."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from totalvi._utils.names import format_suggestion
from totalvi.data import keys
from totalvi.data.dataset._selection import read_groups
from totalvi.data.matrix import NamedMatrix, load_table
from totalvi.data.setup import (
    Container,
    SetupConfig,
    get_protein_matrix,
)

COUNTS = "counts"
_WRITERS = {
    keys.DENOISED: "denoise",
    keys.FOREGROUND: "denoise",
    keys.STANDARDIZED: "standardize",
    keys.IMPUTED: "impute",
}


def get_protein_layer_names(container: Container, setup: SetupConfig) -> list[str]:
    """Return the protein modality's layers, or for an AnnData its entries of `obsm`."""
    entries = setup.get_protein_mapping(container)
    if setup.protein_key not in entries:
        return []
    layers = entries if setup.rna_modality is None else entries[setup.protein_key].layers
    return [name for name in layers if name is not None]


def get_protein_layer(container: Container, setup: SetupConfig, layer: str) -> NamedMatrix:
    """Return the cells x proteins matrix `layer`. ``"counts"`` selects the fitted counts."""
    names = get_protein_layer_names(container, setup)
    if layer == COUNTS and (setup.protein_layer is not None or layer not in names):
        return get_protein_matrix(container, setup)
    if layer not in names:
        hint = format_suggestion(layer, [COUNTS, *names])
        if layer in _WRITERS:
            hint = f"Call `totalvi.tl.{_WRITERS[layer]}(model, mdata)` first."
        raise ValueError(f"The proteins have no layer {layer!r}. {hint}")
    if setup.rna_modality is not None:
        return get_protein_matrix(container, replace(setup, protein_layer=layer))
    is_named = isinstance(load_table(container.obsm[layer]), pd.DataFrame)
    names_key = None if is_named else setup.protein_names_key
    return get_protein_matrix(
        container, replace(setup, protein_key=layer, protein_names_key=names_key)
    )


def read_protein_layer(
    container: Container, setup: SetupConfig, layer: str, proteins: Sequence[str]
) -> pd.DataFrame:
    """Return `proteins` of `layer` for all cells of `container`, with NaN where not measured."""
    table = get_protein_layer(container, setup, layer).read_columns(proteins)
    if layer == COUNTS and keys.FOREGROUND in get_protein_layer_names(container, setup):
        # Unmeasured counts may be stored as zeros.
        foreground = get_protein_layer(container, setup, keys.FOREGROUND).read_columns(proteins)
        table = table.mask(foreground.isna() & (table == 0))
    return table.reindex(container.obs_names)


def read_batches(container: Container, setup: SetupConfig) -> pd.Series:
    """Return the batch of each cell of `container` as text, or ``""`` if there are no batches."""
    if setup.batch_key is None:
        return pd.Series("", container.obs_names, dtype="category")
    return pd.Series(
        read_groups(container, setup.batch_key, container.obs_names), container.obs_names
    )
