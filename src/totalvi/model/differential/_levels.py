"""Each cell's level of each feature, based on its counts, and its sums over groups.

The decoder alone is no evidence of a difference: it smooths out changes that z does not encode,
introduces spurious ones, and its error does not decrease with the number of cells. A level is
therefore the cell's count; the model estimates its background, and its value in another batch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi.model.differential._plan import Batches
from totalvi.model.differential._results import Floats
from totalvi.model.posterior._sampler import Head, Posterior
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.module import ProteinParameters

# Pseudocounts from ρ, as a fraction of the batch's typical depth, stabilize low-depth cells.
_PSEUDOCOUNT_DEPTH_FRACTION = 0.05
_DRAW_COUNT_BY_HEAD = {"rna": 2, "protein": 16}


class Levels(NamedTuple):
    """Cells x features."""

    value: Tensor
    """NaN where the level is undefined."""
    noise: Tensor
    """The variance from count sampling, a lower bound on the variance of `value`."""


type LevelFunction = Callable[[PosteriorSamples, Batches], Levels]


def compute_rna_levels(samples: PosteriorSamples, batches: Batches) -> Levels:
    """Return each gene's fraction of the cell's RNA."""
    conditioning, counts = samples.encoded.conditioning, samples.cells.rna
    frequencies = samples.decode_frequencies(conditioning).mean(0)
    depth = counts.total[:, None]
    if samples.absent_gene_mask is not None:
        depth = depth / frequencies.nansum(1, keepdim=True)
    pseudocount_depth = (
        _PSEUDOCOUNT_DEPTH_FRACTION * samples.module.library_prior[conditioning.batch, :1].exp()
    )
    value = counts.add_to(frequencies * pseudocount_depth)
    level_per_count = 1 / (depth + pseudocount_depth)
    if list(batches) == [None]:
        value.masked_fill_(~samples.cells.has_rna[:, None], torch.nan)
        return Levels(value.mul_(level_per_count), value * level_per_count)
    target_frequencies = samples.average_rna(batches, samples.decode_frequencies).mean(0)
    is_positive = frequencies > 0
    level_per_count = level_per_count * (target_frequencies / frequencies).where(is_positive, 1)
    value = (value * level_per_count).where(is_positive, target_frequencies)
    return Levels(value, value * level_per_count)


def compute_protein_levels(
    samples: PosteriorSamples,
    batches: Batches,
    *,
    prior_count: float,
    with_background: Sequence[bool],
) -> Levels:
    """Return each protein's log2(count + ε), with background counts optionally set to zero.

    The difference of two groups' means is then the mean of Equation 23 over their pairs of cells.
    All proteins are returned for each element of `with_background`, from one decoding.
    """

    def compute_level(
        probability: Tensor, foreground_count: Tensor, background_count: Tensor
    ) -> Tensor:
        background_level = torch.stack(
            [background_count * keep_background for keep_background in with_background]
        )
        foreground_level = (foreground_count + prior_count).log2_()
        return torch.lerp(background_level.add_(prior_count).log2_(), foreground_level, probability)

    def compute_expected_level(protein: ProteinParameters) -> Tensor:
        return compute_level(*samples.split_protein(protein))

    counts, own_batch_protein, is_measured = (
        samples.cells.protein,
        samples.decode_protein(None),
        samples.get_measured_mask(),
    )
    value = compute_level(
        own_batch_protein.mixture.split_posterior(counts).probability.mean(0), counts, counts
    )
    if list(batches) == [None]:
        value = value.where(is_measured, torch.nan)
    else:
        residual = (value - compute_expected_level(own_batch_protein).mean(1)).where(is_measured, 0)
        value = samples.average_protein(batches, compute_expected_level).mean(1) + residual
    value = torch.cat(list(value), dim=1)
    return Levels(value, torch.zeros_like(value))


def compute_separation_levels(samples: PosteriorSamples, _batches: Batches) -> Levels:
    """Return log2 α, for the proteins that a cell measured and has in the foreground."""
    probability, foreground, background = samples.split_protein(samples.decode_protein(None))
    is_positive = (probability.mean(0) > 0.5) & (samples.cells.measured > 0)
    value = (foreground / background).log2().mean(0).where(is_positive, torch.nan)
    return Levels(value, torch.zeros_like(value))


@torch.inference_mode()
def sum_levels(
    posterior: Posterior,
    partition: NDArray[np.intp],
    shape: tuple[int, int],
    *,
    compute_levels: LevelFunction,
    head: Head,
    batches: Batches,
) -> Floats:
    """Return 4 x partitions x features: the cell count and the sums of value, value² and noise."""
    totals = np.zeros((4, *shape))
    for _, cell_slice, samples in posterior.iterate_samples(
        _DRAW_COUNT_BY_HEAD[head], shared_noise=True, widest_head=head, all_draws_per_chunk=True
    ):
        value, noise = compute_levels(samples, batches)
        chunk_partitions, local_indices = np.unique(partition[cell_slice], return_inverse=True)
        membership = torch.from_numpy(
            local_indices == np.arange(len(chunk_partitions))[:, None]
        ).to(value)
        if value.sum().isnan():
            is_valid = ~value.isnan()
            value, noise = value.where(is_valid, 0), noise.where(is_valid, 0)
        else:
            is_valid = torch.ones_like(value[:, :1])
        for total, term in zip(totals, [is_valid, value, value.square(), noise], strict=True):
            total[chunk_partitions] += (membership @ term.to(membership)).cpu().numpy()
    return totals
