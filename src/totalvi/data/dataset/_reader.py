"""Conversion of an AnnData or MuData to a validated :class:`CellData`."""

import logging
from dataclasses import replace
from functools import partial
from itertools import groupby
from operator import itemgetter

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.limits import check_size
from totalvi._utils.names import check_choice, format_label, format_names, get_indices
from totalvi.data.dataset._cells import CellArrays, CellData, compute_counts_digest
from totalvi.data.dataset._continuous import read_continuous
from totalvi.data.dataset._covariates import UNNAMED_BATCH, read_level_codes, read_mapped_batches
from totalvi.data.dataset._fitted_copy import read_or_restore, restore_renamed_levels
from totalvi.data.dataset._labels import read_label_index
from totalvi.data.dataset._proteins import read_proteins
from totalvi.data.dataset._schema import (
    Schema,
    compute_panels,
    convert_indices_to_mask,
    convert_mask_to_indices,
)
from totalvi.data.dataset._zero_filled import find_zero_filled
from totalvi.data.keys import QUERY_BATCH
from totalvi.data.matrix import (
    NamedMatrix,
    RnaMatrix,
    check_not_rescaled,
    insert_empty_rows,
    load_table,
    mask_absent_genes,
    read_genes,
)
from totalvi.data.setup import (
    Container,
    SetupConfig,
    get_cell_names,
    get_protein_matrix,
    get_rna_matrix,
    has_column,
    read_obs_column,
    select_modeled_proteins,
)

logger = logging.getLogger(__name__)


def read_cells(
    container: Container,
    setup: SetupConfig,
    schema: Schema | None = None,
    *,
    as_query: bool = False,
    fitted: CellData | None = None,
) -> CellData:
    """Validate and copy the counts and covariates, without modifying `container`.

    Cells are in the order of ``container.obs_names``. With a model's `schema`, features and
    batches are matched to it by name and extra features are ignored. A feature may be missing
    only if the cells' batches never measured it, or if `as_query` is true.

    `fitted` is the model's copy of this same object. It supplies the counts of a matrix that has
    since been normalized or has lost features, and the codes of labels that were renamed.
    """
    rna = get_rna_matrix(container, setup)
    protein = get_protein_matrix(container, setup, optional=schema is not None)
    has_rna_modality = setup.rna_modality in (None, *getattr(container, "mod", ()))
    for matrix in [rna] * has_rna_modality + [protein] * (schema is None or not has_rna_modality):
        if 0 in matrix.values.shape:
            raise ValueError(
                f"{matrix.location} is empty, with shape {matrix.values.shape}. Check the "
                "preceding filters."
            )
    check_size(len(rna.cells), "cells", location=rna.location)
    check_size(len(protein.features), "proteins", location=protein.location)

    container_names = get_cell_names(container, setup.rna_modality)
    has_rna_row = container_names.isin(rna.cells)
    in_rna_order = container_names[has_rna_row].equals(rna.cells)
    is_kept = has_rna_row.copy()
    if schema is None or as_query or schema.has_missing_rna:
        is_kept |= _select_protein_only(container, setup, container_names, has_rna_row, protein)
    cells, has_rna_row = container_names[is_kept], has_rna_row[is_kept]
    if cells.empty:
        raise ValueError(
            "The cells have no RNA, and the model was fitted only on cells with RNA. Map them with "
            "`totalvi.tl.map_query`."
        )
    if not in_rna_order:
        logger.warning(
            "The cell order of the RNA modality differs from `mdata.obs_names`. Results and "
            "`indices` follow `mdata.obs_names`."
        )

    proteins = (
        schema.proteins if schema else select_modeled_proteins(container, setup, protein.features)
    )
    restored_kinds = set()
    read_protein = partial(read_proteins, container, setup, protein, names=proteins, cells=cells)
    protein_arrays = read_or_restore(read_protein, protein, cells, fitted, "protein")
    if isinstance(protein_arrays, CellArrays):
        protein_arrays = protein_arrays.protein, protein_arrays.measured
        restored_kinds.add("proteins")
    protein_counts, measured = protein_arrays
    genes = schema.genes if schema else _select_modeled_genes(rna, setup.gene_mask_key)
    rna_indices = rna.cells.get_indexer(cells[has_rna_row]), rna.features.get_indexer(genes)

    def read_rna() -> RnaMatrix:
        counts = read_genes(rna, *rna_indices, check_all_genes=schema is None)
        return insert_empty_rows(counts, has_rna_row)

    rna_counts = read_or_restore(read_rna, rna, cells, fitted, "rna")
    if not has_rna_row.any():
        restored_kinds.add("genes")
    if isinstance(rna_counts, CellArrays):
        rna_counts = rna_counts.rna
        restored_kinds.add("genes")
    batches, is_for_training = None, schema is None or as_query
    if as_query and not setup.batch_key:
        batches = pd.Categorical([UNNAMED_BATCH]).repeat(len(cells))
    elif schema and schema.renamed_batches and not as_query:
        digest = compute_counts_digest(cells, rna_counts, protein_counts)
        if (
            fitted is not None
            and fitted.counts_digest in schema.renamed_batches
            and cells.isin(fitted.names).all()
            and not has_column(container, QUERY_BATCH)
        ):
            digest = fitted.counts_digest  # An in-place filter changes the digest, not the batches.
        batches = read_mapped_batches(container, setup, cells, schema, digest)
    levels, level_codes, unknown_levels = read_level_codes(
        container, setup, cells, schema, batches=batches, is_for_training=is_for_training
    )
    batch = pd.Categorical.from_codes(level_codes[:, 0], pd.Index(levels[0] + unknown_levels[0][1]))
    check_not_rescaled(rna_counts, batch, location=rna.location)
    check_not_rescaled(protein_counts, batch, location=protein.location)
    scaling, continuous = read_continuous(container, setup, cells, schema)
    labels, label_index = read_label_index(
        container, setup, cells, schema.labels if schema else None
    )
    arrays = CellArrays(
        rna_counts,
        protein_counts,
        measured,
        level_codes[:, 0].copy(),
        level_codes[:, 1:],
        continuous,
        label_index,
    )

    zero_filled_pairs = [] if setup.has_explicit_mask or as_query else find_zero_filled(arrays)
    arrays = _mask_zero_filled(arrays, zero_filled_pairs)
    measured = arrays.measured
    if schema is None:
        n_batches = len(levels[0])
        schema = Schema(
            genes=genes,
            proteins=proteins,
            levels=levels,
            continuous_scaling=scaling,
            zero_filled=zero_filled_pairs,
            absent_genes=[[]] * n_batches,
            absent_proteins=convert_mask_to_indices(
                ~compute_panels(measured, level_codes[:, 0], n_batches)
            ),
            required_proteins=convert_mask_to_indices(np.atleast_2d(measured.all(0))) * n_batches,
            labels=labels,
            has_missing_rna=not has_rna_row.all(),
        )
    result = CellData(
        schema, cells, arrays, container_names, unknown_levels, in_rna_order, setup.rna_modality
    )
    if is_for_training:
        return result
    if fitted is not None:
        result = restore_renamed_levels(result, fitted)
    _check_required_features(container, setup, schema, result.arrays.batch_index, restored_kinds)
    return replace(result, arrays=mask_absent_features(result.arrays, schema))


def _select_protein_only(
    container: Container,
    setup: SetupConfig,
    names: pd.Index,
    has_rna_row: NDArray[np.bool_],
    protein: NamedMatrix,
) -> NDArray[np.bool_]:
    """Return a mask of the cells without RNA to keep: by default, those of batches without any.

    Elsewhere such a cell is usually an empty droplet, or was removed by the RNA's filter.
    """
    is_candidate = ~has_rna_row & names.isin(protein.cells)
    if setup.keep_protein_only or not (is_candidate.any() and has_rna_row.any()):
        return is_candidate
    if setup.batch_key is None or not has_column(container, setup.batch_key):
        return np.zeros_like(is_candidate)
    batches = read_obs_column(container, setup.batch_key, names, allow_missing=True)
    batches = batches.map(format_label, na_action="ignore")
    return is_candidate & (batches.notna() & ~batches.isin(batches[has_rna_row])).to_numpy()


def _mask_zero_filled(cells: CellArrays, pairs: list[list[int]]) -> CellArrays:
    if not pairs:
        return cells
    measured = np.require(cells.measured, requirements=["C", "W"])
    for batch, batch_pairs in groupby(pairs, itemgetter(0)):
        index = np.ix_(cells.batch_index == batch, [column for _, column in batch_pairs])
        measured[index] &= cells.protein[index] > 0
    return cells._replace(measured=measured)


def mask_absent_features(cells: CellArrays, schema: Schema) -> CellArrays:
    """Mask the features that each batch was fitted without. May modify `cells` in place."""
    cells = _mask_zero_filled(cells, schema.zero_filled)
    if not any(schema.absent_genes):
        return cells
    absent_mask = convert_indices_to_mask([*schema.absent_genes, []], len(schema.genes))
    batch_index = cells.batch_index.clip(max=len(schema.batches))
    return cells._replace(rna=mask_absent_genes(cells.rna, absent_mask, batch_index))


def _check_required_features(
    container: Container,
    setup: SetupConfig,
    schema: Schema,
    batch_index: NDArray[np.int64],
    restored_kinds: set[str],
) -> None:
    """Raise if `container` lacks a gene or protein that one of its batches measured."""
    present_batches = np.unique(batch_index.clip(max=len(schema.batches)))
    for kind, names, absent_indices, get_matrix in (
        ("genes", schema.genes, schema.absent_genes, get_rna_matrix),
        ("proteins", schema.proteins, schema.absent_proteins, get_protein_matrix),
    ):
        required_names = np.array(names)[
            ~convert_indices_to_mask([*absent_indices, []], len(names))[present_batches].all(0)
        ]
        if len(required_names) and kind not in restored_kinds:
            matrix = get_matrix(container, setup)
            get_indices(
                required_names.tolist(),
                matrix.features,
                error_prefix=f"{matrix.location} lacks {kind} of the model",
                hint="`totalvi.tl.map_query` accepts data with different features.",
            )


def _select_modeled_genes(rna: NamedMatrix, mask_key: str | None) -> list[str]:
    genes = rna.features
    if mask_key is not None and rna.owner is not None:
        check_choice(mask_key, rna.owner.var.columns, description="column of the RNA's `var`")
        mask = load_table(rna.owner.var)[mask_key]
        if not mask.isin([True, False]).all() or not mask.astype(bool).any():
            raise ValueError(
                f"var[{mask_key!r}] must be True for the genes to model (at least one) and False "
                f"for the others, got {format_names(mask.unique())}."
            )
        genes = genes[mask.to_numpy(bool)]
    check_size(len(genes), "genes", location=rna.location)
    return genes.tolist()
