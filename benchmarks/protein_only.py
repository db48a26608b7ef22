"""Foreground calls without any RNA, against knockouts and empty droplets."""

import argparse
import logging

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData
from background import predict_mixture_foreground
from common import get_data_path, to_dense_frame
from mudata import MuData
from sklearn.metrics import roc_auc_score

import totalvi as tv

KNOCKOUTS = {"CD3": ["sgCD3E", "sgCD3ECD4"], "CD4": ["sgCD4", "sgCD3ECD4"]}
DSB_PSEUDOCOUNT, DSB_THRESHOLD = 10, 3.5


def read_table(name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the counts and the `obs` of a data set."""
    adata = anndata.read_h5ad(get_data_path(f"{name}.h5ad"))
    return to_dense_frame(adata), adata.obs


def load_task(name: str) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame | None]:
    """Return the counts, the truth as 1, 0 or NaN, and any empty droplets."""
    if name == "knockouts":
        counts, obs = read_table("sorted_cd4_protein")
        truth = pd.DataFrame(np.nan, counts.index, counts.columns)
        for protein, targets in KNOCKOUTS.items():
            truth[protein] = np.select(
                [obs["target"] == "sgNTC", obs["target"].isin(targets)], [1, 0], np.nan
            )
        return counts, truth, None
    if name == "droplets9":
        counts, obs = read_table("droplets9_protein")
        counts, empty = (
            counts[obs["is_cell"]],
            counts[~obs["is_cell"]].sample(10_000, random_state=0),
        )
    else:
        counts, empty = (read_table(f"ambient87_{part}")[0] for part in ("cells", "empty"))
    # Positives are far above the droplets. In a tenth of them, a droplet's count replaces the
    # cell's, which simulates a knockout.
    rng, is_positive = np.random.default_rng(0), counts > 5 * empty.quantile(0.99) + 5
    is_replaced = is_positive & (rng.random(counts.shape) < 0.1)
    replacements = empty.iloc[rng.integers(len(empty), size=len(counts))].to_numpy()
    return (
        counts.mask(is_replaced, replacements),
        (~is_replaced).astype(float).where(is_positive),
        empty,
    )


def predict_dsb(counts: pd.DataFrame, empty: pd.DataFrame | None) -> pd.DataFrame:
    """Return dsb's z-scores over its threshold, without its correction for each cell.

    Without droplets, the background is the lower of two Gaussians.
    """
    logs = np.log(counts + DSB_PSEUDOCOUNT)
    if empty is None:
        background = logs.where(predict_mixture_foreground(counts) < 0.5)
    else:
        background = np.log(empty + DSB_PSEUDOCOUNT)
    return (logs - background.mean()) / background.std() / DSB_THRESHOLD / 2


def predict_scpda(counts: pd.DataFrame) -> pd.DataFrame:
    """Return scPDA's foreground probabilities."""
    from scPDA import Denoiser

    denoiser = Denoiser(counts)
    denoiser.train(verbose=False)
    denoiser.inference()
    return pd.DataFrame(1 - denoiser.pi.numpy(), counts.index, counts.columns)


def predict_totalvi(counts: pd.DataFrame, empty: pd.DataFrame | None) -> dict[str, pd.DataFrame]:
    """Return our foreground probabilities, and our z-scores on the scale of `predict_dsb`."""
    mdata = MuData({"prot": AnnData(counts)})
    tv.pp.annotate_antibodies(mdata)
    model = tv.tl.fit(mdata, ambient=empty, enable_progress_bar=False)
    return {
        "our probability": model.get_protein_foreground_probability(),
        "our z-score": tv.tl.standardize(model, inplace=False) / DSB_THRESHOLD / 2,
    }


def main() -> None:
    """Print each method's mean AUC and balanced accuracy over the proteins."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=["knockouts", "droplets9", "ambient87"])
    logging.getLogger("totalvi").setLevel(logging.ERROR)
    for task in parser.parse_args().tasks:
        counts, truth, empty = load_task(task)
        truth = truth.loc[:, (truth == 0).sum() >= 10]
        predictions = {
            **predict_totalvi(counts, empty),
            "mixture": predict_mixture_foreground(counts),
            "dsb": predict_dsb(counts, empty),
            "scPDA": predict_scpda(counts),
        }
        for method, scores in predictions.items():
            pairs = [
                (column.dropna(), scores[name][column.notna()]) for name, column in truth.items()
            ]
            auc = np.mean([roc_auc_score(*pair) for pair in pairs])
            accuracy = np.mean([roc_auc_score(labels, values > 0.5) for labels, values in pairs])
            print(
                f"{task}, {len(pairs)} proteins, {method}: AUC {auc:.3f}, accuracy {accuracy:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
