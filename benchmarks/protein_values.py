"""Score denoised proteins and their calls against lineage markers and synthetic antibodies."""

import argparse
import re
from itertools import combinations

import numpy as np
import pandas as pd
from anndata import AnnData
from common import (
    Dataset,
    average_metrics,
    fit_totalvi,
    get_data_path,
    load_dataset,
    print_machine,
    print_table,
    subset_mudata,
    to_dense_frame,
)
from mudata import MuData

import totalvi as tv

# Regular expressions for the authors' cell types.
LINEAGES = {
    "marrow97": {
        "T": r"CD4\+|CD8\+",
        "B": "Mature naive B|memory B",
        "NK": "CD56.* NK cells",
        "Monocyte": "(?i)classical monocytes",
    },
    "covid192": {
        "T": "CD[48]_(?:Mem|Naive)",
        "B": "B_Mem",
        "NK": "NK",
        "Monocyte": "Mono_Classical",
    },
}
QC_MARKERS = ["CD3", "CD4", "CD8", "CD19"]


def fit_and_denoise(data: Dataset, seed: int) -> tuple[tv.TOTALVI, pd.DataFrame, pd.DataFrame]:
    """Return a default fit, its denoised levels, and its foreground calls."""
    tv.pp.annotate_antibodies(data.train)
    model = fit_totalvi(data, seed)
    level, probability = tv.tl.denoise(model, inplace=False)
    return model, level, probability > 0.5


def get_lineage_masks(name: str, mdata: MuData) -> dict[str, pd.Series]:
    """Return a mask over the cells for each lineage that `mdata` has."""
    cell_type = mdata["rna"].obs["cell_type"].astype(str)
    masks = {lineage: cell_type.str.contains(regex) for lineage, regex in LINEAGES[name].items()}
    return {lineage: mask for lineage, mask in masks.items() if mask.any()}


def score_markers(
    name: str, mdata: MuData, level: pd.DataFrame, calls: pd.DataFrame
) -> pd.DataFrame:
    """Return the marker pairs that the data has, with the column `is_wrong`."""
    counts, masks = to_dense_frame(mdata["prot"]), get_lineage_masks(name, mdata)
    columns = {re.sub(r"[-._]", "", protein): protein for protein in counts}
    if name == "covid192":  # The antibody failed.
        del columns["CD3"]
    pairs = pd.read_csv(get_data_path("lineage_markers.csv"))
    pairs = pairs[pairs["protein"].isin(columns) & pairs["lineage"].isin(masks)]

    def is_misclassified(lineage: str, protein: str, expected: str) -> bool:
        mask, column = masks[lineage], columns[protein]
        fraction = calls.loc[mask, column].mean()
        if expected == "negative":
            return fraction > 0.1
        return (
            fraction < 0.6 and level.loc[mask, column].mean() < counts.loc[mask, column].mean() / 2
        )

    pairs["is_wrong"] = [is_misclassified(*pair) for pair in pairs.itertuples(index=False)]
    print(
        f"  wrong of {len(pairs)}:",
        *map(" ".join, pairs.query("is_wrong").iloc[:, :3].to_numpy()),
        sep="; ",
    )
    return pairs


def count_double_positives(mdata: MuData, values: pd.DataFrame) -> int:
    """Count the T cells above a tenth of the positive cells' median for both CD4 and CD8."""
    cell_type = mdata["rna"].obs["cell_type"].astype(str)
    masks = {marker: cell_type.str.contains(f"{marker}+", regex=False) for marker in ("CD4", "CD8")}
    is_high = [
        values[marker] > values[marker][mask].median() / 10 for marker, mask in masks.items()
    ]
    return int((is_high[0] & is_high[1] & (masks["CD4"] | masks["CD8"])).sum())


def score_study(name: str, seed: int) -> dict[str, float]:
    """Score a fit of all cells, and fits of the B cells with and without that fit's background."""
    data = load_dataset(name)
    is_b_cell = get_lineage_masks(name, data.train)["B"].to_numpy()
    sorted_cells = subset_mudata(data.train, is_b_cell)
    model, level, calls = fit_and_denoise(data, seed)
    metrics = {
        "wrong marker pairs": score_markers(name, data.train, level, calls)["is_wrong"].sum()
    }
    if name == "marrow97":
        verdicts = tv.tl.antibody_qc(model, depths=()).query("protein in @QC_MARKERS")["verdict"]
        counts = to_dense_frame(data.train["prot"])
        metrics |= {
            "CD4 CD8 double positives": count_double_positives(data.train, level),
            "  in the counts": count_double_positives(data.train, counts),
            "donors' CD3, CD4, CD8 and CD19 not good": (verdicts != "good").sum(),
        }

    b_cells = Dataset(f"{name}-B", data.train[is_b_cell].copy(), None, "batch")
    fraction_change = (fit_and_denoise(b_cells, seed)[2].mean() - calls[is_b_cell].mean()).abs()
    _, level, calls = fit_and_denoise(Dataset(b_cells.name, sorted_cells, None, "batch"), seed)
    pairs = score_markers(name, sorted_cells, level, calls).query("expected == 'positive'")
    return metrics | {
        "B cells fitted again: proteins moved by over 0.5": (fraction_change > 0.5).sum(),
        "B cells alone: positive pairs erased": pairs["is_wrong"].sum(),
    }


def score_planted(seed: int) -> dict[str, float]:
    """Add two antibodies that distinguish 2% of the cells, and one with only background."""
    data, rng = load_dataset("pbmc10k"), np.random.default_rng(seed)
    is_rare = rng.random(data.train.n_obs) < 0.02
    means = {"A": np.where(is_rare, 150, 8), "B": np.where(is_rare, 8, 150), "dead": 5}
    synthetic_counts = {
        name: rng.negative_binomial(8, 8 / (8 + mean), len(is_rare)) for name, mean in means.items()
    }
    counts = to_dense_frame(data.train["prot"]).assign(**synthetic_counts).astype(np.float32)
    mdata = MuData({"rna": data.train["rna"].copy(), "prot": AnnData(counts)})
    *_, calls = fit_and_denoise(Dataset("pbmc10k-planted", mdata, None, None), seed)
    is_correct = (calls["A"] == is_rare) & (calls["B"] != is_rare)
    return {
        "rare cells called correctly for A and B": is_correct[is_rare].mean(),
        "other cells called correctly for A and B": is_correct[~is_rare].mean(),
        "cells called for the dead antibody": calls["dead"].mean(),
    }


def score_stability() -> dict[str, float]:
    """Fit the same 1,000 marrow cells with five seeds."""
    mdata = load_dataset("marrow97").train
    rows = np.sort(np.random.default_rng(0).choice(mdata.n_obs, 1_000, replace=False))
    results: dict[str, list[np.ndarray]] = {"foreground calls": [], "QC verdicts": []}
    for seed in range(5):
        data = Dataset("marrow97-1000", subset_mudata(mdata, rows), None, "batch")
        model, _, calls = fit_and_denoise(data, seed)
        results["foreground calls"].append(calls.to_numpy())
        results["QC verdicts"].append(tv.tl.antibody_qc(model, depths=())["verdict"].to_numpy())
    metrics = {}
    for name, runs in results.items():
        differences = [first != second for first, second in combinations(runs, 2)]
        metrics[f"{name} that differ between two seeds"] = np.mean(differences)
        metrics[f"{name} that differ among all five"] = np.any(differences, axis=0).mean()
    return metrics


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*LINEAGES, "planted", "stability"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    task, seeds = arguments.task, range(arguments.seeds)
    print_machine()
    if task == "stability":
        metrics = score_stability()
    elif task == "planted":
        metrics = average_metrics(map(score_planted, seeds))
    else:
        metrics = average_metrics(score_study(task, seed) for seed in seeds)
    print_table(task, {"ours": metrics})


if __name__ == "__main__":
    main()
