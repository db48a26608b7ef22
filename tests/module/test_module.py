import numpy as np
import pytest
import torch
from helpers import make_minibatch
from scipy import special, stats

from totalvi.module import DataDimensions, ModuleConfig, Noise, TotalVIModule
from totalvi.module._layers import DESIGN_GAIN

N_CELLS, N_GENES, N_PROTEINS = 12, 15, 4


def create_random_module(**overrides):
    options = {
        "n_latent": 3,
        "gene_dispersion": "gene",
        "protein_dispersion": "protein",
        "latent_distribution": "ln",
        "use_observed_lib_size": False,
        "recipe": "fast",
        "n_hidden": 8,
        "dropout_rate": 0.0,
    }
    torch.manual_seed(0)
    module = TotalVIModule(
        ModuleConfig(**options | overrides), DataDimensions(N_GENES, N_PROTEINS, [2], 0)
    )
    with torch.no_grad():
        for weights in [*module.parameters(), module.library_prior]:
            weights += 0.1 * torch.randn_like(weights)
    return module.eval()


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return {
        "rna": rng.poisson(1.5, (N_CELLS, N_GENES)),
        "protein": rng.poisson(6, (N_CELLS, N_PROTEINS)),
        "measured": rng.random((N_CELLS, N_PROTEINS)) < 0.7,
        "labels": rng.integers(2, size=(N_CELLS, 1)),
    }


def compute_normal_kl(mean, sd, prior_mean, prior_sd):
    return np.log(prior_sd / sd) + (sd**2 + (mean - prior_mean) ** 2) / (2 * prior_sd**2) - 0.5


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"shares_background": True},
        {"recipe": "paper"},
        {"latent_distribution": "normal", "use_observed_lib_size": True},
        {"gene_dispersion": "gene-batch", "protein_dispersion": "protein-batch"},
    ],
)
@torch.no_grad()
def test_elbo_and_importance_weight_match_paper_equations(arrays, overrides):
    module, cells = create_random_module(**overrides), make_minibatch(**arrays)
    shared = module.protein_decoder.shared
    if shared is not None:
        shared.is_control[-1] = True
    noise = Noise(*(torch.randn(N_CELLS, width) for width in (3, 1, N_PROTEINS)))
    encoded = module.inference(cells)
    decoded = module.generative(encoded, noise)
    batch, measured = arrays["labels"][:, 0], arrays["measured"]

    def get_mean_and_sd(normal):
        return normal.mean.numpy(), normal.log_sd.exp().numpy()

    def compute_nb_pmf(counts, mean, log_dispersions):
        dispersion = log_dispersions.exp().numpy()[batch % len(log_dispersions)]
        return stats.nbinom.pmf(counts, dispersion, dispersion / (dispersion + mean))

    protein = module.protein_decoder
    library_prior, shift = module.library_prior.numpy()[batch], 0
    if shared is not None:  # λ k(z, s), with λ = 1 for the control.
        inputs = np.hstack([decoded.protein.features, DESIGN_GAIN * np.eye(2)[batch]])
        binding = (
            inputs @ shared.nonspecific_binding.weight.numpy().T
            + shared.nonspecific_binding.bias.numpy()
        )
        shift = binding * np.append(np.exp(0.7 * np.tanh(shared.log_loading.numpy()[:-1])), 1)
        assert abs(shift).mean() > 0.05
    posteriors = [
        get_mean_and_sd(encoded.latent),
        get_mean_and_sd(encoded.log_library),
        get_mean_and_sd(decoded.protein.log_background.get_posterior()),
    ]
    priors = [
        (0, 1),
        (library_prior[:, :1], np.exp(library_prior[:, 1:])),
        (protein.prior_mean.numpy()[batch] + shift, protein.prior_log_sd.exp().numpy()[batch]),
    ]
    term_masks = [1, not module.config.use_observed_lib_size, measured]
    samples = [
        mean + sd * epsilon.numpy() for (mean, sd), epsilon in zip(posteriors, noise, strict=True)
    ]
    delta, log_library, log_beta = samples
    z = special.softmax(delta, axis=1) if module.config.latent_distribution == "ln" else delta
    library = np.exp(log_library) if term_masks[1] else arrays["rna"].sum(1, keepdims=True)
    rho = module.decode_frequencies(torch.tensor(z), encoded.conditioning).numpy()
    pi, alpha = (
        decoded.protein.background_logit.sigmoid().numpy(),
        decoded.protein.foreground_scale.numpy(),
    )
    background, foreground = (
        compute_nb_pmf(arrays["protein"], np.exp(log_beta) * scale, protein.log_dispersion)
        for scale in (1, alpha)
    )
    errors = [
        -np.log(compute_nb_pmf(arrays["rna"], library * rho, module.log_dispersion)).sum(1),
        -(np.log(pi * background + (1 - pi) * foreground) * measured).sum(1),
    ]
    divergences = [
        (compute_normal_kl(*q, *p) * mask).sum(1)
        for q, p, mask in zip(posteriors, priors, term_masks, strict=True)
    ]
    ratios = [
        ((stats.norm.logpdf(value, *p) - stats.norm.logpdf(value, *q)) * mask).sum(1)
        for value, q, p, mask in zip(samples, posteriors, priors, term_masks, strict=True)
    ]

    assert (alpha > (1 if module.config.recipe == "paper" else 3)).all()
    assert (pi[:, -1] == 1).all() == (shared is not None)
    np.testing.assert_allclose(rho.sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(
        torch.stack(module.compute_elbo_terms(cells, encoded, decoded)),
        errors + divergences,
        rtol=1e-4,
        atol=1e-4,
    )
    np.testing.assert_allclose(
        module.compute_log_importance_weight(cells, encoded, noise, decoded),
        sum(ratios) - sum(errors),
        rtol=1e-4,
    )
    np.testing.assert_allclose(
        module.loss(cells, encoded, decoded).loss, sum(errors + divergences).mean(), rtol=1e-4
    )


def test_loss_and_gradients_ignore_unmeasured_proteins(arrays):
    def compute_loss_and_gradients(protein):
        module = create_random_module()
        loss = module(make_minibatch(**arrays | {"protein": protein})).loss
        return [loss, *torch.autograd.grad(loss, list(module.parameters()))]

    expected = compute_loss_and_gradients(arrays["protein"])
    torch.testing.assert_close(
        compute_loss_and_gradients(np.where(arrays["measured"], arrays["protein"], 999)), expected
    )
    assert (
        compute_loss_and_gradients(np.where(arrays["measured"], 999, arrays["protein"]))[0]
        != expected[0]
    )
