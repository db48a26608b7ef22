"""Selection of the batches in which each comparison is made."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from totalvi.data.dataset import select_covering_batches
from totalvi.model.differential._groups import Groups
from totalvi.model.differential._results import Floats
from totalvi.model.posterior._sampler import Posterior

MIN_GROUP_CELLS = 10
_MAX_COMMON_BATCHES = 6

type Batches = Sequence[int | None]
type Targets = tuple[Batches, Batches]
"""The batches in which to decode each of the two groups."""


def compute_batch_weight(n_cells: Floats) -> Floats:
    """Return a batch's weight n₁n₂ / (n₁ + n₂), from the groups' cell counts along axis 0."""
    return n_cells.prod(0) / n_cells.sum(0).clip(min=1)


@dataclass(frozen=True)
class ComparisonPlan:
    """The comparisons of one modality."""

    posterior: Posterior
    """The posterior of `groups.rows`."""
    groups: Groups
    is_protein: bool
    targets: Targets | None
    """The requested batches. `None` compares the groups within each batch."""
    n_variants: int = 1
    """The number of results for each feature, such as with and without background."""

    @property
    def columns(self) -> slice:
        """The slice of the modality among the genes and proteins."""
        n_genes = len(self.posterior.data.schema.genes)
        return slice(n_genes, None) if self.is_protein else slice(n_genes)

    @cached_property
    def batch(self) -> NDArray[np.int64]:
        """The batch of each row."""
        return self.posterior.data.arrays.batch_index[self.groups.rows]

    @cached_property
    def available(self) -> NDArray[np.bool_]:
        """Batches x features: whether the batch measured the feature."""
        cells = self.posterior.data
        available = cells.schema.available[:, self.columns]
        if not self.is_protein:
            batches_without_rna = np.setdiff1d(self.batch, cells.arrays.batch_index[cells.has_rna])
            available[batches_without_rna] = False
        return np.tile(available, self.n_variants)

    @cached_property
    def n_cells(self) -> Floats:
        """2 x comparisons x batches: the cell count of each group."""
        return self.groups.count_cells(self.batch, len(self.available))

    @cached_property
    def is_unmatched(self) -> NDArray[np.bool_]:
        """Comparisons x features: whether too few cells share a batch that has the feature."""
        weight = compute_batch_weight(self.n_cells)
        variance_factor = (weight**2 / self.n_cells.clip(min=1)) @ self.available
        n_effective = (weight @ self.available) ** 2 / variance_factor.clip(min=1e-30)
        min_cells = np.minimum(MIN_GROUP_CELLS, self.n_cells.sum(2, keepdims=True) / 2)
        return (n_effective < min_cells - 1e-6).any(0)

    @property
    def imbalance(self) -> Floats:
        """The total variation distance between the groups' batch distributions, by comparison."""
        fractions1, fractions2 = self.n_cells / self.n_cells.sum(2, keepdims=True)
        return np.abs(fractions1 - fractions2).sum(1) / 2

    @property
    def has_separate_batches(self) -> NDArray[np.bool_]:
        """Comparisons x features: whether `is_unmatched` and mostly in different batches."""
        return self.is_unmatched & (self.imbalance[:, None] > 0.5)

    def select_comparisons(self, comparisons: list[int]) -> "ComparisonPlan":
        """Return the plan restricted to `comparisons`."""
        groups = self.groups.select_comparisons(comparisons)
        return replace(self, groups=groups, posterior=replace(self.posterior, rows=groups.rows))

    def _select_common_batches(self, comparison: int) -> tuple[int, ...]:
        """Return the largest batches of either group, and any needed to decode every feature."""
        cell_counts = self.n_cells[:, comparison]
        batch_fractions = (cell_counts / cell_counts.sum(1, keepdims=True)).sum(0)
        return tuple(select_covering_batches(batch_fractions, self.available, _MAX_COMMON_BATCHES))

    def run_test[Results: tuple[Floats, ...]](
        self, test: Callable[["ComparisonPlan"], Results]
    ) -> Results:
        """Run `test`; where `is_unmatched`, rerun it with both groups decoded in common batches."""
        columns = test(self)
        if self.targets is not None:
            return columns
        comparisons_by_batches: dict[tuple[int, ...], list[int]] = {}
        for comparison in np.flatnonzero(self.is_unmatched.any(1)).tolist():
            comparisons_by_batches.setdefault(self._select_common_batches(comparison), []).append(
                comparison
            )
        for batches, comparisons in comparisons_by_batches.items():
            transformed_columns = test(
                replace(self.select_comparisons(comparisons), targets=(batches, batches))
            )
            for values, transformed_values in zip(columns, transformed_columns, strict=True):
                values[comparisons] = np.where(
                    self.is_unmatched[comparisons], transformed_values, values[comparisons]
                )
        return columns
