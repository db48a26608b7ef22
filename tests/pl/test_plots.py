"""Behavior that all plotting functions share."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import totalvi as tv
from totalvi import pl

DESIGN = {"condition_key": "condition", "donor_key": "donor", "groupby": "cell_type"}


def score_neighborhoods(fit):
    fit.model.differential_abundance(fit.mdata, sample_key="donor")
    return [fit.mdata]


OPTIONS = {
    "neighborhood_abundance": {"condition_key": "condition", "sample_key": "donor", "case": "case"}
}
ARGUMENT_FACTORIES = {
    "compare_conditions": lambda fit: [tv.tl.compare_conditions(fit.model, **DESIGN, min_cells=3)],
    "differential_abundance": lambda fit: [tv.tl.differential_abundance(fit.mdata, **DESIGN)],
    "neighborhood_abundance": score_neighborhoods,
    "history": lambda fit: [fit.model],
    "foreground": lambda fit: [fit.model, fit.name],
    "distributions": lambda fit: [fit.model, fit.name],
    "gating": lambda fit: [fit.model, fit.name, "protein2"],
    "antibody_qc": lambda fit: [tv.tl.antibody_qc(fit.model, inplace=False)],
    "embedding": lambda fit: [fit.mdata, "cell_type"],
    "composition": lambda fit: [fit.mdata, "cell_type", "batch"],
    "markers": lambda fit: [fit.model, fit.de],
    "volcano": lambda fit: [fit.de, fit.name],
    "fold_changes": lambda fit: [fit.de, fit.name],
    "imputation": lambda fit: [fit.mdata["prot"].to_df() + 1, fit.mdata["prot"].to_df()],
    "integration": lambda fit: [{fit.name: {"latent_mixing": 0, "feature_retention": 1}}],
    "measurement_mixing": lambda fit: [{fit.name: pd.Series([0.2, 0.9])}],
    "correlations": lambda fit: [fit.model.get_feature_correlation_matrix(gene_list=[])],
    "trends": lambda fit: [tv.tl.trends(fit.model, along=0)],
    "archetypes": lambda fit: [tv.tl.archetypes(fit.model, min_score=0, inplace=False)],
    "archetype_proteins": lambda fit: [tv.tl.archetypes(fit.model, inplace=False)],
    "predictive_check": lambda fit: [
        tv.tl.predictive_check(fit.model, n_samples=5, per_feature=True)
    ],
}


@pytest.mark.parametrize("name", pl.__all__)
def test_plot_draws_only_on_ax_and_escapes_names(name, markup_fit):
    expected_style, (figure, (ax, other_ax)) = dict(plt.rcParams), plt.subplots(1, 2, dpi=30)
    assert (
        getattr(pl, name)(*ARGUMENT_FACTORIES[name](markup_fit), **OPTIONS.get(name, {}), ax=ax)
        is ax
    )
    figure.canvas.draw()  # Fails on a name that is parsed as mathtext.
    assert ax.has_data()
    assert not other_ax.has_data()
    assert plt.get_fignums() == [figure.number]
    assert dict(plt.rcParams) == expected_style


@pytest.mark.parametrize("name", pl.__all__)
def test_plot_uses_the_palette(name, markup_fit):
    ax = plt.figure(dpi=40).subplots()
    arguments, options = ARGUMENT_FACTORIES[name](markup_fit), OPTIONS.get(name, {})
    getattr(pl, name)(*arguments, **options, palette=["#FF00FF"], ax=ax)
    ax.figure.canvas.draw()
    red, green, blue, _ = np.asarray(ax.figure.canvas.buffer_rgba()).T.astype(int)
    assert ((red == blue) & (red > green + 20)).any()


def test_plot_rejects_invalid_input_without_creating_figure(markup_fit):
    model, de = markup_fit.model, markup_fit.de
    for call, pattern in [
        (lambda: pl.volcano(de), "Choose one of"),
        (lambda: pl.antibody_qc(de), "tl.antibody_qc"),
        (lambda: pl.foreground(model, "protien2"), "Did you mean 'protein2'"),
        (lambda: pl.history(model, "loss"), "Choose among"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            call()
    assert not plt.get_fignums()
