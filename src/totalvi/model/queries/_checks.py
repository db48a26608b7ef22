"""Per-feature comparison of observed counts with posterior predictive samples (Methods 4.7)."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.limits import check_memory
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._sampler import check_sample_count
from totalvi.model.queries._predictive import sample_predictive_counts


def _compute_coefficient_of_variation(
    total: Tensor, sum_of_squares: Tensor, n_cells: Tensor
) -> Tensor:
    """Return the coefficient of variation, which is NaN if `total` is zero."""
    return (sum_of_squares * n_cells / total**2 - 1).clamp(min=0).sqrt()


class PredictiveCheckMixin(ModelBase):
    """Posterior predictive checks."""

    @torch.inference_mode()
    @add_shared_parameters
    def get_predictive_statistics(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        *,
        n_samples: int = 25,
        seed: int | None = None,
    ) -> pd.DataFrame:
        """Compare each feature's counts with posterior predictive samples, in chunks of cells.

        The samples are those of :meth:`posterior_predictive_sample`. Unmeasured entries are
        excluded. :func:`totalvi.tl.predictive_check` summarizes the result.

        Parameters
        ----------
        n_samples
            The number of counts to draw for each cell and feature.

        Returns
        -------
        For each feature: ``n_cells``; the ``observed_mean`` and ``predicted_mean``; the coefficient
        of variation over cells, as ``observed_cv`` and its mean over samples, ``predicted_cv``; the
        ``mean_absolute_error`` of the samples' mean; and ``share_outside`` the samples' range.

        Examples
        --------
        >>> table = model.get_predictive_statistics(indices=model.validation_indices)
        """
        check_sample_count(n_samples)
        posterior = self._create_posterior(adata, indices, None, seed)
        features = self.schema.features
        check_memory(
            16 * n_samples * len(features), location="`n_samples`", hint="Reduce `n_samples`."
        )
        totals = torch.zeros(5, len(features), dtype=torch.float64)
        sums_by_sample = totals.new_zeros(2, n_samples, len(features))
        for _, cell_slice, samples in posterior.iterate_samples(
            n_samples, shared_noise=False, widest_head="rna", all_draws_per_chunk=True
        ):
            rows = posterior.rows[cell_slice]
            arrays = posterior.data.read_rows(rows)
            counts = np.hstack(
                [
                    np.where(posterior.data.has_rna[rows, None], arrays.rna[:].toarray(), np.nan),
                    np.where(arrays.measured, arrays.protein, np.nan),
                ]
            )
            predicted = torch.cat(sample_predictive_counts(samples), dim=-1).cpu()
            observed = torch.from_numpy(counts).to(predicted)
            is_valid = ~(observed + predicted[0]).isnan()
            observed, predicted = observed.where(is_valid, 0), predicted.masked_fill_(~is_valid, 0)
            is_outside = (observed < predicted.amin(0)) | (observed > predicted.amax(0))
            terms = [
                is_valid,
                observed,
                observed**2,
                (observed - predicted.mean(0)).abs(),
                is_outside,
            ]
            totals += torch.stack([term.sum(0) for term in terms])
            sums_by_sample += torch.stack([predicted.sum(1), predicted.square_().sum(1)])
        n_cells, total, sum_of_squares, absolute_error, n_outside = totals
        columns = {
            "n_cells": n_cells.long(),
            "observed_mean": total / n_cells,
            "predicted_mean": sums_by_sample[0].mean(0) / n_cells,
            "observed_cv": _compute_coefficient_of_variation(total, sum_of_squares, n_cells),
            "predicted_cv": _compute_coefficient_of_variation(
                sums_by_sample[0], sums_by_sample[1], n_cells
            ).nanmean(0),
            "mean_absolute_error": absolute_error / n_cells,
            "share_outside": n_outside / n_cells,
        }
        return features.assign(**{name: column.numpy() for name, column in columns.items()})
