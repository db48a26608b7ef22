"""RNA counts as a dense matrix, for accelerators."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from totalvi.module.rna._counts import NORMALIZED_DEPTH


@dataclass(frozen=True)
class DenseCounts:
    """A cells x genes matrix, which implements :class:`RnaCounts`.

    No shape depends on the counts and no operation accumulates atomically, so a training step is
    deterministic on CUDA.
    """

    values: Tensor

    @cached_property
    def total(self) -> Tensor:
        """Each cell's total count."""
        return self.values.sum(1)

    @cached_property
    def depth(self) -> Tensor:
        """Each cell's total count, clamped to at least one."""
        return self.total.clamp(min=1)

    def add_to(self, matrix: Tensor) -> Tensor:
        """Add the counts to a cells x genes `matrix` in place, and return it."""
        return matrix.add_(self.values)

    def multiply_centered(self, center: Tensor, weight: Tensor) -> Tensor:
        """Return ``(X - center) @ weight``, where X is log(1 + normalized counts)."""
        normalized = self.values * (NORMALIZED_DEPTH / self.depth)[:, None]
        return normalized.log1p_().sub_(center) @ weight
