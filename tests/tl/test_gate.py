import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import fit_model, make_mudata
from hypothesis import given
from hypothesis import strategies as st
from mudata import MuData

import totalvi as tv
from totalvi.tl._common.thresholds import estimate_thresholds

NAMES = ["CD3_TotalSeqB", "CD4", "CD8a", "HLA-DR"]
LEVELS = np.random.default_rng(0).integers(0, 2, (200, 4)) * 50.0
CD3, CD4, CD8, DR = LEVELS.T > 0


def create_panel():
    protein = AnnData(pd.DataFrame(LEVELS + 1, map("c{}".format, range(200)), NAMES))
    protein.layers["denoised"], protein.layers["foreground"] = LEVELS.copy(), LEVELS / 50
    protein.obs["sample"] = np.repeat(["s1", "s2"], 100)
    return MuData({"prot": protein})


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("CD3+ CD4+ CD8-", CD3 & CD4 & ~CD8),
        ("CD3+CD4-CD8+", CD3 & ~CD4 & CD8),
        ("CD3- HLA-DR-", ~CD3 & ~DR),
        ("CD3\u2212, HLA-DR\u207a", ~CD3 & DR),
        ("CD3+ CD4+ | CD8+", (CD3 & CD4) | CD8),
        ("CD3+ and not (CD4+ or CD8+)", CD3 & ~(CD4 | CD8)),
        ("CD4>=50 & CD8a < 1", CD4 & ~CD8),
    ],
)
def test_gate_evaluates_expression(expression, expected):
    mdata = create_panel()
    tv.tl.gate(mdata, {"gate": expression})
    np.testing.assert_array_equal(mdata.obs["gate"].notna(), expected)


def test_nested_gates_count_by_parent_and_label_the_innermost(tmp_path):
    mdata = create_panel()
    gates = {"T": "CD3+", "CD4 T": "T CD4+", "CD8 T": "T & CD8+"}
    table = tv.tl.gate(mdata, gates).set_index(["gate", "sample"])
    row = table.loc["CD4 T", "s2"]
    assert (row["parent"], row["n_parent"]) == ("T", CD3[100:].sum())
    assert row["percent_of_parent"] == pytest.approx(100 * CD4[100:][CD3[100:]].mean())
    expected = np.select([~CD3, CD4 == CD8, CD4], ["none", "T", "CD4 T"], "CD8 T")
    mdata.write(tmp_path / "gated.h5mu")
    labels = mudata.read_h5mu(tmp_path / "gated.h5mu").obs["gate"]
    assert labels.astype(object).fillna("none").tolist() == expected.tolist()


def test_cell_that_lacks_a_deciding_protein_is_not_counted():
    mdata = create_panel()
    mdata["prot"].layers["denoised"][:100, 1] = np.nan
    table = tv.tl.gate(mdata, {"gate": "CD3+ CD4-"}).set_index("sample")
    assert table.loc["s1", ["n_cells", "n_parent"]].tolist() == [0, (~CD3[:100]).sum()]


@pytest.mark.parametrize(
    ("expression", "pattern"),
    [
        ("CD3", "Follow 'CD3' with"),
        ("CD33+", "Available: .CD3"),
        ("(CD3+", "not closed"),
        ("CD3+ |", "the end"),
    ],
)
def test_invalid_expression_names_the_cause_and_writes_nothing(expression, pattern):
    mdata = create_panel()
    with pytest.raises(ValueError, match=pattern):
        tv.tl.gate(mdata, {"valid": "CD4+", "invalid": expression})
    assert "gate" not in mdata.obs


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=30))
def test_threshold_has_the_fewest_errors_of_any_cut(pairs):
    values, calls = (
        pd.DataFrame({"p": column}, dtype=float) for column in zip(*pairs, strict=True)
    )
    threshold = estimate_thresholds(values, calls, pd.Series("b", values.index)).loc["b", "p"]
    errors = [((values > cut) != calls)["p"].sum() for cut in (threshold, *range(-1, 7))]
    assert errors[0] == min(errors)


def test_gates_of_a_fit_match_the_truth_and_the_plot_and_serve_as_labels(model, mdata):
    tv.tl.denoise(model, mdata)
    thresholds = {"protein2": {"batch1": 1e6}}
    gates = {"A": "protein1+", "not A": "protein1-", "B": "A protein2+"}
    tv.tl.gate(mdata, gates, thresholds=thresholds)
    is_a, _, is_b = mdata.obsm["gate"].T
    assert (is_a == (mdata["prot"].layers["foreground"][:, 0] > 0.5)).mean() > 0.98
    assert not is_b[mdata["rna"].obs["batch"] == "batch1"].any()
    ax = tv.pl.gating(model, "protein1", "protein2", mdata=mdata)
    assert ax.texts[-1].get_text() == f"{is_b.mean():.1%}"
    assert np.log1p(1e6) in [line.get_ydata()[0] for line in ax.lines]
    labeled = make_mudata(mdata["rna"], mdata["prot"])
    labeled.obs["gate"] = mdata.obs["gate"]
    assert {"A", "not A"} & set(fit_model(labeled, {"labels_key": "gate"}).predict())
