"""Shared benchmark utilities: data loading, scvi-tools fits, timing and table output."""

import logging
import multiprocessing
import os
import platform
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mudata
import numpy as np
import pandas as pd
import psutil
import scvi
import torch
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy import sparse
from sklearn.cluster import KMeans

import totalvi as tv

CACHE_DIRECTORY = Path(os.environ.get("TOTALVI_CACHE", Path(__file__).parent / "cache"))
ScviTOTALVI = scvi.model.TOTALVI
HELD_OUT_DONORS = ["BM2", "Aged1"]

warnings.simplefilter("ignore")
for name in ("scvi", "totalvi", "lightning", "lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.ERROR)


@dataclass
class Dataset:
    """The cells to fit, and any held out from the fit."""

    name: str
    train: MuData
    test: MuData | None
    batch_key: str | None


def get_data_path(name: str) -> Path:
    """Return the path of the file `name` in `TOTALVI_DATA`."""
    if "TOTALVI_DATA" not in os.environ:
        sys.exit("Set TOTALVI_DATA to the directory with the public data; see docs/benchmarks.md.")
    return Path(os.environ["TOTALVI_DATA"]) / name


def load_dataset(name: str) -> Dataset:
    """Load a public data set by its file's stem, `planted-SEED`, or `simulated-N` for N cells."""
    if name.startswith("planted-"):
        # With as many donors as cells, cases and controls differ only by the simulated effects.
        seed = int(name.removeprefix("planted-"))
        mdata = tv.datasets.simulate(1_000, cell_types=1, n_donors=1_000, seed=seed)
        return Dataset(name, mdata, None, "batch")
    if name.startswith("simulated-"):
        n_cells = int(name.removeprefix("simulated-"))
        mdata = tv.datasets.simulate(n_cells + 1_000, 2_000, 100, cell_types=12, n_batches=4)
        return Dataset(name, mdata[:n_cells].copy(), mdata[n_cells:].copy(), "batch")
    mdata = mudata.read_h5mu(get_data_path(f"{name}.h5mu"))
    if name in ("marrow97", "covid192", "spleen_lymph"):
        return Dataset(name, mdata, None, "batch")
    if name == "pbmc10k":
        is_train = (mdata["rna"].obs["split"] == "train").to_numpy()
        return Dataset(name, mdata[is_train].copy(), mdata[~is_train].copy(), None)
    import scanpy as sc

    rna = mdata["rna"]
    genes = sc.pp.highly_variable_genes(rna, flavor="seurat_v3", n_top_genes=1_000, inplace=False)
    mdata = MuData(
        {"rna": rna[:, genes["highly_variable"].to_numpy()].copy(), "prot": mdata["prot"]}
    )
    return Dataset(name, mdata, None, "batch")


def to_dense_frame(adata: AnnData) -> pd.DataFrame:
    """Return `adata.X` as a dense DataFrame; `to_df` keeps a sparse matrix sparse."""
    values = adata.X.toarray() if sparse.issparse(adata.X) else adata.X
    return pd.DataFrame(values, adata.obs_names, adata.var_names)


def subset_mudata(mdata: MuData, rows: Any, proteins: Any = slice(None)) -> MuData:
    """Return a copy of `mdata` restricted to `rows` and `proteins`."""
    rows = np.asarray(rows)
    protein = mdata["prot"][rows].copy()[:, proteins].copy()
    return MuData({"rna": mdata["rna"][rows].copy(), "prot": protein})


def mask_proteins(mdata: MuData, unmeasured: NDArray[np.bool_]) -> MuData:
    """Return a copy with NaN protein counts where `unmeasured` (cells x proteins) is True."""
    protein = to_dense_frame(mdata["prot"]).astype(np.float32).mask(unmeasured)
    return MuData({"rna": mdata["rna"].copy(), "prot": AnnData(protein)})


def fit_totalvi(data: Dataset, seed: int, **options: Any) -> tv.TOTALVI:
    """Fit `tv.TOTALVI`, and write the latent representation into `data.train`."""
    options |= {"batch_key": data.batch_key, "seed": seed, "enable_progress_bar": False}
    return tv.tl.fit(data.train, **options)


def convert_for_scvi(mdata: MuData) -> AnnData:
    """Convert `mdata` to an AnnData for scvi-tools, with zeros for unmeasured proteins."""
    adata = mdata["rna"].copy()
    adata.obsm["protein"] = to_dense_frame(mdata["prot"]).fillna(0)
    return adata


def set_up_scvi(data: Dataset) -> AnnData:
    """Return the training cells, registered with scvi-tools."""
    adata = convert_for_scvi(data.train)
    ScviTOTALVI.setup_anndata(adata, "protein", batch_key=data.batch_key)
    return adata


def load_or_fit_scvi(data: Dataset) -> ScviTOTALVI:
    """Return scvi-tools' TOTALVI after a default fit, which takes many minutes and is cached."""
    directory = CACHE_DIRECTORY / f"scvi-totalvi-{scvi.__version__}-{data.name}"
    adata = set_up_scvi(data)
    if not directory.exists():
        scvi.settings.seed = 0
        model = ScviTOTALVI(adata)
        model.train()
        model.save(str(directory))
    return ScviTOTALVI.load(str(directory), adata)


def add_clusters(data: Dataset, model: Any, n_clusters: int) -> None:
    """Cluster a model's latent space by k-means, into the column ``cluster``."""
    clusters = KMeans(n_clusters, random_state=0).fit_predict(model.get_latent_representation())
    for container in (data.train["rna"], model.adata):
        if isinstance(container, AnnData):
            container.obs["cluster"] = pd.Categorical(clusters.astype(str))


def time_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    """Return the duration of the call to `function` in seconds, and its result."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def measure_time_and_memory(function: Callable[[], Any]) -> tuple[float, float]:
    """Return the duration of `function()` in seconds, and its peak increase in RSS in GB."""
    process, stop_event = psutil.Process(), threading.Event()
    rss_samples = [process.memory_info().rss]

    def sample_memory() -> None:
        while not stop_event.wait(0.02):
            rss_samples.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    seconds, _result = time_call(function)
    stop_event.set()
    return seconds, (max(*rss_samples, process.memory_info().rss) - rss_samples[0]) / 1e9


def run_in_subprocess(function: Any, *args: Any) -> Any:
    """Call `function` in a `forkserver` child, which does not inherit the parent's peak RSS."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as executor:
        return executor.submit(function, *args).result()


def print_machine() -> None:
    """Print the hardware and the library versions."""
    cpu = torch.cpu.get_capabilities()
    print(
        f"{cpu.get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads, "
        f"bf16: {bool(cpu.get('avx512_bf16'))}, CUDA: {torch.cuda.is_available()}; Python "
        f"{platform.python_version()}, torch {torch.__version__}, scvi-tools {scvi.__version__}"
    )


def print_row(label: str, *cells: object) -> None:
    """Print one row of a table."""
    formatted_cells = (
        f"{cell:.5g}" if isinstance(cell, float | np.floating) else str(cell) for cell in cells
    )
    print(f"{label:<52}" + "".join(f"{cell:>12}" for cell in formatted_cells), flush=True)


def print_table(title: str, columns: dict[str, dict[str, float]]) -> None:
    """Print a table with one column per method and one row per metric."""
    table = pd.DataFrame(columns)
    print_row(title, *table)
    for metric, values in table.iterrows():
        print_row(metric, *("-" if np.isnan(value) else float(f"{value:.5g}") for value in values))


def average_metrics(runs: Iterable[dict[str, float]]) -> dict[str, float]:
    """Average each metric over `runs`."""
    return pd.DataFrame(runs).mean().to_dict()
