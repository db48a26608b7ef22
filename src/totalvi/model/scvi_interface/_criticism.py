"""Support for `scvi.criticism.PosteriorPredictiveCheck`.

That class pairs a model's samples with its own object by position, and passes the model neither
that object nor its feature names. With a gene mask, the two differ in their genes. The only
reference to the object is in the calling frame, so the check is taken from there.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from totalvi._utils.names import format_names
from totalvi.model._base import ModelBase


def _restrict_to_modeled_features(check: Any, *, is_protein: bool) -> pd.Index:
    """Subset the check's view of the data to the features that all of its models have."""
    feature_names = check.adata.var_names
    is_modeled = np.ones(len(feature_names), bool)
    models = [model for model in check.models.values() if isinstance(model, ModelBase)]
    for model in models:
        is_modeled &= feature_names.isin(
            model.schema.proteins if is_protein else model.schema.genes
        )
    if is_modeled.all():
        return feature_names
    if not is_modeled.any() or len(models) < len(check.models):
        raise ValueError(
            f"The model has no features {format_names(feature_names[~is_modeled])}. Subset the "
            "object given to `PosteriorPredictiveCheck` to the features of all models, such as "
            "`model.get_var_names()`, and check `modality`."
        )
    check.adata = check.adata[:, is_modeled].copy()
    # Indexing the `sparse.GCXS` array itself would compile for several seconds.
    raw_counts = check.raw_counts.to_scipy_sparse()[:, is_modeled]
    check.raw_counts = type(check.raw_counts).from_scipy_sparse(raw_counts)
    return feature_names[is_modeled]


def support_criticism[Method: Callable[..., Any]](method: Method) -> Method:
    """Make `posterior_predictive_sample` match a calling check's cells and features by name."""

    @functools.wraps(method)
    def sample_counts(model: ModelBase, *args: Any, **options: Any) -> Any:
        criticism = sys.modules.get("scvi.criticism")
        check = sys._getframe(1).f_locals.get("self")
        if criticism is None or not isinstance(check, criticism.PosteriorPredictiveCheck):
            return method(model, *args, **options)
        is_protein = check.modality in ("protein", model.setup.protein_key)
        feature_names = _restrict_to_modeled_features(check, is_protein=is_protein)
        options |= {"indices": check.adata.obs_names, "gene_list": [] if is_protein else None}
        rna, protein = method(model, *args, **options).values()
        model_features = pd.Index(model.schema.proteins if is_protein else model.schema.genes)
        counts = (protein if is_protein else rna)[:, model_features.get_indexer(feature_names)]
        rows = sparse.csr_array(counts.reshape(len(counts), -1))
        # The check's differential expression requires a `sparse.GCXS` array.
        return type(check.raw_counts)(
            (rows.data, rows.indices, rows.indptr), np.atleast_3d(counts).shape, (0,)
        )

    return sample_counts  # type: ignore[return-value]
