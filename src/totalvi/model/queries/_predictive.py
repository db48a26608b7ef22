"""The likelihood's parameters, and counts drawn from it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.model.queries._common import (
    Array,
    Names,
    reduce_posterior,
    select_features,
    warn_about_unmeasured_proteins,
)
from totalvi.module import ProteinParameters

_MAX_GAMMA_SCALE = 1e12  # NumPy rejects a Poisson rate near the largest integer.


def _sample_negative_binomial(
    samples: PosteriorSamples, mean: Tensor, dispersion: Tensor
) -> Tensor:
    """Draw counts with each cell's generator. A NaN mean gives NaN.

    With u = μ/θ, a count is compound Poisson: the sum of Poisson(θ log(1 + u)) terms, each
    logarithmic with parameter u / (1 + u). Sampling the terms has no cost for zero counts.
    """
    odds = mean / dispersion
    if has_nan := bool(odds.sum().isnan()):
        odds, dispersion = odds.nan_to_num_(), dispersion.nan_to_num()
    rates = odds.log1p().mul_(dispersion).cpu().transpose(0, 1).flatten(1)
    cumulative_rates, odds_array = rates.double().cumsum_(1).numpy(), odds.cpu().numpy()

    def sample_cell(generator: np.random.Generator, cell_index: int) -> NDArray[np.number]:
        boundaries = cumulative_rates[cell_index]
        positions = generator.random(generator.poisson(boundaries[-1]))
        positions.sort()
        entry_indices = boundaries.searchsorted(positions * boundaries[-1])
        term_odds = odds_array[:, cell_index].ravel().take(entry_indices).astype(float, copy=False)
        term_sizes = generator.logseries(term_odds / (1 + term_odds))
        return np.bincount(entry_indices, term_sizes, len(boundaries)).reshape(len(odds_array), -1)

    counts = samples.sample_per_cell(sample_cell)
    return counts.masked_fill_(mean.isnan(), torch.nan) if has_nan else counts


def _sample_gamma_poisson(samples: PosteriorSamples, mean: Tensor, dispersion: Tensor) -> Tensor:
    """Draw negative binomial counts as a gamma-Poisson mixture, which is faster for high counts."""
    shapes = dispersion.nan_to_num(1).expand_as(mean).cpu().numpy()
    scales = (mean / dispersion).nan_to_num_().clamp_(max=_MAX_GAMMA_SCALE).cpu().numpy()

    def sample_cell(generator: np.random.Generator, cell_index: int) -> NDArray[np.number]:
        return generator.poisson(generator.gamma(shapes[:, cell_index], scales[:, cell_index]))

    return samples.sample_per_cell(sample_cell).masked_fill_(mean.isnan(), torch.nan)


def sample_predictive_counts(
    samples: PosteriorSamples,
    batches: Sequence[int | None] = (None,),
    gene_columns: slice | list[int] = slice(None),
    protein_columns: slice | list[int] = slice(None),
) -> list[Tensor]:
    """Return new counts of the genes and of the proteins, one for each draw (Equation 12)."""

    def decode_rna(batch: int | None) -> list[Tensor]:
        conditioning = samples.get_conditioning(batch)
        mean = samples.decode_frequencies(conditioning)[..., gene_columns].mul_(
            samples.get_library_size()
        )
        return [mean, samples.module.get_log_gene_dispersion(conditioning).exp()[..., gene_columns]]

    def decode_protein(batch: int | None) -> list[Tensor]:
        parameters = samples.decode_protein(batch)
        is_foreground = mixing_noise >= parameters.background_logit.sigmoid()
        scale = parameters.foreground_scale.where(is_foreground, 1)
        return [samples.get_background_rate(parameters) * scale, parameters.log_dispersion.exp()]

    def select_batch_parameters(
        decode_parameters: Callable[[int | None], list[Tensor]],
    ) -> list[Tensor]:
        """Select for each sample the highest-priority batch that has the feature."""
        if len(batches) == 1 and decode_parameters is decode_rna:
            return decode_parameters(batches[0])
        selected_parameters, max_priority = (
            [priorities.new_full((), torch.nan)] * 2,
            priorities.new_full((), -1),
        )
        for batch, priority in zip(batches, priorities.split(1, dim=-1), strict=True):
            if decode_parameters is decode_protein:
                priority = priority.where(
                    samples.module.panels[samples.get_conditioning(batch).batch], -1
                )
            pairs = zip(decode_parameters(batch), selected_parameters, strict=True)
            selected_parameters = [
                candidate.where(priority > max_priority, current) for candidate, current in pairs
            ]
            max_priority = torch.maximum(max_priority, priority)
        return selected_parameters

    priorities, mixing_noise = (
        samples.sample_uniform(len(batches)),
        samples.sample_uniform(samples.module.dimensions.n_proteins),
    )
    protein_counts = _sample_gamma_poisson(samples, *select_batch_parameters(decode_protein))
    rna_counts = (
        _sample_negative_binomial(samples, *select_batch_parameters(decode_rna))
        if gene_columns != [] and samples.module.dimensions.n_genes
        else priorities[..., :0]
    )
    return [rna_counts, protein_counts[..., protein_columns]]


class PredictiveMixin(ModelBase):
    """The posterior predictive distribution."""

    @add_shared_parameters
    def get_likelihood_parameters(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        n_samples: int | None = None,
        *,
        give_mean: bool = True,
        transform_batch: Any = None,
        batch_size: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Array]:
        """Return the posterior means of the likelihood's parameters, each as cells x features.

        For genes: ``mean`` (ℓρ) and ``dispersions`` (θ). For proteins: ``background_mean`` (β),
        ``foreground_mean`` (βα), ``background_probability`` (π) and ``protein_dispersions`` (φ).
        The default recipe's background model decides which part of the mixture is background.
        Dispersions are inverse dispersions, as in scvi-tools. With ``give_mean=False`` the values
        are samples, along a first axis if there are several.

        Returns
        -------
        The six arrays, by name.

        Examples
        --------
        >>> model.get_likelihood_parameters()["background_mean"].shape
        (300, 8)
        """
        batches = self._get_batch_indices(transform_batch)
        posterior = self._create_posterior(adata, indices, batch_size, seed)

        def decode_rna(samples: PosteriorSamples) -> list[Tensor]:
            mean = samples.average_rna(batches, samples.decode_frequencies).mul_(
                samples.get_library_size()
            )
            dispersion = samples.average_rna(
                batches,
                lambda conditioning: self.module.get_log_gene_dispersion(conditioning).exp(),
            )
            return [mean, dispersion.expand_as(mean)]

        def decode_protein(samples: PosteriorSamples) -> list[Tensor]:
            def stack_parameters(parameters: ProteinParameters) -> Tensor:
                probability, foreground, background = samples.split_protein(
                    parameters, for_report=True
                )
                dispersion = parameters.log_dispersion.exp().expand_as(background)
                return torch.stack([background, foreground, 1 - probability, dispersion])

            return list(samples.average_protein(batches, stack_parameters))

        names = [
            "mean",
            "dispersions",
            "background_mean",
            "foreground_mean",
            "background_probability",
            "protein_dispersions",
        ]
        values = reduce_posterior(
            posterior, decode_rna, n_samples, mean=give_mean, widest_head="rna", draws_axis=0
        )
        values += reduce_posterior(
            posterior,
            decode_protein,
            n_samples,
            mean=give_mean,
            widest_head="protein",
            draws_axis=0,
        )
        warn_about_unmeasured_proteins(values[-1])
        return dict(zip(names, values, strict=True))

    @add_shared_parameters
    def posterior_predictive_sample(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        n_samples: int = 1,
        *,
        batch_size: int | None = None,
        gene_list: Names = None,
        protein_list: Names = None,
        transform_batch: Any = None,
        seed: int | None = None,
    ) -> dict[str, Array]:
        """Draw new counts for each cell (Equation 12), as cells x features, x samples if several.

        The keys are the modalities' names, or ``"rna"`` and ``"protein"`` for an AnnData. With
        several batches in `transform_batch`, each sample is from one of them (Equation 29).
        A cell's counts depend on its name and `seed`, and not on `indices` or `batch_size`.

        Parameters
        ----------
        n_samples
            The number of counts to draw for each cell and feature.

        Returns
        -------
        The counts of each modality.

        Examples
        --------
        >>> model.posterior_predictive_sample(n_samples=3)["prot"].shape
        (300, 8, 3)
        """
        _, gene_columns = select_features(gene_list, self.schema.genes, "gene_list")
        _, protein_columns = select_features(protein_list, self.schema.proteins, "protein_list")
        batches = self._get_batch_indices(transform_batch)

        sample_counts = partial(
            sample_predictive_counts,
            batches=batches,
            gene_columns=gene_columns,
            protein_columns=protein_columns,
        )
        context = self._create_context(adata)
        posterior = self._create_posterior(context, indices, batch_size, seed).convert_to_float64()
        setup = self.setup if adata is None else context.setup
        keys = (
            ["rna", "protein"]
            if setup.rna_modality is None
            else [setup.rna_modality, setup.protein_key]
        )
        samples = reduce_posterior(
            posterior, sample_counts, n_samples, mean=False, widest_head="rna"
        )
        warn_about_unmeasured_proteins(samples[1])
        return dict(zip(keys, samples, strict=True))
