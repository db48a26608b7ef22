"""Removal of empty droplets, dying cells and cells with failed staining (Methods 4.6)."""

import logging
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from totalvi.data import Container, keys
from totalvi.pp._counts import (
    Counts,
    check_writable,
    compute_outlier_margin,
    find_counts,
    get_batch_codes,
    remove_cells,
)
from totalvi.pp._qc_metrics import MEASURED_COUNT_COLUMN, compute_qc_metrics

logger = logging.getLogger(__name__)

type Limit = float | Literal["auto"] | None

_MIN_TRANSCRIPTOME_GENES, _DEFAULT_MIN_GENES = 10_000, 200
_MITO_LIMIT_RANGE = (15, 50)
_EMPTY_DROPLET_MULTIPLIER = 4
_MIN_FOLD_CHANGE = 10
_MIN_PANEL_SIZE_FOR_LOWER_LIMITS = 10
_MIN_SCRUBLET_CELLS = 100


class _Criterion(NamedTuple):
    column: str
    label: str


_CRITERIA = {
    "min_counts": _Criterion("total_counts", "too few RNA counts"),
    "min_genes": _Criterion("n_genes_by_counts", "too few genes detected"),
    "max_genes": _Criterion("n_genes_by_counts", "too many genes detected"),
    "max_counts": _Criterion("total_counts", "too many RNA counts"),
    "max_pct_mito": _Criterion("pct_counts_mt", "too high a mitochondrial percentage"),
    "min_protein_counts": _Criterion("total_protein_counts", "too few protein counts"),
    "max_protein_counts": _Criterion("total_protein_counts", "too many protein counts"),
    "min_proteins": _Criterion("n_proteins_by_counts", "too few proteins detected"),
}


def _compute_automatic_limit(
    name: str, cells: pd.DataFrame, n_genes: int, empty_barcodes: pd.Index
) -> float:
    """Return the limit for the cells of one batch and panel, or NaN for none."""
    values = cells[_CRITERIA[name].column].dropna().astype(float)
    if values.empty or not values.any():
        return 1 if name == "min_genes" else np.nan
    if name == "min_counts":
        droplets = values[values.index.isin(empty_barcodes)]
        return np.ceil(_EMPTY_DROPLET_MULTIPLIER * droplets.median()) if len(droplets) else np.nan
    if name == "min_genes":
        if n_genes >= _MIN_TRANSCRIPTOME_GENES:
            return _DEFAULT_MIN_GENES
        # The count-weighted median represents a cell even if most barcodes are empty droplets.
        weighted_median = np.quantile(
            values, 0.5, weights=cells["total_counts"], method="inverted_cdf"
        )
        return min(_DEFAULT_MIN_GENES, np.ceil(weighted_median / 10))
    if name == "max_pct_mito":
        return np.round(
            np.clip(values.median() + compute_outlier_margin(values), *_MITO_LIMIT_RANGE), 1
        )
    # A healthy cell may lack every target of a small panel.
    if (
        name.startswith("min")
        and cells[MEASURED_COUNT_COLUMN].iloc[0] < _MIN_PANEL_SIZE_FOR_LOWER_LIMITS
    ):
        return np.nan
    if name == "min_proteins":
        return np.floor(values.median() / 4)
    fold_change = max(_MIN_FOLD_CHANGE, np.exp(compute_outlier_margin(np.log1p(values))))
    if name == "min_protein_counts":
        return np.floor(values.median() / fold_change)
    # The few positive cells of a small panel are far above the median, but are not outliers.
    return np.ceil(max(values.median() * fold_change, 3 * values.quantile(0.99)))


def _detect_doublets(counts: Counts, batch: pd.Series, seed: int) -> pd.Series:
    import scanpy as sc

    is_doublet = pd.Series(False, counts.rna.cells)
    for cells in batch.groupby(batch).groups.values():
        if len(cells) < _MIN_SCRUBLET_CELLS:
            raise ValueError(
                f"`remove_doublets` requires at least {_MIN_SCRUBLET_CELLS} cells in each batch, "
                f"got a batch of {len(cells)}. Pass `remove_doublets=False`."
            )
        batch_rna = counts.read_rna(counts.rna.cells.get_indexer(cells))
        sc.pp.scrublet(
            batch_rna, n_prin_comps=min(30, batch_rna.n_vars // 20 + 2), verbose=False, rng=seed
        )
        is_doublet[cells] = batch_rna.obs["predicted_doublet"].isin([True])
    return is_doublet


def _summarize_filters(failed: pd.DataFrame, limits: pd.DataFrame) -> pd.DataFrame:
    def format_range(name: str) -> str:
        bounds = limits.get(name, pd.Series()).agg(["min", "max"]).dropna().unique()
        return " to ".join(f"{bound:,.10g}" for bound in bounds)

    first_reason = failed & (failed.cumsum(axis=1) == 1)
    reasons = [_CRITERIA[name].label if name in _CRITERIA else "a doublet" for name in failed]
    return pd.DataFrame(
        {
            "reason": reasons,
            "limit": [format_range(name) for name in failed],
            "n_removed": first_reason.sum(),
            "n_left": len(failed) - first_reason.sum().cumsum(),
        }
    ).astype({"reason": str, "limit": str, "n_removed": int, "n_left": int})


def filter_cells(
    mdata: Container,
    *,
    batch_key: str | None = None,
    min_genes: Limit = "auto",
    max_genes: float | None = None,
    min_counts: Limit = "auto",
    max_counts: float | None = None,
    max_pct_mito: Limit = "auto",
    min_protein_counts: Limit = "auto",
    max_protein_counts: Limit = "auto",
    min_proteins: Limit = "auto",
    remove_doublets: bool = False,
    rna_layer: str | None = None,
    protein_layer: str | None = None,
    seed: int = 0,
    inplace: bool = True,
) -> pd.DataFrame | None:
    """Remove low-quality cells from all modalities, and log the number removed for each reason.

    A limit is an inclusive number, `None` for no limit, or ``"auto"``. Automatic limits are
    computed for each batch and panel, from the cells that pass the preceding limits. Cells without
    proteins pass the protein limits. Writes :func:`qc_metrics` to the RNA's `obs`, and the limits
    and the numbers of removed cells to ``uns["filter_cells"]``.

    Parameters
    ----------
    mdata
        A MuData with raw counts, or an AnnData with the proteins in `obsm`.
    batch_key
        The column of `obs` with the batches.
    min_genes, max_genes
        Genes detected. Automatic: 200; with fewer than 10,000 genes, 10% of the count-weighted
        median if that is lower.
    min_counts, max_counts
        RNA counts. Automatic: none, or for a raw matrix from :func:`totalvi.io.read` 4 times the
        median total of the empty droplets.
    max_pct_mito
        The mitochondrial percentage. Automatic: 4 robust standard deviations above the median,
        clipped to [15, 50].
    min_protein_counts, max_protein_counts
        Automatic: 4 robust standard deviations from the median on the log scale, at least tenfold,
        and for the upper limit at least 3 times the 99th percentile.
    min_proteins
        Proteins detected. Automatic: a quarter of the median. A panel of fewer than 10 proteins has
        no automatic lower limits.
    remove_doublets
        Also remove the doublets that scanpy's Scrublet predicts, in each batch.
    rna_layer, protein_layer
        The layers with the counts, if `.X` does not contain them.
    seed
        The random seed of the doublet detection.
    inplace
        If false, do not modify `mdata`. Return the limits that each cell fails, and a column
        ``keep``.

    Returns
    -------
    `None`, or with `inplace=False` the table of the cells' results, without removing any.

    Examples
    --------
    >>> import totalvi as tv
    >>> mdata = tv.datasets.simulate(100, 50, 8)
    >>> filter_cells(mdata, min_counts=1_000)
    >>> bool(mdata["rna"].obs["total_counts"].min() >= 1_000)
    True
    """
    arguments = [min_counts, min_genes, max_genes, max_counts, max_pct_mito]
    arguments += [min_protein_counts, max_protein_counts, min_proteins]
    active_limits = {
        name: value for name, value in zip(_CRITERIA, arguments, strict=True) if value is not None
    }
    for name, limit in active_limits.items():
        allows_auto = name not in ("max_genes", "max_counts")
        if not (float(limit) >= 0 if isinstance(limit, Real) else limit == "auto" and allows_auto):
            raise ValueError(f"`{name}` must be a number >= 0 or None, got {limit!r}.")
    if isinstance(max_pct_mito, float) and 0 < max_pct_mito < 1:
        raise ValueError(
            f"`max_pct_mito` is a percentage, got {max_pct_mito}. For {max_pct_mito:.0%}, "
            "multiply the value by 100."
        )
    if inplace:
        check_writable(mdata, removes_cells=True)
    counts = find_counts(mdata, rna_layer, protein_layer)
    table = compute_qc_metrics(mdata, counts)
    batch = get_batch_codes(mdata, batch_key, table.index)
    group = table.groupby([batch, table[MEASURED_COUNT_COLUMN]]).ngroup()

    empty_barcodes = getattr(mdata.uns.get(keys.EMPTY_DROPLETS), "obs_names", pd.Index([]))
    n_genes = len(counts.rna.features)
    is_whole_transcriptome = n_genes >= _MIN_TRANSCRIPTOME_GENES
    if max_pct_mito == "auto" and is_whole_transcriptome and table["pct_counts_mt"].isna().all():
        logger.warning("No gene name starts with 'MT-', so `max_pct_mito` is not applied.")

    keep = pd.Series(True, table.index)
    failed, limits = pd.DataFrame(index=table.index), pd.DataFrame(index=table.index)
    for name, limit in active_limits.items():
        if limit == "auto":
            grouped_metrics = table[keep].groupby(group[keep])
            limits_by_group = {
                group_index: _compute_automatic_limit(name, group_metrics, n_genes, empty_barcodes)
                for group_index, group_metrics in grouped_metrics
            }
            limits[name] = group.map(limits_by_group).astype(float)
        else:
            limits[name] = float(limit)
        values = table[_CRITERIA[name].column]
        if name == "max_pct_mito" and limit != "auto" and values.isna().all():
            raise ValueError(
                f"`max_pct_mito` is {limit!r}, but no gene name starts with 'MT-'. Use gene "
                "symbols as `var_names`, or omit `max_pct_mito`."
            )
        failed[name] = values < limits[name] if name.startswith("min") else values > limits[name]
        keep &= ~failed[name]
    if remove_doublets and keep.any():
        failed["doublet"] = _detect_doublets(counts, batch[keep], seed)
        keep &= ~failed["doublet"]
    if not inplace:
        return failed.assign(keep=keep)

    summary = _summarize_filters(failed, limits)
    reasons = "".join(
        f"\n  {row.n_removed:,}: {row.reason}" + f" (limit {row.limit})" * bool(row.limit)
        for row in summary.query("n_removed > 0").itertuples()
    )
    if not keep.any():
        reason_text = "; ".join(reasons.split("\n  ")[1:])
        raise ValueError(
            f"No cell passes the filters, so none was removed. Relax the limits: {reason_text}."
        )
    remove_cells(mdata, keep.index[~keep])
    counts.owner.obs[table.columns] = table[keep]
    mdata.uns[keys.FILTERED] = summary
    logger.info(
        "Kept %d of %d cells, and removed %d.%s", keep.sum(), len(keep), (~keep).sum(), reasons
    )
    return None
