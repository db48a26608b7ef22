"""Selection of the column of biological replicates, when the user has named none."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data.dataset import read_groups
from totalvi.data.setup import load_obs_tables
from totalvi.model._context import DataContext
from totalvi.model.differential._groups import Groups
from totalvi.model.differential._replicates import summarize_samples
from totalvi.model.posterior._sampler import Posterior

logger = logging.getLogger(__name__)

_DONOR_NAME = re.compile("donor|patient|subject|individual|participant|mouse|animal", re.IGNORECASE)
_SAMPLE_NAME = re.compile("sample|replicate|specimen|orig.ident|hash|hto|library", re.IGNORECASE)
_MIN_CELLS_PER_SAMPLE = 5
_MAX_SAMPLE_COUNT = 2_000
# Samples each span the cell states, whereas clusters and cell types explain most of z.
_MAX_EXPLAINED_VARIANCE, _LATENT_CELL_COUNT = 0.25, 2_000


def _get_name_rank(key: str) -> int:
    return 0 if _DONOR_NAME.search(key) else 1 if _SAMPLE_NAME.search(key) else 2


def _iterate_candidates(context: DataContext) -> Iterator[tuple[str, NDArray[np.intp]]]:
    """Yield each column of labels with the cells' codes: donors, then samples, then any others."""
    columns = {}
    for table in load_obs_tables(context.container).values():
        rows = table.index.astype(str).get_indexer_for(context.cells.names)
        for key, column in table.items():
            kinds = "OUiu" if _get_name_rank(str(key)) < 2 else "OU"
            if column.dtype.kind in kinds and len(rows) == len(context.cells) and rows.min() >= 0:
                columns[str(key)] = column, rows
    for key in sorted(columns, key=_get_name_rank):
        column, rows = columns[key]
        hashable = column.astype(str) if column.dtype == object else column
        codes = pd.factorize(hashable, use_na_sentinel=False)[0][rows]
        if 0 < codes.max() < min(_MAX_SAMPLE_COUNT, len(codes) / _MIN_CELLS_PER_SAMPLE):
            yield key, codes


def _is_cell_state(context: DataContext, codes: NDArray[np.intp]) -> bool:
    """Return whether the levels of `codes` are regions of the latent space."""
    cells = context.cells
    rows = cells.sorted_rows
    rows = rows[(cells.arrays.level_codes[rows] < list(map(len, cells.schema.levels))).all(1)]
    rows = rows[:: -(-len(rows) // _LATENT_CELL_COUNT)]
    posterior = Posterior(context.model.module, cells, rows)
    (latent,) = posterior.compute_mean(lambda samples: [samples.z], 2, widest_head="latent")
    within = pd.DataFrame(latent).groupby(codes[rows]).transform("var").mean().sum()
    return bool(within < (1 - _MAX_EXPLAINED_VARIANCE) * latent.var(0).sum())


def _assign(groups: Groups, codes: NDArray[np.integer]) -> Groups:
    sample_index = np.unique(codes[groups.rows], return_inverse=True)[1]
    return replace(groups, sample_index=sample_index, uses_samples=np.ones(len(groups.names), bool))


def assign_samples(
    context: DataContext, groups: Groups, sample_key: str | Literal[False] | None
) -> Groups:
    """Return `groups` with their replicates.

    Without a key, samples are used only for comparisons whose groups have no sample in common,
    according to a column of `obs` or to the batches.
    """
    if sample_key is False:
        return groups
    if key := sample_key or context.sample_key:
        return _assign(groups, read_groups(context.container, key, context.cells.names).codes)
    donors = None
    for key, codes in [*_iterate_candidates(context), ("", context.cells.arrays.batch_index)]:
        candidate = _assign(groups, codes)
        summary = summarize_samples(candidate)
        is_disjoint = summary.is_disjoint
        if key and _get_name_rank(key) == 2:
            is_disjoint = is_disjoint & summary.is_replicated
            is_disjoint &= is_disjoint.any() and not _is_cell_state(context, codes)
        if is_disjoint.any():
            # Donors that have samples in both groups make the test paired.
            key, candidate = donors or (key, candidate)
            logger.info(
                "The groups consist of different samples, so %s are the replicates. Pass "
                "`sample_key` to name another column.",
                f"the values of obs[{key!r}]" if key else "the batches",
            )
            return replace(candidate, uses_samples=is_disjoint)
        if donors is None and _get_name_rank(key) == 0 and summary.is_replicated.all():
            donors = key, candidate
    return groups
