"""Names of clusters against the authors' labels, and one threshold for two antibody titers."""

import argparse

import anndata
import mudata
import numpy as np
import pandas as pd
from common import average_metrics, get_data_path, print_table, to_dense_frame
from mudata import MuData

import totalvi as tv

# Patterns of the authors' labels. A label that matches `EXCLUDED` has no certain lineage.
LINEAGES = {
    "T": r"^CD[48][ +_]|\bT\b|^T_|Tregs|NKT",
    "B": r"\bB\b|^B_",
    "NK": r"NK cells|^NK$",
    "monocyte": r"[Mm]onocytes|^Mono_| mono$",
}
EXCLUDED = r"doublets|Low quality|B/T|Plasma|Pr[eo]-|Immature"
SUBTYPES = {
    "CD4 against CD8": {"CD4": r"CD4(?!\d)|Tregs|regulatory T", "CD8": r"CD8"},
    "naive against memory": {"naive": r"[Nn]aive", "memory": r"memory|_Mem|regulatory T"},
}
TITRATION_MARKERS = {
    "CD3": (["CD4T", "CD8T"], ["B", "NK", "CM"]),
    "CD4": (["CD4T"], ["CD8T", "B", "NK"]),
    "CD8": (["CD8T"], ["CD4T", "B", "CM"]),
    "CD19": (["B"], ["CD4T", "CD8T", "NK", "CM"]),
    "CD14": (["CM"], ["CD4T", "CD8T", "NK", "B"]),
    "CD16": (["NK"], ["CD4T", "B"]),
}


def classify_labels(labels: pd.Series, patterns: dict[str, str]) -> pd.Series:
    """Return the first key of `patterns` that each label matches, or an empty string."""
    matches = [labels.str.contains(pattern) for pattern in patterns.values()]
    return pd.Series(np.select(matches, list(patterns), ""), labels.index)


def score_names(mdata: MuData) -> dict[str, float]:
    """Return the fractions of cells whose annotation is right and wrong."""
    labels = mdata["rna"].obs["cell_type"].astype(str)
    labels = labels[~labels.str.contains(EXCLUDED)]
    truth = classify_labels(labels, LINEAGES).loc[lambda lineage: lineage != ""]
    names = lineages = mdata.obs["annotation"][truth.index].astype(str)
    parents = tv.tl.get_marker_table().query("parent != ''").groupby("cell_type")["parent"].first()
    while lineages.isin(parents.index).any():
        lineages = lineages.map(parents).fillna(lineages)
    is_wrong = (lineages != truth) & ~names.isin(["unknown", "probable doublets"])
    scores = {"right lineage": (lineages == truth).mean(), "wrong lineage": is_wrong.mean()}
    for title, patterns in SUBTYPES.items():
        expected = classify_labels(labels[truth.index], patterns).loc[lambda name: name != ""]
        scores[title] = (classify_labels(names, patterns)[expected.index] == expected).mean()
    return scores


def run_annotation(name: str, seed: int, resolutions: list[float]) -> dict[str, float]:
    """Fit, cluster and name a data set."""
    mdata = mudata.read_h5mu(get_data_path(f"{name}.h5mu"))
    tv.pp.annotate_antibodies(mdata)
    batch_key = "batch" if name != "pbmc10k" else None
    model = tv.tl.fit(mdata, batch_key=batch_key, seed=seed, enable_progress_bar=False)
    scores = {}
    for resolution in resolutions:
        tv.tl.cluster(mdata, resolution=resolution)
        tv.tl.annotate_cell_types(model)
        for metric, value in score_names(mdata).items():
            scores[f"resolution {resolution}: {metric}"] = value
    return scores


def run_titration(seed: int) -> dict[str, float]:
    """Return the balanced accuracy of the markers in each batch, at one threshold."""
    protein = anndata.read_h5ad(get_data_path("titration31_protein.h5ad"))
    mdata, obs = MuData({"prot": protein}), protein.obs
    model = tv.tl.fit(mdata, batch_key="batch", seed=seed, enable_progress_bar=False)
    tables = {
        "standardized": tv.tl.standardize(model, inplace=False),
        "counts": to_dense_frame(protein),
    }
    scores = {}
    for title, table in tables.items():
        for batch, cells in obs.groupby("batch", observed=True):
            rows = []
            for marker, types in TITRATION_MARKERS.items():
                positive, negative = (
                    table.loc[cells.index[cells["cell_type"].isin(names)], marker]
                    for names in types
                )
                rows.append(
                    {
                        "positive cells above 3.5": (positive > 3.5).mean(),
                        "negative cells above 3.5": (negative > 3.5).mean(),
                        "negative cells' median": negative.median(),
                        "negative cells' 99th percentile": negative.quantile(0.99),
                    }
                )
            scores |= {
                f"{title}, {batch}: {key}": value for key, value in average_metrics(rows).items()
            }
    return scores


def main() -> None:
    """Run the benchmark."""
    names = ["pbmc10k", "marrow97", "covid192", "spleen_lymph", "titration31"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=names)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--resolutions", type=float, nargs="+", default=[0.5])
    arguments = parser.parse_args()
    for name in arguments.names or names:
        runs = (
            run_titration(seed)
            if name == "titration31"
            else run_annotation(name, seed, arguments.resolutions)
            for seed in range(arguments.seeds)
        )
        print_table(name, {"totalvi": average_metrics(runs)})


if __name__ == "__main__":
    main()
