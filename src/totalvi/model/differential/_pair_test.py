"""The paper's test and scvi-tools': fold changes between pairs of cells (Equations 18-25)."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from totalvi._utils.limits import check_memory
from totalvi.model.differential._plan import Batches, ComparisonPlan, compute_batch_weight
from totalvi.model.differential._results import DifferentialResults, Floats
from totalvi.model.posterior._samples import PosteriorSamples

PROBABILITY_EPSILON = 1e-8
"""Added to both probabilities in the odds to keep them finite, as in scvi-tools."""
_FEATURE_CHUNK_SIZE = 256
_STATISTIC_COUNT = DifferentialResults._fields.index("n_cells1")


@dataclass(frozen=True)
class PairTest:
    """The settings for sampling and testing pairs of cells."""

    rule: str
    """Which pairs count as changed: for ``"two"``, those beyond δ in either direction; for
    ``"three"``, those beyond δ in the more frequent direction; for ``"vanilla"``, those in which
    the first cell is higher."""
    n_pairs: int
    delta: float
    interval: float
    pseudocount: float
    """Added to both modalities in the test, but not in the reported fold changes."""
    prior_count: float
    with_background: bool
    sample_mixing: bool
    scale_protein: bool

    def _decode_levels(
        self, samples: PosteriorSamples, batch: int | None, *, is_protein: bool
    ) -> list[Tensor]:
        if not is_protein:
            return [samples.decode_frequencies(samples.get_conditioning(batch))]
        level = samples.get_denoised_protein(
            [batch],
            with_background=self.with_background,
            sample_mixing=self.sample_mixing,
            as_fractions=self.scale_protein,
        )
        return [level + self.prior_count]

    def _sample_group_levels(
        self, plan: ComparisonPlan, rows: NDArray[np.intp], batches: Batches, group_index: int
    ) -> NDArray[np.float32]:
        """Return pairs x features from a group's aggregated posterior, one block for each batch."""
        rng = np.random.default_rng([plan.posterior.seed, group_index])
        levels = np.empty((self.n_pairs, plan.available.shape[1]), np.float32)
        for batch, block in zip(batches, np.array_split(levels, len(batches)), strict=True):
            if not len(block):
                continue
            n_draws = -(-len(block) // len(rows))
            sampled_rows = rng.permutation(rows)[: -(-len(block) // n_draws)]
            posterior = replace(plan.posterior, rows=sampled_rows, seed=int(rng.integers(2**31)))
            (samples,) = posterior.draw_samples(
                partial(self._decode_levels, batch=batch, is_protein=plan.is_protein),
                n_draws,
                widest_head="protein" if plan.is_protein else "rna",
            )
            samples = samples.reshape(-1, samples.shape[-1])
            block[:] = samples[rng.permutation(len(samples))[: len(block)]]
        return levels

    def _summarize_pairs(self, levels1: Tensor, levels2: Tensor) -> Floats:
        """Return the result columns from two features x pairs tensors, which may contain NaN."""
        lfc = levels1.clamp(min=1e-30).log2_() - levels2.clamp(min=1e-30).log2_()
        tested_lfc = ((levels1 + self.pseudocount) / (levels2 + self.pseudocount)).log2_()
        n_valid = (~lfc.isnan()).sum(1)
        n_up, n_down = ((sign * tested_lfc >= self.delta).sum(1) for sign in (1, -1))
        if self.rule == "vanilla":
            n_changed = (lfc > 0).sum(1) + (lfc == 0).sum(1) / 2
        else:
            n_changed = n_up + n_down if self.rule == "two" else n_up.maximum(n_down)
        probability = n_changed.double() / n_valid
        mean = lfc.nanmean(1)
        tail_probability = (1 - self.interval) / 2
        return np.stack(
            [
                (
                    (probability + PROBABILITY_EPSILON) / (1 - probability + PROBABILITY_EPSILON)
                ).log(),
                *stats.quantile(
                    lfc.numpy(),
                    [[0.5, tail_probability, 1 - tail_probability]],
                    axis=1,
                    nan_policy="omit",
                ).T,
                mean,
                (lfc - mean[:, None]).square_().nanmean(1).sqrt(),
                levels1.nanmean(1),
                levels2.nanmean(1),
            ]
        )

    def __call__(self, plan: ComparisonPlan) -> DifferentialResults:
        """Test each comparison, in the plan's batches or in those that contain both groups."""
        n_features = plan.available.shape[1]
        check_memory(
            2 * self.n_pairs * n_features,
            location="`n_samples_overall`",
            hint="Reduce `n_samples_overall`.",
        )
        results = np.full((_STATISTIC_COUNT, len(plan.groups.names), n_features), np.nan)
        for comparison, weight in enumerate(compute_batch_weight(plan.n_cells)):
            targets = plan.targets or [np.flatnonzero(weight).tolist()] * 2
            if not targets[0]:
                continue
            group_arguments = zip(
                plan.groups.get_group_rows(comparison), targets, range(2), strict=True
            )
            group_levels = [
                torch.from_numpy(self._sample_group_levels(plan, *arguments))
                for arguments in group_arguments
            ]
            for start in range(0, n_features, _FEATURE_CHUNK_SIZE):
                feature_slice = slice(start, start + _FEATURE_CHUNK_SIZE)
                pairs = (levels[:, feature_slice].T.contiguous() for levels in group_levels)
                results[:, comparison, feature_slice] = self._summarize_pairs(*pairs)
        group_sizes = plan.n_cells.sum(2, keepdims=True).repeat(n_features, axis=2)
        return DifferentialResults._make([*results, *group_sizes])
