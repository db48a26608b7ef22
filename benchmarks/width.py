"""Time the public functions and the command, with their extra memory, as the sizes are varied."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from common import measure_time_and_memory, print_machine, run_in_subprocess, to_dense_frame

import totalvi as tv
from totalvi.cli import main as run_cli

DEFAULT_SHAPE = {"n_cells": 10_000, "n_genes": 2_000, "n_proteins": 10, "n_batches": 1}
SHAPES = {
    "1k": {"n_cells": 1_000},
    "10k": {},
    "100k": {"n_cells": 100_000},
    "genes": {"n_genes": 20_000},
    "proteins": {"n_proteins": 300},
    "batches": {"n_batches": 200},
    "wide": {"n_genes": 20_000, "n_proteins": 300, "n_batches": 200},
}
CELL_TYPE_KEY, NO_PROGRESS_BAR = "cell_type", {"enable_progress_bar": False}
INTEGRATION_METRICS = ("latent_mixing", "feature_retention")
Call = tuple[str, Callable[[], Any]]


def iterate_calls(shape: dict[str, int], directory: Path) -> Iterator[Call]:
    """Yield each call. Later calls use the values that earlier calls store in `results`."""
    results: dict[str, Any] = {}

    def make_call(name: str, function: Callable[..., Any], *args: Any, **options: Any) -> Call:
        return name, lambda: results.update({name: function(*args, **options)})

    def make_api_call(name: str, *args: Any, **options: Any) -> Call:
        package, function = name.split(".")
        owner = results["tl.fit"] if package == "model" else getattr(tv, package)
        return make_call(name, getattr(owner, function), *args, **options)

    yield make_api_call("datasets.simulate", **shape, cell_types=8, n_donors=6, seed=11)
    results.pop("datasets.simulate").write(path := directory / "cells.h5mu")
    yield make_api_call("io.read", path)
    mdata = results["io.read"]
    for name in ("annotate_antibodies", "qc_metrics"):
        yield make_api_call(f"pp.{name}", mdata)
    for name in ("filter_cells", "select_genes"):
        yield make_api_call(f"pp.{name}", mdata, batch_key="batch")
    obs, counts = mdata["rna"].obs, to_dense_frame(mdata["prot"])
    tags = np.random.default_rng(0).poisson(9 + 300 * np.eye(8)[obs[CELL_TYPE_KEY].cat.codes])
    hashed = AnnData(obs=obs[[]], obsm={"hto": pd.DataFrame(tags, obs.index).rename(columns=str)})
    yield make_api_call("pp.demultiplex", hashed)
    half = len(obs) // 2
    yield make_api_call("io.concat", [mdata[:half].copy(), mdata["rna"][half:].copy()])
    query = mdata["rna"][: len(obs) // 5].copy()
    query.obs["batch"] = "new"

    yield make_api_call(
        "tl.fit", mdata, batch_key="batch", use_highly_variable=False, **NO_PROGRESS_BAR
    )
    model, gene_subset = results["tl.fit"], mdata["rna"].var_names[:2_000]
    yield make_api_call("model.save", directory / "model")
    yield make_api_call("TOTALVI.load", directory / "model", mdata)
    for name in (
        *("latent_representation", "latent_library_size", "normalized_expression", "elbo"),
        *("protein_foreground_probability", "protein_background_mean", "likelihood_parameters"),
        "reconstruction_error",
    ):
        yield make_api_call(f"model.get_{name}")
        results.pop(f"model.get_{name}", None)
    yield make_api_call("model.get_marginal_ll", indices=slice(500), n_mc_samples=100)
    yield make_api_call("model.posterior_predictive_sample")
    results.pop("model.posterior_predictive_sample", None)
    yield make_api_call("model.get_feature_correlation_matrix", gene_list=gene_subset)
    yield make_api_call("model.differential_expression", groupby=CELL_TYPE_KEY)
    for name in ("denoise", "impute", "antibody_qc", "archetypes", "protein_gene_correlations"):
        yield make_api_call(f"tl.{name}", model, mdata)
    yield make_api_call("tl.write_denoised", model, directory / "denoised.h5mu")
    yield make_api_call("tl.cluster", mdata)
    yield make_api_call("tl.markers", model, mdata, CELL_TYPE_KEY)
    yield make_api_call(
        "tl.feature_modules", model, mdata, CELL_TYPE_KEY, group1="type1", group2="type2"
    )
    yield make_api_call("tl.trends", model, mdata, along="pseudotime")
    yield make_api_call("tl.predictive_check", model, per_feature=True)
    design = {"condition_key": "condition", "donor_key": "donor", "groupby": CELL_TYPE_KEY}
    yield make_api_call("tl.compare_conditions", model, **design, gene_list=gene_subset[:20])
    yield make_api_call("tl.map_query", model, query, **NO_PROGRESS_BAR)
    yield make_call(
        "tl.impute, from RNA alone", tv.tl.impute, results["tl.map_query"], inplace=False
    )
    yield make_api_call("tl.transfer_labels", mdata, query, CELL_TYPE_KEY)
    yield make_api_call("tl.tune", mdata, n_trials=1, max_epochs=1)

    latent, imputed, donor = mdata.obsm["X_totalvi"], mdata["prot"].to_df("imputed"), obs["donor"]
    separate_latents = {name: latent[donor == name] for name in donor.unique()}
    yield make_api_call("metrics.latent_mixing", latent, donor)
    yield make_api_call(
        "metrics.measurement_mixing", imputed, obs["batch"] if shape["n_batches"] > 1 else donor
    )
    yield make_api_call(
        "metrics.feature_retention", counts, latent, donor, separate=separate_latents
    )
    yield make_api_call("metrics.imputation_correlation", imputed, counts)
    yield make_api_call("metrics.foreground_auc", imputed, mdata["prot"].to_df("true_signal") > 0)
    yield make_api_call("metrics.mixture_cutoff", counts["protein1"])
    samples = model.posterior_predictive_sample(n_samples=3, gene_list=[])["prot"]
    yield make_api_call("metrics.calibration_error", counts, samples)

    de_table, archetypes = results["model.differential_expression"], results["tl.archetypes"]
    for name, arguments in {
        "history": [model],
        "foreground": [model, "protein1"],
        "distributions": [model, "protein1"],
        "gating": [model, "protein1", "protein2"],
        "antibody_qc": [results["tl.antibody_qc"]],
        "embedding": [mdata, CELL_TYPE_KEY],
        "composition": [mdata, CELL_TYPE_KEY, "batch"],
        "markers": [model, de_table],
        "volcano": [de_table, "type1"],
        "fold_changes": [de_table, "type1"],
        "imputation": [imputed, counts],
        "correlations": [results["tl.feature_modules"]],
        "trends": [results["tl.trends"]],
        "archetypes": [archetypes],
        "archetype_proteins": [archetypes],
        "measurement_mixing": [{"imputed": results["metrics.measurement_mixing"]}],
        "integration": [
            {"fit": {name: results[f"metrics.{name}"] for name in INTEGRATION_METRICS}}
        ],
        "predictive_check": [results["tl.predictive_check"]],
    }.items():
        plot = getattr(tv.pl, name)
        yield f"pl.{name}", lambda plot=plot, args=arguments: plot(*args).figure.canvas.draw()
        plt.close("all")
    yield make_call("report", tv.report, model, mdata)
    results.clear()
    commands = {"run": str(path)}
    # The only size option of `totalvi demo` is `--cells`.
    if shape == DEFAULT_SHAPE | {"n_cells": shape["n_cells"]}:
        commands["demo"] = f"--cells={shape['n_cells']}"
    for name, argument in commands.items():
        yield make_call(
            f"totalvi {name}", run_cli, [name, argument, f"--out={directory / name}", "--quiet"]
        )
        assert results.get(f"totalvi {name}", 0) == 0


def measure_calls(shape: dict[str, int], skipped: list[str]) -> pd.Series:
    """Return "seconds, gigabytes" for each call."""
    plt.switch_backend("Agg")
    # Warm up, to exclude imports and compilation from the measurements.
    warmup_mdata = tv.datasets.simulate(200, 300, 4)
    tv.pp.select_genes(warmup_mdata, 50)
    tv.tl.fit(warmup_mdata, max_epochs=1, **NO_PROGRESS_BAR)
    tv.tl.cluster(warmup_mdata)
    measurements = {}
    with tempfile.TemporaryDirectory() as directory:
        for name, call in iterate_calls(shape, Path(directory)):
            if name not in skipped:
                measurements[name] = "{:.1f}, {:.2f}".format(*measure_time_and_memory(call))
                print(f"{name}: {measurements[name]}", file=sys.stderr, flush=True)
    return pd.Series(measurements)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--skip", nargs="+", default=[], help="calls whose results no other call uses"
    )
    arguments = parser.parse_args()
    print_machine()
    table = {
        name: run_in_subprocess(measure_calls, DEFAULT_SHAPE | SHAPES[name], arguments.skip)
        for name in arguments.shapes
    }
    print(pd.DataFrame(table).to_string())


if __name__ == "__main__":
    main()
