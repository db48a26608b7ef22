import numpy as np
from scipy import optimize
from sklearn.datasets import make_blobs
from sklearn.manifold import trustworthiness
from sklearn.metrics import silhouette_score

from totalvi._utils.neighbors import find_nearest_neighbors
from totalvi._utils.umap import build_fuzzy_graph, compute_umap


def build_graph(points):
    distances, indices = (array[:, 1:] for array in find_nearest_neighbors(points, points, 15))
    return distances, indices, build_fuzzy_graph(distances, indices)


def test_graph_is_the_fuzzy_union_of_calibrated_neighborhoods():
    distances, indices, actual = build_graph(np.random.default_rng(0).normal(size=(40, 5)))
    directed = np.zeros((40, 40))
    for row, excess in enumerate(distances - distances[:, :1]):
        scale = optimize.brentq(
            lambda scale, excess: np.exp(-excess / scale).sum() - np.log2(15), 1e-6, 10, (excess,)
        )
        directed[row, indices[row]] = np.exp(-excess / scale)
    np.testing.assert_allclose(actual.toarray(), 1 - (1 - directed) * (1 - directed.T), atol=1e-3)


def test_layout_is_seeded_and_preserves_clusters_and_neighborhoods():
    points, labels = make_blobs(600, 10, centers=8, random_state=0)
    graph = build_graph(points)[2]
    layout = compute_umap(points, graph, seed=0)
    assert silhouette_score(layout, labels) > 0.6
    assert trustworthiness(points, layout, n_neighbors=10) > 0.97
    np.testing.assert_array_equal(layout, compute_umap(points, graph, seed=0))
