"""A trained module's predictions for a sample of its cells, as input to the background model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi.data import CellData
from totalvi.data.dataset import select_covering_batches
from totalvi.model.background._lowest_population import Array
from totalvi.model.posterior._sampler import Posterior
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.module import ProteinParameters, TotalVIModule

PSEUDOCOUNT = 0.1
"""Added to expected counts, whose logarithms are noisy near zero."""
_CELL_SAMPLE_SIZE, _MIN_CELLS_PER_BATCH = 3_000, 30
_POSTERIOR_SAMPLE_COUNT, _CHUNK_SIZE = 4, 256
_MAX_COMMON_BATCHES = 4


class Predictions(NamedTuple):
    """Cells x proteins, with NaN where a protein was not measured."""

    log_rates: Array
    """The log expected count of the cell's population, in the cell's batch."""
    common_log_rates: Array
    """The same, averaged over a few batches in which every cell is decoded."""
    features: Array
    """Cells x hidden units of the protein decoder."""


class BackgroundPrediction(NamedTuple):
    """Cells x proteins."""

    probability: Array
    """The foreground probability, given the count."""
    prior_probability: Array
    """The foreground probability, given only z."""
    background: Array
    """The expected count if the cell is negative."""


def sample_posterior(module: TotalVIModule, cells: CellData) -> Posterior:
    """Return the posterior of a seeded sample of each batch's cells with protein counts."""
    rows = np.random.default_rng(0).permutation(cells.sorted_rows)
    batch = cells.arrays.batch_index
    rows = rows[cells.arrays.measured.any(1)[rows] & (batch[rows] < module.dimensions.n_batches)]
    rank_in_batch = pd.Series(rows).groupby(batch[rows]).cumcount().to_numpy()
    is_sampled = (np.arange(len(rows)) < _CELL_SAMPLE_SIZE) | (rank_in_batch < _MIN_CELLS_PER_BATCH)
    return Posterior(module, cells, rows[is_sampled], batch_size=_CHUNK_SIZE)


def select_common_batches(batch_sizes: NDArray[np.number], panels: Tensor) -> list[int]:
    """Return the largest batches, and any others that are needed to decode every protein."""
    return select_covering_batches(batch_sizes, panels.cpu().numpy(), _MAX_COMMON_BATCHES)


def predict_proteins(posterior: Posterior, common_batches: Sequence[int]) -> Predictions:
    """Decode the sampled cells in their observed batches and in `common_batches`."""

    def decode_samples(samples: PosteriorSamples) -> list[Tensor]:
        def compute_log_mean(protein: ProteinParameters) -> Tensor:
            return protein.mixture.mean.log_()

        protein = samples.decode_protein(None)
        is_high = protein.mixture.is_high_more_probable(samples.cells.protein)
        low, high = protein.mixture.log_population_rates
        log_rate = high.where(is_high, low).where(samples.get_measured_mask(), torch.nan)
        shift = torch.zeros_like(log_rate)
        if samples.module.dimensions.n_batches > 1:
            shift = samples.average_protein(common_batches, compute_log_mean) - compute_log_mean(
                protein
            )
        return [log_rate, shift, protein.features]

    log_rates, shift, features = posterior.compute_mean(
        decode_samples, _POSTERIOR_SAMPLE_COUNT, widest_head="protein"
    )
    observed_log_rates, common_log_rates = (
        np.log(np.exp(value) + PSEUDOCOUNT) for value in (log_rates, log_rates + shift)
    )
    return Predictions(observed_log_rates, common_log_rates, features)


def predict_gene_counts(posterior: Posterior, gene_indices: NDArray[np.intp]) -> Array:
    """Return the expected counts of `gene_indices` at the median depth; NaN for the index -1."""
    counts = np.full((len(posterior.rows), len(gene_indices)), np.nan, np.float32)
    if len(columns := gene_indices[gene_indices >= 0].tolist()):
        (frequencies,) = posterior.compute_mean(
            lambda samples: [
                samples.decode_frequencies(samples.get_conditioning(None))[..., columns]
            ],
            2,
            widest_head="rna",
        )
        depths = posterior.data.depth
        sampled = posterior.rows[depths[posterior.rows] > 0]
        depth = np.median(depths[sampled] if len(sampled) else depths[depths > 0])
        counts[:, gene_indices >= 0] = (frequencies * depth).clip(min=1e-6)
    return counts


def predict_binding(posterior: Posterior) -> Array:
    """Return each cell's nonspecific binding, by the module's calibration."""
    calibration = posterior.module.protein_decoder.calibration
    assert calibration is not None

    def decode_samples(samples: PosteriorSamples) -> list[Tensor]:
        return [calibration.predict_binding(samples.decode_protein(None).features)]

    means = posterior.compute_mean(decode_samples, _POSTERIOR_SAMPLE_COUNT, widest_head="latent")
    return means[0][:, 0]


def predict_background(
    module: TotalVIModule, cells: CellData, rows: NDArray[np.intp]
) -> BackgroundPrediction:
    """Decode the inputs of antibody QC, in each cell's observed batch."""

    def decode_samples(samples: PosteriorSamples) -> list[Tensor]:
        mixture = samples.decode_protein(None).mixture
        splits = mixture.split_posterior(samples.cells.protein), mixture.split_prior()
        return [*(split.probability for split in splits), mixture.background]

    posterior = Posterior(module, cells, rows)
    sample_count = posterior.get_mean_draw_count(None, "protein", given_counts=True)
    return BackgroundPrediction(
        *posterior.compute_mean(decode_samples, sample_count, widest_head="protein")
    )


def predict_outlier_weights(posterior: Posterior) -> list[Array]:
    """Return the prior foreground probability, and the posterior weights of the two outliers."""

    def decode_samples(samples: PosteriorSamples) -> list[Tensor]:
        mixture = samples.decode_protein(None).mixture
        weights, _ = mixture.get_component_posterior(samples.cells.protein)
        probability = mixture.split_prior().probability.where(
            samples.get_measured_mask(), torch.nan
        )
        return [probability, *weights[2:]]

    return posterior.compute_mean(decode_samples, _POSTERIOR_SAMPLE_COUNT, widest_head="protein")
