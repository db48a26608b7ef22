"""Reading of one gene's or protein's values by name, without a model."""

import numpy as np
import pandas as pd

from totalvi._antibodies.gene_names import GeneIndex
from totalvi._antibodies.protein_index import ProteinIndex
from totalvi._utils.names import format_suggestion
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.dataset import (
    COUNTS,
    get_protein_layer,
    get_protein_layer_names,
    read_protein_layer,
)
from totalvi.data.matrix import iterate_gene_chunks
from totalvi.data.setup import (
    get_protein_matrix,
    get_rna_matrix,
    get_rna_var,
    load_obs_tables,
    read_stored_setup,
)


def _read_gene(container: Container, setup: SetupConfig, name: str) -> tuple[pd.Series, str]:
    rna = get_rna_matrix(container, setup)
    values, unit = rna.read_columns([name])[name], "expression"
    if rna.starts_with_counts():
        depth, unit = np.empty(len(values)), "counts per 10,000"
        rows, columns = np.arange(len(values)), np.arange(len(rna.features))
        for chunk_rows, counts in iterate_gene_chunks(rna, rows, columns):
            depth[chunk_rows] = counts.sum(1)
        values *= 1e4 / np.where(depth > 0, depth, np.nan)
    return values.reindex(container.obs_names), unit


def read_feature(container: Container, query: str, layer: str | None) -> tuple[pd.Series, str]:
    """Return the values of a protein or else a gene, and their unit.

    The prefix ``"rna:"`` or ``"prot:"`` selects the modality. `layer` applies to proteins, and is
    the denoised one by default, if there is one.
    """
    setup, (prefix, _, suffix) = read_stored_setup(container), query.partition(":")
    is_gene = bool(suffix) and prefix in (keys.RNA, setup.rna_modality)
    is_protein = bool(suffix) and prefix in (keys.PROTEIN, setup.protein_key)
    name = suffix if is_gene or is_protein else query
    if layer is None:
        is_denoised = keys.DENOISED in get_protein_layer_names(container, setup)
        layer = keys.DENOISED if is_denoised else COUNTS
    proteins = get_protein_matrix(container, setup, optional=True).features
    if len(proteins) or layer != COUNTS:
        proteins = get_protein_layer(container, setup, layer).features
    var, index = get_rna_var(container, setup), ProteinIndex(proteins)
    # "CD8A" and "NCAM1" name genes, although they also spell antigens.
    is_antigen = name in proteins or any(antibody.target == name for antibody in index.antibodies)
    is_gene |= not (is_protein or is_antigen) and name in var.index
    if not is_gene and (protein := index.find_name(name)):
        return read_protein_layer(container, setup, layer, [protein])[protein], layer
    if not is_protein and (gene := GeneIndex(var).find_name(name)):
        return _read_gene(container, setup, gene)
    columns = [column for table in load_obs_tables(container).values() for column in table]
    hint = format_suggestion(name, [*columns, *proteins, *var.index])
    raise ValueError(f"{query!r} is not a column of `obs`, a protein or a gene. {hint}")
