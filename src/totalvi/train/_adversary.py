"""The domain-adaptation term (Methods 4.2)."""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from totalvi.module import ModuleConfig

_HIDDEN_SIZE = 64


class Adversary(nn.Module):
    """A classifier of each cell's batch from z. The encoder is trained to make it fail."""

    def __init__(self, config: ModuleConfig, n_batches: int) -> None:
        super().__init__()
        self.on_simplex = config.latent_distribution == "ln"
        self.classifier = nn.Sequential(
            nn.Linear(config.n_latent, _HIDDEN_SIZE),
            nn.LayerNorm(_HIDDEN_SIZE),
            nn.SiLU(),
            nn.Linear(_HIDDEN_SIZE, n_batches),
        )

    def forward(self, z: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classifier's loss and the encoder's. Neither has a gradient for the other.

        The encoder's loss is minimal when the predicted probabilities equal the batch fractions.
        """
        inputs = z * z.shape[1] - 1 if self.on_simplex else z
        frozen_parameters = {
            name: weights.detach() for name, weights in self.classifier.named_parameters()
        }
        log_probs = functional_call(self.classifier, frozen_parameters, inputs).log_softmax(1)
        fractions = torch.zeros_like(log_probs).scatter_(1, batch[:, None], 1.0).mean(0)
        return cross_entropy(self.classifier(inputs.detach()), batch), -(
            log_probs @ fractions
        ).mean()
