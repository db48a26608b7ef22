"""Preprocessing of data before fitting a model."""

from totalvi.pp._annotate_antibodies import annotate_antibodies
from totalvi.pp._demultiplex import demultiplex
from totalvi.pp._filter_cells import filter_cells
from totalvi.pp._qc_metrics import qc_metrics
from totalvi.pp._select_genes import select_genes

__all__ = ["annotate_antibodies", "demultiplex", "filter_cells", "qc_metrics", "select_genes"]
