"""The Lightning training plan, its data module and its schedule."""

from totalvi.train._checkpoint import read_epoch_count
from totalvi.train._data_module import CellDataModule, to_minibatch
from totalvi.train._masking import ProteinMasking
from totalvi.train._plan import TrainingPlan
from totalvi.train._schedule import Schedule, create_schedule, get_default_train_size
from totalvi.train._split import DataSplit, create_explicit_split, create_random_split
from totalvi.train._summaries import compute_log_depth_moments, summarize_protein, summarize_rna
from totalvi.train._trainer import TRAINER_ARGUMENTS, DeviceSelection, run_training

__all__ = [
    "TRAINER_ARGUMENTS",
    "CellDataModule",
    "DataSplit",
    "DeviceSelection",
    "ProteinMasking",
    "Schedule",
    "TrainingPlan",
    "compute_log_depth_moments",
    "create_explicit_split",
    "create_random_split",
    "create_schedule",
    "get_default_train_size",
    "read_epoch_count",
    "run_training",
    "summarize_protein",
    "summarize_rna",
    "to_minibatch",
]
