"""The negative binomial mixture likelihood of protein."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from totalvi.module._special import log_gamma


def _compute_log_kernel(counts: Tensor, posterior_shape: Tensor, log_odds: Tensor) -> Tensor:
    """Return the terms of log NB(y; μ, φ) that depend on μ, from y + φ and log(μ / φ)."""
    return torch.addcmul(counts * log_odds, posterior_shape, softplus(log_odds), value=-1)


def compute_protein_log_prob(
    counts: Tensor,
    *,
    log_background: Tensor,
    log_foreground_scale: Tensor,
    background_logit: Tensor,
    log_dispersion: Tensor,
) -> Tensor:
    """Return log(π NB(y; β, φ) + (1 - π) NB(y; βα, φ)) for each entry (Equation 51)."""
    dispersion = log_dispersion.exp()
    posterior_shape = counts + dispersion
    log_odds = log_background - log_dispersion
    mixture = torch.logaddexp(
        _compute_log_kernel(counts, posterior_shape, log_odds) + background_logit,
        _compute_log_kernel(counts, posterior_shape, log_odds + log_foreground_scale),
    )
    # Both components have the same gamma functions, since they share φ.
    log_gamma_terms = log_gamma(posterior_shape) - dispersion.lgamma() - (counts + 1).lgamma()
    return mixture - softplus(background_logit) + log_gamma_terms
