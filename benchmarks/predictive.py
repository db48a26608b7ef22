"""The paper's posterior predictive checks on `pbmc10k`, with its baselines (Methods 4.7)."""

from collections.abc import Callable

import numpy as np
import scvi
from common import (
    CACHE_DIRECTORY,
    Dataset,
    average_metrics,
    convert_for_scvi,
    fit_totalvi,
    load_dataset,
    load_or_fit_scvi,
    print_machine,
    print_row,
    print_table,
    time_call,
    to_dense_frame,
)
from mudata import MuData
from numpy.typing import NDArray
from sklearn.decomposition import FactorAnalysis

import totalvi as tv

Sampler = Callable[[MuData, int], list[NDArray[np.float32]]]
"""Returns cells x features x samples, for RNA and optionally protein."""

MODALITIES = ["rna", "protein"]
CHUNK_SIZE = 128


def get_counts(mdata: MuData) -> list[NDArray[np.float64]]:
    """Return the RNA and the protein counts."""
    return [to_dense_frame(mdata[name]).to_numpy(np.float64) for name in ("rna", "prot")]


def score_sampler(sampler: Sampler, data: Dataset) -> dict[str, float]:
    """Score any model's samples as `tl.predictive_check` scores `tv.TOTALVI`'s."""
    test_scores: list[list[list[float]]] = [[], []]
    for start in range(0, data.test.n_obs, CHUNK_SIZE):
        chunk = data.test[start : start + CHUNK_SIZE].copy()
        for rows, samples, observed in zip(
            test_scores, sampler(chunk, 150), get_counts(chunk), strict=False
        ):
            outside_fraction = tv.metrics.calibration_error(observed, samples) ** 0.5
            rows.append(
                [len(observed), np.abs(samples.mean(-1) - observed).mean(), outside_fraction]
            )
    train_moments: list[NDArray[np.float64] | float] = [0.0, 0.0]
    for start in range(0, data.train.n_obs, 4 * CHUNK_SIZE):
        for index, samples in enumerate(
            sampler(data.train[start : start + 4 * CHUNK_SIZE].copy(), 25)
        ):
            train_moments[index] += (
                np.stack([samples.sum(0), (samples**2).sum(0)]) / data.train.n_obs
            )

    metrics = {}
    for name, rows, moments, observed in zip(
        MODALITIES, test_scores, train_moments, get_counts(data.train), strict=True
    ):
        if rows:
            sizes, *columns = np.transpose(rows)
            error, outside_fraction = np.average(columns, 1, sizes)
            variation = np.nanmean(np.sqrt(moments[1] / moments[0] ** 2 - 1), axis=-1)
            metrics |= {
                f"{name} cv_error": np.nanmean(
                    np.abs(variation - observed.std(0) / observed.mean(0))
                ),
                f"{name} mean_absolute_error": error,
                f"{name} calibration_error": outside_fraction**2,
            }
    return metrics


def fit_factor_analysis(data: Dataset, *, per_depth: bool) -> Sampler:
    """Fit log counts, or log rates (Equation 30), and invert the transform for the samples."""
    rng, n_genes = np.random.default_rng(0), data.train["rna"].n_vars

    def normalize_counts(mdata: MuData) -> tuple[NDArray[np.float64], list[NDArray[np.float64]]]:
        modality_values = get_counts(mdata)
        size_factors = [
            (values.sum(1, keepdims=True) / 1e4) ** per_depth for values in modality_values
        ]
        rates = [
            values / size_factor
            for values, size_factor in zip(modality_values, size_factors, strict=True)
        ]
        return np.log1p(np.hstack(rates)), size_factors

    model = FactorAnalysis(20, random_state=0).fit(normalize_counts(data.train)[0])
    loadings = model.components_
    covariance = np.linalg.inv(np.eye(20) + loadings / model.noise_variance_ @ loadings.T)

    def draw_samples(mdata: MuData, n_samples: int) -> list[NDArray[np.float32]]:
        log_values, size_factors = normalize_counts(mdata)
        latent_noise = rng.multivariate_normal(
            np.zeros(20), covariance, (n_samples, len(log_values))
        )
        samples = rng.standard_normal((n_samples, *log_values.shape), np.float32)
        samples *= model.noise_variance_**0.5
        samples += (model.transform(log_values) + latent_noise) @ loadings + model.mean_
        modality_values = np.split(np.expm1(samples), [n_genes], axis=-1)
        return [
            np.moveaxis(values * size_factor, 0, -1)
            for values, size_factor in zip(modality_values, size_factors, strict=True)
        ]

    return draw_samples


def load_or_fit_rna_scvi(data: Dataset) -> scvi.model.SCVI:
    """Return scVI with the paper's settings and early stopping. The fit is slow and is cached."""
    directory = CACHE_DIRECTORY / f"scvi-{scvi.__version__}-{data.name}"
    rna = data.train["rna"].copy()
    scvi.model.SCVI.setup_anndata(rna)
    if not directory.exists():
        scvi.settings.seed = 0
        model = scvi.model.SCVI(rna, n_latent=20, gene_likelihood="nb")
        model.train(early_stopping=True)
        model.save(str(directory))
    return scvi.model.SCVI.load(str(directory), rna)


def score_totalvi(model: tv.TOTALVI, data: Dataset) -> dict[str, float]:
    """Compute `cv_error` on all training cells, and the other metrics on the test cells."""
    table = tv.tl.predictive_check(model, data.test).drop(columns="n_cells")
    all_rows = np.arange(data.train.n_obs)
    train_table = tv.tl.predictive_check(model, indices=all_rows, n_samples=25, max_cells=None)
    table["cv_error"] = train_table["cv_error"]
    return {" ".join(names): value for names, value in table.stack().items()}


def main() -> None:
    """Run the benchmark."""
    data = load_dataset("pbmc10k")
    print_machine()
    scvi_model, rna_model = load_or_fit_scvi(data), load_or_fit_rna_scvi(data)

    def sample_scvi(mdata: MuData, n_samples: int) -> list[NDArray[np.float32]]:
        samples = scvi_model.posterior_predictive_sample(
            convert_for_scvi(mdata), n_samples=n_samples
        )
        return list(samples.values())

    def sample_rna_scvi(mdata: MuData, n_samples: int) -> list[NDArray[np.float32]]:
        return [rna_model.posterior_predictive_sample(mdata["rna"], n_samples=n_samples).todense()]

    runs = [time_call(score_totalvi, fit_totalvi(data, seed), data) for seed in range(3)]
    seconds, scvi_metrics = time_call(score_sampler, sample_scvi, data)
    errors = scvi_model.get_reconstruction_error(convert_for_scvi(data.test))
    scvi_metrics["rna log_likelihood"] = -float(errors["reconst_loss_gene"])
    scvi_metrics["protein log_likelihood"] = -float(errors["reconst_loss_protein"])
    error = rna_model.get_reconstruction_error(data.test["rna"])["reconstruction_loss"]
    columns = {
        "ours": average_metrics(metrics for _, metrics in runs),
        "scvi-tools": scvi_metrics,
        "scVI": score_sampler(sample_rna_scvi, data) | {"rna log_likelihood": -float(error)},
        "FA, log": score_sampler(fit_factor_analysis(data, per_depth=False), data),
        "FA, rate": score_sampler(fit_factor_analysis(data, per_depth=True), data),
    }
    print_table("pbmc10k", columns)
    print_row("seconds: ours, scvi-tools", np.mean([seconds for seconds, _ in runs]), seconds)


if __name__ == "__main__":
    main()
