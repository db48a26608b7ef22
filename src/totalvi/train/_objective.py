"""The training objective, as a sum of named terms."""

from typing import NamedTuple

import torch
from torch import Tensor

from totalvi.module import Minibatch, TotalVIModule, compute_label_loss
from totalvi.train._adversary import Adversary
from totalvi.train._masking import ProteinMasking

# The penalty, in nats, for each protein of a cell in the foreground component. A single population
# fits either component equally well, and this breaks the tie. Reported metrics exclude it.
_FOREGROUND_PENALTY = 0.025
# The weight of a labeled cell's classification loss, relative to its ELBO.
_LABEL_WEIGHT = 5


class ObjectiveWeights(NamedTuple):
    """The scheduled weights of one step."""

    kl: float | Tensor
    adversary: float | Tensor
    labels: Tensor | None = None
    """For each class, the weight of a cell's classification loss."""


class Objective(NamedTuple):
    """The objective of one minibatch."""

    terms: dict[str, Tensor]
    """Weighted scalars, by name."""
    elbo_means: Tensor
    """The unweighted means of the fields of :class:`ElboTerms`, without a gradient."""

    @property
    def loss(self) -> Tensor:
        """The sum of the terms."""
        first_term, *remaining_terms = self.terms.values()
        return sum(remaining_terms, first_term)


def compute_objective(
    module: TotalVIModule,
    cells: Minibatch,
    weights: ObjectiveWeights,
    *,
    masking: ProteinMasking | None,
    adversary: Adversary | None,
) -> Objective:
    """Return the objective of `cells`, without reading any value on the host."""
    encoded = module.inference(cells, masking(cells) if masking else None, use_latest_encoder=True)
    decoded = module.generative(encoded)
    output = module.loss(cells, encoded, decoded, weights.kl)
    terms = {"negative_elbo": output.loss}
    if module.config.shares_background:
        foreground = torch.sigmoid(-decoded.protein.background_logit) * cells.measured
        terms["foreground_cost"] = foreground.sum() * (_FOREGROUND_PENALTY / len(foreground))
    if module.classifier is not None and weights.labels is not None:
        logits = module.classifier(decoded.delta)
        losses = compute_label_loss(logits, cells.label_index) * weights.labels[cells.label_index]
        terms["classification"] = _LABEL_WEIGHT * losses.mean()
    if adversary is not None:
        terms["batch_classifier"], confusion = adversary(decoded.z, encoded.conditioning.batch)
        terms["batch_confusion"] = weights.adversary * confusion
    return Objective(terms, output.extra_metrics["term_means"])
