"""The model class, based on scvi-tools' `BaseModelClass`."""

from totalvi.model._base import read_context, resolve_seed
from totalvi.model._context import DataArgument, DataContext
from totalvi.model._prepared_data import PreparedData, prepare_data
from totalvi.model._totalvi import TOTALVI
from totalvi.model.background import (
    BackgroundPrediction,
    predict_background,
    write_background_record,
)
from totalvi.model.differential import PAPER_THRESHOLD
from totalvi.model.persistence._stored_records import serialize_for_fingerprints
from totalvi.model.queries._archetypes import MIN_PROTEIN_SCALE
from totalvi.model.queries._imputation import Imputation
from totalvi.model.scvi_interface._arguments import translate_scvi_arguments

__all__ = [
    "MIN_PROTEIN_SCALE",
    "PAPER_THRESHOLD",
    "TOTALVI",
    "BackgroundPrediction",
    "DataArgument",
    "DataContext",
    "Imputation",
    "PreparedData",
    "predict_background",
    "prepare_data",
    "read_context",
    "resolve_seed",
    "serialize_for_fingerprints",
    "translate_scvi_arguments",
    "write_background_record",
]
