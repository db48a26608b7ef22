"""Quantities that are decoded from a chunk of posterior samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi.module import (
    Conditioning,
    EncoderOutput,
    Minibatch,
    Noise,
    ProteinParameters,
    ProteinSplit,
    TotalVIModule,
    transfer_update,
)

Columns = slice | list[int]
_ALL_COLUMNS = slice(None)


@dataclass
class PosteriorSamples:
    """A chunk of posterior samples, decoded on demand to draws x cells x features."""

    module: TotalVIModule
    cells: Minibatch
    encoded: EncoderOutput
    noise: Noise
    generators: list[np.random.Generator]
    """One random generator for each cell. Empty when the cells share their noise."""
    absent_gene_mask: Tensor | None = None
    """Batches x genes: whether the batch lacks the gene. `None` if every batch has all genes."""
    encoded_by_mask: dict[bytes, EncoderOutput] = field(default_factory=dict)
    """Cache of the encoder output by protein mask, shared by all chunks of the same cells."""
    latent_points: Tensor | None = None
    """Latent points to decode instead of the cells' posterior samples."""

    @cached_property
    def z(self) -> Tensor:
        """The latent state."""
        if self.latent_points is not None:
            return self.latent_points
        return self.module.sample_latent(self.encoded, self.noise.latent)

    @property
    def has_shared_noise(self) -> bool:
        """Whether the cells share noise, for a mean. ℓ and β are then integrated out exactly."""
        return not self.generators

    def get_library_size(self) -> Tensor:
        """Return the library size ℓ."""
        if self.has_shared_noise and not self.module.config.use_observed_lib_size:
            library = self.encoded.log_library.get_lognormal_mean()
        else:
            library = self.module.sample_log_library(self.encoded, self.noise.library).exp()
        return library.expand(len(self.noise.latent), -1, 1)

    def get_background_rate(self, protein: ProteinParameters) -> Tensor:
        """Return the background rate β."""
        if self.has_shared_noise:
            return protein.log_background.get_posterior().get_lognormal_mean()
        return protein.log_background.reparameterize(self.noise.background).exp()

    def get_conditioning(self, batch: int | None) -> Conditioning:
        """Return the cells' covariates, with the batch replaced by `batch` unless `None`."""
        if batch is None:
            return self.encoded.conditioning
        batch_index = torch.full_like(self.cells.batch_index, batch)
        return self.module.build_conditioning(
            batch_index, self.cells.categorical_codes, self.cells.continuous
        )

    def _get_latent_for_batch(self, batch: int | None, draw_indices: Tensor | slice) -> Tensor:
        """Return z, encoded from only those proteins that `batch` also measured.

        The decoder was not trained on the information in z about other proteins for this batch.
        Between disjoint panels, it may even decode those directions with the wrong sign.
        """
        if batch is None or self.latent_points is not None or not self.module.config.masks_proteins:
            return self.z[draw_indices]
        panel = self.module.panels[batch]
        if not self.cells.measured[:, ~panel].any():
            return self.z[draw_indices]
        key = panel.cpu().numpy().tobytes()
        if key not in self.encoded_by_mask:
            encoder_input = self.cells._replace(measured=self.cells.measured * panel)
            self.encoded_by_mask[key] = self.module.inference(self.cells, encoder_input)
        return self.module.sample_latent(self.encoded_by_mask[key], self.noise.latent[draw_indices])

    def decode_protein(
        self,
        batch: int | None,
        draw_indices: Tensor | slice = slice(None),
        proteins: Tensor | None = None,
    ) -> ProteinParameters:
        """Decode `draw_indices` and `proteins` in `batch`, whether or not it measured them."""
        return self.module.decode_protein(
            self._get_latent_for_batch(batch, draw_indices), self.get_conditioning(batch), proteins
        )

    def average_rna(
        self, batches: Sequence[int | None], compute: Callable[[Conditioning], Tensor]
    ) -> Tensor:
        """Average the gene quantity `compute` over `batches` (Equation 29)."""
        first_conditioning, *other_conditionings = (
            self.get_conditioning(batch) for batch in batches
        )
        total = compute(first_conditioning)
        for conditioning in other_conditionings:
            total = total + compute(conditioning)
        return total / len(batches) if other_conditionings else total

    def _convert_to_indices(self, columns: Columns) -> Tensor | None:
        if isinstance(columns, slice):
            return None
        return torch.tensor(columns, dtype=torch.long, device=self.z.device)

    def average_protein(
        self,
        batches: Sequence[int | None],
        compute: Callable[[ProteinParameters], Tensor],
        columns: Columns = _ALL_COLUMNS,
    ) -> Tensor:
        """Average `compute` over the `batches` that measured each protein; NaN if none did."""
        proteins = self._convert_to_indices(columns)
        if len(batches) == 1 and self.module.panels.all():
            return compute(self.decode_protein(batches[0], proteins=proteins))
        total = n_batches = self.z.new_zeros(())
        for batch in batches:
            measured = self.module.panels[:, columns][self.get_conditioning(batch).batch]
            total = total + torch.where(
                measured, compute(self.decode_protein(batch, proteins=proteins)), 0
            )
            n_batches = n_batches + measured
        return total / n_batches

    def get_measured_mask(self, columns: Columns = _ALL_COLUMNS) -> Tensor:
        """Return cells x proteins: whether the cell has a count and its batch's panel has it."""
        in_panel = self.module.panels[self.encoded.conditioning.batch]
        return ((self.cells.measured > 0) & in_panel)[:, columns]

    def split_protein(
        self, protein: ProteinParameters, *, for_report: bool = False
    ) -> ProteinSplit:
        """Return the foreground and background given z, and in samples given β too.

        The background mean is poorly identified in a positive cell, so `for_report` interpolates it
        to the calibrated level by the foreground probability.
        """
        split = protein.mixture.split_prior()
        if for_report:
            mean = split.background_mean.lerp(protein.mixture.background, split.probability)
            split = split._replace(background_mean=mean)
        if self.has_shared_noise:
            return split
        factor = self.get_background_rate(protein) / protein.mixture.low
        return ProteinSplit(split.probability, *(mean * factor for mean in split[1:]))

    def average_splits(
        self,
        batches: Sequence[int | None],
        compute: Callable[[ProteinSplit], Tensor],
        columns: Columns = _ALL_COLUMNS,
        *,
        given_counts: bool,
    ) -> Tensor:
        """Average `compute` of the foreground and background, as :meth:`average_protein` does.

        With `given_counts`, a count updates them in the cell's own batch, and that update is
        transferred to other batches. An entry without a count is not updated.
        """
        is_measured = self.get_measured_mask(columns)

        @cache
        def get_update() -> tuple[ProteinSplit, ProteinSplit]:
            mixture = self.decode_protein(None, proteins=self._convert_to_indices(columns)).mixture
            return mixture.split_prior(), mixture.split_posterior(self.cells.protein[:, columns])

        def get_split(protein: ProteinParameters) -> ProteinSplit:
            if not given_counts:
                return self.split_protein(protein)
            if protein.conditioning is self.encoded.conditioning:
                updated = protein.mixture.split_posterior(self.cells.protein[:, columns])
            else:
                updated = transfer_update(*get_update(), protein.mixture.split_prior())
            if is_measured.is_cpu and is_measured.all():
                return updated
            pairs = zip(updated, self.split_protein(protein), strict=True)
            return ProteinSplit(
                *(
                    updated_value.where(is_measured, prior_value)
                    for updated_value, prior_value in pairs
                )
            )

        return self.average_protein(batches, lambda protein: compute(get_split(protein)), columns)

    def get_denoised_protein(
        self,
        batches: Sequence[int | None],
        columns: Columns = _ALL_COLUMNS,
        *,
        given_counts: bool = False,
        with_background: bool = False,
        sample_mixing: bool = False,
        as_fractions: bool = False,
    ) -> Tensor:
        """Return the foreground level, averaged over batches (Equations 14-17 and 24)."""

        def get_level(split: ProteinSplit) -> Tensor:
            if sample_mixing and not self.has_shared_noise:
                is_foreground = self.sample_uniform(split.probability.shape[-1]) < split.probability
                split = split._replace(probability=is_foreground.to(split.probability.dtype))
            return split.get_level(with_background=with_background)

        # Independent noise and the normalizing sum require decoding all proteins.
        if self.has_shared_noise and not as_fractions:
            return self.average_splits(batches, get_level, columns, given_counts=given_counts)
        mean = self.average_splits(batches, get_level, given_counts=given_counts)
        total = mean.nansum(-1, keepdim=True).clamp(min=1e-30) if as_fractions else 1
        return mean[..., columns] / total

    def decode_frequencies(self, conditioning: Conditioning) -> Tensor:
        """Return ρ, with NaN for genes that the batch did not measure."""
        frequencies = self.module.decode_frequencies(self.z, conditioning)
        if self.absent_gene_mask is None:
            return frequencies
        return frequencies.masked_fill_(self.absent_gene_mask[conditioning.batch], torch.nan)

    def sample_uniform(self, width: int) -> Tensor:
        """Return draws x cells x `width` independent uniform values."""
        return self.sample_per_cell(
            lambda generator, _: generator.random((len(self.z), width), np.float32)
        )

    def sample_per_cell(
        self, sample_cell: Callable[[np.random.Generator, int], NDArray[np.generic]]
    ) -> Tensor:
        """Stack `sample_cell(generator, cell_index)`, which is draws x features, over the cells."""
        values = np.stack(
            [
                sample_cell(generator, cell_index)
                for cell_index, generator in enumerate(self.generators)
            ],
            axis=1,
            dtype=np.float32,
        )
        return torch.from_numpy(values).to(self.z.device)
