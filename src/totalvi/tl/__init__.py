"""Analyses that write their results into the data, as scanpy's `tl` does, or return tables."""

from totalvi.tl._annotate_cell_types import annotate_cell_types, get_marker_table
from totalvi.tl._antibody_qc import antibody_qc
from totalvi.tl._archetypes import Archetypes, archetypes
from totalvi.tl._cluster import cluster
from totalvi.tl._compare_conditions import compare_conditions
from totalvi.tl._denoise import denoise
from totalvi.tl._differential_abundance import differential_abundance
from totalvi.tl._feature_modules import FeatureModules, feature_modules
from totalvi.tl._fit import fit
from totalvi.tl._gate import gate
from totalvi.tl._impute import impute
from totalvi.tl._map_query import map_query
from totalvi.tl._markers import markers
from totalvi.tl._predictive_check import predictive_check
from totalvi.tl._protein_gene_correlations import protein_gene_correlations
from totalvi.tl._standardize import standardize
from totalvi.tl._transfer_labels import transfer_labels
from totalvi.tl._trends import Trends, trends
from totalvi.tl._tune import Tuning, tune
from totalvi.tl._write_denoised import write_denoised

__all__ = [
    "Archetypes",
    "FeatureModules",
    "Trends",
    "Tuning",
    "annotate_cell_types",
    "antibody_qc",
    "archetypes",
    "cluster",
    "compare_conditions",
    "denoise",
    "differential_abundance",
    "feature_modules",
    "fit",
    "gate",
    "get_marker_table",
    "impute",
    "map_query",
    "markers",
    "predictive_check",
    "protein_gene_correlations",
    "standardize",
    "transfer_labels",
    "trends",
    "tune",
    "write_denoised",
]
