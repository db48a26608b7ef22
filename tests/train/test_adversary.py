import numpy as np
import pytest
import torch
from helpers import (
    TRAIN_OPTIONS,
    compute_knn_accuracy,
    copy_with_value,
    create_model,
    subset_mudata,
)
from scipy import stats

import totalvi as tv
from totalvi.train._adversary import Adversary


def fit_and_get_adversarial_weights(mdata, setup=None, **options):
    model = create_model(mdata, setup)
    model.train(5, **TRAIN_OPTIONS, **options)
    return model.history.get("adversarial_weight")


def test_adversary_is_enabled_for_different_panels_with_decaying_or_constant_weight(mdata):
    mosaic_mdata = copy_with_value(
        mdata, "prot", (mdata["rna"].obs["batch"] == "batch2").to_numpy(), 0, np.nan
    )
    decaying_weights = fit_and_get_adversarial_weights(mosaic_mdata)["adversarial_weight"]
    assert decaying_weights.is_monotonic_decreasing
    assert (decaying_weights.iloc[0] > 0.9, decaying_weights.iloc[-1]) == (True, 0)
    assert fit_and_get_adversarial_weights(mosaic_mdata, adversarial_classifier=False) is None
    assert fit_and_get_adversarial_weights(mdata) is None
    assert (fit_and_get_adversarial_weights(mdata, adversarial_weight=2.5) == 2.5).all(axis=None)
    assert fit_and_get_adversarial_weights(mdata, {}, adversarial_classifier=True) is None
    with pytest.raises(ValueError, match="must be finite and non-negative"):
        fit_and_get_adversarial_weights(mdata, adversarial_weight=-1)


def test_adversary_losses_have_disjoint_gradients_and_minimum_at_batch_fractions(model):
    adversary, batch = Adversary(model.module.config, 2), torch.tensor([0, 0, 0, 1])
    z = torch.rand(4, 20).requires_grad_()
    output_layer = adversary.classifier[-1]
    for loss, expected_has_gradient in zip(
        adversary(z, batch), ([False, True], [True, False]), strict=True
    ):
        gradients = torch.autograd.grad(loss, [z, output_layer.weight], allow_unused=True)
        assert [gradient is not None for gradient in gradients] == expected_has_gradient
    assert adversary(z, batch)[1] > stats.entropy([3, 1])
    with torch.no_grad():
        output_layer.weight.zero_()
        output_layer.bias.copy_(torch.tensor([3.0, 1.0]).log())
        assert adversary(z, batch)[1] == pytest.approx(stats.entropy([3, 1]))


def test_adversary_keeps_batch_specific_cell_type_separate(experiment):
    obs = experiment["rna"].obs
    is_batch1, is_batch2 = obs["batch"] == "batch1", obs["batch"] == "batch2"
    mdata = tv.io.concat(
        {
            "a": subset_mudata(experiment, is_batch1, proteins=slice(8)),
            "b": subset_mudata(
                experiment, is_batch2 & (obs["cell_type"] != "type3"), proteins=slice(4, 12)
            ),
        }
    )
    cell_types, batch = mdata["rna"].obs["cell_type"], mdata.obs["batch"]
    is_batch_specific_type, is_batch_a = (
        (cell_types == "type3").to_numpy(),
        (batch == "a").to_numpy(),
    )
    latent = tv.tl.fit(mdata, batch_key="batch", **TRAIN_OPTIONS).get_latent_representation()
    assert (
        compute_knn_accuracy(
            latent[::2], is_batch_specific_type[::2], latent[1::2], is_batch_specific_type[1::2]
        )
        > 0.99
    )
    assert (
        compute_knn_accuracy(
            latent[is_batch_a], cell_types[is_batch_a], latent[~is_batch_a], cell_types[~is_batch_a]
        )
        > 0.95
    )


def test_adversary_gradient_mixes_batches(model):
    torch.manual_seed(0)
    adversary, batch = Adversary(model.module.config, 2), torch.arange(200) % 2
    shift, points = torch.tensor(0.05, requires_grad=True), 0.05 + 0.02 * torch.randn(200, 20)
    optimizer = torch.optim.Adam(
        [{"params": adversary.parameters()}, {"params": shift, "lr": 3e-4}], 8e-3
    )

    def compute_mixing():
        return tv.metrics.latent_mixing(
            (points + batch[:, None] * shift).detach(), batch.numpy(), n_neighbors=30
        )

    initial_mixing = compute_mixing()
    for _ in range(200):
        optimizer.zero_grad()
        sum(adversary(points + batch[:, None] * shift, batch)).backward()
        optimizer.step()
    assert initial_mixing < -0.6 < -0.2 < compute_mixing()


def test_adversary_affects_model_only_through_its_weight(mdata):
    zero_weight_latent, small_weight_latent, large_weight_latent = (
        tv.tl.fit(
            mdata, batch_key="batch", max_epochs=3, adversarial_weight=weight, **TRAIN_OPTIONS
        ).get_latent_representation()
        for weight in (0, 1e-9, 5)
    )
    assert (
        np.abs(small_weight_latent - zero_weight_latent).max()
        < 1e-4
        < 1e-3
        < np.abs(large_weight_latent - zero_weight_latent).max()
    )
