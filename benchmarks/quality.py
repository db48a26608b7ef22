"""The quality metrics of a fit, computed in the same way for both models."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from common import Dataset, ScviTOTALVI, convert_for_scvi
from numpy.typing import NDArray
from sklearn.metrics import f1_score, roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import totalvi as tv


def score_held_out(model: Any, data: Dataset) -> dict[str, float]:
    """Return the negative ELBO and the reconstruction errors of the held-out cells."""
    is_scvi = isinstance(model, ScviTOTALVI)
    cells = convert_for_scvi(data.test) if is_scvi else data.test
    # scvi-tools draws one sample per call, and `tv.TOTALVI` draws four.
    repeats = range(4 if is_scvi else 1)
    loss = -np.mean([float(model.get_elbo(cells)) for _ in repeats])
    errors = (
        pd.DataFrame([model.get_reconstruction_error(cells) for _ in repeats]).map(float).mean()
    )
    if is_scvi:  # Its ELBO includes, for every cell, the prior of a global parameter.
        efficiency = model.module.log_per_batch_efficiency.detach().exp()
        loss += float(torch.distributions.LogNormal(0, 1).log_prob(efficiency).sum(0).mean())
    return {
        "held-out negative ELBO": loss,
        "held-out reconstruction error": errors.sum(),
        "  of RNA": errors["reconst_loss_gene"],
        "  of protein": errors["reconst_loss_protein"],
    }


def score_integration(latent: NDArray[np.float32], obs: pd.DataFrame) -> dict[str, float]:
    """Label each batch from its 15 nearest cells in other batches; score mixing by Equation 33."""
    batch, label = obs["batch"].cat.codes.to_numpy(), obs["cell_type"].cat.codes.to_numpy()
    predicted = np.empty_like(label)
    for code in np.unique(batch):
        in_batch = batch == code
        predicted[in_batch] = (
            KNeighborsClassifier(15)
            .fit(latent[~in_batch], label[~in_batch])
            .predict(latent[in_batch])
        )
    return {
        "label accuracy across batches": (predicted == label).mean(),
        "  macro F1": f1_score(label, predicted, average="macro"),
        "latent mixing": tv.metrics.latent_mixing(latent, batch),
    }


def score_foreground(model: Any, data: Dataset) -> dict[str, float]:
    """Compare the foreground probability with the simulation's ground truth."""
    is_positive = np.ravel(data.train["prot"].layers["true_signal"] > 0)
    foreground = np.ravel(model.get_protein_foreground_probability(n_samples=25))
    return {
        "foreground called correctly": ((foreground > 0.5) == is_positive).mean(),
        "foreground AUC": roc_auc_score(is_positive, foreground),
    }


def compute_quality_metrics(model: Any, data: Dataset) -> dict[str, float]:
    """Return every metric that applies to `data`."""
    metrics = {} if data.test is None else score_held_out(model, data)
    obs = data.train["rna"].obs
    if data.batch_key and "cell_type" in obs:
        metrics |= score_integration(model.get_latent_representation(), obs)
    if "true_signal" in data.train["prot"].layers:
        metrics |= score_foreground(model, data)
    return metrics
