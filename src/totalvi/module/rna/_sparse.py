"""RNA counts in CSR format, and their product with the encoder's weights."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from totalvi.module.rna._counts import NORMALIZED_DEPTH


class GeneOrder(NamedTuple):
    """The non-zeros in CSC order, for the gradient of `SparseCounts.multiply_centered`."""

    csr_index: Tensor
    """The index of each non-zero in CSR order."""
    cell: Tensor
    indptr: Tensor


@dataclass(frozen=True)
class SparseCounts:
    """The non-zeros of a cells x genes matrix, in CSR order.

    Values derived only from the counts are cached, since a minibatch is reused for several steps or
    samples.
    """

    n_genes: int
    value: Tensor
    cell: Tensor
    gene: Tensor
    indptr: Tensor
    """The offset of each cell's first non-zero, followed by the number of non-zeros."""
    indices_above_one: Tensor
    """The indices in `value` of the counts above one."""
    by_gene: GeneOrder | None = None

    def sum_by_cell(self, values: Tensor) -> Tensor:
        """Sum `values`, which has one element per non-zero, within each cell."""
        return _sum_weighted_rows(values.new_ones(self.n_genes, 1), self.gene, self.indptr, values)[
            :, 0
        ]

    @cached_property
    def flat_index(self) -> Tensor:
        """The index of each non-zero in the flattened matrix."""
        return torch.add(self.gene, self.cell, alpha=self.n_genes)

    @cached_property
    def total(self) -> Tensor:
        """Each cell's total count."""
        return self.sum_by_cell(self.value)

    @cached_property
    def depth(self) -> Tensor:
        """Each cell's total count, clamped to at least one."""
        return self.total.clamp(min=1)

    def add_to(self, matrix: Tensor) -> Tensor:
        """Add the counts to a cells x genes `matrix` in place, and return it."""
        matrix.view(-1).index_add_(0, self.flat_index, self.value)
        return matrix

    def multiply_centered(self, center: Tensor, weight: Tensor) -> Tensor:
        """Return ``(X - center) @ weight``, where X is the matrix of :attr:`log_normalized`."""
        return _CenteredProduct.apply(weight, center, self)

    @cached_property
    def values_above_one(self) -> Tensor:
        """The counts above one."""
        return self.value.index_select(0, self.indices_above_one)

    @cached_property
    def log_factorial(self) -> Tensor:
        """The value of log x! for the counts above one."""
        return (self.values_above_one + 1).lgamma_()

    @cached_property
    def log_normalized(self) -> Tensor:
        """The encoder's input at each non-zero: log(1 + counts per 1,000)."""
        return (NORMALIZED_DEPTH / self.depth).index_select(0, self.cell).mul_(self.value).log1p_()

    @cached_property
    def transposed(self) -> tuple[Tensor, Tensor, Tensor]:
        """The cell indices, `indptr` and :attr:`log_normalized` in CSC order."""
        if self.by_gene is None:
            raise RuntimeError("`by_gene` is None. Create the counts with `for_training=True`.")
        csr_index, cell, indptr = self.by_gene
        return cell, indptr, self.log_normalized.index_select(0, csr_index)


def _sum_weighted_rows(matrix: Tensor, rows: Tensor, indptr: Tensor, weights: Tensor) -> Tensor:
    return embedding_bag(
        rows,
        matrix.detach(),
        indptr,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )


class _CenteredProduct(torch.autograd.Function):
    # PyTorch's gradient of `embedding_bag` sorts the entries on every call.

    @staticmethod
    def forward(ctx: Any, weight: Tensor, center: Tensor, counts: SparseCounts) -> Tensor:
        ctx.center, ctx.counts = center, counts
        product = _sum_weighted_rows(weight, counts.gene, counts.indptr, counts.log_normalized)
        return product.sub_(center @ weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        product = _sum_weighted_rows(grad.contiguous(), *ctx.counts.transposed)
        return product.addmm_(ctx.center[:, None], grad.sum(0, keepdim=True), alpha=-1), None, None
