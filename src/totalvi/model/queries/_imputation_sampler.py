"""Predicting proteins in cells that did not measure them (Equation 17), with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi._utils.limits import check_memory
from totalvi.model.posterior._sampler import Posterior
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.model.queries._staining_depth import StainingDepth, estimate_staining_depth
from totalvi.module import ProteinParameters, ProteinSplit

# Antithetic pairs of draws are assigned to batches round-robin; 60 pairs divide evenly among 1 to 6
# batches.
_DRAW_COUNT, _REDUCED_DRAW_COUNT = 120, 48
_MIN_TAIL_DRAWS = 6
_NO_BATCH = -1


class ImputedArrays(NamedTuple):
    """Cells x proteins. The bounds are NaN where the protein was measured."""

    value: NDArray[np.float32]
    lower: NDArray[np.float32]
    upper: NDArray[np.float32]


def _approximate_poisson_quantile(rate: Tensor, normal: Tensor) -> Tensor:
    """Map standard normal values to Poisson counts by Cornish-Fisher, with exact zeros."""
    count = torch.addcmul(rate + (normal.square() + 2) / 6, rate.sqrt(), normal).floor_()
    return count.clamp_(min=1).mul_(rate > -torch.special.ndtr(normal).log())


def _approximate_gamma_quantile(shape: Tensor, normal: Tensor) -> Tensor:
    """Map standard normal values to gamma values of mean 1, by Wilson-Hilferty."""
    variance = 1 / (9 * shape)
    return (1 - variance + normal * variance.sqrt()).clamp_(min=0) ** 3


def _compute_interval_bounds(samples: NDArray[np.float32], rank: int) -> list[NDArray[np.float32]]:
    """Return the interval that excludes up to 2 (`rank` - 1) samples along the last axis.

    Low counts are often tied, especially at zero. Samples that ties keep the lower tail from
    excluding are excluded from the upper tail instead.
    """
    samples.sort()
    lower = samples[..., rank - 1 : rank]
    n_above = 2 * (rank - 1) - (samples[..., :rank] < lower).sum(-1, keepdims=True)
    return [lower[..., 0], np.take_along_axis(samples, -1 - n_above, axis=-1)[..., 0]]


@dataclass(frozen=True)
class _ImputationPass:
    """A pass over the measured or the unmeasured entries, with a batch for each protein's draw."""

    is_measured: bool
    source_mask: NDArray[np.bool_]
    """Batches x proteins: whether the protein may be decoded in the batch."""
    prefer_own_batch: bool
    include_background: bool
    on_log_scale: bool
    n_draws: int
    rank: int | None
    """The order statistic, counted from each end, that bounds the interval."""
    depth: StainingDepth | None
    """Unless `None`, rescales proteins that are decoded in another batch to the cell's batch."""

    @cached_property
    def batch_by_draw(self) -> Tensor:
        """Draws x proteins: the index of the batch to decode in.

        Each pair of draws orders the batches, and decodes a protein in the first that has it, so a
        draw needs few batches regardless of the batch count.
        """
        rng = np.random.default_rng(0)
        batches = rng.permutation(np.flatnonzero(self.source_mask.any(1)))
        assignments = np.full((self.n_draws // 2, self.source_mask.shape[1]), _NO_BATCH)
        for pair_index, row in enumerate(assignments if len(batches) else []):
            # Rotating the first batch gives equal weight to batches with the same panel.
            batch_order = np.append(batches[pair_index % len(batches)], rng.permutation(batches))
            has_protein = self.source_mask[batch_order]
            row[has_protein.any(0)] = batch_order[has_protein.argmax(0)][has_protein.any(0)]
        return torch.from_numpy(np.tile(assignments, (2, 1)))

    @cached_property
    def noise(self) -> Tensor:
        """A Latin hypercube, 5 x draws x 1 x proteins: for β, component, gamma, Poisson, depth."""
        quantile_levels = (np.arange(self.n_draws)[:, None, None] + 0.5) / self.n_draws
        uniform = np.broadcast_to(quantile_levels, (5, self.n_draws, 1, self.source_mask.shape[1]))
        shuffled = np.random.default_rng(0).permuted(uniform, axis=1)
        return torch.special.ndtri(torch.from_numpy(shuffled)).float()

    def _get_components(self, protein: ProteinParameters) -> ProteinSplit:
        """Return the likelihood's two components, or the foreground and a background of zero."""
        if not self.include_background:
            split = protein.mixture.split_prior()
            return split._replace(background_mean=torch.zeros_like(split.foreground_mean))
        low_mean = protein.log_background.get_posterior().get_lognormal_mean()
        return ProteinSplit(
            torch.sigmoid(-protein.background_logit), low_mean * protein.foreground_scale, low_mean
        )

    def _compute_expected_value(self, components: ProteinSplit) -> Tensor:
        if self.on_log_scale:
            components = ProteinSplit(components[0], *(mean.log1p() for mean in components[1:]))
        return components.get_level(with_background=True)

    def _sample_values(
        self,
        protein: ProteinParameters,
        components: ProteinSplit,
        noise: Tensor,
        variance: Tensor | float,
    ) -> Tensor:
        """Draw a count, or a level. `variance` is that of the log scale of the cell's batch."""
        background_noise, component_noise, gamma_noise, poisson_noise, depth_noise = noise
        is_high = components.probability > torch.special.ndtr(-component_noise)
        # β over its mean is log-normal with mean one.
        standard_deviation = protein.log_background.get_posterior().log_sd.exp()
        rate = (
            standard_deviation * (background_noise - standard_deviation / 2)
            + depth_noise * variance**0.5
        ).exp_()
        rate *= components.foreground_mean.where(is_high, components.background_mean)
        rate *= _approximate_gamma_quantile(protein.log_dispersion.exp(), gamma_noise)
        return (
            _approximate_poisson_quantile(rate, poisson_noise) if self.include_background else rate
        )

    def _get_scale(
        self, cell_batches: Tensor, source: int, proteins: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Return the factor from `source` to the cells' batches, and the variance of its log."""
        if self.depth is None:
            return None
        log_ratio, variance = (table[cell_batches, source, None] for table in self.depth[:2])
        # The draws from several sources already vary by their residuals.
        source_count = torch.from_numpy(self.source_mask.sum(0)).to(log_ratio)[proteins]
        return log_ratio.exp(), variance + 2 * self.depth.residual_variance / source_count

    def _compute_quantities(
        self, protein: ProteinParameters, noise: Tensor, scale: tuple[Tensor, Tensor] | None = None
    ) -> list[Tensor]:
        components = self._get_components(protein)
        if scale is not None:
            components = ProteinSplit(components[0], *(mean * scale[0] for mean in components[1:]))
        if not self.rank:
            return [self._compute_expected_value(components)]
        variance = 0.0 if scale is None else scale[1]
        return [
            self._compute_expected_value(components),
            self._sample_values(protein, components, noise, variance),
        ]

    def summarize_samples(
        self, samples: PosteriorSamples, proteins: Tensor
    ) -> list[NDArray[np.float32]]:
        """Return the value, and the bounds if `rank` is set, from all draws of a chunk of cells."""
        device = samples.z.device
        noise, batch_by_draw = (
            self.noise[..., proteins].to(device),
            self.batch_by_draw[:, proteins].to(device),
        )
        proteins = proteins.to(device)
        entry_mask = samples.cells.measured[:, proteins] == self.is_measured
        panels = samples.module.panels[:, proteins]
        uses_own_batch = (
            entry_mask & panels[samples.encoded.conditioning.batch] & self.prefer_own_batch
        )
        needs_other_batch = (entry_mask & ~uses_own_batch).any(0)

        shape = (self.n_draws, len(proteins), len(uses_own_batch))
        results = [noise.new_full(shape, torch.nan) for _ in range(1 + bool(self.rank))]
        for batch in set(batch_by_draw[:, needs_other_batch].unique().tolist()) - {_NO_BATCH}:
            is_assigned = (batch_by_draw == batch) & needs_other_batch
            draw_indices, columns = (
                is_assigned.any(1).nonzero()[:, 0],
                is_assigned.any(0).nonzero()[:, 0],
            )
            decoded = samples.decode_protein(batch, draw_indices, proteins[columns])
            draw_offsets, column_offsets = is_assigned[draw_indices][:, columns].nonzero(
                as_tuple=True
            )
            scale = self._get_scale(samples.encoded.conditioning.batch, batch, proteins[columns])
            quantities = self._compute_quantities(
                decoded, noise[:, draw_indices][..., columns], scale
            )
            for result, quantity in zip(results, quantities, strict=True):
                result[draw_indices[draw_offsets], columns[column_offsets]] = quantity[
                    draw_offsets, :, column_offsets
                ]
        results = [result.mT for result in results]
        if uses_own_batch.any():
            quantities = self._compute_quantities(
                samples.decode_protein(None, proteins=proteins), noise
            )
            if needs_other_batch.any():
                quantities = [
                    own_batch_values.where(uses_own_batch, other_batch_values)
                    for own_batch_values, other_batch_values in zip(
                        quantities, results, strict=True
                    )
                ]
            results = quantities

        value = results[0].mean(0).expm1() if self.on_log_scale else results[0].mean(0)
        if not self.rank:
            return [value.cpu().numpy()]
        sampled_values = results[1].permute(1, 2, 0).contiguous().cpu().numpy()
        return [value.cpu().numpy(), *_compute_interval_bounds(sampled_values, self.rank)]


@torch.inference_mode()
def impute_proteins(
    posterior: Posterior,
    batches: Sequence[int] | None = None,
    *,
    include_background: bool = True,
    average: Literal["log", "counts"] = "log",
    interval: float | None = None,
    reduce_draws: bool = False,
) -> ImputedArrays:
    """Decode every protein of every cell, only in batches that measured it.

    If `batches` is passed, only those are used. Otherwise a protein is decoded in the cell's own
    batch if that measured it, else in all batches that did. `reduce_draws` uses fewer draws.
    """
    panels = posterior.module.panels.cpu().numpy()
    source_mask = panels & np.isin(range(len(panels)), batches)[:, None] if batches else panels
    batch_index, measured = (posterior.data.arrays.batch_index, posterior.data.arrays.measured)
    batch_index, measured = batch_index[posterior.rows], measured[posterior.rows]
    check_memory(4 * measured.size)
    result = ImputedArrays(*(np.full(measured.shape, np.nan, np.float32) for _ in range(3)))

    n_draws, rank = _REDUCED_DRAW_COUNT if reduce_draws else _DRAW_COUNT, None
    if interval is not None:
        tail_probability = (1 - interval) / 2
        n_draws = _DRAW_COUNT * math.ceil(_MIN_TAIL_DRAWS / tail_probability / _DRAW_COUNT - 1e-6)
        rank = round(tail_probability * (n_draws + 1))
    depth = None if batches or panels.all() else estimate_staining_depth(posterior.module.eval())
    unmeasured_pass = _ImputationPass(
        False, source_mask, not batches, include_background, average == "log", n_draws, rank, depth
    )
    measured_pass = replace(
        unmeasured_pass, is_measured=True, n_draws=_REDUCED_DRAW_COUNT, rank=None
    )

    # Cells of one batch need the same decoding, so sort the cells by batch.
    order = batch_index.argsort(kind="stable")
    for imputation_pass, entry_mask in ((unmeasured_pass, ~measured), (measured_pass, measured)):
        row_indices = order[entry_mask[order].any(1)]
        subset_posterior = replace(posterior, rows=posterior.rows[row_indices])
        for _, cell_slice, samples in subset_posterior.iterate_samples(
            imputation_pass.n_draws,
            shared_noise=True,
            widest_head="protein",
            all_draws_per_chunk=True,
        ):
            proteins = np.flatnonzero(entry_mask[row_indices[cell_slice]].any(0))
            block_index = np.ix_(row_indices[cell_slice], proteins)
            summaries = imputation_pass.summarize_samples(samples, torch.from_numpy(proteins))
            for table, values in zip(result, summaries, strict=False):
                table[block_index] = np.where(entry_mask[block_index], values, table[block_index])
    return result
