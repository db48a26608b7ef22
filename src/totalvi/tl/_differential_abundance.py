"""Changes in the fractions of cell types, with donors as replicates."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray

from totalvi._utils.exceptions import NothingTestedError
from totalvi._utils.statistics import Floats, moderate_variances
from totalvi.data import Container, Keys
from totalvi.data.dataset import read_groups
from totalvi.tl._common.design import EFFECT_COLUMN, Comparison, Design, read_comparisons
from totalvi.tl._common.linear_models import (
    Effects,
    adjust_pvalues,
    check_test_arguments,
    estimate_weights,
)

# As in edgeR's log-CPM. A smaller value lets a few zero counts dominate the variance.
_PRIOR_COUNT = 2


def _fit_log_ratios(counts: Floats, is_reference: NDArray[np.bool_], design: Design) -> Effects:
    """Regress the log2 ratio of each group's cells to those of the other reference groups."""
    from statsmodels.regression.linear_model import WLS

    totals = counts.sum(1, keepdims=True)
    # A prior count in proportion to the total gives an absent group the same ratio in every donor.
    counts = counts + _PRIOR_COUNT * totals / totals.mean()
    reference = counts[:, is_reference].sum(1, keepdims=True) - counts * is_reference
    ratios = np.log2(counts / reference)
    variance = sum(1 / (array / totals).mean(0) for array in (counts, reference)) / totals
    weights = estimate_weights(ratios, variance / np.log(2) ** 2, design)
    fits = [
        WLS(ratio, design.matrix, weight).fit()
        for ratio, weight in zip(ratios.T, weights.T, strict=True)
    ]
    scale = np.array([fit.scale for fit in fits])
    moderated_scale, dof = moderate_variances(scale, design.residual_dof)
    scale = np.maximum(scale, moderated_scale)
    unscaled = np.array([fit.normalized_cov_params.diagonal()[EFFECT_COLUMN] for fit in fits])
    lfc = np.array([fit.params[EFFECT_COLUMN] for fit in fits])
    return Effects(lfc, np.sqrt(unscaled * scale).clip(min=1e-6), dof)


def _compare_fractions(
    comparison: Comparison,
    groups: pd.Categorical,
    *,
    min_cells: int,
    delta: float,
    fdr_target: float,
) -> pd.DataFrame:
    counts = np.column_stack(
        [comparison.get_membership(groups == name).sum(1) for name in groups.categories]
    )
    replicates = np.flatnonzero(counts.sum(1) >= min_cells)
    counts, design = counts[replicates], comparison.build_design(replicates)
    is_tested = counts.sum(0) > 0
    table = pd.DataFrame(columns=["lfc", "lfc_se", "lfc_lower", "lfc_upper", "pvalue"], dtype=float)
    if design.problem is None and is_tested.sum() > 1:
        # A group that changes shifts the fractions of all others, so it leaves the reference.
        is_reference = np.ones(is_tested.sum(), bool)
        while True:
            effects = _fit_log_ratios(counts[:, is_tested], is_reference, design)
            table = effects.to_table(
                groups.categories[is_tested], delta / comparison.exposure_range
            )
            has_changed = is_reference & (adjust_pvalues(table["pvalue"]) <= fdr_target)
            if not has_changed.any() or is_reference.sum() <= max(2, len(is_reference) / 2):
                break
            is_reference[np.where(has_changed, table["pvalue"], np.inf).argmin()] = False

    table = table.reindex(groups.categories).rename_axis("group").reset_index()
    table.insert(1, "comparison", comparison.name)
    table["padj"] = adjust_pvalues(table["pvalue"])
    table["is_significant"] = table["padj"] <= fdr_target
    fractions = pd.DataFrame(counts / counts.sum(1, keepdims=True))
    is_case = (comparison.exposure[replicates] == 1) | (not comparison.is_binary)
    table["fraction_case"] = fractions[is_case].mean()
    table["fraction_control"] = fractions[~is_case].mean()
    return table.assign(**design.get_columns())


def differential_abundance(
    mdata: Container,
    *,
    condition_key: str,
    donor_key: str,
    groupby: str,
    case: Any = None,
    control: Any = None,
    covariate_keys: Keys = None,
    sample_key: str | None = None,
    batch_key: str | None = None,
    delta: float = 0.2,
    fdr_target: float = 0.05,
    min_cells: int = 10,
) -> pd.DataFrame:
    """Test which groups of cells change in abundance between conditions.

    It is the moderated t-test on logit fractions of propeller (Phipson et al., 2022), fitted with
    statsmodels. Fractions sum to one, so groups that change are removed from the denominator one
    at a time, up to half of them. A change is then relative to the unchanged groups.

    Parameters
    ----------
    mdata
        A MuData or an AnnData. Only its `obs` is read.
    condition_key, donor_key, case, control, covariate_keys, sample_key
        The design, as in :func:`compare_conditions`.
    groupby
        The column of `obs` with the cell types. Cells without a label are excluded.
    batch_key
        A column of batches to adjust for, unless they are confounded with the condition.
    delta
        The log2 fold change within which a group counts as unchanged.
    fdr_target
        The false discovery rate of each comparison's calls.
    min_cells
        A replicate with fewer cells in total is excluded.

    Returns
    -------
    A row for each ``comparison`` and ``group``: the log2 fold change ``lfc`` with ``lfc_se`` and
    the 95% interval ``lfc_lower`` to ``lfc_upper``; ``pvalue``, ``padj`` and ``is_significant``;
    the replicates' mean ``fraction_case`` and ``fraction_control``; ``n_case``, ``n_control`` and
    a ``note``.

    Examples
    --------
    >>> table = differential_abundance(
    ...     mdata, condition_key="condition", donor_key="donor", groupby="cell_type", case="case"
    ... )
    >>> table["group"].tolist()
    ['type1', 'type2', 'type3']
    """
    if not isinstance(mdata, AnnData | MuData):
        raise TypeError(
            f"`differential_abundance` takes a MuData or an AnnData, got {type(mdata).__name__}."
        )
    check_test_arguments(delta, fdr_target, min_cells)
    cells = mdata.obs_names.astype(str)
    groups = read_groups(mdata, groupby, cells)
    if len(groups.categories) < 2:
        raise NothingTestedError(
            f"obs[{groupby!r}] must have at least 2 groups, got {len(groups.categories)}."
        )
    comparisons = read_comparisons(
        mdata,
        cells,
        condition_key=condition_key,
        donor_key=donor_key,
        sample_key=sample_key,
        case=case,
        control=control,
        covariate_keys=covariate_keys,
        batch_index=None if batch_key is None else read_groups(mdata, batch_key, cells).codes,
    )
    tables = [
        _compare_fractions(
            comparison, groups, min_cells=min_cells, delta=delta, fdr_target=fdr_target
        )
        for comparison in comparisons
    ]
    table = pd.concat(tables, ignore_index=True)
    if table["pvalue"].isna().all():
        raise NothingTestedError(
            f"No group could be tested: too few donors have `min_cells`={min_cells} cells with a "
            f"label in obs[{groupby!r}]."
        )
    return table
