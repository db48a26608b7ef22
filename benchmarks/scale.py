"""Fit and embed simulated cells from disk: 4,000 genes at 8% density, 200 proteins, 20 batches."""

import argparse
import resource
from pathlib import Path

import numpy as np
from common import CACHE_DIRECTORY, print_machine, print_table, run_in_subprocess, time_call
from fit import StepTimer
from mudata import MuData
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier

import totalvi as tv

SMALL_SIZE, LARGE_SIZE, HELD_OUT_SIZE = 100_000, 1_000_000, 20_000
TYPE_PROPORTIONS = [*(0.999 * 0.75 ** np.arange(11) / (0.75 ** np.arange(11)).sum()), 0.001]
RARE_TYPE = "type12"


def get_cache_path(n_cells: int) -> Path:
    """Return the path of the cached file with `n_cells` cells."""
    return CACHE_DIRECTORY / f"scale-{n_cells}.h5mu"


def write_files() -> None:
    """Write the held-out cells and the two sizes, sorted by batch and type. It takes 16 GB."""
    mdata = tv.datasets.simulate(
        LARGE_SIZE + HELD_OUT_SIZE,
        4_000,
        200,
        cell_types=TYPE_PROPORTIONS,
        n_batches=20,
        rna_depth=480,
    )
    mdata["prot"].layers.pop("true_signal"), mdata["prot"].layers.pop("true_background")
    print(f"Density: {mdata['rna'].X.nnz / np.prod(mdata['rna'].shape):.3f}")
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    obs = mdata["rna"].obs.reset_index(drop=True)
    for subset_obs in (obs[LARGE_SIZE:], obs[:SMALL_SIZE], obs[:LARGE_SIZE]):
        rows = subset_obs.sort_values(["batch", "cell_type"]).index.to_numpy()
        MuData({name: mdata[name][rows].copy() for name in mdata.mod}).write(
            get_cache_path(len(rows))
        )


def measure_fit(n_cells: int, backed: bool) -> dict[str, float]:
    """Fit and embed, and then score the held-out cells."""
    timer = StepTimer()

    def read_and_fit() -> tuple[tv.TOTALVI, MuData]:
        mdata = tv.io.read(get_cache_path(n_cells), backed=backed)
        options = {"callbacks": [timer], "enable_progress_bar": False}
        return tv.tl.fit(mdata, batch_key="batch", **options), mdata

    seconds, (model, mdata) = time_call(read_and_fit)
    # `ru_maxrss` is in KiB on Linux.
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    test = tv.io.read(get_cache_path(HELD_OUT_SIZE))
    classifier = KNeighborsClassifier(15).fit(
        mdata.obsm["X_totalvi"], mdata["rna"].obs["cell_type"] == RARE_TYPE
    )
    predicted = classifier.predict(model.get_latent_representation(test))
    return {
        "open, fit and embed, s": seconds,
        "peak memory, GB": peak_gigabytes,
        "steps": len(timer.seconds),
        "steps a second": 1 / np.mean(timer.seconds),
        "held-out negative ELBO": -float(model.get_elbo(test)),
        "held-out F1 of the type at 0.1%": f1_score(
            test["rna"].obs["cell_type"] == RARE_TYPE, predicted
        ),
    }


def main() -> None:
    """Run the benchmark."""
    runs = {
        "memory": (SMALL_SIZE, False),
        "disk": (SMALL_SIZE, True),
        "million": (LARGE_SIZE, True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="*", choices=runs, default=list(runs))
    selected_runs = parser.parse_args().runs
    if not get_cache_path(LARGE_SIZE).exists():
        run_in_subprocess(write_files)
    print_machine()
    print_table(
        "scale", {name: run_in_subprocess(measure_fit, *runs[name]) for name in selected_runs}
    )


if __name__ == "__main__":
    main()
