"""The paper's figures.

Each function draws on `ax`, or on a new figure sized for the data, and returns the axes.
None shows the figure or changes Matplotlib's settings.
"""

from totalvi.pl._antibodies import antibody_qc, distributions, foreground
from totalvi.pl._cells import composition, embedding
from totalvi.pl._conditions import (
    compare_conditions,
    differential_abundance,
    neighborhood_abundance,
)
from totalvi.pl._differential import fold_changes, markers, volcano
from totalvi.pl._fit import history, predictive_check
from totalvi.pl._gating import gating
from totalvi.pl._integration import imputation, integration, measurement_mixing
from totalvi.pl._structure import archetype_proteins, archetypes, correlations, trends

__all__ = [
    "antibody_qc",
    "archetype_proteins",
    "archetypes",
    "compare_conditions",
    "composition",
    "correlations",
    "differential_abundance",
    "distributions",
    "embedding",
    "fold_changes",
    "foreground",
    "gating",
    "history",
    "imputation",
    "integration",
    "markers",
    "measurement_mixing",
    "neighborhood_abundance",
    "predictive_check",
    "trends",
    "volcano",
]
