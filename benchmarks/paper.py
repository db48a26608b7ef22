"""Reproduce the paper's results on its spleen and lymph node data, compared with scvi-tools."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import imputation
import numpy as np
import pandas as pd
from common import (
    Dataset,
    ScviTOTALVI,
    average_metrics,
    fit_totalvi,
    load_dataset,
    load_or_fit_scvi,
    print_machine,
    print_table,
    subset_mudata,
)

import totalvi as tv

B_CELLS = ["Mature B", "Transitional B", "Ifit3-high B", "MZ B", "B1 B"]
CD4_T_CELLS = ["CD4 T", "Ifit3-high CD4 T", "Activated CD4 T", "Tregs", "ICOS-high Tregs"]
CD8_T_CELLS = ["CD8 T", "CD122+ CD8 T", "Ifit3-high CD8 T"]
MARKERS = {
    **dict.fromkeys(["CD19", "CD45R-B220", "CD20", "I-A-I-E"], B_CELLS),
    **dict.fromkeys(["CD5", "TCRbchain", "CD28", "CD90.2"], CD4_T_CELLS + CD8_T_CELLS),
    "CD4": CD4_T_CELLS,
    **dict.fromkeys(["CD8a", "CD8b"], CD8_T_CELLS),
}
TREG_POSITIVES = ["CD73", "CD357", "CD122", "CD5"]
TREG_NEGATIVES = ["I-A-I-E", "IgD", "CD19", "CD8a", "CD8b"]
NUISANCE_TYPES = "doublets|Low quality|Cycling"
PAPER_VALUES = {
    "S3a: lowest AUC of 11 markers": 0.994,
    "4e: positives called up, of 4": 4,
    "4e: negatives called, of 5": 0,
    "5h: transitional and mature modules found": 1,
    "S14b: an archetype has CD93 and CD24": 1,
    "  the lower score of the two; top features have 2": np.nan,
    "S11: Spearman correlation of D1 and D2": 0.91,
    "3h: mean r of SLN111-D2 imputed": np.nan,
}
AUC, POSITIVES, NEGATIVES, MODULES, ARCHETYPE, ARCHETYPE_SCORE, REPLICATES, IMPUTATION = (
    PAPER_VALUES
)

type Fit = Callable[[Dataset], Any]


def fit_annotated(data: Dataset, seed: int) -> tv.TOTALVI:
    """Annotate the antibodies, and fit with the defaults."""
    tv.pp.annotate_antibodies(data.train)
    return fit_totalvi(data, seed)


def shorten_name(protein: str) -> str:
    """Remove the prefix, alias, catalog number and suffix from a protein's label."""
    return re.sub(r"^ADT_|(\(.*|_A\d{4}).*", "", protein)


def compare_proteins(model: Any, **groups: Any) -> pd.DataFrame:
    """Return the protein rows of the default differential test between cell types."""
    if isinstance(model, ScviTOTALVI):
        table = model.differential_expression(groupby="cell_type", silent=True, **groups)
        return table[table.index.str.startswith("ADT_")]
    return model.differential_expression(groupby="cell_type", use_field="protein", **groups)


def score_markers(model: Any, obs: pd.DataFrame) -> dict[str, float]:
    """Score the foreground of 11 markers among the B and T cells of SLN111-D1."""
    is_lymphocyte = obs["cell_type"].isin(B_CELLS + CD4_T_CELLS + CD8_T_CELLS)
    rows = np.flatnonzero(is_lymphocyte & (obs["batch"] == "SLN111-D1"))
    probability = model.get_protein_foreground_probability(indices=rows, n_samples=25)
    cell_type = obs["cell_type"].iloc[rows]
    is_positive = pd.DataFrame({marker: cell_type.isin(types) for marker, types in MARKERS.items()})
    probability = probability.rename(columns=shorten_name)[list(MARKERS)]
    return {AUC: tv.metrics.foreground_auc(probability, is_positive).min()}


def score_tregs(model: Any) -> dict[str, float]:
    """Compare ICOS-high Tregs with CD4 T cells."""
    table = compare_proteins(model, group1="ICOS-high Tregs", group2="CD4 T")
    table = table.rename(index=shorten_name)
    is_called = table["is_de_fdr_0.05"]
    is_up = is_called & (table["lfc_median"] > 0)
    return {POSITIVES: is_up[TREG_POSITIVES].sum(), NEGATIVES: is_called[TREG_NEGATIVES].sum()}


def score_b_cells(model: tv.TOTALVI) -> dict[str, float]:
    """Score the recovery of the two modules of transitional B cells, and of their archetype.

    The modules are found if 90% of the markers of each type share a module that the other's do not.
    """
    groups = {"group1": "Transitional B", "group2": "Mature B"}
    markers = tv.tl.feature_modules(model, groupby="cell_type", **groups).features.query(
        "is_marker"
    )
    fractions = pd.crosstab(markers["group"], markers["module"], normalize="index")
    has_modules = fractions.idxmax(axis=1).is_unique and (fractions.max(axis=1) >= 0.9).all()
    scores = tv.tl.archetypes(model, inplace=False).scores.filter(regex="^ADT_")
    score = scores.rename(columns=shorten_name)[["CD93", "CD24"]].min(axis=1).max()
    return {MODULES: float(has_modules), ARCHETYPE: float(score > 2), ARCHETYPE_SCORE: score}


def score_full_fit(fit_model: Fit) -> dict[str, float]:
    """Score a fit of all four batches."""
    data = load_dataset("spleen_lymph")
    model = fit_model(data)
    metrics = score_markers(model, data.train["rna"].obs) | score_tregs(model)
    return metrics if isinstance(model, ScviTOTALVI) else metrics | score_b_cells(model)


def score_replicates(fit_model: Fit) -> dict[str, float]:
    """Fit each replicate alone, and correlate the Bayes factors of each type against the rest."""
    mdata, scores = imputation.load_spleen_replicates(), []
    for batch in ("SLN111-D1", "SLN111-D2"):
        data = Dataset(batch, subset_mudata(mdata, mdata["rna"].obs["batch"] == batch), None, None)
        model, obs = fit_model(data), data.train["rna"].obs
        is_kept = ~obs["cell_type"].str.contains(NUISANCE_TYPES).to_numpy(bool)
        adata = model.adata[is_kept].copy()
        table = compare_proteins(model, adata=adata)
        scores.append(table.set_index("group1", append=True)["bayes_factor"])
    return {REPLICATES: scores[0].corr(scores[1], method="spearman")}


def score_imputation(seed: int | None) -> dict[str, float]:
    """Impute SLN111-D2 from SLN111-D1, with `tv.TOTALVI`, or scvi-tools if `seed` is None."""
    task = imputation.TASKS["spleen"]()
    metrics = imputation.score_scvi(task) if seed is None else imputation.score_totalvi(task, seed)
    return {IMPUTATION: metrics["correlation"]}


def run_task(task: str, seed: int | None) -> dict[str, float]:
    """Return the metrics of `task`. `seed=None` selects scvi-tools."""
    if task == "imputation":
        return score_imputation(seed)
    fit_model = load_or_fit_scvi if seed is None else partial(fit_annotated, seed=seed)
    return (score_full_fit if task == "whole" else score_replicates)(fit_model)


def main() -> None:
    """Run the benchmark."""
    tasks = ["whole", "replicates", "imputation"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=tasks, help="default: all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-scvi-fit", action="store_true", help="skip scvi-tools' slow fits")
    arguments = parser.parse_args()
    print_machine()
    totalvi_metrics, scvi_metrics = {}, {}
    for task in arguments.tasks or tasks:
        totalvi_metrics |= average_metrics(run_task(task, seed) for seed in range(arguments.seeds))
        scvi_metrics |= {} if arguments.no_scvi_fit else run_task(task, None)
    paper_metrics = {name: PAPER_VALUES[name] for name in totalvi_metrics}
    print_table(
        "spleen_lymph",
        {"paper": paper_metrics, "scvi-tools": scvi_metrics, "ours": totalvi_metrics},
    )


if __name__ == "__main__":
    main()
