"""The inference network."""

import torch
from torch import Tensor, nn

from totalvi.module._config import DataDimensions, ModuleConfig, ProteinSummary, RnaSummary
from totalvi.module._layers import create_activation, create_linear
from totalvi.module._records import DiagonalNormal, Minibatch

_RNA_INPUT_VARIANCE = 100.0
_PROTEIN_GAIN, _DESIGN_GAIN = 1.5, 10.0
_MAX_ABS_INPUT = 12.0
# The standardized depth that marks a cell without RNA, whose genes are read as their means.
_MISSING_DEPTH_INPUT = -3.0


class Encoder(nn.Module):
    """Map a cell's counts and covariates to q(δ) and q(log ℓ)."""

    gene_center: Tensor
    gene_scale: Tensor
    input_mean: Tensor
    input_scale: Tensor

    def __init__(self, config: ModuleConfig, dimensions: DataDimensions) -> None:
        super().__init__()
        width = config.n_hidden
        self.separate_heads = config.get_recipe().has_separate_encoder_heads
        n_standardized = dimensions.n_proteins + 1
        self.register_buffer("gene_center", torch.zeros(dimensions.n_genes))
        self.register_buffer("gene_scale", torch.ones(()))
        self.register_buffer("input_mean", torch.zeros(n_standardized))
        self.register_buffer("input_scale", torch.ones(n_standardized))

        self.gene_weight = nn.Parameter(
            torch.randn(dimensions.n_genes, width) * 0.5 * max(dimensions.n_genes, 1) ** -0.5
        )
        self.other_inputs = create_linear(
            n_standardized, dimensions.n_proteins + dimensions.design_width, width
        )
        second_width = 2 * width if self.separate_heads else width
        self.hidden = nn.Sequential(
            create_activation(width, config),
            nn.Linear(width, second_width),
            create_activation(second_width, config),
        )
        self.latent_head = nn.Linear(width, 2 * config.n_latent)
        self.library_head = create_linear(width, 0, 2, gain=0.1)
        with torch.no_grad():
            self.latent_head.weight[config.n_latent :] *= 0.1
            self.latent_head.bias[config.n_latent :] = -1

    @torch.no_grad()
    def initialize_parameters(self, rna: RnaSummary, protein: ProteinSummary) -> None:
        """Set the input standardization from the `rna` and `protein` statistics."""
        self.gene_scale.copy_((_RNA_INPUT_VARIANCE / rna.input_variance.clamp(min=1)).sqrt())
        self.gene_center.copy_(rna.input_mean)
        mean, standard_deviation = torch.cat([protein.log_count, rna.log_depth[:, None]], dim=1)
        self.input_mean.copy_(mean)
        self.input_scale.copy_(1 / (standard_deviation + 0.1))
        self.input_scale[:-1] *= _PROTEIN_GAIN

    def forward(
        self, cells: Minibatch, design: Tensor, *, observed_library: bool
    ) -> tuple[DiagonalNormal, DiagonalNormal]:
        """Return q(δ) and q(log ℓ)."""
        depth = cells.rna.depth
        log_depth = depth.log()[:, None]
        standardized = (
            torch.cat([cells.protein.log1p(), log_depth], dim=1) - self.input_mean
        ) * self.input_scale
        standardized.clamp_(-_MAX_ABS_INPUT, _MAX_ABS_INPUT)[:, :-1] *= cells.measured
        has_rna = cells.has_rna
        standardized[:, -1].masked_fill_(~has_rna, _MISSING_DEPTH_INPUT)
        non_gene_inputs = torch.cat(
            [standardized, 1 - cells.measured, design * _DESIGN_GAIN], dim=1
        )
        gene_projection = cells.rna.multiply_centered(self.gene_center, self.gene_weight)
        gene_scale = self.gene_scale * has_rna[:, None]
        hidden = self.hidden(
            torch.addcmul(self.other_inputs(non_gene_inputs), gene_projection, gene_scale)
        )

        latent_features, library_features = (
            hidden.chunk(2, dim=1) if self.separate_heads else (hidden, hidden)
        )
        latent = DiagonalNormal(*self.latent_head(latent_features).chunk(2, dim=1))
        if observed_library:
            return latent, DiagonalNormal(log_depth, torch.zeros_like(log_depth))
        # The total count nearly determines ℓ, so the network only outputs corrections to the log
        # total count and to its Poisson standard error.
        shift, log_sd_shift = self.library_head(library_features).chunk(2, dim=1)
        log_error = 0.5 * (1 / depth[:, None] + 0.002).log()
        return latent, DiagonalNormal(log_depth.add(shift, alpha=0.1), log_error + log_sd_shift)
