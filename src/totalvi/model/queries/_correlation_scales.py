"""Denoised expression on the scale that is correlated: linear, logarithmic or ranks.

Given z and β, a feature is its rate times gamma noise of mean one, or zero if it is background
(Equation 26). That noise is independent between features, so it adds to variances and to no
covariance. Each scale therefore returns a draw's conditional mean and variance without sampling.
"""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import signal, special
from torch import Tensor

_PRIOR_COUNT = 0.5
_QUANTILE_COUNT = 64
_BIN_COUNT = 256
_LOG_RATE_MARGIN = 1.5


class Rates(NamedTuple):
    """One row for each draw of a cell. Values are undefined where the batch lacks the feature."""

    rate: Tensor
    """ρ of the genes, then βα of the proteins."""
    foreground: Tensor
    """1 - π of the proteins."""
    is_available: Tensor | None
    """Whether the row's batch has the feature. `None` if all batches have all features."""

    @property
    def n_genes(self) -> int:
        """The number of columns before the proteins."""
        return self.rate.shape[1] - self.foreground.shape[1]


class Scale(Protocol):
    """A transformation of the rates to the scale that is correlated."""

    def __call__(self, rates: Rates) -> tuple[Tensor, Tensor]:
        """Return the conditional means, and the conditional variances or one row of them."""


class LinearScale:
    """The untransformed expression."""

    def __init__(self, dispersion: Tensor) -> None:
        self.dispersion = dispersion

    def __call__(self, rates: Rates) -> tuple[Tensor, Tensor]:
        mean, proteins = rates.rate, slice(rates.n_genes, None)
        variance = mean.square().div_(self.dispersion)
        variance[:, proteins] += (1 - rates.foreground) * mean[:, proteins].square()
        for moment in (mean, variance):
            moment[:, proteins] *= rates.foreground
        return mean, variance


class LogScale:
    """The logarithm of the expression, with the prior count for proteins."""

    def __init__(self, dispersion: Tensor, n_genes: int) -> None:
        self.gene_variance = dispersion[:n_genes].polygamma(1)
        shape = dispersion[n_genes:, None].cpu().numpy()
        noise = (
            special.gammaincinv(shape, (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT) / shape
        )
        self.noise = torch.from_numpy(noise / _PRIOR_COUNT).to(dispersion)

    def __call__(self, rates: Rates) -> tuple[Tensor, Tensor]:
        genes, proteins = rates.rate.tensor_split([rates.n_genes], dim=1)
        first_moment = second_moment = torch.zeros_like(proteins)
        for noise in self.noise.T:
            value = (proteins * noise).log1p_()
            first_moment, second_moment = first_moment + value, second_moment.addcmul(value, value)
        first_moment, second_moment = (
            moment * rates.foreground / _QUANTILE_COUNT for moment in (first_moment, second_moment)
        )
        return (
            torch.cat([genes.log(), first_moment], dim=1),
            torch.cat(
                [self.gene_variance.expand_as(genes), second_moment - first_moment.square()], dim=1
            ),
        )


class RankScale:
    """The fractional rank among all draws, relative to the tied rank of the background.

    The probability that one draw exceeds another depends only on the ratio of their rates, so the
    expected ranks are a convolution of the histogram of log rates.
    """

    def __init__(self, dispersion: Tensor, pilot: Rates, rate_chunks: Iterable[Rates]) -> None:
        min_log_rate, max_log_rate = pilot.rate.log().aminmax(dim=0)
        self.start = min_log_rate - _LOG_RATE_MARGIN
        self.bin_width = (max_log_rate - min_log_rate + 2 * _LOG_RATE_MARGIN) / _BIN_COUNT
        self.first_bin = torch.arange(len(min_log_rate), device=min_log_rate.device) * _BIN_COUNT
        histogram, n_rows = (
            min_log_rate.new_zeros(len(min_log_rate) * _BIN_COUNT),
            torch.zeros_like(min_log_rate),
        )
        for rates in rate_chunks:
            weight = (
                torch.ones_like(rates.rate)
                if rates.is_available is None
                else rates.is_available.float()
            )
            n_rows += weight.sum(0)
            weight[:, rates.n_genes :] *= rates.foreground
            histogram.scatter_add_(0, self._get_bin_indices(rates).view(-1), weight.view(-1))
        bin_fractions = histogram.view(-1, _BIN_COUNT) / n_rows.clamp(min=1)[:, None]
        rank_table, variance = self._compute_rank_table(
            *(
                values.cpu().double().numpy()
                for values in (bin_fractions, self.bin_width, dispersion)
            )
        )
        self.rank_table = torch.from_numpy(rank_table).to(min_log_rate).view(-1)
        self.variance = torch.from_numpy(variance).to(min_log_rate)

    @staticmethod
    def _compute_rank_table(
        bin_fractions: NDArray[np.float64],
        bin_width: NDArray[np.float64],
        dispersion: NDArray[np.float64],
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each bin's expected rank in the foreground, and the variance of all ranks."""
        shape, log_ratio = dispersion[:, None], bin_width[:, None] * np.arange(_BIN_COUNT)
        # The ratio of two gamma variables has a beta prime distribution.
        lower_probability = special.betainc(shape, shape, special.expit(-log_ratio))
        higher_probability = np.hstack([lower_probability[:, :0:-1], 1 - lower_probability])
        foreground = bin_fractions.sum(1)
        fraction_below = signal.fftconvolve(higher_probability, bin_fractions, mode="valid", axes=1)
        tied_fraction = 1 - foreground
        return fraction_below + tied_fraction[:, None] / 2, foreground * (
            1 + tied_fraction + tied_fraction**2
        ) / 12

    def _get_bin_indices(self, rates: Rates) -> Tensor:
        position = rates.rate.log().sub_(self.start).div_(self.bin_width).clamp_(0, _BIN_COUNT - 1)
        return position.long().add_(self.first_bin)

    def __call__(self, rates: Rates) -> tuple[Tensor, Tensor]:
        mean = self.rank_table.index_select(0, self._get_bin_indices(rates).view(-1)).view_as(
            rates.rate
        )
        mean[:, rates.n_genes :] *= rates.foreground
        return mean, mean.new_zeros(1, mean.shape[1])
