import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TRAIN_OPTIONS, create_model

import totalvi as tv

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="Requires fork or resource limits"
)


def run_script(task, output_directory):
    script = Path(__file__).with_name("processes.py")
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [sys.executable, script, task, output_directory], check=True, timeout=240, env=environment
    )


@requires_linux
def test_ddp_ranks_are_equal_and_approximate_single_process_fit(tmp_path):
    run_script("ddp", tmp_path)
    rank0_latents, rank1_latents = (np.load(tmp_path / f"rank{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(rank0_latents, rank1_latents)
    np.testing.assert_array_equal(rank0_latents[0], rank0_latents[1])
    mdata = tv.datasets.simulate(600, 60, 8, cell_types=4)
    ddp_model = tv.TOTALVI.load(tmp_path / "model", mdata)
    single_process_model = tv.tl.fit(
        mdata, batch_key="batch", max_epochs=20, adversarial_weight=1, **TRAIN_OPTIONS
    )
    assert float(ddp_model.get_elbo()) == pytest.approx(
        float(single_process_model.get_elbo()), rel=0.005
    )
    assert ddp_model.history["elbo_validation"].index.equals(
        single_process_model.history["elbo_validation"].index
    )
    assert "adversarial_weight" in ddp_model.history


@requires_linux
def test_ddp_fork_returns_weights_and_history_to_parent(tmp_path):
    run_script("ddp_fork", tmp_path)
    model = tv.TOTALVI.load(tmp_path / "model")
    assert (model.is_trained, model.stopped_early) == (True, False)
    assert len(model.history["elbo_train"]) == 2


@requires_linux
def test_sigkill_leaves_checkpoints_and_saved_models_valid(tmp_path):
    run_script("sigkill", tmp_path)
    assert tv.TOTALVI.load(tmp_path).is_trained


@requires_linux
@pytest.mark.parametrize("artifact", ["model", "checkpoint", "denoised"])
def test_write_to_full_disk_raises_and_leaves_no_files(artifact, model, mdata, tmp_path):
    import resource

    write_artifact = {
        "model": lambda: model.save(tmp_path),
        "checkpoint": lambda: create_model(mdata).train(
            1, checkpoint=tmp_path / "a.ckpt", **TRAIN_OPTIONS
        ),
        "denoised": lambda: tv.tl.write_denoised(model, tmp_path / "a.h5mu"),
    }[artifact]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (120_000, limits[1]))
    try:
        with pytest.raises(OSError, match="Insufficient disk space"):
            write_artifact()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
