"""Validation of the `model` and `mdata` arguments of the tools."""

import pandas as pd
from anndata import AnnData
from mudata import MuData

from totalvi._utils.names import format_names
from totalvi.data.setup import find_hashtags, get_protein_matrix
from totalvi.model import TOTALVI, DataArgument, DataContext, read_context


def check_model(model: object, function: str) -> None:
    """Raise a TypeError if `model` is not a TOTALVI, as when the arguments are swapped."""
    if not isinstance(model, TOTALVI):
        raise TypeError(
            f"The first argument of `{function}` must be a model from `totalvi.tl.fit`, got "
            f"{type(model).__name__}."
        )


def create_context(model: TOTALVI, mdata: DataArgument, function: str) -> DataContext:
    """Validate the first two arguments of the tool `function`, and read the cells."""
    check_model(model, function)
    if not isinstance(mdata, AnnData | MuData | DataContext | None):
        raise TypeError(
            f"`mdata` of `{function}` must be a MuData or an AnnData, got {mdata!r:.40}. "
            "Pass other arguments by keyword."
        )
    return read_context(model, mdata)


def find_removed_proteins(context: DataContext) -> pd.Index:
    """Return the proteins that the cells measured and that the object no longer has.

    Raises if the object has unknown proteins too, since those may be the same ones under new names.
    """
    container, setup = context.container, context.setup
    proteins = pd.Index(context.cells.schema.proteins)
    features = get_protein_matrix(container, setup, optional=True).features
    removed_proteins = proteins[context.cells.arrays.measured.any(0) & ~proteins.isin(features)]
    unknown_proteins = features[~features.isin(proteins)]
    if len(removed_proteins) and len(
        unknown_proteins := unknown_proteins.drop(find_hashtags(container, setup, unknown_proteins))
    ):
        raise ValueError(
            "Proteins have been renamed since the fit: `mdata` lacks "
            f"{format_names(removed_proteins, 3)} and has {format_names(unknown_proteins, 3)}. "
            "Restore the names in `model.schema.proteins`, or use `inplace=False`."
        )
    return removed_proteins


def select_present_proteins(context: DataContext) -> pd.Index:
    """Return the model's proteins, without those that the object need not have and lacks."""
    proteins, removed = pd.Index(context.cells.schema.proteins), find_removed_proteins(context)
    features = get_protein_matrix(context.container, context.setup, optional=True).features
    absent = proteins.difference(features)
    # A query need not have a column for every protein of its reference.
    proteins = proteins.drop(
        absent if context.model.module.is_query else absent.intersection(removed)
    )
    if proteins.empty:
        raise ValueError(
            "`mdata` has no proteins to denoise. Use `totalvi.tl.impute` to predict them."
        )
    return proteins
