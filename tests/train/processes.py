"""A script for `test_processes.py`: Lightning starts a second process by rerunning it."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch

import totalvi as tv

torch.set_num_threads(1)
task, output_directory = sys.argv[1], Path(sys.argv[2])
mdata = tv.datasets.simulate(600, 60, 8, cell_types=4)
OPTIONS = {"batch_key": "batch", "accelerator": "cpu", "enable_progress_bar": False}


def run_ddp_fit():
    """Fit in two processes with the adversary, resume that fit, and map a query."""
    options = OPTIONS | {
        "devices": 2,
        "adversarial_weight": 1,
        "checkpoint": output_directory / "fit.ckpt",
    }
    model, resumed = (tv.tl.fit(mdata, max_epochs=20, **options) for _ in range(2))
    model.save(output_directory / "model")
    query = mdata["rna"].copy()
    query.obs["batch"] = "new"
    mapped = tv.tl.map_query(model, query, devices=2, max_epochs=2, accelerator="cpu")
    latent = [fitted_model.get_latent_representation() for fitted_model in (model, resumed, mapped)]
    np.save(output_directory / f"rank{torch.distributed.get_rank()}.npy", latent)


def run_forked_fit():
    tv.tl.fit(mdata, max_epochs=2, devices=2, strategy="ddp_fork", **OPTIONS).save(
        output_directory / "model"
    )


def run_and_kill(delay_seconds, function):
    if not (child_pid := os.fork()):
        function()
        os._exit(0)
    time.sleep(delay_seconds)
    os.kill(child_pid, signal.SIGKILL)
    return os.WIFSIGNALED(os.waitpid(child_pid, 0)[1])


def run_killed_fits_and_saves():
    """Send SIGKILL at random times to a fit, and then to repeated saves."""
    rng, options = np.random.default_rng(0), OPTIONS | {"max_epochs": 15}
    uninterrupted = tv.tl.fit(mdata, **options)
    expected, checkpoint_path = (
        uninterrupted.get_latent_representation(),
        output_directory / "fit.ckpt",
    )
    n_kills = 0
    while run_and_kill(
        rng.uniform(0.2, 0.6 + 0.1 * n_kills),
        lambda: tv.tl.fit(mdata, checkpoint=checkpoint_path, **options),
    ):
        n_kills += 1
    assert n_kills
    resumed = tv.tl.fit(mdata, checkpoint=checkpoint_path, **options)
    np.testing.assert_array_equal(resumed.get_latent_representation(), expected)

    def save_repeatedly():
        while True:
            uninterrupted.save(output_directory, overwrite=True)

    uninterrupted.save(output_directory)
    for delay_seconds in rng.uniform(0.01, 0.05, 10):
        assert run_and_kill(delay_seconds, save_repeatedly)
        latent = tv.TOTALVI.load(
            output_directory, mdata, accelerator="cpu"
        ).get_latent_representation()
        np.testing.assert_array_equal(latent, expected)


{"ddp": run_ddp_fit, "ddp_fork": run_forked_fit, "sigkill": run_killed_fits_and_saves}[task]()
