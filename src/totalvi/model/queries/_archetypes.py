"""Decoding the vertices of the latent simplex (Methods 4.13)."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._sampler import Head
from totalvi.model.posterior._samples import PosteriorSamples

MIN_PROTEIN_SCALE = 0.1
"""Minimum standard deviation in counts. A smaller one would amplify an absent protein's noise."""
_MAX_COVARIATE_CELLS = 32


class ArchetypeMixin(ModelBase):
    """The expression of the archetypes."""

    @torch.inference_mode()
    @add_shared_parameters
    def get_archetype_expression(
        self, adata: DataArgument = None, indices: Any = None, *, transform_batch: Any = None
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the denoised expression at each vertex, and its standardized score.

        Both are latent dimensions x features. The second is the paper's archetype score: standard
        deviations above the mean of the cells' denoised expression. By default `transform_batch` is
        the cells' most frequent batch. :func:`totalvi.tl.archetypes` runs the complete analysis.

        Returns
        -------
        The expression and the scores.

        Examples
        --------
        >>> expression, scores = model.get_archetype_expression()
        """
        config = self.module.config
        if config.latent_distribution != "ln":
            raise ValueError(
                "Archetypes are the vertices of a simplex, but the model has a normal latent space "
                f"(`latent_distribution={config.latent_distribution!r}`). Fit a model with "
                "`latent_distribution='ln'`, the default."
            )
        posterior = self._create_posterior(adata, indices, None)
        if len(posterior.rows) < 2:
            raise ValueError(
                "`adata` and `indices` must select at least 2 cells for archetype scores, "
                f"got {len(posterior.rows)}."
            )
        if transform_batch is None:
            transform_batch = posterior.data.select_main_batches(posterior.rows)
        batches = self._get_batch_indices(transform_batch)
        # A vertex has no covariates of its own, so use those of a subset of the cells.
        rows = posterior.rows[posterior.names.argsort()]
        subset_posterior = replace(posterior, rows=rows[:: -(-len(rows) // _MAX_COVARIATE_CELLS)])
        ((_, _, subset_samples),) = subset_posterior.iterate_samples(
            2, shared_noise=True, widest_head="latent"
        )
        vertices = torch.eye(config.n_latent, device=self.module.device)
        vertex_samples = replace(
            subset_samples,
            latent_points=vertices[:, None].expand(-1, len(subset_posterior.rows), -1),
        )

        def decode_expression(samples: PosteriorSamples, head: Head) -> Tensor:
            if head == "rna":
                return samples.average_rna(batches, samples.decode_frequencies)
            return samples.get_denoised_protein(batches)

        profiles, scores = [], []
        heads: list[Head] = ["rna", "protein"]
        for head in heads:
            profile = decode_expression(vertex_samples, head).mean(1).cpu().double()
            sums = profile.new_zeros(2, profile.shape[1])
            n_draws = posterior.get_mean_draw_count(None, head)
            draw_count, total = n_draws + n_draws % 2, torch.zeros(())
            for draw_slice, _, samples in posterior.iterate_samples(
                draw_count, shared_noise=True, widest_head=head
            ):
                total = decode_expression(samples, head).sum(0) + (total if draw_slice.start else 0)
                if draw_slice.stop == draw_count:
                    cell_means = total.cpu().double() / draw_count
                    sums += torch.stack([cell_means.sum(0), cell_means.square().sum(0)])
            mean, mean_square = sums / len(rows)
            profiles.append(profile)
            standard_deviation = (
                (mean_square - mean**2).sqrt().clamp(min=MIN_PROTEIN_SCALE * (head == "protein"))
            )
            scores.append((profile - mean) / standard_deviation)
        feature_names = self.schema.features.index
        expression, score = (
            pd.DataFrame(torch.cat(tensors, dim=1).numpy(), columns=feature_names).rename_axis(
                "archetype"
            )
            for tensors in (profiles, scores)
        )
        return expression, score
