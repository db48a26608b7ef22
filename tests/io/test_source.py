import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from files import assert_counts_equal, make_barcodes, write_h5, write_lines, write_mtx_directory

import totalvi as tv

NAMES = ["ACTB", "LYZ", "CD3", "CD4", "CD19"]
TYPES = ["Gene Expression"] * 2 + ["Antibody Capture"] * 3


def make_counts(row_count, means, seed):
    counts = np.random.default_rng(seed).poisson(means, (row_count, len(NAMES)))
    return pd.DataFrame(counts, make_barcodes(row_count, seed), NAMES)


CELLS = make_counts(10, [15_000, 15_000, 90, 90, 90], seed=1)
LOW_DEPTH_CELLS = make_counts(25, [260, 260, 20, 20, 20], seed=2)
EMPTY_DROPLETS = make_counts(120, [4, 4, 9, 9, 9], seed=3)
RAW = pd.concat([CELLS, EMPTY_DROPLETS])


def assert_droplets_read(mdata):
    assert_counts_equal(mdata["prot"], CELLS.iloc[:, 2:])
    assert_counts_equal(mdata.uns["empty_droplets"], EMPTY_DROPLETS.iloc[:, 2:])


def test_read_finds_raw_matrix_regardless_of_parent_directory_name(tmp_path):
    directory = tmp_path / "sample_raw_data"
    write_h5(directory / "filtered_feature_bc_matrix.h5", CELLS, TYPES)
    write_h5(directory / "raw_feature_bc_matrix.h5", RAW, TYPES)
    assert_droplets_read(tv.io.read(directory))


def test_droplets_of_a_multiplexed_run_exclude_other_samples(tmp_path):
    raw = pd.concat([LOW_DEPTH_CELLS, RAW])
    write_h5(tmp_path / "multi/count/raw_feature_bc_matrix.h5", raw, TYPES)
    samples = tmp_path / "per_sample_outs"
    for name in ("filtered", "raw"):
        write_h5(samples / f"a/count/sample_{name}_feature_bc_matrix.h5", CELLS, TYPES)
    write_mtx_directory(
        samples / "b/count/sample_filtered_feature_bc_matrix", LOW_DEPTH_CELLS, TYPES
    )
    mdata = tv.io.read(samples / "a")
    assert_droplets_read(mdata)
    assert "sample" not in mdata.obs


def test_read_selects_sample_raw_gene_matrix_for_flex(tmp_path):
    directory = tmp_path / "per_sample_outs/a/count"
    write_h5(directory / "sample_filtered_feature_bc_matrix.h5", CELLS.iloc[:, 1:], TYPES[1:])
    write_h5(directory / "sample_raw_feature_bc_matrix.h5", RAW, TYPES)
    write_h5(directory / "sample_raw_probe_bc_matrix.h5", 2 * RAW, TYPES)
    write_h5(tmp_path / "multi/count/raw_feature_bc_matrix.h5", 3 * RAW, TYPES)
    assert_droplets_read(tv.io.read(tmp_path))


def test_multi_10_labels_the_cells_of_each_sample(tmp_path):
    write_h5(tmp_path / "filtered_feature_bc_matrix.h5", CELLS, TYPES)
    write_h5(tmp_path / "raw_feature_bc_matrix.h5", RAW, TYPES)
    for name, cells in {"a": CELLS[:4], "b": CELLS[4:9]}.items():
        for kind in ("filtered", "raw"):
            path = tmp_path / f"per_sample_outs/{name}/sample_{kind}_feature_bc_matrix.h5"
            write_h5(path, cells, TYPES)
    mdata = tv.io.read(tmp_path)
    assert_droplets_read(mdata)
    assert mdata.obs["sample"].tolist() == [*"aaaabbbbb", np.nan]


def test_read_uses_protein_file_for_droplet_counts(tmp_path):
    write_h5(tmp_path / "outs/filtered_feature_bc_matrix.h5", CELLS.iloc[:, :2], TYPES[:2])
    write_h5(tmp_path / "outs/raw_feature_bc_matrix.h5", RAW.iloc[:, :2], TYPES[:2])
    protein = RAW.iloc[::-1, 2:].rename(index=lambda barcode: barcode.removesuffix("-1"))
    write_mtx_directory(tmp_path / "adt", protein, None)
    assert_droplets_read(tv.io.read(tmp_path / "outs", protein=tmp_path / "adt"))


def test_read_detects_unfiltered_matrix_by_counts_not_directory_name(tmp_path):
    directory = write_mtx_directory(tmp_path / "raw", pd.concat([CELLS, LOW_DEPTH_CELLS]), TYPES)
    assert "empty_droplets" not in tv.io.read(directory).uns
    write_mtx_directory(directory, RAW, TYPES)
    assert_counts_equal(tv.io.read(directory).uns["empty_droplets"], EMPTY_DROPLETS.iloc[:, 2:])


def test_read_labels_bd_archives_with_sample_tags(tmp_path):
    raw, directory = RAW.set_axis([str(100 + index) for index in range(130)]), tmp_path / "run"
    for name, table in {"": raw[:10], "_Unfiltered": raw}.items():
        mex = write_mtx_directory(tmp_path / "mex", table, TYPES)
        shutil.make_archive(directory / f"Run1_RSEC_MolsPerCell{name}_MEX", "zip", mex)
    header = ["####", "## BD Rhapsody", "Cell_Index,Sample_Tag,Sample_Name"]
    calls = ["101,Multiplet,Multiplet", "100,Undetermined,Undetermined"]
    calls += [f"{index},SampleTag01_hs,donor #1" for index in range(102, 110)]
    write_lines(directory / "Run1_Sample_Tag_Calls.csv", header + calls)
    other_run = [f"{index},SampleTag02_hs,donor #2" for index in range(109, 119)]
    write_lines(directory / "Run2_Sample_Tag_Calls.csv", header + other_run)
    for path in (directory / "Run1_RSEC_MolsPerCell_MEX.zip", directory):
        mdata = tv.io.read(path)
        assert_counts_equal(mdata["prot"], raw.iloc[:10, 2:])
        assert mdata.obs["sample"].tolist() == [np.nan] * 2 + ["donor #1"] * 8
    assert mdata.uns["empty_droplets"].n_obs == 120


AGGREGATED = CELLS.set_axis(
    [f"{name[:-2]}-{suffix}" for suffix in (1, 10) for name in CELLS.index[:5]]
)


def test_read_maps_aggr_suffixes_to_library_names(tmp_path):
    names = [f"donor{number}" for number in range(1, 11)]
    expected = ["donor1"] * 5 + ["donor10"] * 5
    path = write_h5(tmp_path / "a.h5", AGGREGATED, TYPES)
    with h5py.File(path, "a") as file:
        file.attrs["library_ids"] = np.array(names, "S")
    mdata = tv.io.read(path)
    assert mdata.obs["sample"].tolist() == expected
    tv.TOTALVI.setup_mudata(mdata, batch_key="sample")
    assert tv.TOTALVI(mdata).summary_stats["n_batch"] == 2
    write_mtx_directory(tmp_path / "outs/count/filtered_feature_bc_matrix", AGGREGATED, TYPES)
    write_lines(tmp_path / "outs/aggregation.csv", ["sample_id", *names])
    assert tv.io.read(tmp_path / "outs").obs["sample"].tolist() == expected


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({}, ["a-library1", "a-library10", "b-library1", "b-library10", "c"]),
        ({"library1": "donor1", "library10": "donor2"}, ["donor1", "donor2", "c"]),
    ],
)
def test_concat_keeps_numbered_samples_of_two_runs_distinct(labels, expected, tmp_path):
    aggregated = tv.io.read(write_h5(tmp_path / "a.h5", AGGREGATED, TYPES))
    aggregated.obs["sample"] = aggregated.obs["sample"].cat.rename_categories(labels)
    single = tv.io.read(write_h5(tmp_path / "c.h5", CELLS, TYPES))
    joined = tv.io.concat({"a": aggregated, "b": aggregated, "c": single})
    assert joined.obs["sample"].unique().tolist() == expected
