"""Access to the count matrices of an AnnData or MuData."""

import numpy as np
import pandas as pd
from anndata import AnnData

from totalvi._utils.names import check_choice, to_unique_index
from totalvi.data.matrix import NamedMatrix, is_in_memory, load_table
from totalvi.data.setup._config import Container, SetupConfig, is_protein_only


def is_on_disk(container: Container | None) -> bool:
    """Return whether any matrix of `container` is on disk, in backed mode or otherwise."""
    adatas = (
        [container] if isinstance(container, AnnData) else getattr(container, "mod", {}).values()
    )
    matrices = (values for adata in adatas for values in (adata.X, *adata.layers.values()))
    return any(adata.isbacked for adata in adatas) or not all(map(is_in_memory, matrices))


def get_cell_names(container: Container, rna_modality: str | None) -> pd.Index:
    """Return the names that `indices` refers to: `obs_names`, then any other cells with RNA."""
    names = container.obs_names.astype(str).unique()
    if rna_modality not in getattr(container, "mod", ()):
        return names
    # A MuData's `obs_names` is stale after a modality is replaced.
    rna_names = container.mod[rna_modality].obs_names.astype(str)
    return names.append(rna_names[~rna_names.isin(names)])


def _get_unique_names(adata: AnnData, axis: str, location: str) -> pd.Index:
    hint = f"Call `{location}.{axis}_make_unique()`."
    return to_unique_index(getattr(adata, axis), location=f"{location}.{axis}", hint=hint)


def _get_layer_matrix(
    adata: AnnData, layer: str | None, *, location: str, argument: str
) -> NamedMatrix:
    if layer is not None:
        check_choice(layer, adata.layers, description=f"layer of {location}")
    values = adata.X if layer is None else adata.layers[layer]
    if values is None:
        raise ValueError(
            f"{location}.X is None. Pass the layer that holds the counts as `{argument}`."
        )
    return NamedMatrix(
        values,
        cells=_get_unique_names(adata, "obs_names", location),
        features=_get_unique_names(adata, "var_names", location),
        location=f"{location}.X" if layer is None else f"{location}.layers[{layer!r}]",
        owner=adata,
        layer_argument=argument,
    )


def _get_modality_matrix(
    mdata: Container, name: str, layer: str | None, argument: str
) -> NamedMatrix:
    check_choice(name, mdata.mod, description="modality")
    return _get_layer_matrix(mdata.mod[name], layer, location=f"mdata[{name!r}]", argument=argument)


def get_rna_matrix(container: Container, setup: SetupConfig) -> NamedMatrix:
    """Return the RNA counts that `setup` specifies."""
    if setup.rna_modality is None:
        return _get_layer_matrix(container, setup.rna_layer, location="adata", argument="layer")
    if setup.rna_modality not in container.mod and is_protein_only(container):
        no_names = pd.Index([], dtype=str)
        return NamedMatrix(np.empty((0, 0)), no_names, no_names, "the RNA")
    return _get_modality_matrix(container, setup.rna_modality, setup.rna_layer, "rna_layer")


def get_protein_matrix(
    container: Container, setup: SetupConfig, *, optional: bool = False
) -> NamedMatrix:
    """Return the protein counts, or an empty matrix if they are missing and `optional` is true."""
    if optional and setup.protein_key not in setup.get_protein_mapping(container):
        empty_index = pd.Index([], dtype=str)
        return NamedMatrix(np.empty((0, 0)), empty_index, empty_index, "the proteins")
    if setup.rna_modality is not None:
        return _get_modality_matrix(
            container, setup.protein_key, setup.protein_layer, "protein_layer"
        )
    check_choice(setup.protein_key, container.obsm, description="entry of adata.obsm")
    values = load_table(container.obsm[setup.protein_key])
    location = f"adata.obsm[{setup.protein_key!r}]"
    if values.ndim != 2:
        raise ValueError(f"{location} has shape {values.shape}. Store it as cells x proteins.")
    if setup.protein_names_key is not None:
        check_choice(setup.protein_names_key, container.uns, description="entry of adata.uns")
        names = list(container.uns[setup.protein_names_key])
        if len(names) != values.shape[1]:
            raise ValueError(
                f"adata.uns[{setup.protein_names_key!r}] has {len(names)} names for the "
                f"{values.shape[1]} columns of {location}. Provide one name for each column."
            )
        # A DataFrame's labels follow a reordering of its columns; a list in `uns` does not.
        if isinstance(values, pd.DataFrame) and set(values.columns) == set(names):
            names = list(values.columns)
    elif isinstance(values, pd.DataFrame):
        names = list(values.columns)
    else:
        names = [f"{column + 1} of {values.shape[1]}" for column in range(values.shape[1])]
    features = to_unique_index(names, location=f"the proteins of {location}", hint="Rename them.")
    is_named = isinstance(values, pd.DataFrame) or setup.protein_names_key is not None
    cells = _get_unique_names(container, "obs_names", "adata")
    return NamedMatrix(values, cells, features, location, is_named=is_named)


def has_counts(container: Container, setup: SetupConfig) -> bool:
    """Return whether both matrices of `setup` exist, and their first rows are raw counts."""
    if setup.protein_key not in setup.get_protein_mapping(container):
        return False
    layers = [(container, setup.rna_layer)]
    if setup.rna_modality is not None:
        if setup.rna_modality not in container.mod:
            return False
        layers = [
            (container.mod[setup.rna_modality], setup.rna_layer),
            (container.mod[setup.protein_key], setup.protein_layer),
        ]
    if any(adata.X is None if key is None else key not in adata.layers for adata, key in layers):
        return False
    matrices = get_rna_matrix(container, setup), get_protein_matrix(container, setup)
    return all(matrix.starts_with_counts() for matrix in matrices)
