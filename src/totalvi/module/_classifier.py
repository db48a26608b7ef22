"""The classifier of cell types."""

import torch
from torch import Tensor, nn

_HIDDEN_SIZE = 64
# The assumed probability that a label is a random class. It bounds the loss of a wrong label.
_LABEL_NOISE = 0.1
# An exponent of 1 would weigh all classes equally, at a cost in accuracy and calibration.
_BALANCE_EXPONENT = 0.25


class Classifier(nn.Module):
    """Map δ, which is log z up to a constant, to the logits of the labels."""

    temperature: Tensor
    """The divisor that calibrates the logits for prediction."""

    def __init__(self, latent_size: int, label_count: int) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(latent_size, _HIDDEN_SIZE), nn.SiLU(), nn.Linear(_HIDDEN_SIZE, label_count)
        )
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, delta: Tensor) -> Tensor:
        """Return the uncalibrated logits."""
        return self.network(delta - delta.mean(-1, keepdim=True))


def compute_label_loss(logits: Tensor, label_index: Tensor) -> Tensor:
    """Return each cell's negative log-likelihood of its noisy label; 0 for the index -1."""
    is_label = label_index[:, None] == torch.arange(logits.shape[-1], device=logits.device)
    log_probability = (logits.log_softmax(-1) * is_label).sum(-1)
    floor = _LABEL_NOISE / (1 - _LABEL_NOISE) / logits.shape[-1]
    return -(log_probability.exp() + floor).log() * (label_index >= 0)


def compute_class_weights(label_index: Tensor, label_count: int) -> Tensor:
    """Return weights that favor rare classes, and average one over the labeled cells."""
    counts = torch.bincount(label_index[label_index >= 0], minlength=label_count).clamp(min=1)
    weights = counts**-_BALANCE_EXPONENT
    return weights * counts.sum() / (weights * counts).sum()
