"""Correlations between denoised features (Equations 26-27)."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.limits import check_memory, check_size
from totalvi._utils.names import check_choice
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._sampler import Posterior, check_sample_count
from totalvi.model.posterior._samples import Columns
from totalvi.model.queries._common import Names, select_features
from totalvi.model.queries._correlation_scales import LinearScale, LogScale, RankScale, Rates, Scale

logger = logging.getLogger(__name__)

# With the gamma noise integrated out, one draw of a gene is as accurate as this many samples that
# include the noise.
_SAMPLES_PER_DRAW = 10
_MIN_SAMPLE_ROWS = 4_096
_MAX_PILOT_CELLS = 512
_BLOCK_SIZE = 512


@dataclass(frozen=True)
class _RateSampler:
    """Independent draws of `genes` and `proteins`, decoded in `batch` or each cell's own batch."""

    posterior: Posterior
    batch: int | None
    genes: slice | list[int]
    proteins: slice | list[int]
    n_draws: int

    @cached_property
    def batches(self) -> NDArray[np.int64]:
        """The batch that each cell is decoded in."""
        batch_index = self.posterior.data.arrays.batch_index[self.posterior.rows]
        return batch_index if self.batch is None else np.full_like(batch_index, self.batch)

    @cached_property
    def panels(self) -> tuple[Tensor, Tensor]:
        """The distinct feature masks of the batches, and the index of each cell's mask."""
        schema = self.posterior.data.schema
        genes, proteins = np.hsplit(schema.available, [len(schema.genes)])
        batches, batch_by_cell = np.unique(self.batches, return_inverse=True)
        available = np.hstack([genes[:, self.genes], proteins[:, self.proteins]])[batches]
        panels, panel_by_batch = torch.from_numpy(available).unique(dim=0, return_inverse=True)
        device = self.posterior.module.device
        return panels.to(device), panel_by_batch[batch_by_cell].to(device)

    def compute_dispersion(self) -> Tensor:
        """Return θ and φ. Per-batch values are pooled by the cells' mean of their reciprocals."""
        module = self.posterior.module
        batch_fractions = np.bincount(self.batches, minlength=module.dimensions.n_batches) / len(
            self.batches
        )

        def pool_dispersion(log_dispersion: Tensor) -> Tensor:
            noise = (-log_dispersion.clamp(-8, 8)).exp().expand(len(batch_fractions), -1)
            return 1 / (torch.from_numpy(batch_fractions).to(noise) @ noise)

        genes, proteins = (
            pool_dispersion(module.log_dispersion),
            pool_dispersion(module.protein_decoder.log_dispersion),
        )
        return torch.cat([genes[self.genes], proteins[self.proteins]])

    def __iter__(self) -> Iterator[tuple[Tensor, Rates]]:
        """Yield the panel index and the rates of each row, in chunks."""
        panels, panel_by_cell = self.panels
        has_genes, has_all_features = self.genes != [], bool(panels.all())
        widest_head: Literal["rna", "protein"] = "rna" if has_genes else "protein"
        for _, cell_slice, samples in self.posterior.iterate_samples(
            self.n_draws, shared_noise=False, widest_head=widest_head
        ):
            genes = (
                samples.decode_frequencies(samples.get_conditioning(self.batch))
                if has_genes
                else samples.z
            )
            split = samples.split_protein(samples.decode_protein(self.batch))
            level = split.foreground_mean[..., self.proteins]
            rate = torch.cat([genes[..., self.genes], level], dim=-1).flatten(0, 1)
            foreground = split.probability[..., self.proteins].flatten(0, 1)
            panel = panel_by_cell[cell_slice].repeat(len(samples.z))
            is_available = None if has_all_features else panels[panel]
            yield panel, Rates(rate.nan_to_num_(1e-4).clamp_(min=1e-15), foreground, is_available)

    def sample_pilot_rates(self) -> Rates:
        """Return one draw of a subset of the cells, to estimate the range of each feature."""
        rows = self.posterior.rows
        subset_posterior = replace(self.posterior, rows=rows[:: -(-len(rows) // _MAX_PILOT_CELLS)])
        chunks = [rates for _, rates in replace(self, posterior=subset_posterior, n_draws=1)]
        rate, foreground, _ = zip(*chunks, strict=True)
        return Rates(torch.cat(rate), torch.cat(foreground), None)


def _iterate_blocks(
    n_features: int, row_features: list[int] | None
) -> Iterator[tuple[slice, Columns, slice]]:
    """Yield each block's rows in the result, their feature indices, and the columns to compute."""
    for start in range(0, n_features if row_features is None else len(row_features), _BLOCK_SIZE):
        rows = slice(start, start + _BLOCK_SIZE)
        yield (
            (rows, rows, slice(start, None))
            if row_features is None
            else (rows, row_features[rows], slice(None))
        )


def _accumulate_moments(
    sampler: _RateSampler, scale: Scale, center: Tensor, row_features: list[int] | None
) -> tuple[Tensor, Tensor]:
    """Return the cross-products, and each panel's sums of 1, mean, mean² and noise variance."""
    n_features, n_panels = len(center), len(sampler.panels[0])
    products = center.new_zeros(
        n_features if row_features is None else len(row_features), n_features
    )
    sums = torch.zeros(4, n_panels, n_features, dtype=torch.float64)
    for panel, rates in sampler:
        mean, noise = scale(rates)
        mean -= center
        if rates.is_available is not None:
            mean *= rates.is_available
        membership = torch.nn.functional.one_hot(panel, n_panels).T.to(mean)
        terms = [torch.ones_like(mean[:, :1]), mean, mean.square(), noise]
        for total, term in zip(sums, terms, strict=False):
            total += (membership @ term.expand(len(mean), -1)).cpu()
        for result_rows, rows, columns in _iterate_blocks(n_features, row_features):
            products[result_rows, columns].addmm_(mean[:, rows].T, mean[:, columns])
    return products.cpu(), sums


@torch.inference_mode()
def _compute_correlations(
    sampler: _RateSampler, row_features: list[int] | None, *, ranked: bool, logarithmic: bool
) -> NDArray[np.float32]:
    """Correlate `row_features` (default: all) with all features, in batches that have both."""
    pilot, dispersion = sampler.sample_pilot_rates(), sampler.compute_dispersion()
    scale: Scale = LinearScale(dispersion)
    if ranked:
        scale = RankScale(dispersion, pilot, (rates for _, rates in sampler))
    elif logarithmic:
        scale = LogScale(dispersion, pilot.n_genes)
    # Centering on an approximate mean avoids catastrophic cancellation in float32.
    matrix, sums = _accumulate_moments(sampler, scale, scale(pilot)[0].mean(0), row_features)
    panels = sampler.panels[0].cpu().double()
    counts, first_moments, second_moments, noise = sums * panels
    if isinstance(scale, RankScale):
        # The noise is the rank variance that the means do not explain.
        explained_variance = (
            second_moments.sum(0) / counts.sum(0) - (first_moments.sum(0) / counts.sum(0)).square()
        )
        noise = counts * (scale.variance.cpu() - explained_variance).nan_to_num_(0).clamp_(min=0)
    second_moments += noise

    n_features, n_rows = matrix.shape[1], sums[0, :, :1]

    def get_panel_mask(features: Columns) -> Tensor:
        """Return panels x features. A single panel needs no mask: absent features give 0 / 0."""
        return panels[:, features] if len(panels) > 1 else panels.new_ones(1, 1)

    for result_rows, rows, columns in _iterate_blocks(n_features, row_features):
        n_both = get_panel_mask(rows).T @ (n_rows * get_panel_mask(columns))
        mean_a, square_a = (
            s[:, rows].T @ get_panel_mask(columns) / n_both for s in (first_moments, second_moments)
        )
        mean_b, square_b = (
            get_panel_mask(rows).T @ s[:, columns] / n_both for s in (first_moments, second_moments)
        )
        block = matrix[result_rows, columns].div_(n_both.float())
        block.addcmul_(mean_a.float(), mean_b.float(), value=-1)
        for mean, square in ((mean_a, square_a), (mean_b, square_b)):
            block.div_(square.sub_(mean**2).sqrt_().float())
        if row_features is None:
            diagonal_block = block[:, : len(block)]
            diagonal_block.copy_((diagonal_block + diagonal_block.T) / 2)
            matrix[result_rows.stop :, result_rows] = block[:, len(block) :].T
    matrix.clamp_(-1, 1)
    diagonal_columns = (
        torch.arange(n_features) if row_features is None else torch.tensor(row_features)
    )
    matrix[torch.arange(len(diagonal_columns)), diagonal_columns] = torch.where(
        panels.any(0)[diagonal_columns], 1, torch.nan
    )
    return matrix.numpy()


class CorrelationMixin(ModelBase):
    """Correlations between features."""

    @add_shared_parameters
    def get_feature_correlation_matrix(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        n_samples: int = 10,
        *,
        correlation_type: Literal["spearman", "pearson"] = "spearman",
        log_transform: bool = False,
        transform_batch: Any = None,
        gene_list: Names = None,
        protein_list: Names = None,
        rows: Names = None,
        rna_size_factor: float = 10_000,
        batch_size: int | None = None,
        silent: bool = True,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Return the correlations of genes and proteins, free of depth and background.

        They are the correlations of samples of denoised expression (Equations 26-27). Correlating
        denoised means instead would introduce spurious correlations.

        Parameters
        ----------
        adata, indices
            The cells. By default all cells of the model's data.
        n_samples
            The result is about as accurate as one from this many samples of each cell, or more.
        correlation_type
            ``"pearson"`` or ``"spearman"``.
        log_transform
            Correlate logarithms, with a prior count of 0.5 for proteins. Ranks are unaffected.
        transform_batch
            Decode all cells in this batch, or average the matrices of several. By default each
            cell is in its own batch, so batch effects count as variation.
        gene_list, protein_list
            The features, in the model's order. By default all.
        rows
            Compute only these rows, labeled as in the result. It saves time and memory.
        rna_size_factor
            Accepted as in scvi-tools. A constant factor changes no correlation.

        Returns
        -------
        Genes, then proteins, along both axes. If any of the model's proteins has the name of one
        of its genes, all proteins end in ``"_protein"``. A pair is NaN if no batch has both.

        Examples
        --------
        >>> model.get_feature_correlation_matrix(gene_list=["gene1", "gene2"]).shape
        (10, 10)
        """
        check_choice(correlation_type, ["spearman", "pearson"], description="`correlation_type`")
        check_sample_count(n_samples)
        genes, gene_columns = select_features(gene_list, self.schema.genes, "gene_list")
        proteins, protein_columns = select_features(
            protein_list, self.schema.proteins, "protein_list"
        )
        if not set(self.schema.proteins).isdisjoint(self.schema.genes):
            proteins = self.schema.features.index[len(self.schema.genes) :][
                protein_columns
            ].tolist()
        names = genes + proteins
        if not names:
            raise ValueError(
                "`gene_list` and `protein_list` are both empty. Pass at least one name."
            )
        row_names, row_indices = select_features(rows, names, "rows")
        if not row_names:
            raise ValueError("`rows` is empty. Pass at least one feature name, or None for all.")
        check_size(len(row_names), "correlated features", location="The matrix")
        check_memory(
            len(row_names) * len(names),
            location="The matrix",
            hint="Select a subset with `gene_list`.",
        )
        batches = self._get_batch_indices(transform_batch)
        posterior = self._create_posterior(adata, indices, batch_size, seed)
        if len(posterior.rows) < 2:
            raise ValueError(
                "`adata` and `indices` must select at least 2 cells, "
                f"got {len(posterior.rows)}. Reliable correlations need dozens of cells."
            )
        posterior = replace(posterior, rows=posterior.rows[posterior.names.argsort()])
        min_draws = -(-_MIN_SAMPLE_ROWS // len(posterior.rows))
        correlate = partial(
            _compute_correlations, ranked=correlation_type == "spearman", logarithmic=log_transform
        )

        def correlate_in_batch(batch: int | None) -> NDArray[np.float32]:
            # Proteins switch mixture components, so they need more draws; they are cheap to decode.
            sampler = _RateSampler(posterior, batch, [], protein_columns, max(n_samples, min_draws))
            row_features = None if isinstance(row_indices, slice) else row_indices
            if not genes:
                return correlate(sampler, row_features)
            n_draws = max(-(-n_samples // _SAMPLES_PER_DRAW), min_draws)
            matrix = correlate(replace(sampler, genes=gene_columns, n_draws=n_draws), row_features)
            protein_rows = row_features and [
                index - len(genes) for index in row_features if index >= len(genes)
            ]
            if proteins and protein_rows != [] and n_draws < sampler.n_draws:
                block = correlate(sampler, protein_rows)
                matrix[-len(block) :, len(genes) :] = block
            return matrix

        matrices = map(correlate_in_batch, batches)
        matrix = next(matrices)
        if len(batches) > 1:
            valid_counts = (~np.isnan(matrix)).astype(np.int16)
            for batch_matrix in matrices:
                valid_counts += ~np.isnan(batch_matrix)
                matrix = np.where(
                    np.isnan(matrix), batch_matrix, matrix + np.nan_to_num(batch_matrix, copy=False)
                )
            matrix /= valid_counts.clip(min=1)
        if np.isnan(matrix.sum()):
            logger.warning("Correlations are NaN for pairs of features that share no batch.")
        return pd.DataFrame(matrix, index=row_names, columns=names, copy=False)
