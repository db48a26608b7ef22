"""Nearest-neighbor search in a latent space, in time proportional to the number of cells."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.neighbors import NearestNeighbors

from totalvi._utils.warning_filters import suppress_warnings

_MAX_EXACT_SEARCH_SIZE = 25_000
_PARTITION_SIZE, _PROBE_COUNT = 800, 16
_SAMPLES_PER_CENTROID = 50
_CANDIDATES_PER_CHUNK = 2**23

SearchResult = tuple[NDArray[np.float64], NDArray[np.intp]]


def _search_exact(points: NDArray[Any], queries: NDArray[Any], n_neighbors: int) -> SearchResult:
    search = NearestNeighbors(n_neighbors=n_neighbors, algorithm="brute")
    result: SearchResult = search.fit(points).kneighbors(queries)
    return result


def _group_indices(codes: NDArray[np.intp], n_codes: int) -> list[NDArray[np.intp]]:
    return np.split(codes.argsort(kind="stable"), np.bincount(codes, minlength=n_codes).cumsum())


def find_nearest_neighbors(
    points: NDArray[Any], queries: NDArray[Any], n_neighbors: int
) -> SearchResult:
    """Return the distances and row indices of each query's nearest `points`, nearest first.

    If both `points` and `queries` have more than `_MAX_EXACT_SEARCH_SIZE` rows, the search is
    approximate: k-means partitions `points`, and each query probes its `_PROBE_COUNT` nearest
    partitions. A slightly more distant point may then replace a true neighbor.
    """
    min_row_count = min(len(points), len(queries))
    if min_row_count <= _MAX_EXACT_SEARCH_SIZE or n_neighbors > _PARTITION_SIZE:
        return _search_exact(points, queries, n_neighbors)
    n_partitions = len(points) // _PARTITION_SIZE
    # Sample in coordinate order, so that the result is independent of the row order.
    sample_rows = np.lexsort(points.T[:2])[:: _PARTITION_SIZE // _SAMPLES_PER_CENTROID]
    with suppress_warnings("Number of distinct clusters"):
        kmeans = KMeans(n_partitions, init="random", n_init=1, max_iter=10, random_state=0)
        centroids = kmeans.fit(points[sample_rows]).cluster_centers_
    partitions = _group_indices(_search_exact(centroids, points, 1)[1][:, 0], n_partitions)

    distances = np.empty((len(queries), n_neighbors))
    rows = np.empty(distances.shape, np.intp)
    # Queries with the same nearest centroid probe similar partitions, so they share a chunk.
    order = _search_exact(centroids, queries, 1)[1][:, 0].argsort(kind="stable")
    chunk_size = _CANDIDATES_PER_CHUNK // (_PROBE_COUNT * n_neighbors)
    for chunk in np.split(order, range(chunk_size, len(order), chunk_size)):
        probed_partitions = _search_exact(centroids, queries[chunk], _PROBE_COUNT)[1].ravel()
        candidate_distances = np.full((len(probed_partitions), n_neighbors), np.inf)
        candidate_rows = np.zeros(candidate_distances.shape, np.intp)
        for partition, probe_indices in zip(
            partitions, _group_indices(probed_partitions, n_partitions), strict=True
        ):
            if len(probe_indices) and (neighbor_count := min(len(partition), n_neighbors)):
                local_distances, local_rows = _search_exact(
                    points[partition], queries[chunk[probe_indices // _PROBE_COUNT]], neighbor_count
                )
                candidate_distances[probe_indices, :neighbor_count] = local_distances
                candidate_rows[probe_indices, :neighbor_count] = partition[local_rows]
        candidate_distances = candidate_distances.reshape(len(chunk), -1)
        candidate_rows = candidate_rows.reshape(len(chunk), -1)
        nearest_columns = candidate_distances.argsort(axis=1)[:, :n_neighbors]
        distances[chunk], rows[chunk] = (
            np.take_along_axis(candidates, nearest_columns, 1)
            for candidates in (candidate_distances, candidate_rows)
        )
    # Use the exact search where the probed partitions hold fewer than `n_neighbors` points.
    if (is_incomplete := np.isinf(distances[:, -1])).any():
        distances[is_incomplete], rows[is_incomplete] = _search_exact(
            points, queries[is_incomplete], n_neighbors
        )
    return distances, rows
