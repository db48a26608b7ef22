import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import convert_to_anndata, create_model, make_mudata, subset_mudata
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import totalvi as tv


@pytest.fixture(scope="module")
def full_mdata():
    return tv.datasets.simulate(30, 12, 6, n_batches=1, n_isotypes=1)


panel_strategy = st.lists(st.integers(0, 5), unique=True, min_size=1)


@settings(max_examples=12)
@given(panel_strategy, panel_strategy, st.permutations(range(12)))
def test_concat_aligns_counts_by_name_and_fills_nan(full_mdata, first, second, genes):
    samples = {
        "a": subset_mudata(full_mdata, range(10), proteins=first),
        "b": convert_to_anndata(
            subset_mudata(full_mdata, range(10, 20), genes=genes[1:], proteins=second)
        ),
        "c": full_mdata["rna"][20:],
    }
    joined = tv.io.concat(samples)
    expected = full_mdata["prot"].to_df().astype(np.float32)
    expected[:] = np.where(
        np.repeat(
            [np.isin(range(6), panel_indices) for panel_indices in (first, second, [])], 10, 0
        ),
        expected,
        np.nan,
    )
    actual = joined["prot"].to_df()
    np.testing.assert_array_equal(actual.reindex(columns=expected.columns), expected)
    assert joined["prot"].varm["measured"].sum().tolist() == [len(first), len(second), 0]
    rna = joined["rna"].to_df()
    assert rna.shape == (30, 11)
    np.testing.assert_array_equal(rna, full_mdata["rna"].to_df().loc[rna.index, rna.columns])
    assert joined.obs["batch"].tolist() == list(np.repeat(list("abc"), 10))
    if shared_indices := set(first) & set(second):
        intersection = tv.io.concat(samples, join="intersection")
        assert set(intersection["prot"].var_names) == set(expected.columns[list(shared_indices)])
    else:
        with pytest.raises(ValueError, match="No protein is in every panel"):
            tv.io.concat(samples, join="intersection")


def test_concat_handles_unpaired_cells_and_duplicate_barcodes(full_mdata, caplog):
    joined = tv.io.concat(
        [make_mudata(full_mdata["rna"][:20], full_mdata["prot"][29:4:-1]), full_mdata]
    )
    assert "5 cells have RNA but no protein row" in caplog.text
    assert "10 cells have protein but no RNA" in caplog.text
    assert joined.obs_names[[0, 20]].tolist() == ["cell1-sample1", "cell1-sample2"]
    assert np.isnan(joined["prot"].X[:5]).all()
    np.testing.assert_array_equal(joined["prot"].X[5:20], full_mdata["prot"].X[5:20])


def test_concat_round_trips_annotations_and_layers_without_modifying_inputs(full_mdata, tmp_path):
    first, second = (
        subset_mudata(full_mdata, range(15), proteins=slice(4)),
        subset_mudata(full_mdata, range(15, 30)),
    )
    for sample in (first, second):
        sample["prot"].layers["counts"] = sparse.csr_matrix(sample["prot"].X)
        sample["rna"].layers["counts"] = sample["rna"].X
    first.obs["kept"], second["prot"].obs["tag"] = True, "x"
    first["rna"].obs["lane"], second["rna"].obs["lane"] = 1, "one"
    second["rna"].obs["batch"] = ["p", "q", "p"] * 5
    expected_obs = second["rna"].obs.copy()
    with anndata.settings.override(allow_write_nullable_strings=True):
        tv.io.concat({"a": first, "b": second}).write(tmp_path / "joined.h5mu")
    pd.testing.assert_frame_equal(second["rna"].obs, expected_obs)

    joined = mudata.read_h5mu(tmp_path / "joined.h5mu")
    obs = joined["rna"].obs
    assert obs["batch"].value_counts().to_dict() == {"a": 15, "b-p": 10, "b-q": 5}
    assert set(obs["batch_in_sample"]) == {"batch1", "p", "q"}
    assert (obs["kept"].sum(), obs["tag"].count(), set(obs["lane"])) == (15, 15, {"1", "one"})
    assert joined["prot"].var["isotype_control"].tolist() == [False] * 5 + [True]
    np.testing.assert_array_equal(joined["prot"].layers["counts"], joined["prot"].X)
    setup = {"batch_key": "batch", "rna_layer": "counts", "protein_layer": "counts"}
    assert create_model(joined, setup).module.panels.sum(1).tolist() == [4, 6, 6]


@pytest.mark.parametrize(
    ("modality", "rename", "message"),
    [
        ("rna", str.upper, "but for letter case"),
        ("rna", lambda name: f"ENSG{int(name[4:]):011}", "Ensembl IDs in 'sample2'"),
        ("prot", str.upper, "differ only in letter case"),
        ("rna", lambda name: name[:4], "In sample 'sample2': Duplicate"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not unique")
def test_concat_rejects_mismatched_names(full_mdata, modality, rename, message):
    renamed_sample = subset_mudata(full_mdata, range(9))
    renamed_sample[modality].var_names = renamed_sample[modality].var_names.map(rename)
    with pytest.raises(ValueError, match=message):
        tv.io.concat([full_mdata, renamed_sample])


def test_concat_rejects_samples_without_named_proteins(full_mdata):
    with pytest.raises(ValueError, match="No sample has proteins"):
        tv.io.concat([full_mdata["rna"], full_mdata["rna"]])
    unnamed_proteins = full_mdata["rna"].copy()
    unnamed_proteins.obsm["protein"] = full_mdata["prot"].X
    with pytest.raises(ValueError, match="no protein names"):
        tv.io.concat([full_mdata, unnamed_proteins])


def test_concat_converts_mask_to_nan_and_logs_dropped_layers(full_mdata, caplog):
    first, second = (
        convert_to_anndata(subset_mudata(full_mdata, range(15))),
        subset_mudata(full_mdata, range(15, 30)),
    )
    first.obsm["mask"] = second["prot"].layers["mask"] = np.eye(15, 6) == 0
    joined = tv.io.concat([first, second], protein_mask_key="mask")
    np.testing.assert_array_equal(np.isnan(joined["prot"].X), np.tile(np.eye(15, 6), (2, 1)))
    assert "Dropped the layers 'true_background', 'true_signal'," in caplog.text
    with pytest.raises(ValueError, match="No sample has 'msk'"):
        tv.io.concat([first, second], protein_mask_key="msk")


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_concat_to_path_equals_concat_in_memory(full_mdata, tmp_path, monkeypatch, to_matrix):
    monkeypatch.setattr("totalvi.data.matrix._disk._CHUNK_SIZE", 64)
    samples = {
        "a": subset_mudata(full_mdata, range(20), proteins=[0, 1, 2]),
        "b": subset_mudata(full_mdata, range(10, 30), genes=range(11, 0, -1)),
    }
    for sample in samples.values():
        counts = sparse.csr_matrix(sample["rna"].X).toarray()
        sample["rna"].layers["halved"] = to_matrix(counts / 2)
    expected, input_path, path = tv.io.concat(samples), tmp_path / "b.h5mu", tmp_path / "out.h5mu"
    samples["b"].write(input_path)
    samples["b"] = tv.io.read(input_path, backed=True)
    backed = tv.io.concat(samples, path=path)
    assert isinstance(backed["rna"].X, anndata.abc.CSRDataset)
    pd.testing.assert_frame_equal(
        tv.pp.qc_metrics(backed, inplace=False), tv.pp.qc_metrics(expected, inplace=False)
    )
    pd.testing.assert_frame_equal(
        tv.pp.filter_cells(backed, inplace=False), tv.pp.filter_cells(expected, inplace=False)
    )
    for actual in (mudata.read_h5mu(path), tv.io.concat(samples)):
        pd.testing.assert_frame_equal(actual["rna"].obs, expected["rna"].obs)
        for name, layer in (("rna", None), ("rna", "halved"), ("prot", None)):
            assert actual[name].var_names.equals(expected[name].var_names)
            np.testing.assert_array_equal(
                *(
                    sparse.csr_matrix(data[name].layers[layer]).toarray()
                    for data in (actual, expected)
                ),
                strict=True,
            )
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tv.io.concat(samples, path=path)
    with pytest.raises(ValueError, match="would be overwritten"):
        tv.io.concat(samples, path=input_path, overwrite=True)
