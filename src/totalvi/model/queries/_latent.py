"""The latent state and the library size."""

from typing import Any

import numpy as np
import pandas as pd

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._sampler import Posterior, check_sample_count
from totalvi.model.queries._common import Array, reduce_posterior
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments


def compute_latent_moments(posterior: Posterior) -> tuple[Array, Array]:
    """Return the mean and the variance of q(δ)."""
    mean, log_sd = posterior.compute_mean(
        lambda samples: [moment.expand_as(samples.z) for moment in samples.encoded.latent],
        1,
        widest_head="latent",
    )
    return mean, np.exp(2 * log_sd)


class LatentMixin(ModelBase):
    """Posterior means and samples of z and ℓ."""

    @accept_scvi_arguments
    @add_shared_parameters
    def get_latent_representation(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        give_mean: bool = True,
        *,
        mc_samples: int = 256,
        batch_size: int | None = None,
        return_dist: bool = False,
        seed: int | None = None,
    ) -> Array | pd.DataFrame | tuple[Array, Array]:
        """Return the posterior mean of z, or a sample, as cells x `n_latent`.

        With the default logistic-normal latent, each row sums to one, and the mean is taken over
        `mc_samples` draws. `return_dist` gives the mean and variance of δ, before the softmax.

        If a MuData and its RNA list the cells in different orders, the result is a DataFrame
        labeled by cell, since row indices would be ambiguous.

        Parameters
        ----------
        mc_samples
            The number of draws for the mean of a logistic-normal latent.
        return_dist
            Return the mean and the variance of δ instead.

        Returns
        -------
        Cells x `n_latent`, or two such arrays with `return_dist`.

        Examples
        --------
        >>> mdata.obsm["X_totalvi"] = model.get_latent_representation()
        """
        posterior = self._create_posterior(adata, indices, batch_size, seed)
        if return_dist:
            return compute_latent_moments(posterior)
        n_draws = mc_samples if give_mean else 1
        check_sample_count(n_draws, argument="mc_samples")
        (latent,) = reduce_posterior(
            posterior, lambda samples: [samples.z], n_draws, mean=give_mean, widest_head="latent"
        )
        if posterior.data.in_rna_order:
            return latent
        return pd.DataFrame(latent, index=posterior.names).rename(columns=str)

    @add_shared_parameters
    def get_latent_library_size(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        give_mean: bool = True,
        *,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> Array:
        """Return the posterior mean of the RNA library size ℓ, or a sample, as cells x 1.

        Returns
        -------
        Cells x 1, in counts.

        Examples
        --------
        >>> model.get_latent_library_size().shape
        (300, 1)
        """
        posterior = self._create_posterior(adata, indices, batch_size, seed)
        return reduce_posterior(
            posterior,
            lambda samples: [samples.get_library_size()],
            1,
            mean=give_mean,
            widest_head="latent",
        )[0]
