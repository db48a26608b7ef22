"""Goodness-of-fit scores: the ELBO, the reconstruction error and the marginal likelihood."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._sampler import Quantity, check_sample_count
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments
from totalvi.module import DecoderOutput, ElboTerms, Noise

_DEFAULT_SCORE_SAMPLES = 2


def _map_over_draws(score: Callable[[PosteriorSamples, Noise, DecoderOutput], Tensor]) -> Quantity:
    """Return a quantity that applies `score` to each draw; `score` returns cells x scores."""

    def compute_scores(samples: PosteriorSamples) -> list[Tensor]:
        noise_by_draw = map(Noise._make, zip(*samples.noise, strict=True))
        return [
            torch.stack(
                [
                    score(samples, noise, samples.module.generative(samples.encoded, noise))
                    for noise in noise_by_draw
                ]
            )
        ]

    return compute_scores


class ScoreMixin(ModelBase):
    """Likelihoods in nats per cell, with all constants."""

    def _compute_elbo_terms(
        self, adata: DataArgument, indices: Any, batch_size: int | None, n_samples: int
    ) -> ElboTerms:
        def stack_terms(samples: PosteriorSamples, _: Noise, decoded: DecoderOutput) -> Tensor:
            return torch.stack(
                self.module.compute_elbo_terms(samples.cells, samples.encoded, decoded), dim=1
            )

        posterior = self._create_posterior(adata, indices, batch_size)
        # Independent noise, so that its error averages out over cells.
        (means,) = posterior.compute_mean(
            _map_over_draws(stack_terms), n_samples, widest_head="rna", shared_noise=False
        )
        return ElboTerms(*torch.from_numpy(means).T)

    @accept_scvi_arguments
    @add_shared_parameters
    def get_elbo(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
        n_samples: int = _DEFAULT_SCORE_SAMPLES,
    ) -> Tensor:
        """Return the evidence lower bound, averaged over cells or for each. Higher is better.

        Parameters
        ----------
        n_samples
            The number of posterior samples for each cell.
        return_mean
            Average over the cells. If false, return a value for each.

        Returns
        -------
        The bound, in nats per cell.

        Examples
        --------
        >>> bound = model.get_elbo(indices=model.validation_indices)
        """
        elbo = -torch.stack(self._compute_elbo_terms(adata, indices, batch_size, n_samples)).sum(0)
        return elbo.mean() if return_mean else elbo

    @accept_scvi_arguments
    @add_shared_parameters
    def get_reconstruction_error(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        batch_size: int | None = None,
        *,
        return_mean: bool = True,
        n_samples: int = _DEFAULT_SCORE_SAMPLES,
    ) -> dict[str, Tensor]:
        """Return the expected negative log-likelihood of RNA and of protein. Lower is better.

        The keys are ``"reconst_loss_gene"`` and ``"reconst_loss_protein"``.

        Parameters
        ----------
        n_samples
            The number of posterior samples for each cell.
        return_mean
            Average over the cells. If false, return a value for each.

        Returns
        -------
        The two errors, in nats per cell.

        Examples
        --------
        >>> list(model.get_reconstruction_error())
        ['reconst_loss_gene', 'reconst_loss_protein']
        """
        terms = self._compute_elbo_terms(adata, indices, batch_size, n_samples)
        errors = {"reconst_loss_gene": terms.rna_error, "reconst_loss_protein": terms.protein_error}
        return {name: error.mean() if return_mean else error for name, error in errors.items()}

    @accept_scvi_arguments
    @add_shared_parameters
    def get_marginal_ll(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        n_mc_samples: int = 1_000,
        *,
        batch_size: int | None = None,
        return_mean: bool = True,
    ) -> Tensor | float:
        """Return log p(x, y | s) by importance sampling, averaged over cells or for each.

        Higher is better. The estimate is a lower bound that tightens as `n_mc_samples` grows.

        Parameters
        ----------
        n_mc_samples
            The number of importance samples for each cell.
        return_mean
            Average over the cells. If false, return a value for each.

        Returns
        -------
        The log-likelihood, in nats per cell.

        Examples
        --------
        >>> likelihood = model.get_marginal_ll(indices=model.validation_indices, n_mc_samples=100)
        """

        def compute_log_weight(
            samples: PosteriorSamples, noise: Noise, decoded: DecoderOutput
        ) -> Tensor:
            return self.module.compute_log_importance_weight(
                samples.cells, samples.encoded, noise, decoded
            )[:, None]

        posterior = self._create_posterior(adata, indices, batch_size)
        check_sample_count(n_mc_samples, argument="n_mc_samples")
        total = torch.full((len(posterior.rows),), -math.inf)
        with torch.no_grad():
            for _, cell_slice, samples in posterior.iterate_samples(
                n_mc_samples, shared_noise=False, widest_head="rna"
            ):
                (log_weights,) = _map_over_draws(compute_log_weight)(samples)
                total[cell_slice] = torch.logaddexp(
                    total[cell_slice], log_weights[..., 0].logsumexp(0).cpu()
                )
        marginal = total - math.log(n_mc_samples)
        return float(marginal.mean()) if return_mean else marginal
