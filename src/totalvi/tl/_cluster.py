"""Neighbor graph, UMAP and Leiden clusters of the latent space."""

import logging
import random

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.neighbors import find_nearest_neighbors
from totalvi._utils.umap import build_fuzzy_graph, compute_umap
from totalvi.data import Container, keys

logger = logging.getLogger(__name__)

_MIN_CELLS = 10


def _build_graphs(latent: NDArray[np.float32], n_neighbors: int) -> dict[str, sparse.csr_matrix]:
    """Return scanpy's two entries of `obsp`. As there, `n_neighbors` includes the cell itself."""
    distances, indices = find_nearest_neighbors(latent, latent, n_neighbors)
    is_self = indices == np.arange(len(latent))[:, None]
    is_self[~is_self.any(1), -1] = True  # Duplicates of a cell may displace it.
    distances, indices = (
        array[~is_self].reshape(len(latent), -1) for array in (distances, indices)
    )
    indptr = np.arange(0, indices.size + 1, indices.shape[1])
    return {
        "connectivities": build_fuzzy_graph(distances, indices),
        "distances": sparse.csr_matrix(
            (distances.ravel(), indices.ravel(), indptr), (len(latent),) * 2
        ),
    }


def _find_communities(graph: sparse.csr_matrix, resolution: float, seed: int) -> pd.Categorical:
    """Return the Leiden clusters, numbered from the largest."""
    import igraph

    edges = sparse.triu(graph, format="coo")
    network = igraph.Graph(graph.shape[0], np.column_stack([edges.row, edges.col]))
    igraph.set_random_number_generator(random.Random(seed))
    try:
        clusters = network.community_leiden(
            "modularity", edges.data.astype(float), resolution=resolution, n_iterations=2
        )
    finally:
        igraph.set_random_number_generator(random)
    ranks = np.argsort(-np.array(clusters.sizes()), kind="stable").argsort()
    return pd.Categorical.from_codes(ranks[clusters.membership], list(map(str, range(len(ranks)))))


def cluster(
    mdata: Container,
    *,
    resolution: float = 0.5,
    n_neighbors: int = 15,
    use_rep: str = keys.LATENT,
    key_added: str = keys.CLUSTER,
    seed: int = 0,
    inplace: bool = True,
) -> pd.DataFrame | None:
    """Compute a neighbor graph, a UMAP and Leiden clusters from the latent representation.

    The results are written to scanpy's keys: ``obs["leiden"]``, ``obsm["X_umap"]``, and the graph
    in `obsp`. Cells without a latent representation get NaN. Above 25,000 cells the neighbors are
    approximate.

    Parameters
    ----------
    mdata
        The object that :func:`fit` has written to.
    resolution
        Higher values give more clusters.
    n_neighbors
        The number of neighbors of each cell.
    use_rep, key_added
        The entry of `obsm` to read, and the column of `obs` to write.
    seed
        The random seed of the UMAP and the clusters.
    inplace
        If false, return the clusters and the UMAP as a table, and write nothing.

    Returns
    -------
    `None`, or with `inplace=False` each cell's cluster, ``UMAP1`` and ``UMAP2``.

    Examples
    --------
    >>> cluster(mdata, resolution=1)
    >>> mdata.obsm["X_umap"].shape
    (300, 2)
    """
    if use_rep not in getattr(mdata, "obsm", ()):
        raise ValueError(
            f"`mdata` has no obsm[{use_rep!r}] (`use_rep`). Call `totalvi.tl.fit` first."
        )
    if not resolution > 0:
        raise ValueError(f"`resolution` must be positive, got {resolution}.")
    if n_neighbors < 2:
        raise ValueError(f"`n_neighbors` must be at least 2, got {n_neighbors}.")
    latent = np.asarray(mdata.obsm[use_rep], np.float32)
    rows = np.flatnonzero(~np.isnan(latent).any(1))
    if len(rows) < _MIN_CELLS:
        raise ValueError(
            f"`mdata` must have at least {_MIN_CELLS} cells with obsm[{use_rep!r}], "
            f"got {len(rows)}."
        )
    n_neighbors = min(n_neighbors, len(rows) - 1)
    graphs = _build_graphs(latent[rows], n_neighbors)
    umap = compute_umap(latent[rows], graphs["connectivities"], seed)
    labels = _find_communities(graphs["connectivities"], resolution, seed)
    table = pd.DataFrame(umap, mdata.obs_names[rows], ["UMAP1", "UMAP2"])
    table.insert(0, key_added, labels)
    table = table.reindex(mdata.obs_names)
    if not inplace:
        return table
    mdata.obs[key_added], mdata.obsm[keys.UMAP] = table.pop(key_added), table.to_numpy(copy=True)
    scatter_matrix = sparse.identity(len(latent), np.float32, "csr")[:, rows]
    for name, graph in graphs.items():
        mdata.obsp[name] = scatter_matrix @ graph @ scatter_matrix.T
    mdata.uns["neighbors"] = {f"{name}_key": name for name in graphs} | {
        "params": {
            "n_neighbors": n_neighbors,
            "method": "umap",
            "metric": "euclidean",
            "use_rep": use_rep,
        }
    }
    logger.debug("Wrote %d clusters to obs[%r].", len(labels.categories), key_added)
    return None
