"""Label prediction and cells without RNA, on two held-out donors of `marrow97`."""

import argparse
import logging
import time

import numpy as np
import pandas as pd
import scvi
from common import (
    Dataset,
    convert_for_scvi,
    get_data_path,
    load_or_fit_scvi,
    print_machine,
    time_call,
)
from mudata import MuData, read_h5mu
from scvi.external import TOTALANVI
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier

import totalvi as tv

QUERY_DONORS = ["BM2", "Aged1"]
FIT_OPTIONS = {"batch_key": "batch", "enable_progress_bar": False}


def score_labels(truth: pd.Series, predicted: np.ndarray) -> dict[str, float]:
    """Return the accuracy and the macro F1."""
    truth = truth.to_numpy(str)
    return {
        "accuracy": (truth == predicted).mean(),
        "macro_f1": f1_score(truth, predicted, average="macro"),
    }


def transfer_by_neighbors(latent: np.ndarray, labels: pd.Series, query: np.ndarray) -> np.ndarray:
    """Return the vote of 15 labeled neighbors."""
    is_labeled = labels.notna().to_numpy()
    return (
        KNeighborsClassifier(15)
        .fit(latent[is_labeled], labels[is_labeled].to_numpy(str))
        .predict(query)
    )


def make_labels(obs: pd.DataFrame, task: str, seed: int) -> pd.Series:
    """Hide the query donors' labels, and for some tasks hide or corrupt others."""
    rng, labels = np.random.default_rng(seed), obs["cell_type"].astype(object)
    is_selected = rng.random(len(obs)) < 0.1
    if task == "tenth":
        labels = labels.where(is_selected)
    elif task == "noisy":
        labels[is_selected] = rng.choice(labels.unique(), is_selected.sum())
    return labels.mask(obs["batch"].isin(QUERY_DONORS))


def run_labels(mdata: MuData, task: str, seed: int) -> dict[str, float]:
    """Fit with labels, and score the predictions and their calibration."""
    obs = mdata["rna"].obs
    obs["label"], is_query = make_labels(obs, task, seed), obs["batch"].isin(QUERY_DONORS)
    start_time = time.perf_counter()
    model = tv.tl.fit(mdata, labels_key="label", seed=seed, **FIT_OPTIONS)
    seconds = time.perf_counter() - start_time
    probabilities = model.predict(indices=is_query, soft=True)
    scores = score_labels(obs["cell_type"][is_query], probabilities.idxmax(axis=1).to_numpy(str))
    return scores | {"confidence": probabilities.max(axis=1).mean(), "seconds": seconds}


def run_totalanvi(mdata: MuData, task: str, epoch_count: int | None) -> dict[str, float]:
    """Score scvi-tools' TOTALANVI: from its default TOTALVI fit, or for `epoch_count` epochs."""
    adata = convert_for_scvi(mdata)
    obs, is_query = adata.obs, adata.obs["batch"].isin(QUERY_DONORS).to_numpy()
    obs["label"] = make_labels(obs, task, seed=0).fillna("unlabeled").astype("category")
    label_options = {"labels_key": "label", "unlabeled_category": "unlabeled"}
    scvi.settings.seed = 0
    if epoch_count is None:
        pretrained = load_or_fit_scvi(Dataset("marrow97", mdata, None, "batch"))
        model = TOTALANVI.from_totalvi_model(pretrained, adata=adata, **label_options)
    else:
        TOTALANVI.setup_anndata(adata, "protein", batch_key="batch", **label_options)
        model = TOTALANVI(adata)
    seconds, _ = time_call(model.train, epoch_count, enable_progress_bar=False)
    scores = score_labels(obs["cell_type"][is_query], np.asarray(model.predict(), str)[is_query])
    return scores | {"seconds": seconds, "epochs": len(model.history["elbo_train"])}


def run_added_labels(mdata: MuData, _task: str, seed: int) -> dict[str, float]:
    """Score neighbors and `add_labels` on an unsupervised fit, for each set of labels."""
    obs, scores = mdata["rna"].obs, {}
    model, is_query = tv.tl.fit(mdata, seed=seed, **FIT_OPTIONS), obs["batch"].isin(QUERY_DONORS)
    for task in ("full", "tenth", "noisy"):
        obs["label"], latent = make_labels(obs, task, seed), mdata.obsm["X_totalvi"]
        model.add_labels("label")
        predictions = {
            "neighbors": transfer_by_neighbors(latent, obs["label"], latent[is_query]),
            "added": model.predict(indices=is_query),
        }
        for method, predicted in predictions.items():
            row = score_labels(obs["cell_type"][is_query], predicted)
            scores |= {f"{task} {method} {name}": value for name, value in row.items()}
    return scores


def run_without_rna(mdata: MuData, task: str, seed: int) -> dict[str, float]:
    """Remove the query donors' RNA, fit jointly or map them, and score z and the imputed RNA."""
    rna, protein = mdata["rna"], mdata["prot"]
    protein.obs["batch"], is_query = rna.obs["batch"], rna.obs["batch"].isin(QUERY_DONORS)
    if task == "no-rna":
        query = MuData({"rna": rna[~is_query].copy(), "prot": protein})
        model = tv.tl.fit(query, seed=seed, **FIT_OPTIONS)
        latent = (
            pd.DataFrame(query.obsm["X_totalvi"], query.obs_names).loc[rna.obs_names].to_numpy()
        )
        reference_latent, query_latent = latent[~is_query], latent[is_query]
    else:
        reference, query = mdata[~is_query].copy(), MuData({"prot": protein[is_query].copy()})
        model = tv.tl.map_query(
            tv.tl.fit(reference, seed=seed, **FIT_OPTIONS), query, **FIT_OPTIONS
        )
        reference_latent, query_latent = reference.obsm["X_totalvi"], query.obsm["X_totalvi"]
    labels = rna.obs["cell_type"]
    predicted = transfer_by_neighbors(reference_latent, labels[~is_query], query_latent)
    counts = pd.DataFrame(rna[is_query].X.toarray(), rna.obs_names[is_query], rna.var_names)
    truth = np.log1p(1_000 * counts.div(counts.sum(axis=1), axis=0)).loc[
        :, (counts > 0).mean() >= 0.05
    ]
    imputed, _ = model.get_normalized_expression(indices=counts.index, library_size=1_000)
    return score_labels(labels[is_query], predicted) | {
        "rna_r": truth.corrwith(np.log1p(imputed)).mean()
    }


TASKS = dict.fromkeys(["full", "tenth", "noisy"], run_labels) | {"added": run_added_labels}
TASKS |= dict.fromkeys(["no-rna", "no-rna-query"], run_without_rna)


def main() -> None:
    """Run some tasks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--totalanvi", action="store_true", help="fit scvi-tools' TOTALANVI too")
    parser.add_argument("--totalanvi-epochs", type=int, help="without pretraining")
    arguments = parser.parse_args()
    print_machine()
    logging.getLogger("totalvi").setLevel(logging.ERROR)
    mdata = read_h5mu(get_data_path("marrow97.h5mu"))
    tv.pp.annotate_antibodies(mdata)
    for task in arguments.tasks:
        scores = [TASKS[task](mdata.copy(), task, seed) for seed in range(arguments.seeds)]
        print(task, pd.DataFrame(scores).mean().round(3).to_dict(), flush=True)
        if arguments.totalanvi:
            print(task, "TOTALANVI", run_totalanvi(mdata, task, arguments.totalanvi_epochs))


if __name__ == "__main__":
    main()
