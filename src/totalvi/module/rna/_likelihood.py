"""The negative binomial likelihood of RNA, fused with the decoder's last layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from totalvi.module._special import digamma
from totalvi.module.rna._counts import RnaCounts
from totalvi.module.rna._dense import DenseCounts
from totalvi.module.rna._sparse import SparseCounts

_EPSILON = 1e-30


def _compute_logits(
    inputs: Tensor, weight: Tensor, bias: Tensor, product_dtype: torch.dtype | None
) -> Tensor:
    if product_dtype is None:
        return torch.addmm(bias, inputs, weight.T)
    # The bias spans many orders of magnitude, so it stays in full precision.
    return bias + inputs.to(product_dtype) @ weight.to(product_dtype).T


def _compute_dense_log_prob(counts: Tensor, log_mean: Tensor, log_theta: Tensor) -> Tensor:
    theta, log_odds = log_theta.exp(), log_mean - log_theta
    posterior_shape = counts + theta
    log_prob = posterior_shape.lgamma() - theta.lgamma() - (counts + 1).lgamma_()
    return (
        log_prob.addcmul(counts, log_odds)
        .addcmul(posterior_shape, softplus(log_odds), value=-1)
        .sum(1)
    )


def _gather_flat(values: Tensor, flat_indices: Tensor) -> Tensor:
    return values.reshape(-1).index_select(0, flat_indices)


def _scatter_add_flat(target: Tensor, flat_indices: Tensor, values: Tensor) -> Tensor:
    target.view(-1).scatter_add_(0, flat_indices, values)
    return target


class _RnaLogProb(torch.autograd.Function):
    """With u = μ/θ, an entry's log-probability is -θ log(1 + u) if its count x is zero.

    A non-zero count adds x log(u / (1 + u)) + log θ, and a count above one also adds
    log Γ(x + θ) - log Γ(1 + θ) - log Γ(x + 1). The derivative in log μ is (x - μ) / (1 + u).
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        design: Tensor,
        weight: Tensor,
        bias: Tensor,
        log_library: Tensor,
        log_theta: Tensor,
        counts: SparseCounts,
        product_dtype: torch.dtype | None,
    ) -> Tensor:
        library, theta = log_library.exp()[:, None], log_theta.exp()
        inputs = torch.cat([hidden, design], dim=1)
        logits = _compute_logits(inputs, weight, bias, product_dtype)
        frequency = torch.softmax(logits, dim=1, out=logits)
        odds = (frequency * library).div_(theta)
        entry_odds = _gather_flat(odds, counts.flat_index).clamp_(min=_EPSILON)
        zero_count_nll = odds.log1p().mul_(theta)

        theta_indices = counts.gene if len(theta) == 1 else counts.flat_index
        entry_term = _gather_flat(log_theta, theta_indices)
        entry_term.addcmul_(counts.value, entry_odds.reciprocal().log1p_(), value=-1)

        theta_indices_above_one = _gather_flat(theta_indices, counts.indices_above_one)
        posterior_shape = _gather_flat(theta, theta_indices_above_one).add_(counts.values_above_one)
        log_gamma_terms = posterior_shape.lgamma().sub_(counts.log_factorial)
        log_gamma_terms.sub_(_gather_flat((theta + 1).lgamma_(), theta_indices_above_one))
        entry_term.scatter_add_(0, counts.indices_above_one, log_gamma_terms)

        ctx.save_for_backward(inputs, weight[:, : hidden.shape[1]])
        ctx.dense = library, theta, frequency, odds, zero_count_nll
        ctx.sparse = counts, theta_indices, entry_odds, theta_indices_above_one, posterior_shape
        ctx.product_dtype = product_dtype or hidden.dtype
        return counts.sum_by_cell(entry_term) - zero_count_nll.sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, hidden_weight = ctx.saved_tensors
        library, theta, frequency, odds, zero_count_nll = ctx.dense
        counts, theta_indices, entry_odds, theta_indices_above_one, posterior_shape = ctx.sparse
        del ctx.dense  # Overwritten below, so a second backward pass must fail.
        entry_grad = _gather_flat(grad, counts.cell)
        grad = grad[:, None]

        d_log_mean = torch.div(frequency, odds.add_(1), out=odds).mul_(-grad * library)
        _scatter_add_flat(
            d_log_mean, counts.flat_index, (entry_grad * counts.value).div_(entry_odds.add_(1))
        )
        d_log_library = d_log_mean.sum(1)

        d_log_gamma_terms = digamma(posterior_shape).sub_(
            _gather_flat(digamma(theta + 1), theta_indices_above_one)
        )
        d_log_gamma_terms.mul_(_gather_flat(entry_grad, counts.indices_above_one))
        d_log_theta = _scatter_add_flat(
            torch.zeros_like(theta), theta_indices_above_one, d_log_gamma_terms
        ).mul_(theta)
        _scatter_add_flat(d_log_theta, theta_indices, entry_grad)
        d_log_theta -= grad.T @ zero_count_nll if len(theta) == 1 else grad * zero_count_nll
        d_log_theta -= d_log_mean.sum_to_size(theta.shape)

        d_logits = d_log_mean.addcmul_(frequency, d_log_library[:, None], value=-1)
        d_logits_cast = d_logits.to(ctx.product_dtype)
        d_hidden = (d_logits_cast @ hidden_weight.to(d_logits_cast.dtype)).to(inputs.dtype)
        d_weight = (d_logits_cast.T @ inputs.to(d_logits_cast.dtype)).to(inputs.dtype)
        return d_hidden, None, d_weight, d_logits.sum(0), d_log_library, d_log_theta, None, None


def compute_rna_log_prob(
    counts: RnaCounts,
    hidden: Tensor,
    *,
    design: Tensor,
    weight: Tensor,
    bias: Tensor,
    log_library: Tensor,
    log_theta: Tensor,
    product_dtype: torch.dtype | None = None,
) -> Tensor:
    """Return each cell's log NegativeBinomial(x; ℓρ, θ), summed over genes (Equation 4).

    ρ is ``softmax([hidden, design] @ weight.T + bias)``, and `design` gets no gradient. `log_theta`
    has one row, or one row per cell.
    """
    if isinstance(counts, DenseCounts):
        logits = _compute_logits(torch.cat([hidden, design], dim=1), weight, bias, product_dtype)
        log_mean = logits.log_softmax(1) + log_library[:, None]
        return _compute_dense_log_prob(counts.values, log_mean, log_theta)
    log_prob: Tensor = _RnaLogProb.apply(
        hidden, design, weight, bias, log_library, log_theta, counts, product_dtype
    )
    return log_prob
