"""Integrate two donors with unequal panels, versus scvi-tools, Harmony, Scanorama and PCA."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import harmonypy
import numpy as np
import pandas as pd
import scanorama
from common import (
    HELD_OUT_DONORS,
    Dataset,
    average_metrics,
    fit_totalvi,
    load_dataset,
    load_or_fit_scvi,
    mask_proteins,
    print_machine,
    print_table,
    subset_mudata,
    to_dense_frame,
)
from numpy.typing import NDArray
from quality import score_integration
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize, scale

import totalvi as tv

DONORS = ["Aged3", "BM2"]
IntegrationResult = tuple[NDArray[np.floating], pd.DataFrame | None]
"""A latent representation, and the features corrected for batch if the method has them."""


def create_datasets() -> tuple[Dataset, Dataset, dict[str, Dataset]]:
    """Mask a different third of each donor's proteins; return union, intersection and donors."""
    mdata = load_dataset("marrow97").train
    batch = mdata["rna"].obs["batch"]
    combined = tv.io.concat({donor: subset_mudata(mdata, batch == donor) for donor in DONORS})
    batch, panel_index = combined["rna"].obs["batch"], np.arange(combined["prot"].n_vars) % 3
    is_masked = np.where(batch == DONORS[0], 0, 1)[:, None] == panel_index
    intersection = subset_mudata(combined, np.ones(len(batch), bool), panel_index == 2)
    return (
        Dataset("marrow97-union", mask_proteins(combined, is_masked), None, "batch"),
        Dataset("marrow97-intersection", intersection, None, "batch"),
        {
            donor: Dataset(
                f"marrow97-{donor}", subset_mudata(intersection, batch == donor), None, None
            )
            for donor in DONORS
        },
    )


def compute_log_features(data: Dataset) -> pd.DataFrame:
    """Return log-normalized RNA concatenated with log protein."""
    rna, protein = to_dense_frame(data.train["rna"]), to_dense_frame(data.train["prot"])
    depth = rna.sum(axis=1)
    return concat_modalities(np.log1p(rna.div(depth, axis=0) * 1e4), np.log1p(protein))


def concat_modalities(rna: pd.DataFrame, protein: pd.DataFrame) -> pd.DataFrame:
    """Concatenate genes and proteins, which may share names."""
    return pd.concat({"rna": rna, "protein": protein}, axis=1)


def run_totalvi(data: Dataset, seed: int, **options: float) -> IntegrationResult:
    """Fit, and decode in all batches."""
    model = fit_totalvi(data, seed, **options)
    corrected = model.get_normalized_expression(transform_batch=model.schema.batches)
    return model.get_latent_representation(), concat_modalities(*corrected)


def run_scvi(data: Dataset) -> IntegrationResult:
    """Fit scvi-tools' TOTALVI, and decode in all batches."""
    model = load_or_fit_scvi(data)
    batches = DONORS if data.batch_key else None
    corrected = model.get_normalized_expression(transform_batch=batches, n_samples=25)
    return model.get_latent_representation(), concat_modalities(*corrected)


def run_pca(data: Dataset) -> IntegrationResult:
    """Run PCA, without batch correction."""
    features = compute_log_features(data)
    return PCA(30, random_state=0).fit_transform(scale(features)), features


def run_harmony(data: Dataset) -> IntegrationResult:
    """Correct the principal components with Harmony."""
    latent, _ = run_pca(data)
    if data.batch_key:
        obs = data.train["rna"].obs
        latent = harmonypy.run_harmony(latent, obs, data.batch_key, verbose=False).Z_corr
    return np.asarray(latent), None


def run_scanorama(data: Dataset) -> IntegrationResult:
    """Run Scanorama, or for one batch the PCA that it starts from."""
    features = compute_log_features(data)
    scaled = scale(features)
    if not data.batch_key:
        return PCA(100, random_state=0).fit_transform(normalize(scaled)), None
    donor_features = [scaled[data.train["rna"].obs["batch"] == donor] for donor in DONORS]
    # Scanorama sorts the features by name.
    names = [f"{index:05}" for index in range(scaled.shape[1])]
    latent, corrected, _ = scanorama.correct(
        donor_features,
        [names] * len(donor_features),
        return_dimred=True,
        return_dense=True,
        verbose=0,
    )
    return np.vstack(latent), pd.DataFrame(np.vstack(corrected), *features.axes)


def score_method(
    method: Callable[[Dataset], IntegrationResult],
    data: Dataset,
    intersection: Dataset,
    separate: dict,
) -> dict[str, float]:
    """Return the metrics of Methods 4.10, on the features that both donors have."""
    (latent, corrected), obs = method(data), data.train["rna"].obs
    features = compute_log_features(intersection)
    metrics = score_integration(latent, obs) | {
        "feature retention": tv.metrics.feature_retention(
            features, latent, obs["batch"], separate=separate
        )
    }
    if corrected is not None:
        mixing = tv.metrics.measurement_mixing(
            corrected[features.columns], obs["batch"], normalize=True
        )
        metrics |= {
            f"measurement mixing, {modality}": mixing[modality].mean()
            for modality in ("rna", "protein")
        }
    return metrics


def compare_methods(seeds: range) -> None:
    """Print the metrics for the union and the intersection of the panels."""
    union, intersection, donors = create_datasets()

    def score_datasets(
        method: Callable[[Dataset], IntegrationResult], *joint_datasets: Dataset
    ) -> list[dict[str, float]]:
        separate = {donor: method(data)[0] for donor, data in donors.items()}
        return [score_method(method, data, intersection, separate) for data in joint_datasets]

    runs = [score_datasets(partial(run_totalvi, seed=seed), union, intersection) for seed in seeds]
    totalvi_union, totalvi_intersection = map(average_metrics, zip(*runs, strict=True))
    scvi_union, scvi_intersection = score_datasets(run_scvi, union, intersection)
    print_table("union", {"ours": totalvi_union, "scvi-tools": scvi_union})
    baselines = {"Harmony": run_harmony, "Scanorama": run_scanorama, "PCA": run_pca}
    print_table(
        "intersection",
        {"ours": totalvi_intersection, "scvi-tools": scvi_intersection}
        | {name: score_datasets(method, intersection)[0] for name, method in baselines.items()},
    )


def vary_adversary(seeds: range) -> None:
    """Vary the adversary, where two donors have no proteins and only one has NK cells."""
    marrow = load_dataset("marrow97")
    obs = marrow.train["rna"].obs
    mdata = subset_mudata(
        marrow.train, (obs["cell_type_broad"] != "NK cells") | (obs["batch"] == "Aged3")
    )
    obs = mdata["rna"].obs
    is_nk_cell = (obs["cell_type_broad"] == "NK cells").to_numpy()
    is_masked = np.broadcast_to(
        obs["batch"].isin(HELD_OUT_DONORS).to_numpy()[:, None], mdata["prot"].shape
    )
    data = replace(marrow, train=mask_proteins(mdata, is_masked))

    def compute_metrics(seed: int, weight: float | None) -> dict[str, float]:
        latent = fit_totalvi(data, seed, adversarial_weight=weight).get_latent_representation()
        neighbor_indices = (
            NearestNeighbors(n_neighbors=15).fit(latent).kneighbors(return_distance=False)
        )
        purity = {
            "NK cells among the neighbors of NK cells": is_nk_cell[
                neighbor_indices[is_nk_cell]
            ].mean()
        }
        return score_integration(latent[~is_nk_cell], obs[~is_nk_cell]) | purity

    weights = {"off": 0, "default": None, "held at 3": 3, "held at 10": 10}
    print_table(
        "adversary",
        {
            name: average_metrics(compute_metrics(seed, weight) for seed in seeds)
            for name, weight in weights.items()
        },
    )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adversary", action="store_true", help="vary our adversary instead")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print_machine()
    (vary_adversary if arguments.adversary else compare_methods)(range(arguments.seeds))


if __name__ == "__main__":
    main()
