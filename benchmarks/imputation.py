"""Impute masked proteins, compared with scvi-tools and ridge regression."""

import argparse
from dataclasses import dataclass

import anndata
import mudata
import numpy as np
import pandas as pd
from common import (
    HELD_OUT_DONORS,
    Dataset,
    average_metrics,
    fit_totalvi,
    get_data_path,
    load_dataset,
    load_or_fit_scvi,
    mask_proteins,
    print_machine,
    print_table,
    subset_mudata,
    time_call,
    to_dense_frame,
)
from fit import time_scvi
from mudata import MuData
from sklearn.linear_model import RidgeCV

import totalvi as tv

SCVI_TIMED_EPOCHS = 5


@dataclass
class Task:
    """Cells to fit, and the true counts of each batch whose proteins are masked."""

    data: Dataset
    true_counts: dict[str, pd.DataFrame]

    def compute_correlations(self, imputed: pd.DataFrame) -> pd.Series:
        """Return each protein's correlation, averaged over the masked batches."""
        scores = (
            tv.metrics.imputation_correlation(imputed, batch_counts)
            for batch_counts in self.true_counts.values()
        )
        return pd.concat(scores, axis=1).mean(axis=1)


def mask_batches(name: str, mdata: MuData, batches: list[str]) -> Task:
    """Mask all proteins of `batches`."""
    batch, counts = mdata["rna"].obs["batch"], to_dense_frame(mdata["prot"])
    is_masked = np.broadcast_to(batch.isin(batches).to_numpy()[:, None], counts.shape)
    data = Dataset(f"{name}-hidden", mask_proteins(mdata, is_masked), None, "batch")
    return Task(data, {label: counts[batch == label] for label in batches})


def load_spleen_replicates() -> MuData:
    """Return the batches SLN111-D1 and SLN111-D2, with the proteins that they measured."""
    mdata = load_dataset("spleen_lymph").train
    is_selected = mdata["rna"].obs["batch"].str.startswith("SLN111").to_numpy()
    return subset_mudata(
        mdata, is_selected, to_dense_frame(mdata["prot"])[is_selected].notna().all().to_numpy()
    )


def create_panel_task(n_parts: int) -> Task:
    """Mask 1/`n_parts` of the proteins in three donors, and a disjoint 1/`n_parts` in the rest."""
    mdata = load_dataset("marrow97").train
    batch, counts = mdata["rna"].obs["batch"], to_dense_frame(mdata["prot"])
    masked_part = batch.isin([*HELD_OUT_DONORS, "BM1"]).to_numpy(int)
    is_masked = masked_part[:, None] == np.arange(counts.shape[1]) % n_parts
    true_counts = {
        donor: batch_counts.dropna(axis=1)
        for donor, batch_counts in counts.where(is_masked).groupby(batch)
    }
    return Task(Dataset("panels", mask_proteins(mdata, is_masked), None, "batch"), true_counts)


def create_reap_task() -> Task:
    """Select genes with the defaults, and mask the proteins of one batch."""
    mdata = mudata.read_h5mu(get_data_path("reap48.h5mu"))
    tv.pp.select_genes(mdata)
    rna = mdata["rna"][:, mdata["rna"].var["highly_variable"]].copy()
    return mask_batches("reap48", MuData({"rna": rna, "prot": mdata["prot"]}), ["PBMCs_2"])


def create_pbmc_task() -> Task:
    """Join PBMC10k with the RNA of PBMC5k."""
    samples = {
        "pbmc10k": mudata.read_h5mu(get_data_path("pbmc10k.h5mu")),
        "pbmc5k": anndata.read_h5ad(get_data_path("pbmc5k_rna.h5ad")),
    }
    true_counts = to_dense_frame(anndata.read_h5ad(get_data_path("pbmc5k_protein.h5ad")))
    true_counts = true_counts[samples["pbmc10k"]["prot"].var_names].add_suffix("-pbmc5k", axis=0)
    return Task(Dataset("pbmc5k", tv.io.concat(samples), None, "batch"), {"pbmc5k": true_counts})


def score_ridge(task: Task, *, with_depth: bool) -> dict[str, float]:
    """Regress log protein on log-normalized RNA."""
    rna, protein = (to_dense_frame(task.data.train[name]) for name in ("rna", "prot"))
    depth = rna.sum(axis=1)
    inputs = np.log1p(rna.div(depth, axis=0) * 1_000).astype(np.float64)
    if with_depth:
        inputs["log depth"] = np.log(depth)
    predictions = []
    for _, panel in protein.T.groupby(protein.count()):
        measured_counts = panel.T.dropna()
        model = RidgeCV(np.logspace(0, 5, 11)).fit(
            inputs.loc[measured_counts.index], np.log1p(measured_counts)
        )
        predictions.append(pd.DataFrame(model.predict(inputs), rna.index, measured_counts.columns))
    imputed = np.expm1(pd.concat(predictions, axis=1).clip(lower=0))
    return {"correlation": task.compute_correlations(imputed).mean()}


def score_scvi(task: Task) -> dict[str, float]:
    """Decode in the batches that measured the proteins, with the tutorial's `n_samples=25`."""
    model = load_or_fit_scvi(task.data)
    batches = set(task.data.train["rna"].obs["batch"]) - set(task.true_counts)
    seconds, (_, imputed) = time_call(
        model.get_normalized_expression,
        transform_batch=sorted(batches),
        gene_list=model.adata.var_names[:1],
        n_samples=25,
        include_protein_background=True,
    )
    epochs = len(model.history["elbo_train"])
    return {
        "correlation": task.compute_correlations(imputed).mean(),
        "fit, s": time_scvi(task.data, epochs, SCVI_TIMED_EPOCHS)["fit, s"],
        "imputing all cells, s": seconds,
    }


def score_totalvi(task: Task, seed: int) -> dict[str, float]:
    """Fit and impute with the defaults."""
    fit_seconds, model = time_call(fit_totalvi, task.data, seed)
    seconds, _ = time_call(tv.tl.impute, model)
    protein, true_counts = task.data.train["prot"], pd.concat(task.true_counts.values())
    correlations = task.compute_correlations(protein.to_df("imputed"))
    lower, upper = (
        protein.to_df(f"imputed_{bound}").loc[true_counts.index] for bound in ("lower", "upper")
    )
    method_seconds, count_average = time_call(
        model.get_imputed_proteins, average="counts", interval=None
    )
    true_counts = true_counts.reindex(columns=lower.columns)
    is_covered = (lower <= true_counts) & (true_counts <= upper)
    estimate = protein.var["imputed_r"]
    return {
        "correlation": correlations.mean(),
        '  with average="counts"': task.compute_correlations(count_average.values).mean(),
        "coverage of 90% intervals": is_covered.sum().sum() / true_counts.count().sum(),
        "held-out estimate of the correlation": estimate.mean(),
        "  its Spearman correlation with the real one": estimate.corr(
            correlations, method="spearman"
        ),
        "fit, s": fit_seconds,
        "imputing all cells, s": seconds,
        "  by the class, without intervals": method_seconds,
    }


TASKS = {
    "marrow97": lambda: mask_batches("marrow97", load_dataset("marrow97").train, HELD_OUT_DONORS),
    "pbmc5k": create_pbmc_task,
    "reap48": create_reap_task,
    "spleen": lambda: mask_batches("spleen", load_spleen_replicates(), ["SLN111-D2"]),
    "overlapping": lambda: create_panel_task(3),
    "disjoint": lambda: create_panel_task(2),
}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no-scvi-fit", action="store_true", help="skip scvi-tools")
    arguments = parser.parse_args()
    task = TASKS[arguments.data]()
    print_machine()
    skips_scvi = arguments.no_scvi_fit or arguments.data in ("overlapping", "disjoint")
    metrics = {
        "ours": average_metrics(score_totalvi(task, seed) for seed in range(arguments.seeds)),
        "scvi-tools": {} if skips_scvi else score_scvi(task),
        "ridge": score_ridge(task, with_depth=arguments.data != "pbmc5k"),
    }
    print_table(arguments.data, metrics)


if __name__ == "__main__":
    main()
