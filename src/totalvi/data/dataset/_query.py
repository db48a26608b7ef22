"""Reading of a query against a reference's schema, which is extended with the query's levels."""

import logging
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.limits import check_size
from totalvi._utils.names import format_names
from totalvi.data.dataset._cells import CellArrays, CellData
from totalvi.data.dataset._covariates import UNNAMED_BATCH
from totalvi.data.dataset._overlap import check_case_variants, check_shared_genes, has_enough_genes
from totalvi.data.dataset._reader import mask_absent_features, read_cells
from totalvi.data.dataset._schema import Schema, compute_panels, convert_mask_to_indices
from totalvi.data.dataset._zero_filled import find_zero_filled, log_zero_filled
from totalvi.data.matrix import get_total_counts, iterate_chunks
from totalvi.data.setup import Container, SetupConfig, get_protein_matrix, get_rna_matrix

logger = logging.getLogger(__name__)

_MIN_PROTEINS = 3


class ReferenceInfo(NamedTuple):
    """The properties of the reference that :func:`read_query` needs."""

    schema: Schema
    digest: str | None
    """The digest of the reference's counts."""
    has_batches: bool
    detection: NDArray[np.float64]
    """For each protein, the minimum expected fraction of cells with a non-zero count."""
    masks_proteins: bool


class _MissingFeatures(NamedTuple):
    """Masks of the reference's features that have no column in the query."""

    genes: NDArray[np.bool_]
    proteins: NDArray[np.bool_]


def _make_unique_name(name: str, existing_names: list[str]) -> str:
    candidates = (
        name if number == 1 else f"{name}{number}" for number in range(1, len(existing_names) + 2)
    )
    return next(candidate for candidate in candidates if candidate not in existing_names)


def _log_overlap(schema: Schema, genes: pd.Index, proteins: pd.Index) -> None:
    for kind, reference_names, query_names in (
        ("genes", pd.Index(schema.genes), genes),
        ("proteins", pd.Index(schema.proteins), proteins),
    ):
        missing, extra = (
            reference_names[~reference_names.isin(query_names)],
            query_names[~query_names.isin(reference_names)],
        )
        logger.info(
            "The query has %s of the reference's %s %s. Missing: %s. Ignored: %s.",
            f"{len(reference_names) - len(missing):,}",
            f"{len(reference_names):,}",
            kind,
            format_names(missing, 3),
            format_names(extra, 3),
        )


def _read_overlap(
    query: Container, setup: SetupConfig, schema: Schema
) -> tuple[CellData, _MissingFeatures]:
    """Read the features that `query` shares with `schema`. Raise if too few genes are shared."""
    genes, protein = (
        get_rna_matrix(query, setup).features,
        get_protein_matrix(query, setup, optional=True),
    )
    if uses_genes := len(genes) > 0 and len(schema.genes) > 0:
        check_shared_genes(pd.Index(schema.genes), genes, owner="the reference", other="the query")
    elif protein.features.isin(schema.proteins).sum() < min(_MIN_PROTEINS, len(schema.proteins)):
        raise ValueError(
            f"Without RNA, the query needs at least {_MIN_PROTEINS} of the reference's proteins "
            f"({format_names(schema.proteins, 3)}), but has {format_names(protein.features, 3)}."
        )
    check_case_variants(pd.Index(schema.proteins), protein.features)
    if not (protein.is_named or protein.features.isin(schema.proteins).all()):
        raise ValueError(f"{protein.location} has no protein names. Store it as a DataFrame.")
    cells = read_cells(query, setup, schema, as_query=True)
    n_detected = np.count_nonzero(
        sum(counts.sum(0) for _, counts in iterate_chunks(cells.arrays.rna))
    )
    if uses_genes and not has_enough_genes(int(n_detected), len(schema.genes)):
        raise ValueError(
            f"Only {n_detected:,} of the reference's {len(schema.genes):,} genes have a count in "
            "the query, which is too few. If missing genes were filled with zeros, check that the "
            "names matched."
        )
    _log_overlap(schema, genes, protein.features)
    return cells, _MissingFeatures(
        ~pd.Index(schema.genes).isin(genes) & uses_genes,
        ~pd.Index(schema.proteins).isin(protein.features),
    )


def _find_padded_proteins(
    cells: CellArrays, detection_rates: NDArray[np.float64]
) -> list[list[int]]:
    """Return the zero-filled (batch, protein) pairs. Pooling batches covers the small ones."""
    pooled_pairs = find_zero_filled(
        cells._replace(batch_index=np.zeros_like(cells.batch_index)), detection_rates
    )
    pairs = product(np.unique(cells.batch_index).tolist(), (column for _, column in pooled_pairs))
    return [
        list(pair)
        for pair in sorted({*pairs, *map(tuple, find_zero_filled(cells, detection_rates))})
    ]


def _matches_reference_batch(
    schema: Schema, code: int, cells: CellArrays, missing_features: _MissingFeatures
) -> bool:
    """Return whether the cells of batch `code` have all features that `schema` requires of it."""
    measured = cells.measured[cells.batch_index == code]
    return bool(
        (schema.has_missing_rna or get_total_counts(cells.rna)[cells.batch_index == code].any())
        and not np.delete(missing_features.genes, schema.absent_genes[code]).any()
        and not np.delete(missing_features.proteins, schema.absent_proteins[code]).any()
        and measured[:, schema.required_proteins[code]].all()
    )


def read_query(query: Container, setup: SetupConfig, reference: ReferenceInfo) -> CellData:
    """Return the query's cells, with the reference's schema extended by their new labels."""
    schema, reference_renames = reference.schema, {}
    if not (reference.has_batches or schema.renamed_batches):
        reference_renames = {UNNAMED_BATCH: "reference"}
        schema = replace(schema, levels=[["reference"], *schema.levels[1:]])
    previous_renames = (
        {reference.digest: reference_renames} if reference.digest else {}
    ) | schema.renamed_batches
    cells, missing_features = _read_overlap(query, setup, schema)
    arrays, batch_index, n_known = cells.arrays, cells.arrays.batch_index, len(schema.batches)
    levels = [
        reference_levels + new_levels
        for reference_levels, (_, new_levels) in zip(
            schema.levels, cells.unknown_levels, strict=True
        )
    ]
    batches, renamed = levels[0], {}
    if not setup.batch_key:
        batches[-1] = renamed[UNNAMED_BATCH] = _make_unique_name("query", schema.batches)

    zero_filled_pairs = (
        [] if setup.has_explicit_mask else _find_padded_proteins(arrays, reference.detection)
    )
    for code in np.unique(batch_index[batch_index < n_known]).tolist():
        name = batches[code]
        if _matches_reference_batch(schema, code, arrays, missing_features) and all(
            pair_batch != code for pair_batch, _ in zero_filled_pairs
        ):
            logger.warning(
                "Query batch %r is treated as the reference's batch of that name, without a "
                "separate batch effect. Rename it if it is a different experiment.",
                name,
            )
            continue
        renamed[name] = _make_unique_name(f"{name} (query)", batches)
        logger.warning(
            "Query batch %r lacks features that it has in the reference, so it is renamed to %r.",
            name,
            renamed[name],
        )
        zero_filled_pairs = [
            [len(batches) if pair_batch == code else pair_batch, column]
            for pair_batch, column in zero_filled_pairs
        ]
        batch_index[batch_index == code] = len(batches)
        batches.append(renamed[name])
    check_size(len(batches), "categories", location="The reference with the query")
    digest = cells.counts_digest
    arrays = mask_absent_features(
        arrays, replace(schema, zero_filled=schema.zero_filled + zero_filled_pairs)
    )

    n_new = len(batches) - n_known
    is_required = arrays.measured.all(0) & (not reference.masks_proteins)
    extended_schema = replace(
        schema,
        levels=levels,
        has_missing_rna=schema.has_missing_rna or not cells.has_rna.all(),
        zero_filled=schema.zero_filled + zero_filled_pairs,
        absent_genes=schema.absent_genes
        + convert_mask_to_indices(missing_features.genes[None]) * n_new,
        absent_proteins=schema.absent_proteins
        + convert_mask_to_indices(
            ~compute_panels(arrays.measured, batch_index, len(batches))[n_known:]
        ),
        required_proteins=schema.required_proteins
        + convert_mask_to_indices(np.atleast_2d(is_required)) * n_new,
        renamed_batches=previous_renames | {digest: renamed},
    )
    log_zero_filled(extended_schema, zero_filled_pairs)
    unknown_levels: list[tuple[str, list[str]]] = [(key, []) for key, _ in cells.unknown_levels]
    return replace(cells, schema=extended_schema, arrays=arrays, unknown_levels=unknown_levels)
