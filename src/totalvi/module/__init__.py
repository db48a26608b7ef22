"""The networks, the likelihoods and the scvi-tools module. They operate only on tensors."""

from totalvi.module._classifier import Classifier, compute_class_weights, compute_label_loss
from totalvi.module._config import DataDimensions, ModuleConfig, ProteinSummary, RnaSummary
from totalvi.module._migrations import migrate_format3_weights
from totalvi.module._module import DecoderOutput, TotalVIModule
from totalvi.module._recipe import FAST_RECIPE, RECIPES, ScheduleDefaults
from totalvi.module._records import (
    ELBO_TERM_DESCRIPTIONS,
    Conditioning,
    ElboTerms,
    EncoderOutput,
    Minibatch,
    Noise,
)
from totalvi.module._surgery import (
    average_rna_batch_effects,
    extend_module,
    get_trainable_masks,
    mask_genes,
)
from totalvi.module.protein._background_calibration import BATCH_TABLES, BackgroundCalibration
from totalvi.module.protein._parameters import ProteinParameters
from totalvi.module.protein._split import DEFAULT_OUTLIER_PROBABILITY, ProteinSplit, transfer_update
from totalvi.module.rna._dense import DenseCounts
from totalvi.module.rna._sparse import GeneOrder, SparseCounts

__all__ = [
    "BATCH_TABLES",
    "DEFAULT_OUTLIER_PROBABILITY",
    "ELBO_TERM_DESCRIPTIONS",
    "FAST_RECIPE",
    "RECIPES",
    "BackgroundCalibration",
    "Classifier",
    "Conditioning",
    "DataDimensions",
    "DecoderOutput",
    "DenseCounts",
    "ElboTerms",
    "EncoderOutput",
    "GeneOrder",
    "Minibatch",
    "ModuleConfig",
    "Noise",
    "ProteinParameters",
    "ProteinSplit",
    "ProteinSummary",
    "RnaSummary",
    "ScheduleDefaults",
    "SparseCounts",
    "TotalVIModule",
    "average_rna_batch_effects",
    "compute_class_weights",
    "compute_label_loss",
    "extend_module",
    "get_trainable_masks",
    "mask_genes",
    "migrate_format3_weights",
    "transfer_update",
]
