"""The two recipes: every setting in which the default model differs from the paper's."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ScheduleDefaults:
    """Defaults of `train`. `None` means that the value is derived from the number of cells."""

    train_size: float
    max_validation_count: float
    batch_size: int | None
    min_batch_size: int
    epoch_count: int | None
    learning_rate: float
    warmup_steps_per_cell: float | None
    is_annealed: bool
    """Whether the learning rate ramps up and decays to zero. Otherwise it is constant."""
    monitors_plateau: bool
    """The default of `early_stopping` and of `reduce_lr_on_plateau`."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Model and training settings. Those that define the architecture are in the saved format."""

    hidden_size: int
    dropout_rate: float
    small_data_dropout_rate: float
    uses_batch_norm: bool
    """Batch normalization and ReLU. Otherwise layer normalization and SiLU."""
    has_separate_encoder_heads: bool
    """Whether q(δ) and q(ℓ) read different hidden units."""
    has_skip_connection: bool
    """Whether a decoder's output layer reads z too."""
    rna_decoder_width_fraction: float
    rna_decoder_reads_log: bool
    protein_outputs_by_network: tuple[int, ...]
    """How the mean and log sd of q(log β), α and π are divided among networks."""
    min_foreground_scale: float
    """The lower bound of α."""
    masks_proteins: bool
    shares_background: bool
    warmup_terms: frozenset[str]
    """The fields of :class:`ElboTerms` that the KL weight multiplies."""
    uniform_weight_decay: float | None
    """If set, all parameters use this weight decay and the same learning rate."""
    schedule: ScheduleDefaults


FAST_RECIPE = Recipe(
    hidden_size=128,
    dropout_rate=0.0,
    small_data_dropout_rate=0.1,
    uses_batch_norm=False,
    has_separate_encoder_heads=False,
    has_skip_connection=False,
    # The matrix products over all genes dominate the time of a step.
    rna_decoder_width_fraction=0.5,
    rna_decoder_reads_log=True,
    protein_outputs_by_network=(4,),
    # Near α = 1 the components coincide, and high nonspecific binding is fitted as foreground.
    min_foreground_scale=3.0,
    masks_proteins=True,
    shares_background=True,
    warmup_terms=frozenset({"state_kl"}),
    uniform_weight_decay=None,
    schedule=ScheduleDefaults(
        train_size=0.95,
        max_validation_count=2_000,
        batch_size=None,
        min_batch_size=1,
        epoch_count=None,
        learning_rate=8e-3,
        warmup_steps_per_cell=None,
        is_annealed=True,
        monitors_plateau=False,
    ),
)
PAPER_RECIPE = Recipe(
    hidden_size=256,
    dropout_rate=0.2,
    small_data_dropout_rate=0.2,
    uses_batch_norm=True,
    has_separate_encoder_heads=True,
    has_skip_connection=True,
    rna_decoder_width_fraction=1.0,
    rna_decoder_reads_log=False,
    protein_outputs_by_network=(2, 1, 1),
    min_foreground_scale=1.0,
    masks_proteins=False,
    shares_background=False,
    warmup_terms=frozenset({"state_kl", "library_kl", "background_kl"}),
    uniform_weight_decay=1e-6,
    schedule=ScheduleDefaults(
        train_size=0.9,
        max_validation_count=math.inf,
        batch_size=256,
        min_batch_size=2,  # For batch normalization.
        epoch_count=500,
        learning_rate=4e-3,
        warmup_steps_per_cell=0.75,
        is_annealed=False,
        monitors_plateau=True,
    ),
)
"""Appendix C of Gayoso, Steier et al."""
RECIPES = {"fast": FAST_RECIPE, "paper": PAPER_RECIPE}
