"""The configuration, data dimensions and summary statistics that initialize a module."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from totalvi.module._recipe import RECIPES, Recipe


@dataclass(frozen=True)
class ModuleConfig:
    """The model's hyperparameters; see :class:`totalvi.TOTALVI`."""

    n_latent: int
    gene_dispersion: Literal["gene", "gene-batch"]
    protein_dispersion: Literal["protein", "protein-batch"]
    latent_distribution: Literal["ln", "normal"]
    use_observed_lib_size: bool
    recipe: Literal["fast", "paper"]
    n_hidden: int
    dropout_rate: float
    n_layers_decoder: int = 1
    masks_proteins: bool = False
    """Whether training masks proteins in the encoder input, so that any protein may be missing."""
    shares_background: bool = False
    """Whether a cell's protein backgrounds share one factor, scaled by the isotype controls."""

    def get_recipe(self) -> Recipe:
        """Return the record for the name in `recipe`."""
        return RECIPES[self.recipe]


@dataclass(frozen=True)
class DataDimensions:
    """The numbers of features and covariates."""

    n_genes: int
    n_proteins: int
    level_counts: list[int]
    """The number of batches, then of categories in each categorical covariate."""
    n_continuous: int
    previous_level_counts: list[list[int]] = field(default_factory=list)
    """For a query model: `level_counts` of the reference, then after each earlier query."""
    n_labels: int = 0

    @property
    def n_batches(self) -> int:
        """The number of batches."""
        return self.level_counts[0]

    @property
    def design_width(self) -> int:
        """The width of the design matrix."""
        return sum(self.level_counts) + self.n_continuous


class RnaSummary(NamedTuple):
    """Statistics of the RNA counts, which initialize the parameters."""

    log_frequency: Tensor
    input_mean: Tensor
    """Each gene's mean of `SparseCounts.log_normalized`."""
    input_variance: Tensor
    """The variance of `SparseCounts.log_normalized`, summed over genes."""
    log_depth: Tensor
    """The mean and standard deviation of the log total count."""
    log_depth_by_batch: Tensor
    """`log_depth` for each batch, as 2 x batches: the prior of ℓ."""


class ProteinSummary(NamedTuple):
    """Statistics of the measured protein counts, which initialize the parameters."""

    log_count: Tensor
    """The mean and standard deviation of log(1 + y), as 2 x proteins."""
    log_background: Tensor
    """Batches x proteins."""
    foreground_scale: Tensor
    background_fraction: Tensor
    panels: Tensor
    """Batches x proteins: whether any cell of the batch has a measurement."""
