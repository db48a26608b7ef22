"""The totalVI variational autoencoder."""

import math
from typing import NamedTuple, Self

import torch
from scvi.module.base import BaseModuleClass, LossOutput
from torch import Tensor, nn

from totalvi.module._classifier import Classifier
from totalvi.module._config import DataDimensions, ModuleConfig, ProteinSummary, RnaSummary
from totalvi.module._encoder import Encoder
from totalvi.module._layers import DESIGN_GAIN, DecoderNetwork, apply_linear, select_batch_rows
from totalvi.module._records import (
    Conditioning,
    DiagonalNormal,
    ElboTerms,
    EncoderOutput,
    Minibatch,
    Noise,
)
from totalvi.module.protein._decoder import ProteinDecoder
from totalvi.module.protein._likelihood import compute_protein_log_prob
from totalvi.module.protein._parameters import ProteinParameters
from totalvi.module.rna._likelihood import compute_rna_log_prob


class DecoderOutput(NamedTuple):
    """One sample of the latent variables, decoded into the inputs of the likelihoods."""

    delta: Tensor
    z: Tensor
    rna_features: Tensor
    """The input of the RNA decoder's output layer, without the design columns."""
    log_library: Tensor
    protein: ProteinParameters
    log_background: Tensor


class TotalVIModule(BaseModuleClass):
    """The generative model of Algorithm 1, and its approximate posterior (Equation 10)."""

    library_prior: Tensor
    """The mean and log sd of log ℓ in each batch."""
    panels: Tensor
    """Batches x proteins: whether the batch measured the protein."""
    level_offsets: Tensor
    previous_level_counts: Tensor

    def __init__(self, config: ModuleConfig, dimensions: DataDimensions) -> None:
        super().__init__()
        self.config, self.dimensions = config, dimensions
        self.product_dtype: torch.dtype | None = None
        """A lower-precision dtype for the matrix products over all genes, during training."""
        self.encoder = Encoder(config, dimensions)
        self.query_encoders = nn.ModuleList(
            Encoder(config, dimensions) for _ in dimensions.previous_level_counts
        )
        recipe = config.get_recipe()
        self.rna_decoder = DecoderNetwork(
            config,
            dimensions.design_width,
            n_hidden=math.ceil(recipe.rna_decoder_width_fraction * config.n_hidden),
            n_out=dimensions.n_genes,
            reads_log=recipe.rna_decoder_reads_log,
        )
        n_dispersions = dimensions.n_batches if config.gene_dispersion == "gene-batch" else 1
        self.log_dispersion = nn.Parameter(torch.ones(n_dispersions, dimensions.n_genes))
        self.protein_decoder = ProteinDecoder(config, dimensions)
        self.classifier = (
            Classifier(config.n_latent, dimensions.n_labels) if dimensions.n_labels else None
        )
        self.register_buffer("library_prior", torch.zeros(dimensions.n_batches, 2))
        self.register_buffer(
            "panels", torch.ones(dimensions.n_batches, dimensions.n_proteins, dtype=torch.bool)
        )
        self.register_buffer(
            "level_offsets",
            torch.tensor([0, *dimensions.level_counts[:-1]]).cumsum(0),
            persistent=False,
        )
        previous_level_counts = torch.tensor(dimensions.previous_level_counts, dtype=torch.long)
        self.register_buffer(
            "previous_level_counts",
            previous_level_counts.view(-1, 1, len(dimensions.level_counts)),
            persistent=False,
        )

    @property
    def is_query(self) -> bool:
        """Whether this module extends a reference module to a query."""
        return bool(self.dimensions.previous_level_counts)

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A query module stays in eval mode, to freeze the batch norm statistics."""
        return super().train(mode and not self.is_query)

    @torch.no_grad()
    def initialize_parameters(self, rna: RnaSummary, protein: ProteinSummary) -> None:
        """Set the prior of ℓ, and initialize the networks from the summary statistics."""
        self.encoder.initialize_parameters(rna, protein)
        self.protein_decoder.initialize_parameters(protein)
        self.rna_decoder.output.bias.copy_(rna.log_frequency)
        mean, standard_deviation = rna.log_depth_by_batch
        self.library_prior.copy_(torch.stack([mean, standard_deviation.log()], dim=1))
        self.panels.copy_(protein.panels)

    def build_conditioning(
        self, batch_index: Tensor, categorical_codes: Tensor, continuous: Tensor
    ) -> Conditioning:
        """Return the batch index and the design matrix of a minibatch."""
        level_codes = torch.column_stack([batch_index, categorical_codes])
        one_hot = continuous.new_zeros(len(batch_index), sum(self.dimensions.level_counts))
        one_hot.scatter_(1, level_codes + self.level_offsets, 1.0)
        return Conditioning(batch_index, torch.cat([one_hot, continuous], dim=1))

    def get_encoder_indices(self, batch_index: Tensor, categorical_codes: Tensor) -> Tensor:
        """Return 0 for reference cells, else the index of the first query with all their levels."""
        level_codes = torch.column_stack([batch_index, categorical_codes])
        return (level_codes >= self.previous_level_counts.to(level_codes.device)).any(2).sum(0)

    def inference(
        self,
        cells: Minibatch,
        encoder_input: Minibatch | None = None,
        *,
        use_latest_encoder: bool = False,
    ) -> EncoderOutput:
        """Return q(δ | x, y, s) and q(ℓ | x, y, s), computed from `encoder_input` or `cells`.

        `use_latest_encoder` states that all cells are from the latest query, as in training.
        """
        conditioning = self.build_conditioning(
            cells.batch_index, cells.categorical_codes, cells.continuous
        )
        encoder_conditioning = conditioning
        if encoder_input is not None and encoder_input.batch_index is not cells.batch_index:
            encoder_conditioning = self.build_conditioning(
                encoder_input.batch_index, encoder_input.categorical_codes, encoder_input.continuous
            )

        def run_encoder(encoder: nn.Module) -> tuple[DiagonalNormal, DiagonalNormal]:
            is_library_observed = self.config.use_observed_lib_size
            latent, library = encoder(
                encoder_input or cells,
                encoder_conditioning.design,
                observed_library=is_library_observed,
            )
            return latent, library.where(
                cells.has_rna[:, None], self._get_library_prior(conditioning)
            )

        encoders = [self.encoder, *self.query_encoders]
        if use_latest_encoder or not self.is_query:
            return EncoderOutput(*run_encoder(encoders[-1]), conditioning)
        encoder_indices = self.get_encoder_indices(cells.batch_index, cells.categorical_codes)
        # An accelerator runs every encoder, since reading `encoder_indices` would synchronize.
        first_index, *remaining_indices = (
            encoder_indices.unique().tolist() if encoder_indices.is_cpu else range(len(encoders))
        )
        latent, library = run_encoder(encoders[first_index])
        for index in remaining_indices:
            query_latent, query_library = run_encoder(encoders[index])
            is_selected = (encoder_indices == index)[:, None]
            latent, library = (
                query_latent.where(is_selected, latent),
                query_library.where(is_selected, library),
            )
        return EncoderOutput(latent, library, conditioning)

    def sample_latent(self, encoded: EncoderOutput, noise: Tensor) -> Tensor:
        """Return the sample of z for standard normal `noise`."""
        return self._transform_latent(encoded.latent.reparameterize(noise))

    def _transform_latent(self, delta: Tensor) -> Tensor:
        return delta.softmax(-1) if self.config.latent_distribution == "ln" else delta

    def sample_log_library(self, encoded: EncoderOutput, noise: Tensor) -> Tensor:
        """Return the sample of log ℓ for standard normal `noise`."""
        return (
            encoded.log_library.mean
            if self.config.use_observed_lib_size
            else encoded.log_library.reparameterize(noise)
        )

    @torch.no_grad()
    def decode_frequencies(self, z: Tensor, conditioning: Conditioning) -> Tensor:
        """Return ρ, without a gradient."""
        features, output = self.rna_decoder(z, conditioning.design), self.rna_decoder.output
        logits = apply_linear(
            output.weight, output.bias, features, conditioning.design * DESIGN_GAIN
        )
        return torch.softmax(logits, dim=-1, out=logits)

    def decode_protein(
        self, z: Tensor, conditioning: Conditioning, proteins: Tensor | None = None
    ) -> ProteinParameters:
        """Return q(β | z, s), α, π and φ for `proteins`, or for all proteins if it is `None`."""
        selected_proteins = slice(None) if proteins is None else proteins
        return ProteinParameters(self.protein_decoder, z, conditioning, selected_proteins)

    def get_log_gene_dispersion(self, conditioning: Conditioning) -> Tensor:
        """Return log θ, with one row or one row per cell."""
        return select_batch_rows(self.log_dispersion.clamp(-8, 8), conditioning.batch)

    def generative(self, encoded: EncoderOutput, noise: Noise | None = None) -> DecoderOutput:
        """Sample the latent variables from `noise`, or new noise if it is `None`, and decode."""
        if noise is None:
            sizes = [self.config.n_latent, 1, self.dimensions.n_proteins]
            latent_mean = encoded.latent.mean
            noise = Noise(
                *(
                    torch.randn(
                        len(latent_mean), size, dtype=latent_mean.dtype, device=latent_mean.device
                    )
                    for size in sizes
                )
            )
        delta = encoded.latent.reparameterize(noise.latent)
        z = self._transform_latent(delta)
        protein = self.decode_protein(z, encoded.conditioning)
        return DecoderOutput(
            delta=delta,
            z=z,
            rna_features=self.rna_decoder(z, encoded.conditioning.design),
            log_library=self.sample_log_library(encoded, noise.library),
            protein=protein,
            log_background=protein.log_background.reparameterize(noise.background),
        )

    def _compute_log_likelihoods(
        self, cells: Minibatch, conditioning: Conditioning, decoded: DecoderOutput
    ) -> tuple[Tensor, Tensor]:
        rna = compute_rna_log_prob(
            cells.rna,
            decoded.rna_features,
            design=conditioning.design * DESIGN_GAIN,
            weight=self.rna_decoder.output.weight,
            bias=self.rna_decoder.output.bias,
            log_library=decoded.log_library[:, 0],
            log_theta=self.get_log_gene_dispersion(conditioning),
            product_dtype=self.product_dtype,
        )
        protein = compute_protein_log_prob(
            cells.protein,
            log_background=decoded.log_background,
            log_foreground_scale=decoded.protein.foreground_scale.log(),
            background_logit=decoded.protein.background_logit,
            log_dispersion=decoded.protein.log_dispersion,
        )
        return rna * cells.has_rna, (protein * cells.measured).sum(1)

    def _get_library_prior(self, conditioning: Conditioning) -> DiagonalNormal:
        return DiagonalNormal(
            *select_batch_rows(self.library_prior, conditioning.batch).chunk(2, dim=1)
        )

    def compute_elbo_terms(
        self, cells: Minibatch, encoded: EncoderOutput, decoded: DecoderOutput
    ) -> ElboTerms:
        """Return the terms of each cell's negative ELBO, excluding unmeasured proteins."""
        rna, protein = self._compute_log_likelihoods(cells, encoded.conditioning, decoded)
        if self.config.use_observed_lib_size:
            library_kl = torch.zeros_like(rna)
        else:
            library_kl = encoded.log_library.standardize(
                self._get_library_prior(encoded.conditioning)
            ).compute_standard_kl()[:, 0]
        return ElboTerms(
            rna_error=-rna,
            protein_error=-protein,
            state_kl=encoded.latent.compute_standard_kl().sum(1),
            library_kl=library_kl,
            background_kl=(
                decoded.protein.log_background.offset.compute_standard_kl() * cells.measured
            ).sum(1),
        )

    def compute_log_importance_weight(
        self, cells: Minibatch, encoded: EncoderOutput, noise: Noise, decoded: DecoderOutput
    ) -> Tensor:
        """Return log p(x, y, δ, ℓ, β | s) - log q(δ, ℓ, β | x, y, s) at the sample for `noise`."""
        rna, protein = self._compute_log_likelihoods(cells, encoded.conditioning, decoded)
        background = (
            decoded.protein.log_background.offset.compute_standard_log_ratio(noise.background)
            * cells.measured
        )
        log_weight = (
            rna
            + protein
            + encoded.latent.compute_standard_log_ratio(noise.latent).sum(1)
            + background.sum(1)
        )
        if self.config.use_observed_lib_size:
            return log_weight
        library = encoded.log_library.standardize(self._get_library_prior(encoded.conditioning))
        return log_weight + library.compute_standard_log_ratio(noise.library)[:, 0]

    def loss(
        self,
        cells: Minibatch,
        encoded: EncoderOutput,
        decoded: DecoderOutput,
        kl_weight: float | Tensor = 1.0,
    ) -> LossOutput:
        """Return the mean negative ELBO, with `kl_weight` on the recipe's warm-up terms."""
        means = torch.stack(self.compute_elbo_terms(cells, encoded, decoded)).mean(1)
        weights = torch.ones_like(means)  # Created on the device; a copy would synchronize.
        for name in self.config.get_recipe().warmup_terms:
            weights[ElboTerms._fields.index(name)].fill_(kl_weight)
        return LossOutput(
            loss=means @ weights,
            n_obs_minibatch=len(cells.batch_index),
            extra_metrics={"term_means": means.detach()},
        )

    def forward(self, cells: Minibatch, kl_weight: float = 1.0) -> LossOutput:
        """Return the loss of `cells`. The inherited method accepts only dictionaries."""
        encoded = self.inference(cells)
        return self.loss(cells, encoded, self.generative(encoded), kl_weight)
