"""The networks' inputs and outputs. Cells are on axis -2; a sample axis may precede it."""

from typing import NamedTuple

import torch
from torch import Tensor

from totalvi.module.rna._counts import RnaCounts


class Minibatch(NamedTuple):
    """The counts and covariates of a set of cells."""

    rna: RnaCounts
    """x: sparse on the CPU, and dense on an accelerator."""
    protein: Tensor
    """y, zero where not measured."""
    measured: Tensor
    """One where a protein was measured, else zero."""
    batch_index: Tensor
    """s"""
    categorical_codes: Tensor
    """Cells x categorical covariates."""
    continuous: Tensor
    label_index: Tensor
    """-1 for an unlabeled cell."""
    is_rna_visible: Tensor | None = None
    """In an encoder input: whether the encoder reads the cell's RNA."""

    @property
    def has_rna(self) -> Tensor:
        """Whether each cell has any RNA count. The RNA of the others counts as unmeasured."""
        has_counts = self.rna.total > 0
        return has_counts if self.is_rna_visible is None else has_counts & self.is_rna_visible


class DiagonalNormal(NamedTuple):
    """Independent normal variables, without the per-step overhead of `torch.distributions`."""

    mean: Tensor
    log_sd: Tensor

    def reparameterize(self, noise: Tensor) -> Tensor:
        """Return the sample for standard normal `noise`."""
        return torch.addcmul(self.mean, self.log_sd.exp(), noise)

    def where(self, condition: Tensor, other: "DiagonalNormal") -> "DiagonalNormal":
        """Return the variables of `self` where `condition` is true, and of `other` elsewhere."""
        return DiagonalNormal(
            self.mean.where(condition, other.mean), self.log_sd.where(condition, other.log_sd)
        )

    def standardize(self, prior: "DiagonalNormal") -> "DiagonalNormal":
        """Return the distribution of (value - prior mean) / prior sd."""
        return DiagonalNormal(
            (self.mean - prior.mean) / prior.log_sd.exp(), self.log_sd - prior.log_sd
        )

    def compute_standard_log_ratio(self, noise: Tensor) -> Tensor:
        """Return log Normal(v; 0, 1) - log self(v) for each variable, with v sampled by `noise`."""
        return 0.5 * (noise.square() - self.reparameterize(noise).square()) + self.log_sd

    def compute_standard_kl(self) -> Tensor:
        """Return KL(self ‖ Normal(0, 1)) for each variable."""
        return 0.5 * torch.addcmul((2 * self.log_sd).expm1(), self.mean, self.mean) - self.log_sd

    def get_lognormal_mean(self) -> Tensor:
        """Return the mean of the corresponding log-normal."""
        return self.mean.add((2 * self.log_sd).exp_(), alpha=0.5).exp_()


class NonCenteredNormal(NamedTuple):
    """A normal posterior, in units of its prior: value = prior mean + prior sd x offset."""

    prior: DiagonalNormal
    offset: DiagonalNormal

    def get_posterior(self) -> DiagonalNormal:
        """Return the posterior of the unstandardized variable."""
        return DiagonalNormal(
            self.prior.reparameterize(self.offset.mean), self.prior.log_sd + self.offset.log_sd
        )

    def reparameterize(self, noise: Tensor) -> Tensor:
        """Return the posterior sample for standard normal `noise`."""
        return self.prior.reparameterize(self.offset.reparameterize(noise))


class Conditioning(NamedTuple):
    """The conditioning inputs of every network."""

    batch: Tensor
    """The batch index s."""
    design: Tensor
    """One-hot batch and categorical covariates, then the continuous ones."""


class EncoderOutput(NamedTuple):
    """The approximate posterior of a cell."""

    latent: DiagonalNormal
    """q(δ | x, y, s), where z is softmax(δ), or δ itself with a normal latent."""
    log_library: DiagonalNormal
    """q(log ℓ | x, y, s). With the observed library size, only its mean is used."""
    conditioning: Conditioning


class Noise(NamedTuple):
    """Standard normal noise for one sample of δ, log ℓ and log β."""

    latent: Tensor
    library: Tensor
    background: Tensor


class ElboTerms(NamedTuple):
    """The terms of each cell's negative ELBO (Equations 49-50)."""

    rna_error: Tensor
    protein_error: Tensor
    state_kl: Tensor
    library_kl: Tensor
    background_kl: Tensor


ELBO_TERM_DESCRIPTIONS = {
    "rna_error": "the RNA likelihood",
    "protein_error": "the protein likelihood",
    "state_kl": "the KL divergence of the latent state",
    "library_kl": "the KL divergence of the library size",
    "background_kl": "the KL divergence of the protein background",
}
"""For error messages, by field of :class:`ElboTerms`."""
