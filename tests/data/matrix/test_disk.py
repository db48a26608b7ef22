import gc
import tracemalloc

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import (
    TRAIN_OPTIONS,
    convert_to_anndata,
    copy_with_value,
    fit_model,
    get_outputs,
    subset_mudata,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import totalvi as tv
from totalvi.data.matrix import DiskRows

pytestmark = pytest.mark.filterwarnings("ignore:.*(zarr|Zarr|Consolidated)")


@pytest.fixture(autouse=True)
def _force_streaming(monkeypatch):
    monkeypatch.setattr("totalvi.data.matrix._source._MAX_IN_MEMORY_VALUES", 0)
    for module in ("_source", "_disk"):
        monkeypatch.setattr(f"totalvi.data.matrix.{module}._CHUNK_SIZE", 2_000)


def write_data(data, path):
    (data.write_zarr if path.suffix == ".zarr" else data.write)(path)
    return path


def move_counts_to_layer(mdata):
    mdata = subset_mudata(mdata, range(mdata.n_obs))
    mdata["rna"].layers["counts"], mdata["rna"].X = mdata["rna"].X, None
    return mdata


BACKED_LOADERS = {
    "h5ad": lambda mdata, directory: anndata.read_h5ad(
        write_data(convert_to_anndata(mdata), directory / "a.h5ad"), "r"
    ),
    "h5mu": lambda mdata, directory: mudata.read_h5mu(
        write_data(mdata, directory / "a.h5mu"), backed=True
    ),
    "dense": lambda mdata, directory: tv.io.read(
        write_data(copy_with_value(mdata, "rna", [], 0, 0), directory / "a.h5mu"), backed=True
    ),
    "layer": lambda mdata, directory: tv.io.read(
        write_data(move_counts_to_layer(mdata), directory / "a.h5mu"), backed=True
    ),
    "zarr": lambda mdata, directory: tv.io.read(
        write_data(mdata, directory / "a.zarr"), backed=True
    ),
    "zarr obsm": lambda mdata, directory: tv.io.read(
        write_data(convert_to_anndata(mdata), directory / "a.zarr"), backed=True
    ),
    "lazy": lambda mdata, directory: anndata.experimental.read_lazy(
        write_data(convert_to_anndata(mdata), directory / "a.zarr")
    ),
}


@pytest.mark.parametrize("storage_format", BACKED_LOADERS)
def test_fit_on_sorted_file_matches_in_memory_fit(storage_format, mdata, tmp_path):
    order = mdata["rna"].obs.reset_index(drop=True).sort_values(["batch", "cell_type"]).index
    backed_data = BACKED_LOADERS[storage_format](subset_mudata(mdata, order), tmp_path)
    model = fit_model(
        backed_data,
        {"batch_key": "batch"} | ({"rna_layer": "counts"} if storage_format == "layer" else {}),
    )
    assert isinstance(model._get_cells().arrays.rna, DiskRows)
    is_reused = model._read_cells(backed_data).arrays.rna is model._get_cells().arrays.rna
    assert is_reused == (storage_format != "lazy")  # A Dask array does not expose its source file.
    np.testing.assert_allclose(
        get_outputs(model), get_outputs(fit_model(mdata)), rtol=1e-3, atol=1e-5
    )


def test_tools_on_backed_data_match_in_memory_results(model, mdata, tmp_path):
    backed_data = BACKED_LOADERS["h5mu"](mdata, tmp_path)
    condition_options = {"condition_key": "condition", "donor_key": "donor", "gene_list": ["gene1"]}
    for tool in (
        lambda data: model.differential_expression(data, "cell_type"),
        lambda data: tv.tl.antibody_qc(model, data, inplace=False),
        lambda data: tv.tl.protein_gene_correlations(model, data, indices=slice(50, 200)),
        lambda data: tv.tl.compare_conditions(model, data, **condition_options),
        lambda data: tv.pp.qc_metrics(data, inplace=False),
        lambda data: tv.pp.filter_cells(data, min_counts=1_000, inplace=False),
        lambda data: tv.pp.select_genes(data, 30, inplace=False).to_frame(),
    ):
        pd.testing.assert_frame_equal(tool(backed_data), tool(mdata))
    tv.tl.denoise(model, backed_data)
    np.testing.assert_array_equal(
        backed_data["prot"].layers["denoised"], tv.tl.denoise(model, inplace=False)[0]
    )


def test_tools_write_results_to_lazy_anndata(model, mdata, tmp_path):
    lazy = BACKED_LOADERS["lazy"](mdata, tmp_path)
    tv.pp.qc_metrics(lazy)
    actual = tv.tl.markers(model, lazy, "cell_type")
    pd.testing.assert_frame_equal(actual, tv.tl.markers(model, mdata, "cell_type"))
    np.testing.assert_array_equal(lazy.obs["total_counts"], mdata["rna"].to_df().sum(axis=1))


def test_backed_query_with_missing_genes_and_outlier_matches_in_memory(model, mdata, tmp_path):
    query = subset_mudata(copy_with_value(mdata, "rna", 7, 9, 1e6), range(240), slice(5, None))
    query["rna"].obs["batch"] = "new"
    in_memory, from_disk = (
        tv.tl.map_query(model, data, max_epochs=2, **TRAIN_OPTIONS)
        for data in (query, BACKED_LOADERS["zarr"](query, tmp_path))
    )
    np.testing.assert_array_equal(get_outputs(from_disk), get_outputs(in_memory))


def test_setup_rereads_rewritten_store_and_names_invalid_value(mdata, tmp_path):
    original = BACKED_LOADERS["zarr"](mdata, tmp_path)
    tv.TOTALVI.setup_mudata(original)
    with pytest.raises(ValueError, match="for cell 'cell231', feature 'gene4'"):
        tv.TOTALVI.setup_mudata(
            BACKED_LOADERS["zarr"](copy_with_value(mdata, "rna", 230, 3, 0.5), tmp_path)
        )


@given(st.lists(st.integers(0, 29)), st.sampled_from([9, 70_000]))
def test_disk_rows_round_trips_arbitrary_rows(rows, n_genes):
    counts = sparse.random_array((30, n_genes), density=1 / n_genes, rng=0, dtype="f4").tocsr()
    chunks = [
        (indices, counts[indices])
        for indices in np.split(np.random.default_rng(0).permutation(30), 3)
    ]
    rows = np.array(rows, int)
    assert (DiskRows.write(chunks, counts.shape)[rows] != counts[rows]).nnz == 0


def test_backed_fit_and_queries_use_bounded_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("totalvi.train._data_module._MAX_CACHED_VALUES", 0)
    monkeypatch.setattr("totalvi.train._summaries._MEAN_SAMPLE_SIZE", 100)
    monkeypatch.setattr("totalvi.train._summaries._MIXTURE_SAMPLE_SIZE", 100)
    for module in ("_source", "_disk"):
        monkeypatch.setattr(f"totalvi.data.matrix.{module}._CHUNK_SIZE", 50_000)
    mdata = tv.datasets.simulate(6_000, 600, 4, rna_depth=20_000)
    n_bytes, backed_data = 8 * mdata["rna"].X.nnz, BACKED_LOADERS["layer"](mdata, tmp_path)
    tracemalloc.start()
    model = fit_model(backed_data, {"rna_layer": "counts"}, max_epochs=1)
    allocated_bytes = []
    for _ in range(3):
        model.get_latent_representation(backed_data, mc_samples=2, batch_size=128)
        gc.collect()
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < n_bytes / 2
    assert allocated_bytes[-1] - allocated_bytes[0] < 100_000


def test_write_denoised_streams_to_file(model, mdata, tmp_path, monkeypatch):
    monkeypatch.setattr("totalvi.tl._write_denoised._CHUNK_SIZE", 5_000)
    tv.tl.write_denoised(model, tmp_path / "a.h5mu", mdata, transform_batch="batch1")
    actual = mudata.read_h5mu(tmp_path / "a.h5mu")
    rna, protein = model.get_normalized_expression(transform_batch="batch1")
    foreground = model.get_protein_foreground_probability(transform_batch="batch1")
    for table, expected in (
        (actual["rna"].to_df(), rna),
        (actual["prot"].to_df(), protein),
        (actual["prot"].to_df("foreground"), foreground),
    ):
        np.testing.assert_allclose(table.loc[expected.index, expected.columns], expected, rtol=1e-3)


def test_oversized_result_raises_with_size_and_hint(model):
    with pytest.raises(ValueError, match=r"would take 5,760\.0 GB.*write_denoised"):
        model.get_normalized_expression(n_samples=10**8, return_mean=False)


def test_in_memory_operations_raise_or_load_backed_data(mdata, tmp_path):
    backed_data = BACKED_LOADERS["zarr"](mdata, tmp_path)
    with pytest.raises(ValueError, match="save_anndata=False"):
        fit_model(backed_data, max_epochs=1).save(tmp_path / "model", save_anndata=True)
    with pytest.raises(ValueError, match="backed"):
        tv.pp.filter_cells(backed_data)
    assert tv.io.concat([backed_data])["rna"].to_df().equals(mdata["rna"].to_df())
