import pytest
from helpers import TRAIN_OPTIONS, create_model


def test_bf16_fit_approximates_float32_elbo(mdata):
    models = {bf16: create_model(mdata) for bf16 in (True, False)}
    for bf16, model in models.items():
        model.train(25, bf16=bf16, **TRAIN_OPTIONS)
    bf16_elbo, float32_elbo = (float(model.get_elbo()) for model in models.values())
    assert bf16_elbo != float32_elbo
    assert bf16_elbo == pytest.approx(float32_elbo, rel=0.005)
