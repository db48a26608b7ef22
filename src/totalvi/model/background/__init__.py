"""The background model: which part of a fitted protein distribution is specific binding."""

from totalvi.model.background._calibrate import calibrate_background
from totalvi.model.background._inheritance import write_background_record
from totalvi.model.background._sample import BackgroundPrediction, predict_background

__all__ = [
    "BackgroundPrediction",
    "calibrate_background",
    "predict_background",
    "write_background_record",
]
