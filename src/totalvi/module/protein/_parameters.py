"""The outputs of the protein decoder, computed lazily."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import softplus

from totalvi.module._layers import DESIGN_GAIN, apply_linear, select_batch_rows
from totalvi.module._records import Conditioning, DiagonalNormal, NonCenteredNormal
from totalvi.module.protein._decoder import ProteinDecoder
from totalvi.module.protein._split import CONTROL_LOGIT, DEFAULT_OUTLIER_PROBABILITY, ProteinMixture

_MEAN, _LOG_SD, _EXCESS, _LOGIT = range(4)


@dataclass(frozen=True)
class ProteinParameters:
    """The likelihood parameters of `proteins`, given z and s. Many queries need only one or two."""

    decoder: ProteinDecoder
    z: Tensor
    conditioning: Conditioning
    proteins: Tensor | slice

    @cached_property
    def _features(self) -> list[Tensor]:
        return [network(self.z, self.conditioning.design) for network in self.decoder.networks]

    @property
    def features(self) -> Tensor:
        """The hidden units from which β is decoded."""
        return self._features[0]

    @cached_property
    def _design(self) -> Tensor:
        return self.conditioning.design * DESIGN_GAIN

    @cached_property
    def _all_outputs(self) -> list[Tensor]:
        n_proteins = self.decoder.prior_mean.shape[1]
        outputs = map(self._apply_output_layer, range(len(self._features)))
        return [chunk for output in outputs for chunk in output.split(n_proteins, dim=-1)]

    def _apply_output_layer(self, network_index: int, rows: Tensor | slice = slice(None)) -> Tensor:
        weight, bias = self.decoder.networks[network_index].get_submodule("output").parameters()
        return apply_linear(weight[rows], bias[rows], self._features[network_index], self._design)

    def _compute_output(self, head_index: int) -> Tensor:
        if torch.is_grad_enabled():  # Training reads all outputs, and one product is faster.
            return self._all_outputs[head_index][..., self.proteins]
        network_index, output_index = self.decoder.heads[head_index]
        n_proteins = self.decoder.prior_mean.shape[1]
        rows = (
            torch.arange(n_proteins, device=self.z.device)[self.proteins]
            + output_index * n_proteins
        )
        return self._apply_output_layer(network_index, rows)

    def _select_cell_rows(self, table: Tensor) -> Tensor:
        return select_batch_rows(table[:, self.proteins], self.conditioning.batch)

    @cached_property
    def _shift(self) -> Tensor | float:
        """The shift of the prior mean of log β by the cell's nonspecific binding."""
        shared = self.decoder.shared
        return 0 if shared is None else shared(self.features, self._design, self.proteins)

    @cached_property
    def log_background(self) -> NonCenteredNormal:
        """q(log β | z, s) and its prior."""
        mean, log_sd = map(
            self._select_cell_rows, (self.decoder.prior_mean, self.decoder.prior_log_sd)
        )
        offset = DiagonalNormal(self._compute_output(_MEAN), self._compute_output(_LOG_SD))
        return NonCenteredNormal(DiagonalNormal(mean + self._shift, log_sd), offset)

    @cached_property
    def foreground_scale(self) -> Tensor:
        """α. The foreground mean is βα."""
        # Specific binding is independent of nonspecific binding, so α cancels the shift.
        excess = (self._compute_output(_EXCESS) - self._shift).exp_()
        return (excess + 1).mul_(self.decoder.min_foreground_scale)

    @cached_property
    def background_logit(self) -> Tensor:
        """The logit of π, the probability of the background component."""
        logit, shared = self._compute_output(_LOGIT), self.decoder.shared
        if shared is None:
            return logit
        return logit.masked_fill(shared.is_control[self.proteins], CONTROL_LOGIT)

    @cached_property
    def log_dispersion(self) -> Tensor:
        """The value of log φ, the inverse dispersion."""
        return self._select_cell_rows(self.decoder.log_dispersion.clamp(-8, 8))

    @property
    def relative_variance(self) -> Tensor:
        """The variance of either component's rate over its squared mean, from both φ and β."""
        log_sd = self.log_background.get_posterior().log_sd
        return torch.expm1(softplus(-self.log_dispersion) + (2 * log_sd).exp())

    @cached_property
    def mixture(self) -> ProteinMixture:
        """The predictive distribution of the counts, with β integrated out, and its calibration."""
        if (calibration := self.decoder.calibration) is not None:
            outlier_probability = calibration.outlier_probability
            bounds = calibration(self.features, self.conditioning.batch, self.proteins)
        else:
            shape = 2, self.decoder.prior_mean.shape[1]
            outlier_probability, bounds = self.z.new_full(shape, DEFAULT_OUTLIER_PROBABILITY), ()
            if self.decoder.shared is not None:
                outlier_probability.masked_fill_(self.decoder.shared.is_control, 0)
        return ProteinMixture(
            self.log_background.get_posterior().get_lognormal_mean(),
            self.foreground_scale,
            self.background_logit,
            self.relative_variance.reciprocal_(),
            outlier_probability[:, self.proteins],
            *bounds,
        )
