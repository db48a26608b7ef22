"""Tests of genes on the summed counts of each replicate."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._antibodies.gene_names import GeneIndex
from totalvi._utils.statistics import Floats
from totalvi.tl._common.design import Design
from totalvi.tl._common.linear_models import fit_count_models

_MIN_TOTAL_COUNT = 10
_REFERENCE_GENE_COUNT, _MIN_REFERENCE_GENES = 300, 3
# Ambient RNA is up to about a tenth of a cell's counts. It can then be half of a gene's counts
# where the gene is below these fractions of its level in the whole sample, or in another group.
_MAX_SAMPLE_RATIO, _MAX_GROUP_RATIO = 0.2, 0.02
# Erythrocytes and platelets are sources of ambient RNA that are usually filtered from the data.
_ANUCLEATE_CELL_GENES = "HBA1 HBA2 HBB HBD Hba-a1 Hba-a2 Hbb-bs Hbb-bt PPBP PF4".split()  # noqa: SIM905
_MAX_ANUCLEATE_FRACTION = 0.02


def compare_genes(counts: Floats, genes: pd.Index, design: Design, delta: float) -> pd.DataFrame:
    """Return a row for each column of `counts`, which is replicates x genes."""
    min_detected = min(design.case_count, design.control_count) or len(counts) / 4
    is_tested = (counts.sum(0) >= _MIN_TOTAL_COUNT) & ((counts > 0).sum(0) >= min_detected)
    references = np.flatnonzero(is_tested & (counts > 0).all(0))
    references = references[np.argsort(-counts[:, references].sum(0))[:_REFERENCE_GENE_COUNT]]
    if len(references) < _MIN_REFERENCE_GENES:
        return pd.DataFrame({"note": "too few counts"}, genes)
    logs = np.log(counts[:, references])
    size_factors = np.exp(np.median(logs - logs.mean(0), axis=1))
    effects = fit_count_models(counts[:, is_tested], size_factors, design)
    return (
        effects.to_table(genes[is_tested], delta)
        .reindex(genes)
        .assign(
            base_mean=(counts / size_factors[:, None]).mean(0),
            note=np.where(is_tested, "", "too few counts"),
        )
    )


def find_ambient_genes(
    counts: Floats, other_counts: Floats, exposure: Floats, var: pd.DataFrame
) -> NDArray[np.bool_]:
    """Return groups x genes: whether ambient RNA could account for the gene's counts.

    `counts` is groups x replicates x genes, and `other_counts` replicates x genes, of the cells in
    no group. Each gene is judged in the half of the exposures where the group has more of it.
    """
    is_high = exposure > exposure.mean()
    totals = np.stack([counts[:, is_high].sum(1), counts[:, ~is_high].sum(1)])
    whole = totals.sum(1) + np.stack([other_counts[is_high].sum(0), other_counts[~is_high].sum(0)])
    fractions = totals / totals.sum(2, keepdims=True).clip(min=1)
    limit = np.maximum(
        _MAX_SAMPLE_RATIO * whole / whole.sum(1, keepdims=True).clip(min=1),
        _MAX_GROUP_RATIO * fractions.max(1),
    )
    is_anucleate = var.index.isin(list(map(GeneIndex(var).find_name, _ANUCLEATE_CELL_GENES)))
    limit[:, is_anucleate] = limit[:, is_anucleate].clip(min=_MAX_ANUCLEATE_FRACTION)
    is_below = fractions < limit[:, None]
    return np.where(fractions[0] > fractions[1], is_below[0], is_below[1])
