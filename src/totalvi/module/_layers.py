"""Hidden layers."""

import torch
from torch import Tensor, nn

from totalvi._utils.warning_filters import suppress_warnings
from totalvi.module._config import ModuleConfig

# Adam's step size is about equal for all weights, so the scale of an input sets how fast its effect
# is learned. If batch effects are learned late, the latent space already encodes them.
DESIGN_GAIN = 4.0


def select_batch_rows(table: Tensor, batch: Tensor) -> Tensor:
    """Return the rows of a batches x features `table` at `batch`, or `table` if it has one row."""
    if len(table) == 1:
        return table
    # The gradient of `index_select` is faster on the CPU, but is nondeterministic on CUDA.
    return table.index_select(0, batch) if table.is_cpu else nn.functional.embedding(batch, table)


def create_activation(width: int, config: ModuleConfig) -> nn.Sequential:
    """Return the normalization, nonlinearity and dropout that follow a linear layer."""
    layers = (
        [nn.BatchNorm1d(width), nn.ReLU()]
        if config.get_recipe().uses_batch_norm
        else [nn.LayerNorm(width), nn.SiLU()]
    )
    return nn.Sequential(
        *layers, *([nn.Dropout(config.dropout_rate)] if config.dropout_rate else [])
    )


def create_linear(n_features: int, n_zeroed: int, n_out: int, *, gain: float = 1.0) -> nn.Linear:
    """Return a linear layer whose last `n_zeroed` inputs, such as the design, have zero weights."""
    with suppress_warnings("Initializing zero-element tensors"):  # Data may have no genes.
        layer = nn.Linear(n_features + n_zeroed, n_out)
    with torch.no_grad():
        bound = gain * n_features**-0.5
        layer.weight.uniform_(-bound, bound)[:, n_features:] = 0
        layer.bias.uniform_(-bound, bound)
    return layer


def apply_linear(weight: Tensor, bias: Tensor, inputs: Tensor, design: Tensor) -> Tensor:
    """Apply a linear layer to [`inputs`, `design`], computing the design term once per cell."""
    if inputs.ndim == 2 or len(inputs) == 1:
        concatenated = torch.cat([inputs, design.expand(*inputs.shape[:-1], -1)], dim=-1)
        return nn.functional.linear(concatenated, weight, bias)
    input_weight, design_weight = weight.T.split([inputs.shape[-1], design.shape[-1]])
    return (inputs @ input_weight).add_(torch.addmm(bias, design, design_weight))


class DecoderNetwork(nn.Module):
    """Hidden layers on (z, design), then an output layer that also reads the design.

    Most entries of a z on the simplex are near zero. With `reads_log`, the network also reads their
    logarithms, which fit finer variation. The protein network does not use `reads_log`: it then
    requires large differences in z, which keeps cell types separated in the latent space.
    """

    def __init__(
        self,
        config: ModuleConfig,
        design_width: int,
        *,
        n_hidden: int,
        n_out: int,
        reads_log: bool = False,
    ) -> None:
        super().__init__()
        self.on_simplex = config.latent_distribution == "ln"
        self.reads_log = reads_log and self.on_simplex
        self.has_skip_connection = config.get_recipe().has_skip_connection
        n_latent = config.n_latent
        self.hidden = create_linear(n_latent, self.reads_log * n_latent + design_width, n_hidden)
        self.activation = create_activation(n_hidden, config)
        for _ in range(config.n_layers_decoder - 1):
            self.activation.extend(
                [nn.Linear(n_hidden, n_hidden), create_activation(n_hidden, config)]
            )
        self.output = create_linear(
            n_hidden + self.has_skip_connection * n_latent, design_width, n_out, gain=0.1
        )

    def _transform_latent(self, z: Tensor) -> Tensor:
        if not self.on_simplex:
            return z
        scaled_z = z * z.shape[-1]  # 1 at the center of the simplex
        if self.reads_log:
            return torch.cat([3.75 * (scaled_z - 1), 1.2 * (scaled_z + 0.2).log()], dim=-1)
        return 1.5 * (scaled_z - 1)

    def forward(self, z: Tensor, design: Tensor) -> Tensor:
        """Return the input of the output layer, without the design columns."""
        latent_inputs = self._transform_latent(z)
        preactivation = apply_linear(self.hidden.weight, self.hidden.bias, latent_inputs, design)
        hidden: Tensor = self.activation(preactivation.flatten(0, -2)).view_as(preactivation)
        return torch.cat([hidden, latent_inputs], dim=-1) if self.has_skip_connection else hidden
