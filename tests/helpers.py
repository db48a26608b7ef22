"""Helper functions shared by the tests."""

import os

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from mudata import MuData
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier

import totalvi as tv
from totalvi.data import CellArrays
from totalvi.train import to_minibatch
from totalvi.train._device_cells import DeviceCells

TRAIN_OPTIONS = {
    "enable_progress_bar": False,
    "accelerator": os.environ.get("TOTALVI_ACCELERATOR", "cpu"),
}


def make_mudata(rna, protein):
    return MuData({"rna": rna.copy(), "prot": protein.copy()})


def subset_mudata(mdata, rows, genes=slice(None), proteins=slice(None)):
    """Return a copy of `mdata` restricted to `rows`, `genes` and `proteins`."""
    rows = np.asarray(rows)
    return make_mudata(mdata["rna"][rows].copy()[:, genes], mdata["prot"][rows].copy()[:, proteins])


def compute_knn_accuracy(train_latent, train_labels, test_latent, test_labels):
    """Return the test accuracy of a 15-nearest-neighbor classifier fitted to `train_latent`."""
    classifier = KNeighborsClassifier(15).fit(train_latent, np.asarray(train_labels, str))
    return classifier.score(test_latent, np.asarray(test_labels, str))


def find_exact_neighbors(points, n_neighbors):
    """Return the indices of each point's `n_neighbors` nearest other points, by brute force."""
    distances = cdist(points, points) + np.diag(np.full(len(points), np.inf))
    return distances.argsort(1)[:, :n_neighbors]


def to_dense_frame(adata):
    """Return `adata.X` as a dense DataFrame; `to_df` keeps a sparse matrix sparse."""
    values = adata.X.toarray() if sparse.issparse(adata.X) else adata.X.copy()
    return pd.DataFrame(values, adata.obs_names, adata.var_names)


def convert_to_anndata(mdata):
    adata = mdata["rna"].copy()
    adata.obsm["protein_expression"] = mdata["prot"].to_df()
    adata.uns["antibodies"] = mdata["prot"].var.copy()
    return adata


def copy_with_value(mdata, modality, cell, feature, value):
    """Return a copy with dense float counts in `modality`, and `value` at `[cell, feature]`."""
    result = make_mudata(mdata["rna"], mdata["prot"])
    counts = result[modality].to_df().to_numpy(np.float64, copy=True)
    counts[cell, feature] = value
    result[modality].X = None
    result[modality].X = counts
    return result


def create_model(data, setup=None, **config):
    setup_data = tv.TOTALVI.setup_anndata if isinstance(data, AnnData) else tv.TOTALVI.setup_mudata
    setup_data(data, **({"batch_key": "batch"} if setup is None else setup))
    return tv.TOTALVI(data, **config)


def fit_model(data, setup=None, max_epochs=3, **config):
    model = create_model(data, setup, **config)
    model.train(max_epochs, **TRAIN_OPTIONS)
    return model


def get_outputs(model, data=None):
    """Return the latent, denoised RNA and denoised protein as one array, sorted by cell name."""
    rna, protein = model.get_normalized_expression(data)
    latent = pd.DataFrame(model.get_latent_representation(data), index=rna.index)
    return pd.concat([latent, rna, protein], axis=1).sort_index().to_numpy()


def make_minibatch(rna, protein=None, measured=None, labels=None, dtype=np.float32, dense=False):
    n_cells = len(rna)
    protein = np.zeros((n_cells, 1)) if protein is None else protein
    labels = np.zeros((n_cells, 1), np.int64) if labels is None else labels
    arrays = CellArrays(
        sparse.csr_array(rna.astype(dtype)),
        protein.astype(dtype),
        np.ones(protein.shape, bool) if measured is None else measured,
        labels[:, 0],
        labels[:, 1:],
        np.zeros((n_cells, 0), dtype),
        np.full(n_cells, -1),
    )
    if dense:
        return DeviceCells(arrays, torch.device("cpu")).gather(torch.arange(n_cells))
    return to_minibatch(arrays, for_training=True)
