import gc

import numpy as np
import pytest
import scvi
import torch
from helpers import TRAIN_OPTIONS, copy_with_value, create_model, fit_model, get_outputs
from lightning.pytorch import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import totalvi as tv
from totalvi.train import to_minibatch


def test_history_records_elbo_and_kl_weight(model):
    history = model.history
    assert history["kl_weight"].iloc[0, 0] < 0.01
    assert history["kl_weight"].iloc[-1, 0] == 1
    assert history["elbo_validation"].index[-1] == history["elbo_train"].index[-1]
    assert history["elbo_validation"].iloc[-1, 0] < history["elbo_validation"].iloc[0, 0]
    for stage in ("train", "validation"):
        elbo = model.get_elbo(indices=getattr(model, f"{stage}_indices"))
        assert history[f"elbo_{stage}"].iloc[-1, 0] == pytest.approx(-float(elbo), rel=0.015)
    assert sorted([*model.train_indices, *model.validation_indices]) == list(range(240))


def test_second_train_call_extends_history(mdata):
    model = fit_model(mdata)
    model.train(2, **TRAIN_OPTIONS)
    assert list(model.history["elbo_train"].index) == [0, 1, 2, 3, 4]


def test_seed_determines_model_and_global_rng_state_is_unchanged(mdata, monkeypatch):
    torch.manual_seed(5)
    state = torch.get_rng_state()
    first_model = fit_model(mdata, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(6)
    assert not np.allclose(get_outputs(fit_model(mdata, seed=2)), get_outputs(first_model))
    monkeypatch.setattr(scvi.settings, "_seed", 1)
    np.testing.assert_array_equal(get_outputs(fit_model(mdata)), get_outputs(first_model))


def test_nonfinite_loss_raises_with_cause_and_restores_model(mdata, call_at_step):
    model = fit_model(mdata)
    expected = get_outputs(model)
    inject_nan = call_at_step(
        2, lambda plan: plan.module.protein_decoder.prior_mean.data.fill_(torch.nan)
    )
    with pytest.raises(
        FloatingPointError, match=r"step 3, in the protein likelihood: .*prior_mean"
    ):
        model.train(5, callbacks=[inject_nan], **TRAIN_OPTIONS)
    with pytest.raises(FloatingPointError, match="learning rate below lr=1000"):
        model.train(20, lr=1e3, **TRAIN_OPTIONS)
    np.testing.assert_array_equal(get_outputs(model), expected)


def test_tensor_count_does_not_grow_with_epochs(mdata):
    tensor_counts = []

    class CountTensors(Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch in (9, 41):
                gc.collect()
                tensor_counts.append(
                    sum(type(instance) is torch.Tensor for instance in gc.get_objects())
                )

    create_model(mdata).train(42, callbacks=[CountTensors()], **TRAIN_OPTIONS)
    assert tensor_counts[1] <= tensor_counts[0]


class ForbidFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        assert not any(leaf.is_meta and leaf.dtype == torch.float64 for leaf in tensors), function
        return result


@pytest.mark.parametrize("is_query", [False, True])
def test_training_step_uses_no_host_reads_or_float64(mdata, model, is_query):
    """PyTorch's meta device has no values, so reading a value fails, as does mixing devices."""
    plans = []

    class RecordPlan(Callback):
        def on_train_start(self, _trainer, plan):
            plans.append(plan)

    mdata = copy_with_value(mdata, "prot", slice(80), slice(3), np.nan)
    if is_query:
        mdata["rna"].obs["batch"] = "new"
    model = tv.TOTALVI.load_query_data(mdata, model) if is_query else create_model(mdata)
    model.train(1, adversarial_weight=1, callbacks=[RecordPlan()], **TRAIN_OPTIONS)
    meta = torch.device("meta")
    plan = plans[0].to(meta)
    plan.on_fit_start()
    with ForbidFloat64():
        cells = to_minibatch(model._get_cells().read_rows(np.arange(32)), meta)
        scalar = torch.ones((), device=meta)
        plan.compute_training_loss(cells, scalar, scalar).loss.backward()
    encoder = [plan.module.encoder, *plan.module.query_encoders][-1]
    assert all(weights.grad.is_meta for weights in encoder.parameters())
