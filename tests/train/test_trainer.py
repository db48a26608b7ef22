import gc
import signal
import weakref

import numpy as np
import pytest
from helpers import TRAIN_OPTIONS, create_model, fit_model, get_outputs, make_mudata

import totalvi as tv


def test_sigint_leaves_usable_model_and_restores_handler(mdata, tmp_path, interrupt_at_step):
    model, handler = create_model(mdata), signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(UserWarning, match="stopped after 5 of 80 steps"):
        model.train(20, callbacks=[interrupt_at_step(5)], **TRAIN_OPTIONS)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    model.save(tmp_path)
    loaded = tv.TOTALVI.load(tmp_path, mdata)
    assert loaded.stopped_early
    assert np.isfinite(get_outputs(model)).all()
    np.testing.assert_array_equal(get_outputs(loaded), get_outputs(model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_epochs": 0}, "positive"),
        ({"train_size": 90}, "must be a fraction"),
        ({"train_size": 1, "early_stopping": True}, "requires validation cells"),
        ({"external_indexing": [[0, 1], [1]]}, "duplicate entries"),
        ({"accelerator": "cpus"}, "Did you mean 'cpu'"),
        ({"accumulate_grad_batches": 2}, "Unknown argument of `train`"),
        ({"early_stoping": True}, "Did you mean 'early_stopping'"),
        ({"devices": 0}, "Invalid `devices`=0"),
    ],
)
def test_train_rejects_invalid_arguments(mdata, arguments, message):
    with pytest.raises(ValueError, match=message):
        create_model(mdata).train(**arguments)


def test_data_is_garbage_collected_with_model(mdata):
    data = make_mudata(mdata["rna"], mdata["prot"])
    model = fit_model(data)
    weak_references = [weakref.ref(data), weakref.ref(model.adata_manager.adata)]
    del data, model
    gc.collect()
    assert [reference() for reference in weak_references] == [None, None]


def test_single_device_fit_runs_in_multi_task_slurm_job(mdata, monkeypatch):
    for name, value in {"NTASKS": "8", "JOB_NAME": "fit", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert tv.tl.fit(mdata, max_epochs=1, **TRAIN_OPTIONS).is_trained
