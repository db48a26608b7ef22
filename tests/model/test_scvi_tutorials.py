"""The calls of scvi-tools' tutorials on integration and mapping, with only the class changed.

Those of its CITE-seq tutorial need UMAP, and so are in `test_workflows.py`.
"""

import anndata
import numpy as np
from helpers import convert_to_anndata
from sklearn.ensemble import RandomForestClassifier

import totalvi as tv
from totalvi import TOTALVI


def test_integration_tutorial_imputes_rna_only_cells(mdata):
    adata = convert_to_anndata(mdata)
    is_masked = (adata.obs["batch"] == "batch2").to_numpy()
    expected_counts = adata.obsm["protein_expression"][is_masked].copy()
    adata.obsm["protein_expression"].loc[is_masked] = 0
    TOTALVI.setup_anndata(
        adata, batch_key="batch", protein_expression_obsm_key="protein_expression"
    )
    model = TOTALVI(adata, latent_distribution="normal", n_layers_decoder=2)
    model.train()
    adata.obsm["X_totalVI"] = model.get_latent_representation()
    adata.obsm["foreground"] = model.get_protein_foreground_probability(transform_batch="batch1")
    _, imputed = model.get_normalized_expression(
        n_samples=25,
        transform_batch="batch1",
        include_protein_background=True,
        sample_protein_mixing=False,
        return_mean=True,
    )
    assert tv.metrics.imputation_correlation(imputed, expected_counts).mean() > 0.4
    assert len(model.module.rna_decoder.activation) > len(model.module.encoder.hidden[0])


def test_reference_mapping_tutorial_transfers_labels(experiment, tmp_path, caplog):
    full_adata = convert_to_anndata(experiment)
    full_adata.layers["counts"] = full_adata.X.copy()
    full_adata.obsm["protein_counts"] = full_adata.obsm.pop("protein_expression")
    is_query = (full_adata.obs["batch"] == "batch3").to_numpy()
    adata, query = full_adata[~is_query].copy(), full_adata[is_query].copy()[:, :9:-1].copy()
    TOTALVI.setup_anndata(
        adata, layer="counts", batch_key="batch", protein_expression_obsm_key="protein_counts"
    )
    layer_options = {"n_layers_decoder": 2, "n_layers_encoder": 2}
    reference_model = TOTALVI(adata, use_layer_norm="both", use_batch_norm="none", **layer_options)
    reference_model.train(max_epochs=40)
    reference_model.save(tmp_path, overwrite=True)
    reference_model = TOTALVI.load(tmp_path, adata=adata)
    reference_model.view_anndata_setup()
    assert not reference_model.attachments
    forest = RandomForestClassifier(20, random_state=0)
    reference_model.latent_space_classifer_ = forest.fit(
        reference_model.get_latent_representation(), adata.obs["cell_type"]
    )

    query.obsm["protein_counts"].iloc[:, :3] = 0
    TOTALVI.prepare_query_anndata(query, reference_model=reference_model)
    assert query.var_names.equals(adata.var_names)
    query_model = TOTALVI.load_query_data(query, reference_model, freeze_expression=True)
    query_model.train(
        max_epochs=30, plan_kwargs={"weight_decay": 0.0, "scale_adversarial_loss": 0.0}
    )
    labels = query_model.latent_space_classifer_.predict(
        query_model.get_latent_representation(query)
    )
    assert (labels == query.obs["cell_type"]).mean() > 0.9
    joint_latent = query_model.get_latent_representation(anndata.concat([adata, query]))
    np.testing.assert_allclose(
        joint_latent[: adata.n_obs], reference_model.get_latent_representation(), atol=1e-5
    )
    query_model.save(tmp_path / "query")
    assert "'latent_space_classifer_' will not be saved" in caplog.text
