"""Map two marrow donors onto the other four, compared with a joint fit and scvi-tools."""

import argparse
from dataclasses import replace

import numpy as np
from common import (
    HELD_OUT_DONORS,
    Dataset,
    ScviTOTALVI,
    average_metrics,
    convert_for_scvi,
    fit_totalvi,
    load_dataset,
    print_machine,
    print_table,
    set_up_scvi,
    subset_mudata,
    time_call,
    to_dense_frame,
)
from numpy.typing import NDArray
from sklearn.neighbors import KNeighborsClassifier

import totalvi as tv

NO_PROGRESS_BAR = {"enable_progress_bar": False}
SCVI_EPOCHS, SCVI_TIMED_EPOCHS = 200, 10  # scvi-tools' tutorial trains a query for 200 epochs.
REMOVED_TYPES = ["Mature and memory B cells", "NK cells", "Monocytes", "CD4+ cells", "CD8+ T cells"]

marrow = load_dataset("marrow97")
obs, counts = marrow.train["rna"].obs, to_dense_frame(marrow.train["prot"])
in_query = obs["batch"].isin(HELD_OUT_DONORS).to_numpy()


def create_reference(cell_mask: NDArray[np.bool_]) -> Dataset:
    """Return the cells in `cell_mask` that belong to the four reference donors."""
    return replace(marrow, train=subset_mudata(marrow.train, cell_mask & ~in_query))


def compute_label_accuracy(
    reference_latent: NDArray[np.float32], query_latent: NDArray[np.float32]
) -> float:
    """Return the accuracy of labeling each query cell by its 15 nearest reference cells."""
    classifier = KNeighborsClassifier(15).fit(reference_latent, obs["cell_type"][~in_query])
    return classifier.score(query_latent, obs["cell_type"][in_query])


def score_joint_fit(seed: int) -> dict[str, float]:
    """Fit all six donors."""
    seconds, model = time_call(fit_totalvi, marrow, seed)
    latent = model.get_latent_representation()
    return {
        "time, s": seconds,
        "label accuracy": compute_label_accuracy(latent[~in_query], latent[in_query]),
    }


def score_mapping(reference: tv.TOTALVI, variant: str) -> dict[str, float]:
    """Map the query, or the subset of its features that `variant` names."""
    query = subset_mudata(
        marrow.train, in_query, slice(None, None, 3 if variant == "1/3 panel" else 1)
    )
    if variant == "RNA only":
        query = query["rna"].copy()
    elif variant == "1/2 genes":
        query.mod["rna"] = query["rna"][:, ::2].copy()
    seconds, model = time_call(tv.tl.map_query, reference, query, **NO_PROGRESS_BAR)
    latent = reference.get_latent_representation()
    metrics = {
        "time, s": seconds,
        "label accuracy": compute_label_accuracy(latent, query.obsm["X_totalvi"]),
    }
    imputed = model.get_imputed_proteins(interval=None)
    if imputed.mask.any(axis=None):
        metrics["imputation correlation"] = np.mean(
            [
                tv.metrics.imputation_correlation(
                    imputed.values.where(imputed.mask), counts[obs["batch"] == donor]
                ).mean()
                for donor in HELD_OUT_DONORS
            ]
        )
    return metrics


def time_scvi() -> dict[str, float]:
    """Time scvi-tools' mapping. Its speed does not depend on how well its reference is fitted."""
    reference = ScviTOTALVI(set_up_scvi(create_reference(~in_query)))
    reference.train(1, **NO_PROGRESS_BAR)
    load_seconds, model = time_call(
        ScviTOTALVI.load_query_data,
        convert_for_scvi(subset_mudata(marrow.train, in_query)),
        reference,
    )
    seconds, _ = time_call(
        model.train, SCVI_TIMED_EPOCHS, plan_kwargs={"weight_decay": 0.0}, **NO_PROGRESS_BAR
    )
    return {"time, s": load_seconds + seconds / SCVI_TIMED_EPOCHS * SCVI_EPOCHS}


def score_label_transfer(removed_type: str | None, labels_key: str | None) -> dict[str, float]:
    """Transfer labels from a reference that lacks one broad type, by neighbors or classifier."""
    is_removed = (obs["cell_type_broad"] == removed_type).to_numpy()
    reference, query = (
        fit_totalvi(create_reference(~is_removed), 0, labels_key=labels_key),
        subset_mudata(marrow.train, in_query),
    )
    tv.tl.map_query(reference, query, **NO_PROGRESS_BAR)
    if labels_key is None:
        tv.tl.transfer_labels(reference.adata, query, "cell_type")
    label = query.obs["cell_type_predicted"].astype(str)
    confidence = query.obs["cell_type_predicted_confidence"]
    is_unknown, is_novel = label == "unknown", is_removed[in_query]
    is_correct = (label == obs["cell_type"][in_query].astype(str))[~is_novel]
    return {
        "removed cells called unknown": is_unknown[is_novel].mean(),
        "other cells called unknown": is_unknown[~is_novel].mean(),
        "other cells labeled correctly": is_correct.mean(),
        "  of those with a confidence above 0.8": is_correct[confidence[~is_novel] > 0.8].mean(),
    }


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unknown", action="store_true", help="remove cell types instead")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    if arguments.unknown:
        names = ["B", "NK", "monocytes", "CD4 T", "CD8 T"]
        for title, key in (("transfer_labels", None), ("map_query alone", "cell_type")):
            scores = (score_label_transfer(removed_type, key) for removed_type in REMOVED_TYPES)
            print_table(title, dict(zip(names, scores, strict=True)))
        return
    seeds = range(arguments.seeds)
    references = [fit_totalvi(create_reference(~in_query), seed) for seed in seeds]
    variants = ["mapped", "1/3 panel", "1/2 genes", "RNA only"]
    print_table(
        "marrow97",
        {"joint fit": average_metrics(map(score_joint_fit, seeds))}
        | {
            variant: average_metrics(score_mapping(model, variant) for model in references)
            for variant in variants
        }
        | {"scvi-tools": time_scvi()},
    )


if __name__ == "__main__":
    main()
