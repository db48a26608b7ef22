import numpy as np
import pytest
from helpers import TRAIN_OPTIONS, fit_model, make_mudata, subset_mudata

import totalvi as tv


@pytest.fixture(scope="module")
def labeled(experiment):
    """A model with a fifth of the labels, of which a tenth are wrong, and without `type5`."""
    obs, rng = experiment["rna"].obs, np.random.default_rng(0)
    mdata = subset_mudata(experiment, (obs["batch"] != "batch3") & (obs["cell_type"] != "type5"))
    truth = mdata["rna"].obs["cell_type"].astype(str)
    labels = truth.mask(rng.random(len(truth)) < 0.1, rng.permutation(truth))
    mdata.obs["label"] = labels.mask(rng.random(len(truth)) < 0.8, "?").mask(
        truth.duplicated() & (rng.random(len(truth)) < 0.1)
    )
    return fit_model(mdata, {"batch_key": "batch", "labels_key": "label"}, None)


def test_predict_recovers_types_from_few_noisy_labels(labeled):
    truth, probabilities = labeled.adata["rna"].obs["cell_type"], labeled.predict(soft=True)
    assert probabilities.columns.tolist() == ["type1", "type2", "type3", "type4"]
    assert (labeled.predict() == truth).mean() > 0.97
    assert probabilities.max(axis=1).mean() > 0.9
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)


def test_saved_reference_labels_a_query_and_flags_a_new_type(labeled, experiment, tmp_path):
    labeled.save(tmp_path)
    assert labeled.obs_names[0].encode() not in (tmp_path / "model.npz").read_bytes()
    query = subset_mudata(experiment, experiment["rna"].obs["batch"] == "batch3")
    tv.tl.map_query(tmp_path, query, **TRAIN_OPTIONS)
    truth, predicted = query["rna"].obs["cell_type"].astype(str), query.obs["label_predicted"]
    assert (predicted[truth == "type5"] == "unknown").mean() > 0.9
    assert (predicted[truth != "type5"] == "unknown").mean() < 0.12
    assert (predicted.astype(str) == truth)[predicted != "unknown"].mean() > 0.95


def test_add_labels_keeps_the_latent_space_and_survives_training_and_saving(mdata, tmp_path):
    model = fit_model(mdata, max_epochs=20)
    expected = model.get_latent_representation()
    with pytest.raises(ValueError, match="no labels"):
        model.predict()
    model.add_labels("cell_type")
    np.testing.assert_array_equal(model.get_latent_representation(), expected)
    assert (model.predict() == mdata["rna"].obs["cell_type"]).mean() > 0.9
    model.train(2, **TRAIN_OPTIONS)
    model.save(tmp_path)
    unlabeled = make_mudata(mdata["rna"], mdata["prot"])
    del unlabeled["rna"].obs["cell_type"]
    assert tv.TOTALVI.load(tmp_path, unlabeled).predict(soft=True).equals(model.predict(soft=True))


def test_column_of_one_label_raises_and_one_without_labels_is_unsupervised(mdata):
    mdata.obs["label"] = "T"
    with pytest.raises(ValueError, match="at least 2 cell types"):
        tv.TOTALVI.setup_mudata(mdata, labels_key="label")
    model = fit_model(mdata, {"labels_key": "label", "unlabeled_category": "T"}, 1)
    assert model.module.classifier is None
