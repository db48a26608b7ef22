"""The networks that output the parameters of the protein likelihood."""

import torch
from torch import Tensor, nn

from totalvi.module._config import DataDimensions, ModuleConfig, ProteinSummary
from totalvi.module._layers import DecoderNetwork, apply_linear, create_linear
from totalvi.module.protein._background_calibration import BackgroundCalibration

# Bounds each protein's loading on the nonspecific binding to about [0.5, 2].
_MAX_ABS_LOG_LOADING = 0.7


class SharedBackground(nn.Module):
    """A cell state's nonspecific binding, which shifts the prior of every protein's background.

    Without it, high nonspecific binding adds a KL divergence for each protein, and the loss is
    lower if the cell is classified as foreground. Isotype controls have no foreground and a loading
    of one, so they set the scale of the nonspecific binding.
    """

    is_control: Tensor
    is_level_known: Tensor
    """Whether setup had empty droplets or a prior for the protein."""

    def __init__(self, config: ModuleConfig, dimensions: DataDimensions) -> None:
        super().__init__()
        self.nonspecific_binding = create_linear(
            config.n_hidden, dimensions.design_width, 1, gain=0.1
        )
        self.log_loading = nn.Parameter(torch.zeros(dimensions.n_proteins))
        for name in ("is_control", "is_level_known"):
            self.register_buffer(name, torch.zeros(dimensions.n_proteins, dtype=torch.bool))

    def forward(self, features: Tensor, design: Tensor, proteins: Tensor | slice) -> Tensor:
        """Return the shift of the prior mean of log β for `proteins`."""
        loading = (_MAX_ABS_LOG_LOADING * self.log_loading.tanh()).exp()
        nonspecific_binding = apply_linear(
            self.nonspecific_binding.weight, self.nonspecific_binding.bias, features, design
        )
        return nonspecific_binding * loading.masked_fill(self.is_control, 1)[proteins]


class ProteinDecoder(nn.Module):
    """The networks for q(β | z, s), α and π, with the prior of β and the dispersion φ."""

    def __init__(self, config: ModuleConfig, dimensions: DataDimensions) -> None:
        super().__init__()
        n_proteins = dimensions.n_proteins
        self.min_foreground_scale = config.get_recipe().min_foreground_scale
        output_counts = config.get_recipe().protein_outputs_by_network
        self.heads = [
            (network, index)
            for network, output_count in enumerate(output_counts)
            for index in range(output_count)
        ]
        """For each output, the index of its network and its index among that network's outputs."""
        self.networks = nn.ModuleList(
            DecoderNetwork(
                config,
                dimensions.design_width,
                n_hidden=config.n_hidden,
                n_out=output_count * n_proteins,
            )
            for output_count in output_counts
        )
        self.prior_mean = nn.Parameter(torch.zeros(dimensions.n_batches, n_proteins))
        self.prior_log_sd = nn.Parameter(torch.full((dimensions.n_batches, n_proteins), -1.0))
        n_dispersions = dimensions.n_batches if config.protein_dispersion == "protein-batch" else 1
        self.log_dispersion = nn.Parameter(torch.full((n_dispersions, n_proteins), 2.0))
        self.shared = SharedBackground(config, dimensions) if config.shares_background else None
        self.calibration: BackgroundCalibration | None = None

    @torch.no_grad()
    def initialize_parameters(self, protein: ProteinSummary) -> None:
        """Initialize each protein's parameters from its two-component mixture fit."""
        self.prior_mean.copy_(protein.log_background)
        log_excess = (protein.foreground_scale / self.min_foreground_scale - 1).clamp(min=0.5).log()
        zero = torch.zeros_like(log_excess)
        initial_biases = torch.cat(
            [zero, zero - 0.5, log_excess, protein.background_fraction.logit(eps=0.05)]
        )
        biases = [network.get_parameter("output.bias") for network in self.networks]
        for bias, values in zip(
            biases, initial_biases.split([len(bias) for bias in biases]), strict=True
        ):
            bias.copy_(values)
