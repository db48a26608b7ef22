"""Complete workflows, through the command and in Python."""

import json
from html.parser import HTMLParser
from operator import attrgetter

import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata import AnnData
from files import make_count_table, write_h5
from helpers import to_dense_frame
from sklearn.metrics import adjusted_rand_score

import totalvi as tv
from totalvi.cli import main

MARKUP, FORMULA = "<script>x</script>", "=1+1"


class PageParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.links, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_demo_writes_consistent_data_and_model_and_does_not_overwrite(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--cells", "150", "--n-top-genes", "60"]) == 0
    mdata = mudata.read_h5mu(tmp_path / "demo.h5mu")
    model = tv.TOTALVI.load(tmp_path / "model", mdata)
    np.testing.assert_array_equal(model.get_latent_representation(), mdata.obsm["X_totalvi"])
    np.testing.assert_array_equal(
        model.get_protein_foreground_probability(), mdata["prot"].layers["foreground"]
    )

    expected_bytes = (tmp_path / "demo.h5mu").read_bytes()
    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "Pass --overwrite" in capsys.readouterr().err
    assert (tmp_path / "demo.h5mu").read_bytes() == expected_bytes


@pytest.fixture
def samples(tmp_path):
    """Two Cell Ranger files with the same barcodes, and different antibody spellings and panels."""
    simulated, paths = tv.datasets.simulate(400, 80, 8, cell_types=[1, 1, 1], seed=1), []
    for index, names in enumerate((["CD3_TotalSeqB", "CD19"], ["ADT_CD3", "CD14"])):
        rows = (simulated["rna"].obs["batch"] == f"batch{index + 1}").to_numpy()
        rna, protein = (simulated[name][rows].to_df() for name in ("rna", "prot"))
        protein.columns = [*names, MARKUP, FORMULA, "HLA-A/B/C", "p5", "p6", "IgG1_control"]
        table = pd.concat([rna, protein], axis=1).reset_index(drop=True).rename(index="c{}".format)
        path = tmp_path / f"lane{index}" / "outs" / "filtered_feature_bc_matrix.h5"
        paths.append(
            str(write_h5(path, table, ["Gene Expression"] * 80 + ["Antibody Capture"] * 8))
        )
    return paths, simulated["rna"].obs.sort_values("batch", kind="stable")["cell_type"]


def test_run_concatenates_samples_recovers_cell_types_and_escapes_names(samples, tmp_path):
    (paths, cell_types), output_directory = samples, tmp_path / "out"
    options = ["--no-filter", "--resolution", "0.1", "--names", "CD4/d0", "CD4/d1"]
    assert main(["run", *paths, "--out", str(output_directory), *options]) == 0
    mdata = mudata.read_h5mu(output_directory / "results.h5mu")
    assert mdata.obs["batch"].unique().tolist() == ["CD4/d0", "CD4/d1"]
    assert mdata["prot"].varm["measured"].columns.tolist() == ["CD4/d0", "CD4/d1"]
    assert adjusted_rand_score(cell_types, mdata.obs["leiden"]) > 0.7
    assert mdata.obs["leiden"].value_counts(sort=False).is_monotonic_decreasing
    assert mdata["prot"].to_df()["CD3"].notna().all()
    assert mdata["prot"].to_df()["CD14"].isna().any()
    assert np.isfinite(mdata["prot"].layers["imputed"]).all()

    denoised = pd.read_csv(output_directory / "denoised_proteins.csv", index_col=0)
    np.testing.assert_allclose(denoised, mdata["prot"].layers["denoised"], rtol=1e-5)
    assert f"'{FORMULA}" in denoised
    assert f"'{FORMULA}" in set(pd.read_csv(output_directory / "antibody_qc.csv")["protein"])
    assert pd.read_csv(output_directory / "cells.csv")["leiden"].astype(str).tolist() == [
        *mdata.obs["leiden"]
    ]
    assert (
        json.loads((output_directory / "settings.json").read_text())["versions"]["totalvi"]
        == tv.__version__
    )
    page = PageParser(html := (output_directory / "report.html").read_text(encoding="utf-8"))
    assert MARKUP in page.text
    assert MARKUP not in html
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)
    assert pd.read_csv(output_directory / "cell_types.csv")["n_cells"].sum() == mdata.n_obs


def test_run_preserves_existing_clusters_of_processed_input(model, mdata, tmp_path):
    rna = mdata["rna"]
    rna.obs["leiden"], rna.layers["counts"] = rna.obs["donor"], rna.X.copy()
    sc.pp.log1p(rna)
    input_path = tmp_path / "model" / "mdata.h5mu"
    model.save(tmp_path / "model", save_anndata=True)
    mdata.write(input_path)
    input_bytes = input_path.read_bytes()
    (tmp_path / "cells.csv").write_text("earlier result")
    options = ["--out", str(tmp_path), "--rna-layer", "counts", "--overwrite"]
    assert main(["run", str(input_path), *options]) == 0
    assert input_path.read_bytes() == input_bytes
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["model"]
    cells = pd.read_csv(tmp_path / "cells.csv")
    assert cells["leiden"].equals(cells["donor"])
    assert adjusted_rand_score(cells["cell_type"], cells["leiden_2"]) > 0.6


def test_run_joins_a_protein_file_and_demultiplexes_it(tmp_path):
    simulated = tv.datasets.simulate(120, 40, 6, cell_types=2)
    tag_means = 5 + 500 * np.tile(np.eye(2), (60, 1))
    tag_means[:6] = 500  # Doublets.
    proteins = to_dense_frame(simulated["prot"])
    proteins[["HTO1", "HTO2"]] = np.random.default_rng(0).poisson(tag_means)
    to_dense_frame(simulated["rna"]).to_csv(tmp_path / "rna.csv")
    proteins[::-1].to_csv(tmp_path / "adt.csv")
    options = ["--protein", str(tmp_path / "adt.csv"), "--demultiplex", "--no-filter"]
    assert main(["run", str(tmp_path / "rna.csv"), "--out", str(tmp_path / "out"), *options]) == 0
    mdata = mudata.read_h5mu(tmp_path / "out" / "results.h5mu")
    np.testing.assert_array_equal(to_dense_frame(mdata["prot"]), proteins.iloc[6:, :6])
    assert mdata.obs["hashtag"].tolist() == ["HTO1", "HTO2"] * 57


def test_no_filter_keeps_empty_droplets_of_raw_matrix(tmp_path, capsys):
    counts = make_count_table(100) + 1
    counts.iloc[:30] *= 500
    raw_path = write_h5(tmp_path / "raw_feature_bc_matrix.h5", counts)
    # The unknown column ends the run after the filters, and before the fit.
    main(
        ["run", str(raw_path), "--out", str(tmp_path / "out"), "--no-filter", "--batch-key", "none"]
    )
    stdout = capsys.readouterr().out
    assert "Kept 70 empty droplets" in stdout
    assert "Kept 100 of 100 cells" in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["demo", "--cells", "0"], "must be positive"),
        (["run", "missing.h5"], "does not exist"),
        (["run", __file__], "not a table of counts"),
        (["run", __file__, "--protein", "a", "b"], "one for each INPUT"),
        (["demo", "--cells", "50", "--batch-key", "bach"], "Did you mean 'batch'"),
        (["demo", "--no-filter", "--min-genes", "3"], "conflicts with --min-genes 3"),
    ],
)
def test_command_writes_nothing_for_invalid_argument(arguments, expected_message, tmp_path, capsys):
    assert main([*arguments, "--out", str(tmp_path / "new")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not list(tmp_path.iterdir())


def test_report_computes_clusters_without_modifying_data(model, mdata, tmp_path):
    original = mdata.copy()
    html = tv.report(model, mdata, tmp_path / "page.html")
    assert "groups have markers" in PageParser(html).text
    pd.testing.assert_frame_equal(mdata.obs, original.obs)
    assert (dict(mdata.obsm).keys(), mdata.uns) == (dict(original.obsm).keys(), original.uns)
    for name in mdata.mod:
        actual, expected = mdata[name], original[name]
        assert repr(actual) == repr(expected)
        for get_table in (to_dense_frame, attrgetter("obs"), attrgetter("var")):
            pd.testing.assert_frame_equal(get_table(actual), get_table(expected))
    with pytest.raises(FileExistsError):
        tv.report(model, mdata, tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == html


def test_filter_cells_detects_heterotypic_doublets():
    rng = np.random.default_rng(0)
    profiles = rng.lognormal(0, 1.5, (5, 300))
    rna = rng.poisson(profiles[np.arange(500) % 5])
    rna[:25] += rna[26:51]
    is_doublet = tv.pp.filter_cells(AnnData(rna), remove_doublets=True, inplace=False)["doublet"]
    assert is_doublet[:25].mean() > 0.8
    assert is_doublet[25:].mean() < 0.02


@pytest.mark.filterwarnings("ignore")  # scanpy and muon warn about the tutorial's calls.
def test_scvi_cite_seq_tutorial_runs_with_only_class_replaced(mdata, tmp_path):
    import muon  # A top-level import would make every worker compile UMAP during collection.

    rna, protein = mdata["rna"].copy(), mdata["prot"]
    rna.layers["counts"] = rna.X.toarray()
    sc.pp.log1p(rna)
    mdata = mudata.MuData({"rna": mdata["rna"], "prot": protein, "rna_subset": rna})
    modalities = {"rna_layer": "rna_subset", "protein_layer": "prot", "batch_key": "rna_subset"}
    tv.TOTALVI.setup_mudata(
        mdata, rna_layer="counts", protein_layer=None, batch_key="batch", modalities=modalities
    )
    model = tv.TOTALVI(mdata)
    model.train(early_stopping=True)
    model.history["elbo_validation"].plot(label="validation")

    rna.obsm["X_totalVI"] = model.get_latent_representation()
    expression = model.get_normalized_expression(n_samples=25, return_mean=True)
    rna.layers["denoised_rna"], protein.layers["denoised_protein"] = expression
    foreground = model.get_protein_foreground_probability(n_samples=25, return_mean=True)
    protein.layers["protein_foreground_prob"] = 100 * foreground
    sc.pp.neighbors(rna, use_rep="X_totalVI")
    sc.tl.umap(rna)
    sc.tl.leiden(rna, 0.3, key_added="clusters", flavor="igraph")
    mdata.pull_obs()
    for color, layer in ((["rna_subset:clusters"], None), (["protein1"], "denoised_protein")):
        muon.pl.embedding(mdata, "rna_subset:X_umap", color, layer=layer, show=False)
    de = model.differential_expression(
        groupby="rna_subset:clusters", delta=0.5, batch_correction=True
    )
    upregulated = de[(de["comparison"] == "0 vs Rest") & (de["lfc_median"] > 0)]
    assert len(upregulated.query("bayes_factor > 3 and non_zeros_proportion1 > 0.1"))
    assert adjusted_rand_score(rna.obs["cell_type"], rna.obs["clusters"]) > 0.6
    mdata.write(tmp_path / "done.h5mu")
    model.save(tmp_path)
    loaded_model = tv.TOTALVI.load(tmp_path, muon.read(tmp_path / "done.h5mu"))
    np.testing.assert_array_equal(loaded_model.get_latent_representation(), rna.obsm["X_totalVI"])
