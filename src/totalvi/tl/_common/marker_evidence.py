"""The evidence, from 0 to 1, that each group of cells expresses a protein or a gene."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from totalvi._antibodies.gene_names import GeneIndex
from totalvi._antibodies.protein_index import ProteinIndex
from totalvi.data.matrix import iterate_gene_chunks
from totalvi.data.setup import get_rna_var
from totalvi.model import TOTALVI, DataContext
from totalvi.tl._common.features import get_all_gene_counts

# A dim cell, such as a monocyte for CD4, has under this fraction of the bright cells' level.
_BRIGHT_QUANTILE, _DIM_FRACTION = 0.9, 0.2
# A weak antibody with fewer positive cells misses too many for its absence to be evidence.
_MIN_WEAK_FRACTION = 0.05
# A gene counts from none to fully over these ranges: of the fraction of cells that detect it, and
# of its mean relative to the highest group's. The second excludes ambient RNA.
_DETECTION_RANGE, _RELATIVE_RANGE = (0.04, 0.3), (1 / 8, 1 / 2.5)


def _interpolate_log(values: ArrayLike, limits: tuple[float, float]) -> NDArray[np.float64]:
    return np.interp(np.log(np.clip(values, *limits)), np.log(limits), [0, 1])


def compute_protein_calls(
    model: TOTALVI, context: DataContext, antigens: Iterable[str], qc: pd.DataFrame | None
) -> pd.DataFrame:
    """Return cells x antigens: 1 if an antibody is foreground and not dim, and else 0.

    It is NaN in the batches in which `qc` finds no antibody of the antigen that separates cells.
    """
    if qc is None:
        return pd.DataFrame(index=context.cells.names)
    cells = context.cells
    is_weak = (qc["verdict"] == "weak") & (qc["positive_share"] >= _MIN_WEAK_FRACTION)
    is_usable = qc.assign(is_usable=(qc["verdict"] == "good") | is_weak).pivot(
        index="batch", columns="protein", values="is_usable"
    )
    index = ProteinIndex(is_usable.columns[is_usable.eq(True).any()])
    names_by_antigen = {name: found for name in antigens if (found := index.find_by_target(name))}
    names = sorted({name for found in names_by_antigen.values() for name in found})
    if not names:
        return pd.DataFrame(index=cells.names)
    level, probability = model.get_denoised_proteins(
        context, protein_list=names, warn_unmeasured=False
    )
    batches = np.array(cells.schema.batches)[cells.arrays.batch_index]
    is_foreground = probability > 0.5
    bright = level.where(is_foreground).groupby(batches).quantile(_BRIGHT_QUANTILE)
    is_positive = is_foreground & (level > _DIM_FRACTION * bright.loc[batches].to_numpy())
    is_counted = is_usable.reindex(index=batches, columns=level.columns).eq(True).to_numpy()
    is_counted = is_counted & cells.arrays.measured[:, pd.Index(cells.schema.proteins).isin(names)]
    calls = is_positive.astype(np.float32).where(is_counted)
    return pd.DataFrame(
        {name: calls[found].max(axis=1) for name, found in names_by_antigen.items()}
    )


def _score_genes(totals: NDArray[np.float64], sizes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return groups x genes, from the groups' sums of frequencies, counts and detections."""
    *means, detection = np.split(totals / sizes.clip(min=1), 3, axis=1)
    # A doublet dilutes each cell's frequencies, but has all of its counts.
    relative = np.maximum(*(mean / mean.max(0).clip(min=1e-30) for mean in means))
    evidence = np.minimum(
        _interpolate_log(detection, _DETECTION_RANGE), _interpolate_log(relative, _RELATIVE_RANGE)
    )
    return np.where(sizes > 0, evidence, np.nan)


def compute_gene_evidence(
    context: DataContext, partitions: Sequence[pd.Series], symbols: Iterable[str]
) -> list[pd.DataFrame]:
    """Return groups x genes for each partition, for those of `symbols` that were measured."""
    has_rna, categories = context.cells.has_rna, [groups.cat.categories for groups in partitions]
    if not has_rna.any():
        return [pd.DataFrame(index=index) for index in categories]
    rna, rows, columns = get_all_gene_counts(context)
    genes, features = (
        GeneIndex(get_rna_var(context.container, context.setup)),
        rna.features[columns],
    )
    names = {symbol: name for symbol in symbols if (name := genes.find_name(symbol)) in features}
    selected = features.get_indexer(list(names.values()))
    # The code -1 of a cell without a group selects the last column, which is zero.
    memberships = [
        sparse.eye_array(len(index), len(index) + 1, format="csc")[:, groups.cat.codes[has_rna]]
        for groups, index in zip(partitions, categories, strict=True)
    ]
    totals = [np.zeros((len(index), 3 * len(names))) for index in categories]
    for chunk_rows, counts in iterate_gene_chunks(rna, rows, columns):
        depth, values = counts.sum(1).clip(min=1), counts[:, selected].toarray()
        statistics = np.hstack([values / depth[:, None], values, values > 0])
        for total, membership in zip(totals, memberships, strict=True):
            total += membership[:, chunk_rows] @ statistics
    return [
        pd.DataFrame(_score_genes(total, membership.sum(1)[:, None]), index, list(names))
        for total, membership, index in zip(totals, memberships, categories, strict=True)
    ]
