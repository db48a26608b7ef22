import numpy as np
import pytest
import torch
from helpers import TRAIN_OPTIONS, copy_with_value, create_model, get_outputs
from lightning.pytorch import Callback

import totalvi as tv

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


CUDA_OPTIONS = {"accelerator": "cuda", "enable_progress_bar": False}


class ForbidSynchronization(Callback):
    """Raise if a step synchronizes the host with the device."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.current_epoch else "default")

    def on_train_batch_end(self, *_):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = on_train_batch_end


@pytest.fixture
def mosaic_mdata(mdata):
    """Batches with different panels, which enable the adversary and both kinds of masking."""
    return copy_with_value(
        mdata, "prot", (mdata["rna"].obs["batch"] == "batch2").to_numpy(), 0, np.nan
    )


def fit_on_cuda(mdata, config=None, max_epochs=6, **options):
    model = create_model(mdata, **config or {})
    model.train(max_epochs, batch_size=50, **CUDA_OPTIONS, **options)
    return model


@requires_cuda
@pytest.mark.parametrize(
    "config", [{}, {"recipe": "paper"}, {"gene_dispersion": "gene-batch", "dropout_rate": 0}]
)
def test_cuda_fit_is_deterministic(mosaic_mdata, config):
    first, second = (get_outputs(fit_on_cuda(mosaic_mdata, config)) for _ in range(2))
    np.testing.assert_array_equal(first, second)


@requires_cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_cuda_reference_and_query_steps_do_not_synchronize(mosaic_mdata):
    reference = fit_on_cuda(mosaic_mdata, callbacks=[ForbidSynchronization()])
    query = mosaic_mdata["rna"].copy()
    query.obs["batch"] = "new"
    mapped = tv.tl.map_query(reference, query, callbacks=[ForbidSynchronization()], **CUDA_OPTIONS)
    np.testing.assert_allclose(
        mapped.get_latent_representation(mosaic_mdata),
        reference.get_latent_representation(),
        atol=1e-6,
    )


@requires_cuda
def test_cuda_queries_match_cpu(mosaic_mdata, tmp_path):
    cuda_model = fit_on_cuda(mosaic_mdata)
    cuda_model.save(tmp_path)
    cpu_model = tv.TOTALVI.load(tmp_path, mosaic_mdata, accelerator="cpu")
    np.testing.assert_allclose(
        get_outputs(cuda_model), get_outputs(cpu_model), rtol=1e-3, atol=1e-5
    )
    assert float(cuda_model.get_elbo()) == pytest.approx(float(cpu_model.get_elbo()), rel=1e-5)


def test_cpu_fit_does_not_initialize_cuda(mdata, monkeypatch):
    def raise_on_initialization(*_):
        raise AssertionError("CUDA was initialized")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in ("_lazy_init", "_lazy_call"):
        for module in (torch.cuda, torch.cuda.random):
            monkeypatch.setattr(module, name, raise_on_initialization)
    model = tv.tl.fit(mdata, max_epochs=1, **TRAIN_OPTIONS | {"accelerator": "cpu"})
    assert model.device.type == "cpu"
