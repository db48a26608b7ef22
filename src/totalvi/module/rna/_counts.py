"""The interface of a minibatch's RNA counts."""

from typing import Protocol

from torch import Tensor

NORMALIZED_DEPTH = 1_000.0
"""The encoder reads log(1 + counts), after scaling each cell's total count to this value."""


class RnaCounts(Protocol):
    """A cells x genes matrix: `SparseCounts` on the CPU, and `DenseCounts` on an accelerator."""

    @property
    def total(self) -> Tensor:
        """Each cell's total count."""

    @property
    def depth(self) -> Tensor:
        """Each cell's total count, clamped to at least one."""

    def add_to(self, matrix: Tensor) -> Tensor:
        """Add the counts to a cells x genes `matrix` in place, and return it."""

    def multiply_centered(self, center: Tensor, weight: Tensor) -> Tensor:
        """Return ``(X - center) @ weight``, where X is log(1 + normalized counts)."""
