"""Fitting and calibrating the classifier on a fixed latent space."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi.data import CellData
from totalvi.model.posterior._sampler import Posterior
from totalvi.model.queries._latent import compute_latent_moments
from totalvi.module import TotalVIModule, compute_class_weights, compute_label_loss

_MAX_CELLS, _BATCH_SIZE, _STEP_COUNT, _LEARNING_RATE = 50_000, 512, 600, 0.02
_LOG_TEMPERATURES, _LOG_TEMPERATURE_PRIOR_SD = torch.linspace(-1, 1, 41), 0.3


def _encode_labeled(module: TotalVIModule, cells: CellData, rows: NDArray[np.intp]) -> list[Tensor]:
    """Return the mean and variance of δ, and the label, of the labeled cells among `rows`."""
    rows = rows[cells.arrays.label_index[rows] >= 0][:_MAX_CELLS]
    if not len(rows):
        return []
    arrays = *compute_latent_moments(Posterior(module, cells, rows)), cells.arrays.label_index[rows]
    return [torch.from_numpy(array).to(module.device) for array in arrays]


def fit_classifier(
    module: TotalVIModule, cells: CellData, rows: NDArray[np.intp], seed: int
) -> None:
    """Train only the classifier, on posterior samples of the labeled cells among `rows`."""
    assert module.classifier is not None
    mean, variance, labels = (tensor.cpu() for tensor in _encode_labeled(module, cells, rows))
    device, classifier = module.device, module.classifier.cpu()
    weights = compute_class_weights(labels, module.dimensions.n_labels)[labels]
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(classifier.parameters(), _LEARNING_RATE, weight_decay=0.05)
    for step in range(_STEP_COUNT):
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
        indices = torch.randint(len(labels), (_BATCH_SIZE,), generator=generator)
        delta = torch.normal(mean[indices], variance[indices].sqrt(), generator=generator)
        (
            compute_label_loss(classifier(delta), labels[indices]) * weights[indices]
        ).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    classifier.to(device)


@torch.no_grad()
def calibrate_classifier(
    module: TotalVIModule, cells: CellData, held_out: NDArray[np.intp]
) -> None:
    """Set the temperature to its posterior mode, given the labels of the `held_out` rows."""
    assert module.classifier is not None
    if encoded := _encode_labeled(module, cells, held_out):
        logits = module.classifier(encoded[0]).cpu()
        scaled_logits = logits / _LOG_TEMPERATURES.exp()[:, None, None]
        losses = compute_label_loss(scaled_logits, encoded[2].cpu()).sum(1)
        losses += 0.5 * (_LOG_TEMPERATURES / _LOG_TEMPERATURE_PRIOR_SD) ** 2
        module.classifier.temperature.fill_(_LOG_TEMPERATURES[losses.argmin()].exp().item())
