"""Denoised expression and foreground probabilities."""

from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model._base import ModelBase
from totalvi.model._context import DataArgument
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.model.queries._common import (
    Array,
    Names,
    reduce_posterior,
    select_features,
    warn_about_unmeasured_proteins,
)
from totalvi.model.scvi_interface._arguments import accept_scvi_arguments
from totalvi.module import Conditioning, ProteinParameters, ProteinSplit


def _format_result(
    values: Array, cell_names: pd.Index, feature_names: list[str], return_numpy: bool | None
) -> pd.DataFrame | Array:
    if return_numpy or values.ndim == 3:
        return values
    return pd.DataFrame(values, index=cell_names, columns=feature_names, copy=False)


class ExpressionMixin(ModelBase):
    """Posterior means and samples for each cell."""

    @accept_scvi_arguments
    @add_shared_parameters
    def get_normalized_expression(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        *,
        n_samples_overall: int | None = None,
        transform_batch: Any = None,
        gene_list: Names = None,
        protein_list: Names = None,
        library_size: float | Literal["latent"] = 1,
        given_counts: bool = True,
        n_samples: int | None = None,
        sample_protein_mixing: bool = False,
        scale_protein: bool = False,
        include_protein_background: bool = False,
        batch_size: int | None = None,
        return_mean: bool = True,
        return_numpy: bool | None = None,
        silent: bool = True,
        seed: int | None = None,
    ) -> tuple[pd.DataFrame | Array, pd.DataFrame | Array]:
        """Return denoised RNA, ρ, and denoised protein: the expected foreground rate.

        Protein is on the count scale of the batch it is decoded in.

        Parameters
        ----------
        n_samples_overall
            Use this many cells, drawn with replacement.
        gene_list, protein_list
            The features to return, in the model's order. ``gene_list=[]`` skips the costly RNA.
        library_size
            The sum of each cell's gene values, or ``"latent"`` for its own library size.
        given_counts
            Condition each protein on the cell's own count. If false, it is a function of z alone,
            the paper's (1 - π)βα (Equations 14-17). It has no effect on the RNA.
        sample_protein_mixing
            In samples, draw whether each protein is foreground. It has no effect on a mean.
        scale_protein
            Normalize each cell's proteins to sum to one, before `protein_list` is applied.
        include_protein_background
            Add the expected background, which gives the expected total rate.

        Returns
        -------
        The RNA as cells x genes, and the protein as cells x proteins.

        Examples
        --------
        >>> rna, protein = model.get_normalized_expression(transform_batch=["batch1", "batch2"])
        """
        if library_size != "latent" and (
            isinstance(library_size, str) or not 0 < library_size < np.inf
        ):
            raise ValueError(
                f"`library_size` must be a positive number or 'latent', got {library_size!r}."
            )
        genes, gene_columns = select_features(gene_list, self.schema.genes, "gene_list")
        proteins, protein_columns = select_features(
            protein_list, self.schema.proteins, "protein_list"
        )
        batches = self._get_batch_indices(transform_batch)
        posterior = self._create_posterior(adata, indices, batch_size, seed)
        if n_samples_overall is not None:
            posterior = replace(
                posterior,
                rows=np.random.default_rng(posterior.seed).choice(
                    posterior.rows, n_samples_overall
                ),
            )

        def decode_rna(samples: PosteriorSamples) -> list[Tensor]:
            def decode_frequencies(conditioning: Conditioning) -> Tensor:
                return samples.decode_frequencies(conditioning)[..., gene_columns]

            mean = samples.average_rna(batches, decode_frequencies)
            return [mean.mul_(samples.get_library_size()) if library_size == "latent" else mean]

        def decode_protein(samples: PosteriorSamples) -> list[Tensor]:
            mean = samples.get_denoised_protein(
                batches,
                protein_columns,
                given_counts=given_counts,
                with_background=include_protein_background,
                sample_mixing=sample_protein_mixing,
                as_fractions=scale_protein,
            )
            return [mean]

        # Two passes over the same draws, since the protein head is faster in larger chunks.
        results = (
            reduce_posterior(posterior, decode_rna, n_samples, mean=return_mean, widest_head="rna")
            if genes
            else []
        )
        results += reduce_posterior(
            posterior,
            decode_protein,
            n_samples,
            mean=return_mean,
            widest_head="protein",
            given_counts=given_counts,
        )
        rna_values, protein_values = results if genes else (results[0][:, :0], results[0])
        if library_size not in ("latent", 1):
            rna_values *= np.float32(library_size)
        return (
            _format_result(rna_values, posterior.names, genes, return_numpy),
            _format_result(
                warn_about_unmeasured_proteins(protein_values),
                posterior.names,
                proteins,
                return_numpy,
            ),
        )

    @add_shared_parameters
    def get_protein_foreground_probability(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        *,
        transform_batch: Any = None,
        protein_list: Names = None,
        given_counts: bool = True,
        n_samples: int | None = None,
        batch_size: int | None = None,
        return_mean: bool = True,
        return_numpy: bool | None = None,
        silent: bool = True,
        seed: int | None = None,
    ) -> pd.DataFrame | Array:
        """Return the probability that each protein is foreground in each cell.

        Parameters
        ----------
        given_counts
            Update the probability with the cell's own count, by Bayes' rule. This also detects
            a positive cell among negative neighbors. If false, and where a cell has no count, it is
            a function of z alone, the paper's 1 - π.

        Returns
        -------
        Cells x proteins, from 0 to 1.

        Examples
        --------
        >>> positive = model.get_protein_foreground_probability() > 0.5
        """
        proteins, columns = select_features(protein_list, self.schema.proteins, "protein_list")
        batches = self._get_batch_indices(transform_batch)
        posterior = self._create_posterior(adata, indices, batch_size, seed)

        def decode_probability(samples: PosteriorSamples) -> list[Tensor]:
            get_probability = attrgetter("probability")
            return [
                samples.average_splits(batches, get_probability, columns, given_counts=given_counts)
            ]

        (values,) = reduce_posterior(
            posterior,
            decode_probability,
            n_samples,
            mean=return_mean,
            widest_head="protein",
            given_counts=given_counts,
        )
        return _format_result(
            warn_about_unmeasured_proteins(values), posterior.names, proteins, return_numpy
        )

    @add_shared_parameters
    def get_denoised_proteins(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        *,
        transform_batch: Any = None,
        protein_list: Names = None,
        given_counts: bool = True,
        n_samples: int | None = None,
        warn_unmeasured: bool = True,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the denoised proteins and their foreground probabilities, from one pass.

        They equal the means of :meth:`get_normalized_expression` and
        :meth:`get_protein_foreground_probability`.

        Parameters
        ----------
        warn_unmeasured
            Log a warning if a protein is NaN because a batch did not measure it.

        Returns
        -------
        The levels and the probabilities, each as cells x proteins.

        Examples
        --------
        >>> level, probability = model.get_denoised_proteins()
        """
        proteins, columns = select_features(protein_list, self.schema.proteins, "protein_list")
        batches = self._get_batch_indices(transform_batch)
        posterior = self._create_posterior(adata, indices, None)

        def stack_level_and_probability(split: ProteinSplit) -> Tensor:
            return torch.stack([split.get_level(), split.probability])

        def decode_protein(samples: PosteriorSamples) -> list[Tensor]:
            return list(
                samples.average_splits(
                    batches, stack_level_and_probability, columns, given_counts=given_counts
                )
            )

        level, probability = (
            pd.DataFrame(values, posterior.names, proteins, copy=False)
            for values in reduce_posterior(
                posterior,
                decode_protein,
                n_samples,
                mean=True,
                widest_head="protein",
                given_counts=given_counts,
            )
        )
        if warn_unmeasured:
            warn_about_unmeasured_proteins(level.to_numpy())
        return level, probability

    @add_shared_parameters
    def get_protein_background_mean(
        self,
        adata: DataArgument = None,
        indices: Any = None,
        batch_size: int | None = None,
        *,
        transform_batch: Any = None,
        n_samples: int | None = None,
    ) -> Array:
        """Return the posterior mean of the background rate in counts, as cells x proteins.

        Returns
        -------
        Cells x proteins, with NaN where the batch did not measure the protein.

        Examples
        --------
        >>> model.get_protein_background_mean().shape
        (300, 8)
        """
        batches = self._get_batch_indices(transform_batch)
        posterior = self._create_posterior(adata, indices, batch_size)

        def decode_background(samples: PosteriorSamples) -> list[Tensor]:
            def get_mean(protein: ProteinParameters) -> Tensor:
                return samples.split_protein(protein, for_report=True).background_mean

            return [samples.average_protein(batches, get_mean)]

        (values,) = reduce_posterior(
            posterior, decode_background, n_samples, mean=True, widest_head="protein"
        )
        return warn_about_unmeasured_proteins(values)
