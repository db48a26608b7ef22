"""Map a query onto a reference in one call."""

import os
from typing import Any

import pandas as pd

from totalvi.data import Container, keys
from totalvi.model import TOTALVI, read_context, write_background_record
from totalvi.tl._common.options import split_kwargs
from totalvi.tl._common.writers import check_output_keys, write_latent


def get_prediction_key(model: TOTALVI) -> str:
    """Return the column of `obs` for the labels that a mapped `model` predicts."""
    labels_key = next(setup.labels_key for setup in model.previous_setups if setup.labels_key)
    return f"{labels_key.rpartition(':')[2]}_predicted"


def _write_predictions(model: TOTALVI, query: Container, is_novel: pd.Series) -> None:
    key, probabilities = get_prediction_key(model), pd.DataFrame(model.predict(soft=True))
    labels = probabilities.idxmax(axis=1).mask(is_novel, keys.UNKNOWN_LABEL).astype("category")
    query.obs[key] = labels.reindex(query.obs_names)
    query.obs[f"{key}_confidence"] = (
        probabilities.max(axis=1).mask(is_novel, 0).reindex(query.obs_names)
    )


def map_query(
    reference: TOTALVI | str | os.PathLike[str],
    query: Container,
    *,
    batch_key: str | None = None,
    ambient: Any = None,
    key_added: str = keys.LATENT,
    **options: Any,
) -> TOTALVI:
    """Embed a query in a reference's latent space, and write ``query.obsm[key_added]``.

    ``obs["totalvi_novelty"]`` gets :meth:`~totalvi.TOTALVI.get_novelty`. If the reference has
    labels, ``obs["{labels_key}_predicted"]`` gets each cell's label or ``"unknown"``, and
    ``obs["{labels_key}_predicted_confidence"]`` its probability.

    Parameters
    ----------
    reference
        A trained model, or the directory it was saved in. It is not changed.
    query
        An AnnData or a MuData of raw counts, with any overlapping genes, and any proteins or none.
    batch_key
        The query's column of batches; by default the reference's. Without such a column the query
        is one batch. Each cell's batch is written to ``obs["totalvi_batch"]``, from which the model
        reads it in any subset or concatenation.
    ambient
        The query's empty droplets; see :meth:`~totalvi.TOTALVI.load_query_data`.
    key_added
        The output key in `obsm`. Excluded cells get NaN.
    **options
        Any other argument of :meth:`~totalvi.TOTALVI.load_query_data` (``rna_layer="counts"``) or
        of `train` (``max_epochs=50``).

    Returns
    -------
    A model of the reference and the query, for :func:`impute` and any other call.

    Examples
    --------
    >>> import totalvi as tv
    >>> mdata = tv.datasets.simulate(200, 50, 8)
    >>> reference = tv.tl.fit(mdata[:120].copy(), max_epochs=3, enable_progress_bar=False)
    >>> query = mdata["rna"][120:].copy()
    >>> model = tv.tl.map_query(reference, query, enable_progress_bar=False)
    >>> query.obsm["X_totalvi"].shape
    (80, 20)
    """
    if isinstance(query, TOTALVI | str | os.PathLike):
        raise TypeError(
            f"`query` must be an AnnData or a MuData, got {type(query).__name__}. Pass the "
            "reference model first, and the query second."
        )
    load_kwargs, train_kwargs = split_kwargs(options, TOTALVI.load_query_data)
    model = TOTALVI.load_query_data(
        query, reference, batch_key=batch_key, ambient=ambient, **load_kwargs
    )
    check_output_keys(model.setup, [key_added], in_obsm=True)
    model.train(**train_kwargs)
    write_latent(model, query, key_added)
    write_background_record(model.module, query, model.setup, read_context(model, None).cells)
    query.obs[keys.QUERY_BATCH] = model.batch_names.cat.remove_unused_categories().reindex(
        query.obs_names
    )
    novelty = model.get_novelty()
    query.obs[keys.NOVELTY] = novelty.reindex(query.obs_names)
    if model.schema.labels:
        _write_predictions(model, query, novelty > 1)
    return model
