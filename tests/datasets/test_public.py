import numpy as np
import pytest
from files import make_count_table, write_h5
from helpers import convert_to_anndata

import totalvi as tv


@pytest.fixture(autouse=True)
def _block_network(monkeypatch):
    def raise_connection_error(url, **_):
        raise ConnectionError(url)

    monkeypatch.setattr("requests.get", raise_connection_error)


@pytest.mark.parametrize("name", ["10k", "5k"])
def test_pbmc_reads_protein_array_with_names_from_uns(name, mdata, tmp_path):
    adata = mdata["rna"].copy()
    adata.X = adata.X.toarray()
    adata.obsm["protein_expression"] = mdata["prot"].X
    adata.uns["protein_names"] = mdata["prot"].var_names.to_numpy(object)
    adata.write(tmp_path / f"pbmc_{name}_protein_v3.h5ad")
    actual = getattr(tv.datasets, f"pbmc{name}")(tmp_path)
    for modality in ("rna", "prot"):
        assert (actual[modality].to_df() == mdata[modality].to_df()).all(axis=None)


def test_malt_reads_cell_ranger_file(tmp_path):
    write_h5(tmp_path / "malt_10k_protein_v3_filtered_feature_bc_matrix.h5", make_count_table())
    assert tv.datasets.malt(tmp_path)["prot"].var_names.tolist() == ["CD4", "CD19", "IgG1_control"]


def test_spleen_lymph_joins_panels_and_removes_outliers(mdata, tmp_path):
    for size, n_proteins in ((111, 5), (208, 8)):
        adata = convert_to_anndata(mdata)
        adata.obsm["protein_expression"] = adata.obsm["protein_expression"].iloc[:, :n_proteins]
        adata.uns["protein_names"] = ["more", "names"] * 5
        adata.obs["leiden_subclusters"] = np.where(np.arange(240) < 40, "16,0", "16,1")
        adata.obs["batch"] = adata.obs["batch"].cat.rename_categories(f"{size}-{{}}".format)
        adata.write(tmp_path / f"sln_{size}.h5ad")
    union = tv.datasets.spleen_lymph(tmp_path)
    assert union["prot"].to_df().count().tolist() == [400] * 5 + [200] * 3
    assert union["rna"].obs["batch"].nunique() == 4
    intersection = tv.datasets.spleen_lymph(tmp_path, join="intersection", remove_outliers=False)
    assert intersection["prot"].shape == (480, 5)


def test_failed_download_reports_target_path_and_writes_no_file(tmp_path):
    with pytest.raises(OSError, match=r"save it as .*pbmc_10k_protein_v3\.h5ad"):
        tv.datasets.pbmc10k(tmp_path)
    assert not list(tmp_path.iterdir())
