"""The paper's metrics (Methods 4.7, 4.8 and 4.10). They accept any method's output."""

from totalvi.metrics._calibration import calibration_error
from totalvi.metrics._foreground import foreground_auc, mixture_cutoff
from totalvi.metrics._imputation import imputation_correlation
from totalvi.metrics._mixing import latent_mixing, measurement_mixing
from totalvi.metrics._retention import feature_retention

__all__ = [
    "calibration_error",
    "feature_retention",
    "foreground_auc",
    "imputation_correlation",
    "latent_mixing",
    "measurement_mixing",
    "mixture_cutoff",
]
