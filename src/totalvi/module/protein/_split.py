"""The split of a protein's predictive distribution into background and foreground."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

DEFAULT_OUTLIER_PROBABILITY = 0.003
CONTROL_LOGIT = 20.0
"""The logit of π for an isotype control, which has no foreground."""
_EPSILON = 1e-20
# The minimum distance, in standard deviations of a log count, at which two components are distinct
# populations.
_MIN_SEPARATION, _SEPARATION_SCALE = 2.0, 0.3
# The scale, in log counts, of the logistic transition from background to signal at the threshold.
_THRESHOLD_SCALE = 0.12
# A positive outlier's rate is log-uniform from this multiple of the threshold. Its marginal
# likelihood is the maximum likelihood times the Occam factor of Laplace's approximation.
_MIN_OUTLIER_RATIO, _LOG_OCCAM_FACTOR = 3.0, math.log(0.25)
# The weight with which the calibrated level enters the background mean, so that it is defined
# where both components are signal.
_BACKGROUND_PRIOR_WEIGHT = 1e-3


class ProteinSplit(NamedTuple):
    """The probability of the foreground, and the mean rate given each outcome, in counts."""

    probability: Tensor
    foreground_mean: Tensor
    background_mean: Tensor

    def get_level(self, *, with_background: bool = False) -> Tensor:
        """Return the expected rate, where the background counts as zero unless it is included."""
        if with_background:
            return torch.lerp(self.background_mean, self.foreground_mean, self.probability)
        return self.probability * self.foreground_mean


@dataclass(frozen=True)
class ProteinMixture:
    """Two negative binomials, and a background model that classifies each as signal or not.

    Without `log_threshold` this is the paper's split: the low component is the background.
    """

    low: Tensor
    """β"""
    scale: Tensor
    """α"""
    low_logit: Tensor
    """The logit of π."""
    dispersion: Tensor
    """The inverse dispersion of both components, which includes the variance of β."""
    outlier_probability: Tensor
    """2 x proteins; see :class:`BackgroundCalibration`."""
    log_background: Tensor | None = None
    log_threshold: Tensor | None = None

    @cached_property
    def high(self) -> Tensor:
        """The mean of the high component, βα."""
        return self.low * self.scale

    @cached_property
    def high_weight(self) -> Tensor:
        """The weight of the high component, 1 - π."""
        return torch.sigmoid(-self.low_logit)

    @property
    def mean(self) -> Tensor:
        """The expected count."""
        return torch.lerp(self.low, self.high, self.high_weight)

    @cached_property
    def background(self) -> Tensor:
        """The rate of a negative cell."""
        return self.low if self.log_background is None else self.log_background.exp()

    @cached_property
    def log_population_rates(self) -> tuple[Tensor, Tensor]:
        """The log rate of each component's population.

        Components that overlap describe the tail of one population, and both get its mean.
        """
        log_low, log_scale = self.low.log(), self.scale.log()
        variance = (self.low * self.high).rsqrt_().add_(self.dispersion.reciprocal())
        separation = variance.rsqrt_().mul_(log_scale)
        is_distinct = separation.sub_(_MIN_SEPARATION).div_(_SEPARATION_SCALE).sigmoid_()
        log_mean = self.mean.log_()
        return log_mean.lerp(log_low, is_distinct), log_mean.lerp_(log_low + log_scale, is_distinct)

    @cached_property
    def _signal_probabilities(self) -> list[Tensor | float]:
        """For the low and the high component, the probability that it is specific binding."""
        if self.log_threshold is None:
            return [0.0, 1.0]
        return [
            (log_rate - self.log_threshold).div_(_THRESHOLD_SCALE).sigmoid_()
            for log_rate in self.log_population_rates
        ]

    def _marginalize_components(
        self,
        weights: list[Tensor],
        rates: list[Tensor],
        null: tuple[Tensor | float, Tensor],
        outlier: tuple[Tensor | float, Tensor],
    ) -> ProteinSplit:
        """Marginalize over the two components, and a (weight, rate) of each definite outcome."""
        background_weight = null[0] + _BACKGROUND_PRIOR_WEIGHT
        foreground_weight = outlier[0] + _EPSILON
        background, foreground = background_weight * null[1], foreground_weight * outlier[1]
        for weight, rate, is_signal in zip(weights, rates, self._signal_probabilities, strict=True):
            signal = weight * is_signal
            noise = weight - signal
            foreground_weight, background_weight = (
                signal + foreground_weight,
                noise + background_weight,
            )
            foreground.addcmul_(signal, rate)
            background.addcmul_(noise, rate)
        assert isinstance(foreground_weight, Tensor)
        return ProteinSplit(
            foreground_weight.clamp(max=1),
            foreground.div_(foreground_weight),
            background.div_(background_weight),
        )

    def split_prior(self) -> ProteinSplit:
        """Return the split given z alone."""
        if self.log_threshold is None:
            return ProteinSplit(self.high_weight, self.high, self.low)
        weights, rates = [1 - self.high_weight, self.high_weight], [self.low, self.high]
        return self._marginalize_components(
            weights, rates, (0.0, self.background), (0.0, self.high)
        )

    def _compute_log_kernel(self, counts: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Return the terms of log NB(y; μ, φ) that depend on μ, and μ / (μ + φ)."""
        inverse_total = (mean + self.dispersion).reciprocal_()
        success_probability = mean * inverse_total
        log_likelihood = inverse_total.log_().mul_(self.dispersion)
        return log_likelihood.addcmul_(counts, success_probability.log()), success_probability

    def is_high_more_probable(self, counts: Tensor) -> Tensor:
        """Return whether the high component is more probable than the low one, given `counts`."""
        low, high = (self._compute_log_kernel(counts, mean)[0] for mean in (self.low, self.high))
        return high - low > self.low_logit

    def get_component_posterior(self, counts: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the posterior weights and the posterior mean rates of four components.

        The components are low, high, negative outlier and positive outlier. Each is a
        gamma-Poisson of mean μ, so given the count y its rate has the mean μ (φ + y) / (φ + μ).
        """
        if self.log_threshold is None:  # A control is background for any count.
            min_rate = self.high
            low_logit = self.low_logit.masked_fill(self.low_logit == CONTROL_LOGIT, torch.inf)
        else:
            min_rate = self.log_threshold.clamp(max=20).exp_().mul_(_MIN_OUTLIER_RATIO)
            low_logit = self.low_logit
        log_negative_prior, log_positive_prior = self.outlier_probability.log()
        log_low_weight = torch.nn.functional.logsigmoid(low_logit)
        log_low_weight += torch.log1p(-self.outlier_probability.sum(0))
        components = [
            (self.low, log_low_weight),
            (self.high, log_low_weight - low_logit),
            (self.background, log_negative_prior),
            (torch.maximum(counts, min_rate), log_positive_prior + _LOG_OCCAM_FACTOR),
        ]
        posterior_shape, rates = counts + self.dispersion, []
        log_weights = posterior_shape.new_empty(len(components), *self.high.shape)
        for log_weight, (mean, log_prior) in zip(log_weights, components, strict=True):
            log_likelihood, success_probability = self._compute_log_kernel(counts, mean)
            torch.add(log_likelihood, log_prior, out=log_weight)
            rates.append(success_probability.mul_(posterior_shape))
        log_weights -= log_weights.amax(0)
        weights = log_weights.clamp_(min=-60).exp_()  # Smaller values are subnormal, and slow.
        return weights.div_(weights.sum(0)), rates

    def split_posterior(self, counts: Tensor) -> ProteinSplit:
        """Return the split given z and the `counts`, by Bayes' rule."""
        weights, rates = self.get_component_posterior(counts)
        null, outlier = (weights[2], rates[2]), (weights[3], rates[3])
        return self._marginalize_components(list(weights[:2]), rates[:2], null, outlier)


def transfer_update(
    prior: ProteinSplit, posterior: ProteinSplit, target: ProteinSplit
) -> ProteinSplit:
    """Apply a count's update from `prior` to `posterior` to `target`, another batch's prior.

    The odds of the foreground change by the same likelihood ratio, and each mean by the same ratio.
    """
    target_logit, prior_logit = (
        split.probability.logit(eps=DEFAULT_OUTLIER_PROBABILITY) for split in (target, prior)
    )
    return ProteinSplit(
        (posterior.probability.logit() + target_logit - prior_logit).sigmoid_(),
        posterior.foreground_mean * target.foreground_mean / prior.foreground_mean,
        posterior.background_mean * target.background_mean / prior.background_mean,
    )
