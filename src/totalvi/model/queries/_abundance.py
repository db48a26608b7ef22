"""The density of each sample's cells around each cell, in the latent space."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import StudentT

from totalvi.data import keys
from totalvi.data.dataset import read_groups
from totalvi.model._base import ModelBase, resolve_seed
from totalvi.model._context import DataArgument, DataContext
from totalvi.model.queries._latent import compute_latent_moments
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments

_CHUNK_SIZE = 2**22


def _compute_log_densities(
    points: Tensor, mean: Tensor, variance: Tensor, dof: float | None
) -> Tensor:
    """Return points x components: the log density of each diagonal normal or t distribution."""
    if dof is not None:
        return StudentT(dof, mean, variance.sqrt()).log_prob(points[:, None]).sum(2)
    constant = (mean.square() / variance + (2 * math.pi * variance).log()).sum(1)
    weights = torch.cat([1 / variance, -2 * mean / variance], dim=1)
    return torch.addmm(constant, torch.cat([points.square(), points], dim=1), weights.T).mul_(-0.5)


class AbundanceMixin(ModelBase):
    """Differential abundance without groups."""

    def _get_latent_moments(self, context: DataContext) -> list[Tensor]:
        moments = compute_latent_moments(self._create_posterior(context, None, None))
        return [torch.from_numpy(moment).double() for moment in moments]

    @accept_scvi_arguments
    def differential_abundance(
        self,
        adata: DataArgument = None,
        adata_sub: DataArgument = None,
        sample_key: str | None = None,
        batch_size: int | None = None,
        num_cells_posterior: int | None = None,
        dof: float | None = None,
    ) -> pd.DataFrame:
        """Score each cell's neighborhood by the log density of each sample's cells there.

        A sample's density is the mean of its cells' posteriors q(δ), without the scored cell
        itself. It is evaluated at each cell's posterior mean. For a test of cell types, use
        :func:`totalvi.tl.differential_abundance`.

        Parameters
        ----------
        adata
            The cells that define the densities. By default the model's own.
        adata_sub
            The cells to score. By default those of `adata`.
        sample_key
            The column of `obs` with the samples. By default that of the set-up.
        batch_size
            Accepted as in scvi-tools; the chunk size follows from the data.
        num_cells_posterior
            Use at most this many random cells of each sample. The time is proportional to it.
        dof
            The degrees of freedom of Student's t components. By default they are normal.

        Returns
        -------
        Cells x samples. As in scvi-tools, it is also written to ``obsm["da_log_probs"]`` of the
        scored object.

        Examples
        --------
        >>> model.differential_abundance(sample_key="donor").shape
        (300, 4)
        """
        for name, value in {"num_cells_posterior": num_cells_posterior, "dof": dof}.items():
            if value is not None and not value > 0:
                raise ValueError(f"`{name}` must be positive, got {value}.")
        source = self._create_context(adata)
        target = source if adata_sub is None else self._create_context(adata_sub)
        if (key := sample_key or source.sample_key) is None:
            raise ValueError("`sample_key` is required, since the set-up named none.")
        samples = read_groups(source.container, key, source.cells.names)
        mean, variance = self._get_latent_moments(source)
        points = mean if target is source else self._get_latent_moments(target)[0]
        source_rows = torch.from_numpy(source.cells.names.get_indexer(target.cells.names))
        rows = np.random.default_rng(resolve_seed(None)).permutation(source.cells.sorted_rows)
        columns = {}
        for code, name in enumerate(samples.categories):
            components = torch.from_numpy(rows[samples.codes[rows] == code][:num_cells_posterior])
            moments = mean[components], variance[components]
            step = max(1, _CHUNK_SIZE // (len(components) * (mean.shape[1] if dof else 1)))
            chunks = []
            for chunk, chunk_rows in zip(points.split(step), source_rows.split(step), strict=True):
                is_self = chunk_rows[:, None] == components
                densities = _compute_log_densities(chunk, *moments, dof).masked_fill_(
                    is_self, -math.inf
                )
                chunks.append(densities.logsumexp(1) - (~is_self).sum(1).log())
            columns[name] = torch.cat(chunks).float().numpy()
        table = pd.DataFrame(columns, target.cells.names)
        target.container.obsm[keys.SAMPLE_LOG_DENSITIES] = table.reindex(target.container.obs_names)
        return table
