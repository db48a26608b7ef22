"""Invalid input raises an error that names its location and a fix."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import convert_to_anndata, copy_with_value, create_model, fit_model, make_mudata
from mudata import MuData
from scipy import sparse

import totalvi as tv

setup_mudata = tv.TOTALVI.setup_mudata


@pytest.mark.filterwarnings("ignore:.*not unique")
@pytest.mark.parametrize("axis", ["obs_names", "var_names"])
@pytest.mark.parametrize("modality", ["rna", "prot"])
def test_duplicate_names_raise(mdata, modality, axis):
    names = getattr(mdata[modality], axis)
    setattr(mdata[modality], axis, [names[1], *names[1:]])
    with pytest.raises(ValueError, match=rf"'{names[1]}'.*\['{modality}'\].{axis}_make_unique"):
        setup_mudata(mdata)


def test_disjoint_barcodes_raise(mdata):
    mdata["prot"].obs_names += "-1"
    with pytest.raises(ValueError, match=r"no barcodes in common.*'cell1'.*'cell1-1'"):
        setup_mudata(make_mudata(mdata["rna"], mdata["prot"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_key": "Batch"}, "'Batch'. Did you mean 'batch'"),
        ({"categorical_covariate_keys": ["donors"]}, "Did you mean 'donor'"),
        ({"protein_layer": "true_signl"}, "Did you mean 'true_signal'"),
        ({"modalities": {"rna_layer": "RNA"}}, "Did you mean 'rna'"),
        ({"modalities": {"rna_layers": "rna"}}, "Did you mean 'rna_layer'"),
        ({"modalities": {"rna_layer": "prot"}}, "for both RNA and protein"),
        ({"gene_mask_key": "marker"}, "Did you mean 'marker_of'"),
        ({"gene_mask_key": "effect_log2"}, "must be True for the genes"),
        ({"batch_key": ["batch", "donor"]}, "one column"),
        ({"batch_key": "batch", "categorical_covariate_keys": "batch"}, "Duplicate keys"),
    ],
)
def test_setup_mudata_rejects_invalid_arguments(mdata, arguments, message):
    with pytest.raises(ValueError, match=message):
        setup_mudata(mdata, **arguments)


def test_unrecognized_modality_names_raise(mdata):
    with pytest.raises(ValueError, match=r"'a', 'b'.*`modalities="):
        setup_mudata(MuData({"a": mdata["rna"], "b": mdata["prot"]}))


def test_setup_rejects_invalid_anndata(mdata):
    adata = convert_to_anndata(mdata)
    with pytest.raises(ValueError, match="Did you mean 'protein_expression'"):
        tv.TOTALVI.setup_anndata(adata, "protein")
    with pytest.raises(TypeError, match="setup_anndata"):
        setup_mudata(adata)
    adata.uns["names"] = ["CD3"]
    with pytest.raises(ValueError, match="1 names for the 8 columns"):
        tv.TOTALVI.setup_anndata(adata, protein_names_uns_key="names")
    adata.obsm["protein_expression"] = adata.obsm["protein_expression"].assign(note="x")
    with pytest.raises(ValueError, match="non-numeric columns: 'note'"):
        tv.TOTALVI.setup_anndata(adata)


def test_sizes_above_limits_raise(mdata):
    wide_protein = AnnData(sparse.csr_matrix((mdata.n_obs, 5_001)), obs=mdata["prot"].obs)
    with pytest.raises(ValueError, match=r"5,001 proteins; the limit is 5,000.*swapped"):
        setup_mudata(make_mudata(mdata["rna"], wide_protein))
    large_mdata = tv.datasets.simulate(2_001, 2, 1)
    large_mdata["rna"].obs["barcode"] = large_mdata["rna"].obs_names
    with pytest.raises(ValueError, match="2,001 categories"):
        setup_mudata(large_mdata, batch_key="barcode")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"latent_distribution": "Normal"}, "Did you mean 'normal'"),
        ({"gene_dispersion": "gene_batch"}, "Did you mean 'gene-batch'"),
        ({"gene_likelihood": "zinb"}, "'nb'"),
        ({"n_latent": 1}, "from 2"),
    ],
)
def test_invalid_module_config_raises(mdata, config, message):
    with pytest.raises(ValueError, match=message):
        create_model(mdata, **config)


def test_calls_before_setup_or_training_raise(mdata):
    with pytest.raises(ValueError, match="setup_mudata"):
        tv.TOTALVI(mdata)
    with pytest.raises(RuntimeError, match=r"model.train\(\)"):
        create_model(mdata).get_latent_representation()


def test_constructor_rejects_counts_invalidated_after_setup(mdata):
    setup_mudata(mdata)
    mdata["prot"].X[0, 0] = -4
    with pytest.raises(ValueError, match="negative"):
        tv.TOTALVI(mdata)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transform_batch": "Batch1"}, "Did you mean 'batch1'"),
        ({"transform_batch": []}, "is empty"),
        ({"gene_list": ["gene1", "GENE2"]}, "'GENE2'. Did you mean 'gene2'"),
        ({"protein_list": "isotype"}, "Did you mean 'isotype1'"),
        ({"indices": [240]}, "there are 240 cells"),
        ({"indices": [True, False]}, "mask of 2 values"),
        ({"indices": []}, "no cells"),
        ({"indices": [0.5]}, "got dtype float"),
        ({"indices": pd.Index(["cell0"])}, "'cell0'"),
        ({"n_samples": 0}, "at least 1"),
        ({"library_size": "Latent"}, "'latent'"),
        ({"n_samples": 10**6, "return_mean": False}, "would take"),
    ],
)
def test_invalid_query_arguments_raise(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.get_normalized_expression(**arguments)


def test_new_data_with_missing_feature_raises(mdata, model):
    with pytest.raises(ValueError, match="lacks genes of the model: 'gene1'"):
        model.get_elbo(make_mudata(mdata["rna"][:, 1:], mdata["prot"]))
    with pytest.raises(ValueError, match="lacks proteins of the model: 'protein1'"):
        model.get_elbo(make_mudata(mdata["rna"], mdata["prot"][:, 1:]))


def test_paper_recipe_rejects_cells_missing_required_proteins(mdata):
    model = fit_model(mdata, max_epochs=1, recipe="paper")
    new_mdata = copy_with_value(mdata, "prot", 4, 1, np.nan)
    with pytest.raises(ValueError, match="'cell5' lack protein counts, such as 'protein2'"):
        model.get_latent_representation(new_mdata)
    assert len(model.get_latent_representation(new_mdata, indices=range(4))) == 4
