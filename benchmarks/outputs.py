"""Record the results of the public calls on fixed seeds, or compare them with a record.

A refactoring must reproduce the record of its parent commit exactly, on the same machine.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from common import mask_proteins, subset_mudata
from mudata import MuData
from scipy import sparse

import totalvi as tv

FIT_OPTIONS = {"batch_key": "batch", "enable_progress_bar": False}


def flatten_arrays(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield every array inside `value`, under its path."""
    if isinstance(value, MuData | AnnData):
        fields = ["obs", "obsm", "mod"] if isinstance(value, MuData) else ["obs", "var", "layers"]
        value = {field: getattr(value, field) for field in fields}
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    elif isinstance(value, pd.Series):
        value = value.to_frame()
    if isinstance(value, pd.DataFrame):
        yield f"{name}/index", value.index.to_numpy(str)
        yield f"{name}/columns", value.columns.to_numpy(str)
        yield f"{name}/numbers", value.select_dtypes("number").to_numpy(float, na_value=np.nan)
        yield f"{name}/text", value.select_dtypes(exclude="number").astype(object).to_numpy(str)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten_arrays(f"{name}/{key}", item)
    else:
        yield name, value.toarray() if sparse.issparse(value) else np.asarray(value)


def query_model(model: tv.TOTALVI) -> dict[str, Any]:
    """Call each `get_*` query with its defaults, and the methods that sample or compare."""
    names = """
        archetype_expression denoised_proteins elbo feature_correlation_matrix imputed_proteins
        latent_library_size latent_representation likelihood_parameters normalized_expression
        protein_background_mean protein_foreground_probability reconstruction_error
    """
    results = {name: getattr(model, f"get_{name}")() for name in names.split()}
    for mode in ("groups", "paper", "change", "vanilla"):
        results[mode] = model.differential_expression(groupby="cell_type", mode=mode)
    return results | {
        "history": model.history,
        "marginal": model.get_marginal_ll(n_mc_samples=8),
        "predictive": model.posterior_predictive_sample(),
        "samples": model.get_normalized_expression(n_samples=2, return_mean=False),
        "transformed": model.get_normalized_expression(transform_batch=model.schema.batches[0]),
    }


def run_tools(model: tv.TOTALVI, mdata: MuData) -> dict[str, Any]:
    """Run the tools that take a model, and return their results with the modified object."""
    tv.tl.denoise(model, mdata)
    results = {
        "antibody_qc": tv.tl.antibody_qc(model, mdata),
        "archetypes": tv.tl.archetypes(model, mdata),
        "correlations": tv.tl.protein_gene_correlations(model),
        "markers": tv.tl.markers(model, mdata, "cell_type"),
        "modules": tv.tl.feature_modules(model, mdata, "cell_type", group1="type1").features,
        "predictive_check": tv.tl.predictive_check(model),
        "trends": tv.tl.trends(model, along="pseudotime", n_points=10).curves,
    }
    tv.tl.impute(model, mdata)
    return results | {"mdata": mdata}


def compute_outputs() -> dict[str, np.ndarray]:
    """Fit the default and the paper's model, map a query, and run everything on them."""
    simulated = tv.datasets.simulate(400, 60, 10, cell_types=3, n_batches=3)
    is_query = (simulated["rna"].obs["batch"] == "batch3").to_numpy()
    mdata, query = (
        subset_mudata(simulated, ~is_query),
        subset_mudata(simulated, is_query, slice(2, None)),
    )
    is_unmeasured = np.outer(mdata["rna"].obs["batch"] == "batch2", np.arange(10) < 3)
    mdata = mask_proteins(mdata, is_unmeasured)
    for column in ("gene", "isotype_control"):
        mdata["prot"].var[column] = simulated["prot"].var[column]
    paper_model = tv.tl.fit(mdata.copy(), recipe="paper", max_epochs=3, **FIT_OPTIONS)
    model = tv.tl.fit(mdata, max_epochs=30, **FIT_OPTIONS)
    with tempfile.TemporaryDirectory() as directory:
        model.save(directory)
        mapped = tv.tl.map_query(directory, query, max_epochs=5, enable_progress_bar=False)
    tv.tl.transfer_labels(mdata, query, "cell_type")
    outputs = {
        "default": query_model(model),
        "paper": query_model(paper_model),
        "mapped": query_model(mapped),
        "query": query,
        "tools": run_tools(model, mdata),
    }
    return dict(flatten_arrays("", outputs))


def main() -> int:
    """Return 1 if any output differs from the record."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("path", type=Path)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    digests = {name: joblib.hash(array) for name, array in compute_outputs().items()}
    if arguments.action == "record":
        pd.Series(digests).to_json(arguments.path)
        return 0
    expected = pd.read_json(arguments.path, typ="series", dtype=False).to_dict()
    changed = sorted({name for name, _ in digests.items() ^ expected.items()})
    print(f"{len(changed)} of {len(expected)} arrays differ", *changed, sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())
