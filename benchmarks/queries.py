"""Time the queries against scvi-tools', with their Monte Carlo error and their extra memory."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from common import (
    Dataset,
    add_clusters,
    load_dataset,
    load_or_fit_scvi,
    measure_time_and_memory,
    print_machine,
    print_row,
    time_call,
)
from numpy.typing import NDArray

import totalvi as tv

CALLS: list[tuple[str, dict[str, Any]]] = [
    ("get_normalized_expression", {"n_samples": 25}),
    ("get_protein_foreground_probability", {"n_samples": 25}),
    ("differential_expression", {"groupby": "cluster", "silent": True}),
    ("get_feature_correlation_matrix", {"correlation_type": "pearson"}),
    ("get_feature_correlation_matrix", {"correlation_type": "spearman"}),
    ("get_normalized_expression", {}),
    ("get_latent_representation", {}),
    ("get_elbo", {}),
    ("get_marginal_ll", {"indices": np.arange(512), "n_mc_samples": 100}),
    ("posterior_predictive_sample", {}),
]
TOOLS: list[tuple[Any, dict[str, Any]]] = [
    (tv.tl.denoise, {}),
    (tv.tl.markers, {"groupby": "cluster"}),
    (tv.tl.archetypes, {}),
    (tv.tl.feature_modules, {"groupby": "cluster", "group1": "0"}),
    (tv.tl.trends, {"along": 0}),
    (tv.tl.antibody_qc, {}),
    (tv.tl.predictive_check, {}),
]


def measure_query(
    name: str, directory: str | None, method: str, options: dict[str, Any]
) -> tuple[float, float]:
    """Return the seconds and the extra GB of one call. Run it in a new process."""
    data = load_dataset(name)
    model = load_or_fit_scvi(data) if directory is None else tv.TOTALVI.load(directory, data.train)
    if "groupby" in options:
        add_clusters(data, model, 12)
    return measure_time_and_memory(lambda: getattr(model, method)(**options))


def compute_sampling_errors(model: Any) -> dict[str, float]:
    """Return the RMS error of 25 samples, against 2,000 from the same model, on 200 cells."""

    def compute_means(n_samples: int, **options: Any) -> list[NDArray[np.float64]]:
        options |= {"indices": np.arange(200), "n_samples": n_samples, "return_numpy": True}
        return [
            *model.get_normalized_expression(**options),
            model.get_protein_foreground_probability(**options),
        ]

    if isinstance(model, tv.TOTALVI):  # Independent samples, to expose any estimator bias.
        runs = [
            [samples.mean(-1) for samples in compute_means(100, return_mean=False, seed=seed)]
            for seed in range(20)
        ]
    else:
        runs = [compute_means(100) for _ in range(20)]
    rna, protein, foreground = (np.mean(run_means, axis=0) for run_means in zip(*runs, strict=True))
    estimates = compute_means(25)
    errors = {
        "RNA, relative": estimates[0] / rna - 1,
        "protein, in log(1 + y)": np.log1p(estimates[1]) - np.log1p(protein),
        "foreground probability": estimates[2] - foreground,
    }
    return {name: float(np.sqrt(np.mean(error**2))) for name, error in errors.items()}


def compute_repeat_errors(model: Any, data: Dataset) -> dict[str, float]:
    """Return the RMS Monte Carlo error of correlations and fold changes, from two calls of each."""
    add_clusters(data, model, 12)
    seeds = [{"seed": seed} if isinstance(model, tv.TOTALVI) else {} for seed in (0, 1)]
    first, second = (
        model.differential_expression(groupby="cluster", group1="0", **seed)["lfc_median"]
        for seed in seeds
    )
    errors = {"median log fold change": (first - second).to_numpy()}
    n_genes = data.train["rna"].n_vars
    for correlation_type in ("pearson", "spearman"):
        first, second = (
            model.get_feature_correlation_matrix(correlation_type=correlation_type, **seed)
            for seed in seeds
        )
        error = first.to_numpy() - second.to_numpy()
        errors |= {
            f"{correlation_type}, all pairs": error,
            f"{correlation_type}, pairs with a protein": error[n_genes:],
        }
    return {name: float(np.sqrt(np.mean(error**2) / 2)) for name, error in errors.items()}


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="pbmc10k")
    data = load_dataset(parser.parse_args().data)
    print_machine()
    scvi_model = load_or_fit_scvi(data)
    fit_seconds, model = time_call(
        tv.tl.fit, data.train, batch_key=data.batch_key, enable_progress_bar=False
    )
    print_row("tl.fit, s", fit_seconds)
    add_clusters(data, model, 12)
    for tool, options in TOOLS:
        print_row(f"tl.{tool.__name__}, s", time_call(tool, model, data.train, **options)[0])
    change_mode_seconds = time_call(
        model.differential_expression, groupby="cluster", mode="change"
    )[0]
    print_row("differential_expression(mode='change'), s", change_mode_seconds)

    print_row(data.name, "scvi, s", "ours, s", "ratio", "scvi, GB", "ours, GB")
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as directory, executor:
        model.save(directory)
        for method, options in CALLS:
            scvi_result, totalvi_result = (
                executor.submit(measure_query, data.name, model_directory, method, options).result()
                for model_directory in (None, directory)
            )
            label = f"{method}({options.get('n_samples', options.get('correlation_type', ''))})"
            print_row(
                label,
                scvi_result[0],
                totalvi_result[0],
                f"{scvi_result[0] / totalvi_result[0]:.1f}x",
                scvi_result[1],
                totalvi_result[1],
            )

    print_row("Monte Carlo error", "scvi-tools", "ours")
    scvi_result, totalvi_result = (
        compute_sampling_errors(fitted_model) | compute_repeat_errors(fitted_model, data)
        for fitted_model in (scvi_model, model)
    )
    for name in totalvi_result:
        print_row(name, scvi_result[name], totalvi_result[name])


if __name__ == "__main__":
    main()
