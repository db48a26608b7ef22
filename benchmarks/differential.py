"""Differential expression versus scvi-tools, Welch's and Wilcoxon's tests; conditions; modules."""

import argparse
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from common import (
    Dataset,
    add_clusters,
    average_metrics,
    fit_totalvi,
    load_dataset,
    load_or_fit_scvi,
    print_machine,
    print_row,
    print_table,
    subset_mudata,
    time_call,
    to_dense_frame,
)
from mudata import MuData

import totalvi as tv

SCANPY_METHODS = {"Welch": "t-test", "Wilcoxon": "wilcoxon"}
CELL_TYPE_KEY = "cell_type_broad"


def run_scanpy_test(mdata: MuData, groups: pd.Series, method: str) -> pd.DataFrame:
    """Test each group against the rest with scanpy, on log counts; RNA is per 10,000."""
    tables = []
    for modality, suffix in (("rna", ""), ("prot", "_protein")):
        adata = mdata[modality][groups.index].copy()
        adata.X, adata.obs["group"] = adata.X.astype(np.float32), pd.Categorical(groups.astype(str))
        if modality == "rna":
            sc.pp.normalize_total(adata, target_sum=1e4)
        sc.pp.log1p(adata)
        tested_groups = groups.astype(str).value_counts().loc[lambda size: size > 1].index.tolist()
        sc.tl.rank_genes_groups(adata, "group", groups=tested_groups, method=SCANPY_METHODS[method])
        table = sc.get.rank_genes_groups_df(adata, None)
        tables.append(table.set_index(table["names"] + suffix))
    return pd.concat(tables).assign(is_de=lambda table: table["pvals_adj"] < 0.05)


def get_de_calls(
    method: Any, data: Dataset, first_rows: Any, second_rows: Any, **options: Any
) -> pd.Series:
    """Return whether each feature is called between `first_rows` and `second_rows`."""
    if isinstance(method, str):
        names = data.train.obs_names[[*first_rows, *second_rows]]
        groups = pd.Series(["one"] * len(first_rows) + ["two"] * len(second_rows), names)
        return run_scanpy_test(data.train, groups, method).query("group == 'one'")["is_de"]
    table = method.differential_expression(
        idx1=first_rows, idx2=second_rows, silent=True, **options
    )
    return table["is_de" if "is_de" in table else "is_de_fdr_0.05"]


def run_marrow(*, with_scvi: bool) -> None:
    """Compare random halves of one type, and two related types."""
    data = load_dataset("marrow97")
    types = data.train["rna"].obs[CELL_TYPE_KEY]
    cd4_rows, cd8_rows = (np.flatnonzero(types == name) for name in ("CD4+ cells", "CD8+ T cells"))

    def compute_metrics(method: Any, **options: Any) -> dict[str, float]:
        orders = (np.random.default_rng(seed).permutation(cd4_rows) for seed in range(10))
        n_called = [
            get_de_calls(method, data, *np.array_split(order, 2), **options).sum()
            for order in orders
        ]
        is_de = get_de_calls(method, data, cd4_rows, cd8_rows, **options)
        return {
            "random halves: splits of 10 with no call": np.equal(n_called, 0).sum(),
            "  mean number called": np.mean(n_called),
            "CD4 against CD8 T cells: called": is_de.sum(),
            "  of CD4 and CD8": is_de[["CD4_protein", "CD8_protein"]].sum(),
            "  of CD19, CD14 and CD33": is_de[[f"CD{n}_protein" for n in (19, 14, 33)]].sum(),
        }

    models = [fit_totalvi(data, seed) for seed in range(3)]
    columns = {
        "ours": average_metrics(map(compute_metrics, models)),
        "paper": compute_metrics(models[0], mode="paper"),
    }
    columns["scvi-tools"] = compute_metrics(load_or_fit_scvi(data)) if with_scvi else {}
    columns |= {name: compute_metrics(name) for name in SCANPY_METHODS}
    print_table("marrow97", columns)

    options = {
        "condition_key": "age_group",
        "donor_key": "batch",
        "groupby": CELL_TYPE_KEY,
        "case": "Old",
    }
    seconds, table = time_call(tv.tl.compare_conditions, models[0], **options)
    print(f"Old against young: {table['pvalue'].count()} tests in {seconds:.0f} s")
    print(table[table["is_de"]][["group", "lfc", "padj"]])

    stages = {"Pro-B cells": 0, "Pre-B cells": 1, "Immature B cells": 2}
    obs = data.train["rna"].obs
    obs["stage"] = obs["cell_type"].astype(str).map(stages)
    modules = tv.tl.feature_modules(
        models[0],
        groupby=CELL_TYPE_KEY,
        group1="Developing B cells",
        group2="Mature and memory B cells",
    )
    trends = tv.tl.trends(models[0], features=modules, along="stage").summary
    for module, rows in trends.groupby(modules.features["module"]):
        print(f"Module {module}, mean correlation with stage {rows['spearman'].mean():.2f}:")
        print(" ", *rows["spearman"].abs().nlargest(12).index)


def run_controls(*, with_scvi: bool) -> None:
    """Count the calls of negative controls over eight clusters."""
    data = load_dataset("reap48")
    names = data.train["prot"].var.query("isotype_control").index + "_protein"

    def compute_metrics(model: Any) -> dict[str, float]:
        add_clusters(data, model, 8)
        table = model.differential_expression(groupby="cluster", silent=True)
        return {"controls called, of 32": table["is_de_fdr_0.05"][names].sum()}

    columns = {
        "undeclared": average_metrics(
            compute_metrics(fit_totalvi(data, seed, isotype_controls=[])) for seed in range(3)
        ),
        "scvi-tools": compute_metrics(load_or_fit_scvi(data)) if with_scvi else {},
        "ours": average_metrics(compute_metrics(fit_totalvi(data, seed)) for seed in range(3)),
    }
    for name in SCANPY_METHODS:
        table = run_scanpy_test(data.train, data.train["rna"].obs["cluster"], name)
        columns[name] = {"controls called, of 32": table["is_de"][names].sum()}
    print_table("reap48", columns)


def run_planted(*, with_scvi: bool) -> None:
    """Detect two-fold changes in 10% of the features, between two groups of about 500 cells."""

    def compute_metrics(method: Any, data: Dataset) -> dict[str, float]:
        rna, protein = data.train["rna"], data.train["prot"]
        feature_table = pd.concat(
            adata.var.assign(mean=to_dense_frame(adata).mean()).add_suffix(suffix, axis=0)
            for adata, suffix in ((rna, ""), (protein, "_protein"))
        )
        is_case, is_changed = rna.obs["condition"] == "case", feature_table["effect_log2"] != 0
        is_de = get_de_calls(method, data, np.flatnonzero(is_case), np.flatnonzero(~is_case))[
            feature_table.index
        ]
        return {
            "false discovery rate": (is_de & ~is_changed).sum() / max(is_de.sum(), 1),
            "recall at mean counts from 0.5": is_de[
                is_changed & (feature_table["mean"] >= 0.5)
            ].mean(),
        }

    datasets = [load_dataset(f"planted-{seed}") for seed in range(3)]
    columns = {
        "ours": average_metrics(compute_metrics(fit_totalvi(data, 0), data) for data in datasets)
    }
    columns["scvi-tools"] = (
        compute_metrics(load_or_fit_scvi(datasets[0]), datasets[0]) if with_scvi else {}
    )
    columns |= {
        name: average_metrics(compute_metrics(name, data) for data in datasets)
        for name in SCANPY_METHODS
    }
    print_table("planted", columns)


def run_replicates() -> None:
    """Correlate the proteins' one-against-rest scores between fits of single donors."""
    mdata, scores = load_dataset("marrow97").train, {}
    for donor, rows in mdata["rna"].obs.groupby("batch", observed=True).indices.items():
        data = Dataset(donor, subset_mudata(mdata, rows), None, None)
        types = data.train["rna"].obs[CELL_TYPE_KEY]
        totalvi_table = fit_totalvi(data, 0).differential_expression(
            groupby=CELL_TYPE_KEY, use_field="protein"
        )
        totalvi_table = totalvi_table[totalvi_table["n_cells1"] >= 20].set_index(
            "group1", append=True
        )
        columns = {"ours": totalvi_table["bayes_factor"]}
        for name in SCANPY_METHODS:
            table = run_scanpy_test(data.train, types, name).set_index("group", append=True)
            columns[name] = table["scores"].abs().reindex(totalvi_table.index)
        scores[donor] = pd.DataFrame(columns)
    table = pd.DataFrame(
        {
            f"{first_donor}, {second_donor}": scores[first_donor].corrwith(
                scores[second_donor], method="spearman"
            )
            for first_donor, second_donor in combinations(scores, 2)
        }
    )
    print_table("replicates", table.assign(mean=table.mean(axis=1)).T.to_dict())
    print_row("pairs in which ours is highest", (table.idxmax() == "ours").sum(), table.shape[1])


def run_conditions() -> None:
    """Count the simulations with any call, where three donors differ from three by chance alone."""
    n_donor_level_calls = n_cell_level_calls = 0
    for seed in range(50):
        mdata = tv.datasets.simulate(
            600, 150, 16, cell_types=2, n_donors=6, effect_fraction=0, seed=seed
        )
        model = fit_totalvi(Dataset("", mdata, None, "batch"), 0)
        options = {"condition_key": "condition", "donor_key": "donor", "groupby": "cell_type"}
        n_donor_level_calls += tv.tl.compare_conditions(model, **options)["is_de"].any()
        cell_level_table = model.differential_expression(groupby="condition")
        n_cell_level_calls += cell_level_table["is_de"].any()
    print_row("of 50 with calls: by donors, by cells", n_donor_level_calls, n_cell_level_calls)


def main() -> None:
    """Run the benchmark."""
    tasks: dict[str, Any] = {
        "marrow": run_marrow,
        "controls": run_controls,
        "planted": run_planted,
        "replicates": run_replicates,
        "conditions": run_conditions,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--no-scvi-fit", action="store_true", help="skip scvi-tools")
    arguments = parser.parse_args()
    print_machine()
    uses_scvi = arguments.task in ("marrow", "controls", "planted")
    tasks[arguments.task](**({"with_scvi": not arguments.no_scvi_fit} if uses_scvi else {}))


if __name__ == "__main__":
    main()
