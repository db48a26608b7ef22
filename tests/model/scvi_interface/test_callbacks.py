import numpy as np
import pytest
from helpers import TRAIN_OPTIONS, create_model, get_outputs
from lightning.pytorch.callbacks import EarlyStopping
from scvi.train import SaveCheckpoint

import totalvi as tv


@pytest.mark.parametrize("load_best", [False, True])
def test_save_checkpoint_saves_and_restores_the_best_model(mdata, tmp_path, load_best):
    # With mode="max" the best epoch is the first, whose loss is the highest.
    checkpoint = SaveCheckpoint(tmp_path, mode="max", load_best_on_end=load_best)
    model = create_model(mdata)
    model.train(3, callbacks=[checkpoint], **TRAIN_OPTIONS)
    assert "epoch=0" in checkpoint.best_model_path
    best_model = tv.TOTALVI.load(checkpoint.best_model_path, mdata)
    assert np.allclose(get_outputs(best_model), get_outputs(model), rtol=1e-3) is load_best
    assert checkpoint.load_best_on_end is load_best


@pytest.mark.parametrize("metric", ["validation_loss", "train_loss", "elbo_train"])
def test_callbacks_can_monitor_the_metrics_of_scvi_tools(mdata, metric):
    model = create_model(mdata)
    stopping = EarlyStopping(metric, 1e6, 2, check_on_train_epoch_end="train" in metric)
    with pytest.warns(UserWarning, match="stopped after"):
        model.train(10, callbacks=[stopping], **TRAIN_OPTIONS)
    assert len(model.history[metric]) < 10
