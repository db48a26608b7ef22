"""Summary statistics of the data, which initialize the parameters."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from totalvi.data import CellArrays, CellData
from totalvi.data.dataset import convert_indices_to_mask
from totalvi.module import ProteinSummary, RnaSummary
from totalvi.train._data_module import to_sparse_counts

_MEAN_SAMPLE_SIZE, _MIXTURE_SAMPLE_SIZE = 10_000, 2_500
_MIXTURE_ITERATIONS = 25
_MIN_VARIANCE = 0.05
_MIN_DEPTH_SD = 0.05


def _sample_cells(cells: CellData, max_cell_count: int) -> CellArrays:
    # Sample randomly, since barcodes often have a sample prefix. The seed is fixed, since the
    # statistics should depend only on the data.
    return cells.read_rows(np.random.default_rng(0).permutation(cells.sorted_rows)[:max_cell_count])


def compute_log_depth_moments(cells: CellData) -> tuple[Tensor, Tensor]:
    """Return the mean and sd of the log total count, overall and in each batch."""
    depth = cells.depth.astype(np.float64)
    if not cells.schema.genes:
        return torch.zeros(2), torch.ones(2, len(cells.schema.batches))
    if not depth.any():
        raise ValueError(
            "Every RNA count is zero. Check the layer and the genes that were selected."
        )
    log_depth, batch = np.log(depth[depth > 0]), cells.arrays.batch_index[depth > 0]
    n_batches = len(cells.schema.batches)
    n_cells = np.bincount(batch, minlength=n_batches)
    mean = np.where(
        n_cells, np.bincount(batch, log_depth, n_batches) / n_cells.clip(1), log_depth.mean()
    )
    # The overall variance counts as one extra cell, so a single-cell batch has a non-zero sd.
    variance = (
        np.bincount(batch, (log_depth - mean[batch]) ** 2, n_batches) + log_depth.var()
    ) / n_cells.clip(1)
    by_batch = np.stack([mean, np.sqrt(variance).clip(_MIN_DEPTH_SD)])
    return torch.tensor([log_depth.mean(), log_depth.std()]).float(), torch.tensor(by_batch).float()


def summarize_rna(cells: CellData) -> RnaSummary:
    """Return the statistics of the RNA counts."""
    log_depth, log_depth_by_batch = compute_log_depth_moments(cells)
    rna = _sample_cells(cells, _MEAN_SAMPLE_SIZE).rna[:]
    counts = to_sparse_counts(rna[np.diff(rna.indptr) > 0])
    depth, inputs = counts.depth, counts.log_normalized

    def compute_gene_means(values: Tensor) -> Tensor:
        return torch.zeros(len(cells.schema.genes)).scatter_add_(0, counts.gene, values) / len(
            depth
        )

    frequency = compute_gene_means(counts.value / depth[counts.cell]) + 0.5 / depth.sum()
    mean = compute_gene_means(inputs)
    variance = (compute_gene_means(inputs.square()) - mean.square()).sum()
    return RnaSummary(frequency.log(), mean, variance, log_depth, log_depth_by_batch)


def _compute_weighted_moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted mean and variance over cells, the second-last axis."""
    total = weights.sum(-2, keepdim=True) + 1e-3
    mean = (weights * values).sum(-2, keepdim=True) / total
    return mean, (weights * (values - mean).square()).sum(-2, keepdim=True) / total


def _fit_two_component_mixture(values: Tensor, measured: Tensor) -> tuple[Tensor, Tensor]:
    """Fit two normals to each column by EM. Return the log-normal log means and the weights."""
    quantiles = torch.where(measured > 0, values, torch.nan).nanquantile(
        torch.tensor([0.15, 0.9]), dim=0, keepdim=True
    )
    mean = quantiles.nan_to_num() + torch.tensor([0, 0.1])[:, None, None]
    variance = (_compute_weighted_moments(values, measured)[1] / 4).expand_as(mean) + _MIN_VARIANCE
    fractions = torch.full_like(mean, 0.5)
    for _ in range(_MIXTURE_ITERATIONS):
        log_density = (fractions.log() - 0.5 * variance.log()) - (values - mean).square() * (
            0.5 / variance
        )
        low_responsibility = (log_density[0] - log_density[1]).clamp_(-30, 30).sigmoid_() * measured
        weights = torch.stack([low_responsibility, measured - low_responsibility])
        mean, variance = _compute_weighted_moments(values, weights)
        variance += _MIN_VARIANCE
        fractions = (weights.sum(1, keepdim=True) + 1e-3) / (measured.sum(0) + 2e-3)
    log_mean, order = (mean + variance / 2)[:, 0], mean[:, 0].argsort(dim=0, stable=True)
    return log_mean.gather(0, order), fractions[:, 0].gather(0, order)


def summarize_protein(cells: CellData, controls: Sequence[str] = ()) -> ProteinSummary:
    """Return the statistics of the protein counts. Unmeasured entries are excluded."""
    block = _sample_cells(cells, _MIXTURE_SAMPLE_SIZE)
    values, measured = (
        torch.from_numpy(block.protein).log1p(),
        torch.from_numpy(block.measured).float(),
    )
    batch, n_batches = torch.from_numpy(block.batch_index), len(cells.schema.batches)
    mean, variance = _compute_weighted_moments(values, measured)

    # Remove each batch's depth, so that the two components do not fit two batches.
    excess, n_measured = (
        torch.zeros(n_batches).index_add_(0, batch, summand.sum(1))
        for summand in ((values - mean) * measured, measured)
    )
    depth = (excess / (n_measured + 10))[:, None]
    # Remove each cell's nonspecific binding, so that the components do not fit its variation.
    is_control = torch.from_numpy(np.isin(cells.schema.proteins, controls))
    measured_controls = measured * is_control
    nonspecific_binding = ((values - depth[batch] - mean) * measured_controls).sum(1) / (
        measured_controls.sum(1) + 0.1
    )
    # Dividing counts, unlike shifting their logarithms, maps all zeros to the same value.
    normalized = (values.expm1() / (depth[batch] + nonspecific_binding[:, None]).exp()).log1p()
    log_means, fractions = _fit_two_component_mixture(normalized, measured)
    log_low_mean, log_overall_mean = (
        level.expm1().clamp(min=0.05).log() + depth
        for level in (log_means[0], (log_means + fractions.log()).logsumexp(0))
    )
    return ProteinSummary(
        log_count=torch.cat([mean, variance.sqrt()]),
        log_background=log_overall_mean.where(is_control, log_low_mean),
        foreground_scale=log_means[1].exp() / log_means[0].expm1().clamp(min=0.05),
        background_fraction=fractions[0],
        panels=torch.from_numpy(
            ~convert_indices_to_mask(cells.schema.absent_proteins, len(cells.schema.proteins))
        ),
    )
