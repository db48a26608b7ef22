"""Time a default fit against scvi-tools', and print the ratio with the quality metrics."""

import argparse
import time
from typing import Any

import numpy as np
import pandas as pd
from common import (
    Dataset,
    ScviTOTALVI,
    load_dataset,
    load_or_fit_scvi,
    print_machine,
    print_row,
    set_up_scvi,
    time_call,
)
from lightning.pytorch import Callback
from quality import compute_quality_metrics
from scvi.model._utils import get_max_epochs_heuristic

import totalvi as tv

SCVI_TIMED_EPOCHS = 10


class StepTimer(Callback):
    """Time the training steps, including data loading and excluding validation."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        """Start the timer."""
        self.last_time = time.perf_counter()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        """Record the duration of a step."""
        self.last_time, previous_time = time.perf_counter(), self.last_time
        self.seconds.append(self.last_time - previous_time)


def time_scvi(data: Dataset, n_epochs: int, n_timed_epochs: int) -> dict[str, float]:
    """Return scvi-tools' fit time, extrapolated from `n_timed_epochs` to `n_epochs`."""
    timer = StepTimer()
    constructor_seconds, model = time_call(ScviTOTALVI, set_up_scvi(data))
    seconds, _ = time_call(
        model.train, n_timed_epochs, callbacks=[timer], enable_progress_bar=False
    )
    return {
        "fit, s": constructor_seconds + seconds / n_timed_epochs * n_epochs,
        "step, ms": 1e3 * np.mean(timer.seconds),
        "epochs": n_epochs,
    }


def benchmark_totalvi(
    data: Dataset, seed: int, bf16: bool | None, **config: Any
) -> dict[str, float]:
    """Return the times and the quality of one fit."""
    timer = StepTimer()
    tv.TOTALVI.setup_mudata(data.train, batch_key=data.batch_key)
    constructor_seconds, model = time_call(tv.TOTALVI, data.train, seed=seed, **config)
    seconds, _ = time_call(model.train, bf16=bf16, callbacks=[timer], enable_progress_bar=False)
    times = {"fit, s": constructor_seconds + seconds, "step, ms": 1e3 * np.mean(timer.seconds)}
    return (
        times | {"epochs": len(model.history["elbo_train"])} | compute_quality_metrics(model, data)
    )


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="pbmc10k, marrow97, reap48 or simulated-N")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--bf16", action=argparse.BooleanOptionalAction, help="default: if the CPU has it"
    )
    parser.add_argument("--observed-library", action="store_true")
    parser.add_argument("--scvi-epochs", type=int, default=SCVI_TIMED_EPOCHS, help="epochs to time")
    parser.add_argument(
        "--no-scvi-fit",
        action="store_true",
        help="skip scvi-tools' full fit; assume that it runs to its epoch limit",
    )
    arguments = parser.parse_args()
    data = load_dataset(arguments.data)
    print_machine()

    config = {"use_observed_lib_size": arguments.observed_library}
    totalvi_metrics = pd.DataFrame(
        [benchmark_totalvi(data, seed, arguments.bf16, **config) for seed in range(arguments.seeds)]
    )
    if arguments.no_scvi_fit:
        scvi_metrics = time_scvi(
            data, get_max_epochs_heuristic(data.train.n_obs), arguments.scvi_epochs
        )
    else:
        scvi_model = load_or_fit_scvi(data)
        scvi_metrics = time_scvi(
            data, len(scvi_model.history["elbo_train"]), arguments.scvi_epochs
        ) | compute_quality_metrics(scvi_model, data)

    print_row(data.name, "scvi-tools", "ours, mean", "lowest", "highest", "ratio")
    for metric, values in totalvi_metrics.items():
        ratio = (
            f"{scvi_metrics[metric] / values.mean():.1f}x"
            if metric in ("fit, s", "step, ms")
            else ""
        )
        print_row(
            metric, scvi_metrics.get(metric, "-"), values.mean(), values.min(), values.max(), ratio
        )


if __name__ == "__main__":
    main()
