"""Feature selection and reductions that the queries share."""

import logging
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from totalvi._utils.names import get_indices, to_name_list
from totalvi.model.posterior._sampler import Head, Posterior, Quantity, check_sample_count

logger = logging.getLogger(__name__)

type Array = NDArray[np.float32]
type Names = str | Iterable[str] | None


def select_features(
    names: Names, valid_names: list[str], argument: str
) -> tuple[list[str], slice | list[int]]:
    """Return the selected features and their columns, in the model's order as in scvi-tools."""
    if names is None:
        return valid_names, slice(None)
    columns = np.unique(
        get_indices(
            to_name_list(names),
            valid_names,
            error_prefix=f"Names in `{argument}` that the model lacks",
        )
    ).tolist()
    return [valid_names[column] for column in columns], columns


def reduce_posterior(
    posterior: Posterior,
    quantity: Quantity,
    n_samples: int | None,
    *,
    mean: bool,
    widest_head: Head,
    draws_axis: int = -1,
    given_counts: bool = False,
) -> list[Array]:
    """Return posterior means, or samples along `draws_axis`; a single sample has no such axis."""
    check_sample_count(n_samples)
    if mean:
        n_draws = posterior.get_mean_draw_count(n_samples, widest_head, given_counts=given_counts)
        return posterior.compute_mean(quantity, n_draws, widest_head=widest_head)
    samples = posterior.draw_samples(quantity, n_samples or 1, widest_head=widest_head)
    return [
        values[0] if len(values) == 1 else np.moveaxis(values, 0, draws_axis) for values in samples
    ]


def warn_about_unmeasured_proteins(proteins: Array) -> Array:
    """Log a warning if `proteins` contains NaN, and return `proteins`."""
    if np.isnan(proteins).any():
        logger.warning(
            "Proteins are NaN in batches that did not measure them. `totalvi.tl.impute` predicts "
            "them from the batches that did."
        )
    return proteins
