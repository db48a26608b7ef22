"""Score foreground classification, compared with scvi-tools and a Gaussian mixture."""

import argparse

import anndata
import mudata
import numpy as np
import pandas as pd
from common import (
    Dataset,
    average_metrics,
    fit_totalvi,
    get_data_path,
    load_dataset,
    load_or_fit_scvi,
    print_machine,
    print_row,
    print_table,
    to_dense_frame,
)
from sklearn.mixture import GaussianMixture

import totalvi as tv
from totalvi.data.dataset._background import estimate_ambient_levels

LINEAGE_RULES = {
    "B": (["MS4A1", "CD79A", "CD79B"], 2),
    "T": (["CD3D", "CD3E", "CD3G"], 2),
    "monocyte": (["S100A8", "S100A9", "LYZ"], 5),
}
MARKERS = {"CD19": "B", "CD20": "B", "CD3": "T", "CD14": "monocyte", "CD33": "monocyte"}
UNDECLARED_ISOTYPE = "Mouse_IgG1_TGTGTATA"


def predict_mixture_foreground(counts: pd.DataFrame) -> pd.DataFrame:
    """Return the probability of the upper of two Gaussians in log(1 + count) (Methods 4.8)."""

    def predict_upper_component(column: pd.Series) -> np.ndarray:
        log_counts = np.log1p(column.to_numpy(float))[:, None]
        mixture = GaussianMixture(2, random_state=0).fit(log_counts)
        return mixture.predict_proba(log_counts)[:, mixture.means_.argmax()]

    return counts.apply(predict_upper_component)


def run_reap(*, with_scvi: bool) -> None:
    """Score five markers against lineages that are defined by RNA alone."""
    data, rna = load_dataset("reap48"), mudata.read_h5mu(get_data_path("reap48.h5mu"))["rna"]
    lineages = pd.DataFrame(
        {
            name: to_dense_frame(rna[:, genes].copy()).sum(axis=1) >= min_count
            for name, (genes, min_count) in LINEAGE_RULES.items()
        }
    )
    lineages, protein = lineages[lineages.sum(axis=1) == 1], data.train["prot"]
    names = {name.split("_")[0]: name for name in protein.var_names}
    is_positive = pd.DataFrame(
        {names[marker]: lineages[lineage] for marker, lineage in MARKERS.items()}
    )

    def compute_metrics(foreground: pd.DataFrame) -> dict[str, float]:
        is_foreground = foreground > 0.5
        return {
            "mean foreground AUC": tv.metrics.foreground_auc(foreground, is_positive).mean(),
            f"cells called for {UNDECLARED_ISOTYPE}": is_foreground[UNDECLARED_ISOTYPE].mean(),
            "B cells called for CD19": is_foreground[names["CD19"]][
                lineages.index[lineages["B"]]
            ].mean(),
        }

    controls = protein.var.query("isotype_control").index
    columns = {}
    for label, declared_controls in {
        "4 declared": controls,
        "3": controls.drop(UNDECLARED_ISOTYPE),
        "0": [],
    }.items():
        models = [fit_totalvi(data, seed, isotype_controls=declared_controls) for seed in range(3)]
        columns[label] = average_metrics(
            compute_metrics(model.get_protein_foreground_probability()) for model in models
        )
        if label == "3":
            priors = (
                model.get_protein_foreground_probability(given_counts=False) for model in models
            )
            columns["3, z alone"] = average_metrics(map(compute_metrics, priors))
    if with_scvi:
        scvi_model = load_or_fit_scvi(data)
        columns["scvi-tools"] = compute_metrics(
            scvi_model.get_protein_foreground_probability(n_samples=25)
        )
    print_table(
        "reap48",
        columns | {"GMM": compute_metrics(predict_mixture_foreground(to_dense_frame(protein)))},
    )


def run_simulated() -> None:
    """Score the foreground calls of an ambient-only antibody and of a ubiquitous protein."""

    def compute_metrics(seed: int, *, with_droplets: bool) -> dict[str, float]:
        mdata = tv.datasets.simulate(n_ambient_only=1, n_ubiquitous=1, n_empty=3_000, seed=seed)
        empty_droplets = mdata.uns["empty_droplets"] if with_droplets else None
        model = fit_totalvi(Dataset("", mdata, None, "batch"), seed, ambient=empty_droplets)
        is_foreground = model.get_protein_foreground_probability() > 0.5
        accuracy = (is_foreground == (mdata["prot"].to_df("true_signal") > 0)).mean()
        return accuracy.groupby(mdata["prot"].var["kind"], observed=True).mean().to_dict()

    columns = {
        label: average_metrics(
            compute_metrics(seed, with_droplets=with_droplets) for seed in range(3)
        )
        for label, with_droplets in {"droplets": True, "none": False}.items()
    }
    print_table("simulated: cells called correctly", columns)


def run_ambient() -> None:
    """Compare the ambient levels of real droplets with the negative cells of the same run."""
    cells, empty = (
        anndata.read_h5ad(get_data_path(f"ambient87_{kind}.h5ad")).to_df()
        for kind in ("cells", "empty")
    )
    levels = pd.Series(estimate_ambient_levels(empty.to_numpy()), empty.columns)
    # If the mixture only splits one population or separates the zeros, all cells are negative.
    lower_mean = cells.where(predict_mixture_foreground(cells) < 0.5).mean()
    negative_mean = lower_mean.where(
        (cells.mean() > 2 * lower_mean) & (lower_mean > 1), cells.mean()
    )
    print_row("ambient87: correlation of log levels", np.log(levels).corr(np.log(negative_mean)))
    print_row("  the same for plain means", np.log(empty.mean()).corr(np.log(negative_mean)))
    ratio = negative_mean / levels
    print_row("  negative cells over ambient: 10, 50, 90%", *ratio.quantile([0.1, 0.5, 0.9]))
    print_row(
        "  sd of log level, and of log droplet depth",
        np.log(levels).std(),
        np.log(empty.sum(axis=1)).std(),
    )
    print(ratio.nlargest(4).round(1).to_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-scvi-fit", action="store_true", help="skip scvi-tools")
    arguments = parser.parse_args()
    print_machine()
    run_ambient()
    run_simulated()
    run_reap(with_scvi=not arguments.no_scvi_fit)
