"""Error rates of the tests that take donors as replicates, on random splits of real donors."""

import argparse
import logging
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
from common import get_data_path
from mudata import MuData, read_h5mu
from scipy import sparse, stats

import totalvi as tv

FDR = 0.05
CELL_TYPES = ["CD4_Mem", "B_Mem", "CD8_Mem", "Mono_Classical", "NK"]
MIN_PLANTED_MEAN = {"rna": 0.5, "prot": 5}
DESIGN = {"condition_key": "arm", "donor_key": "donor", "case": "first"}


def load_and_fit(name: str, **options: object) -> tuple[MuData, "tv.TOTALVI"]:
    """Return a data set and its default model."""
    mdata = read_h5mu(get_data_path(f"{name}.h5mu"))
    tv.pp.annotate_antibodies(mdata)
    return mdata, tv.tl.fit(mdata, batch_key="batch", enable_progress_bar=False, **options)


def split_donors(donors: pd.Series, rng: np.random.Generator) -> pd.Series:
    """Assign half of the donors to each arm."""
    names = rng.permutation(donors.unique().astype(str))
    return donors.isin(names[: len(names) // 2]).map({True: "first", False: "second"})


def score_random_splits(mdata: MuData, model: "tv.TOTALVI") -> None:
    """Print the calls between healthy donors' T cells, and the markers that remain."""
    obs, rng = mdata["rna"].obs, np.random.default_rng(0)
    donors = obs["donor"][(obs["condition"] == "HC") & obs["cell_type"].str.match("CD[48]|T_")]
    arms = [split_donors(donors, rng) for _ in range(20)]
    for key in ("donor", None, False):
        calls = [
            model.differential_expression(None, arm, "first", sample_key=key)["is_de"].sum()
            for arm in arms
        ]
        markers = model.differential_expression(groupby="cell_type", sample_key=key).query(
            "is_de and lfc_median > 1"
        )
        print(
            f"sample_key={key}: {np.count_nonzero(calls)} of 20 splits have calls, at most "
            f"{max(calls)}; {len(markers)} markers above twofold"
        )


def score_intervals(mdata: MuData, model: "tv.TOTALVI") -> None:
    """Print how often an interval between two batches holds the log ratio of the counts."""
    rna, is_covered, call_counts = mdata["rna"], [], []
    sizes = rna.obs.groupby(["cell_type_broad", "batch"], observed=True).size()
    for cell_type, counts in sizes[sizes >= 100].groupby(level=0, observed=True):
        if len(batches := counts.index.get_level_values(1)[:2]) < 2:
            continue
        masks = [
            (rna.obs["cell_type_broad"] == cell_type) & (rna.obs["batch"] == name)
            for name in batches
        ]
        table = model.differential_expression(idx1=masks[0], idx2=masks[1], use_field="rna")
        table = table.loc[rna.var_names]
        means = np.stack([np.ravel(rna[mask].X.mean(0)) for mask in masks]).clip(min=1e-3)
        truth = np.subtract(*np.log2(means / means.sum(1, keepdims=True)))
        is_inside = (table["lfc_lower"] <= truth) & (truth <= table["lfc_upper"])
        is_covered += is_inside[means.mean(0) >= 1].tolist()
        call_counts.append(int(table["is_de"].sum()))
    print(f"{np.mean(is_covered):.1%} of {len(is_covered)} intervals hold; calls: {call_counts}")


def compute_clr_pvalues(counts: np.ndarray, obs: pd.DataFrame) -> np.ndarray:
    """Return the p-values of least squares on the donors' mean CLR."""
    logs = np.log1p(counts)
    by_donor = pd.DataFrame(logs - logs.mean(1, keepdims=True), obs.index).groupby(
        [obs["arm"], obs["donor"]], observed=True
    )
    means = by_donor.mean()[by_donor.size() >= 10]
    return stats.ttest_ind(means.loc["first"], means.loc["second"]).pvalue


def iterate_planted_scores(
    mdata: MuData, model: "tv.TOTALVI", rng: np.random.Generator
) -> Iterator[dict[str, object]]:
    """Halve a tenth of the well-expressed features in one arm, and score both methods."""
    mdata = mdata[mdata["rna"].obs["cell_type"].isin(CELL_TYPES)].copy()
    obs = mdata["rna"].obs
    obs["arm"], baselines = split_donors(obs["donor"], rng), []
    for name, modality in (("rna", "rna"), ("prot", "protein")):
        counts = sparse.csr_array(mdata[name].X).toarray()
        for cell_type in CELL_TYPES:
            is_type = (obs["cell_type"] == cell_type).to_numpy()
            expressed = np.flatnonzero(counts[is_type].mean(0) >= MIN_PLANTED_MEAN[name])
            planted = rng.choice(expressed, len(expressed) // 10, replace=False)
            for column in planted:
                rows = is_type & (obs["arm"] == rng.choice(["first", "second"])).to_numpy()
                counts[rows, column] = rng.binomial(counts[rows, column].astype(int), 0.5)
            pvalues = np.nan_to_num(compute_clr_pvalues(counts[is_type], obs[is_type]), nan=1)
            columns = {"group": cell_type, "modality": modality, "feature": mdata[name].var_names}
            columns["is_planted"] = np.isin(np.arange(counts.shape[1]), planted)
            columns["least squares"] = stats.false_discovery_control(pvalues) <= FDR
            baselines.append(pd.DataFrame(columns))
        mdata[name].X = sparse.csr_matrix(counts) if name == "rna" else counts
    table = tv.tl.compare_conditions(model, mdata, groupby="cell_type", **DESIGN)
    table = table.rename(columns={"is_de": "totalvi"}).merge(pd.concat(baselines))
    for modality, rows in table.groupby("modality"):
        for method in ("totalvi", "least squares"):
            yield {
                "modality": modality,
                "method": method,
                "recall": rows[method][rows["is_planted"]].mean(),
                "fdr": (rows[method] & ~rows["is_planted"]).sum() / max(rows[method].sum(), 1),
            }


def score_abundance(mdata: MuData) -> None:
    """Print the false and true calls of `differential_abundance` and of a t-test."""
    rng, rna, scores = np.random.default_rng(0), mdata["rna"][:, :1].copy(), []
    cell_types = rna.obs["cell_type"].cat.categories
    for thinned_type in [None] * 50 + list(cell_types) * 10:
        rna.obs["arm"] = split_donors(rna.obs["donor"], rng)
        is_thinned = (rna.obs["cell_type"] == thinned_type) & (rna.obs["arm"] == "first")
        cells = rna[~is_thinned | (rng.random(rna.n_obs) < 0.25)]
        counts = pd.crosstab([cells.obs["arm"], cells.obs["donor"]], cells.obs["cell_type"]) + 0.5
        logs = np.log(counts.div(counts.sum(axis=1), axis=0))
        pvalues = stats.ttest_ind(logs.loc["first"], logs.loc["second"]).pvalue
        table = tv.tl.differential_abundance(cells, groupby="cell_type", **DESIGN)
        calls = {
            "totalvi": table["group"][table["is_significant"]],
            "t-test": logs.columns[stats.false_discovery_control(pvalues) <= FDR],
        }
        for method, groups in calls.items():
            is_true = np.asarray(groups == thinned_type)
            scores.append(
                (thinned_type is not None, method, is_true.sum(), (~is_true).sum(), len(groups) > 0)
            )
    table = pd.DataFrame(
        scores, columns=["thinned", "method", "found", "false", "splits with calls"]
    )
    print(table.groupby(["thinned", "method"]).sum())


def main() -> None:
    """Run one task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["splits", "intervals", "planted", "abundance"])
    task = parser.parse_args().task
    logging.getLogger("totalvi").setLevel(logging.ERROR)
    if task == "abundance":
        score_abundance(read_h5mu(get_data_path("covid192.h5mu")))
    elif task == "intervals":
        score_intervals(*load_and_fit("marrow97"))
    elif task == "splits":
        score_random_splits(*load_and_fit("covid192"))
    else:
        mdata, model = load_and_fit("covid192")
        rng = np.random.default_rng(0)
        scores = [row for _ in range(8) for row in iterate_planted_scores(mdata, model, rng)]
        print(pd.DataFrame(scores).groupby(["modality", "method"]).mean().round(3))
        start_time = time.perf_counter()
        table = tv.tl.compare_conditions(
            model, condition_key="condition", donor_key="donor", groupby="cell_type"
        )
        print(f"Severe against healthy, {time.perf_counter() - start_time:.1f} s:")
        print(table.groupby("modality")["is_de"].sum())


if __name__ == "__main__":
    main()
