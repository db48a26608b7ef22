"""The gamma functions of the negative binomial."""

from typing import Any

import torch
from torch import Tensor


def digamma(x: Tensor) -> Tensor:
    """Return ψ(x) for x ≥ 1, within 3e-6. `torch.digamma` is not vectorized on the CPU."""
    # Two steps of ψ(x) = ψ(x + 1) - 1/x, then the asymptotic series in x + 3/2.
    shifted = x + 1.5
    inverse_square = shifted.square().reciprocal_()
    series = (
        (inverse_square * (31 / 8064))
        .sub_(7 / 960)
        .mul_(inverse_square)
        .add_(1 / 24)
        .mul_(inverse_square)
    )
    return shifted.log_().add_(series).sub_(x.reciprocal()).sub_((x + 1).reciprocal_())


class _LogGamma(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.lgamma()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return digamma(x + 1).sub_(x.reciprocal()).mul_(grad)


def log_gamma(x: Tensor) -> Tensor:
    """Return log Γ(x) for x > 0, with :func:`digamma` as its derivative."""
    value: Tensor = _LogGamma.apply(x)
    return value
