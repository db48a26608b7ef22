"""UMAP (McInnes et al., 2018) on arrays, without the minute of compilation of umap-learn."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type Floats = NDArray[np.float32]

# The similarity of two points is 1 / (1 + a d^2b). These fit scanpy's `min_dist` of 0.5.
_A, _B = 0.583, 1.334
_NEGATIVE_RATE = 5
_NEIGHBORS_PER_EPOCH, _NEGATIVES_PER_EPOCH, _NEIGHBOR_SLOTS = 6, 8, 24
_MAX_SMALL_SIZE, _SMALL_EPOCHS, _LARGE_EPOCHS = 10_000, 500, 200
_MAX_FORCE = 4.0
_CHUNK_SIZE = 8_192


def build_fuzzy_graph(distances: NDArray[Any], indices: NDArray[np.intp]) -> sparse.csr_matrix:
    """Return UMAP's symmetric connectivities, from each point's neighbors other than itself."""
    point_count, neighbor_count = distances.shape
    nearest = np.where(distances > 0, distances, np.inf).min(1, keepdims=True)
    excess = (distances - nearest).clip(min=0).astype(np.float32)
    # Bisect for the scale at which a point's weights sum to log2 of the neighborhood's size.
    scale, factor = distances.mean(1, keepdims=True).astype(np.float32) + 1e-12, 2**5.0
    for _ in range(16):
        is_wide = np.exp(-excess / scale).sum(1, keepdims=True) > np.log2(neighbor_count + 1)
        scale *= np.where(is_wide, 1 / factor, factor)
        factor **= 0.5
    indptr = np.arange(0, distances.size + 1, neighbor_count)
    weights = np.exp(-excess / scale).ravel()
    graph = sparse.csr_matrix((weights, indices.ravel(), indptr), (point_count, point_count))
    return graph + graph.T - graph.multiply(graph.T)


def _initialize_layout(points: NDArray[Any], graph: sparse.csr_matrix) -> Floats:
    """Return 2 x points: the principal components of `points`, after smoothing over `graph`."""
    smoothed, degrees = points - points.mean(0), np.asarray(graph.sum(1))
    for _ in range(5):
        smoothed = graph @ smoothed / degrees
    components = np.linalg.eigh(np.atleast_2d(np.cov(smoothed.T)))[1][:, ::-1]
    layout = np.resize((smoothed @ components[:, :2]).T, (2, len(points)))
    return (3 * layout / (layout.std(1, keepdims=True) + 1e-12)).astype(np.float32)


def _sample_neighbors(graph: sparse.csr_matrix, rng: np.random.Generator) -> NDArray[np.int32]:
    """Return slots x points: neighbors that occur in proportion to their weights."""
    cumulative = np.append(0, graph.data.cumsum(dtype=np.float64))
    starts, ends = cumulative[graph.indptr[:-1]], cumulative[graph.indptr[1:]]
    offsets = rng.random(len(starts))
    slots = [
        cumulative.searchsorted(starts + (ends - starts) * (slot + offsets) / _NEIGHBOR_SLOTS) - 1
        for slot in range(_NEIGHBOR_SLOTS)
    ]
    return graph.indices[np.clip(slots, graph.indptr[:-1], graph.indptr[1:] - 1)]


def _compute_force(differences: Floats, *, is_attractive: bool) -> Floats:
    """Return 2 x points: the mean clipped gradient, from 2 x samples x points of `differences`."""
    squared = np.square(differences[0]) + np.square(differences[1]) + np.float32(1e-3)
    power = np.exp(np.log(squared) * np.float32(_B)) * np.float32(_A)
    coefficient = np.float32(2 * _B) / (squared * (1 + power))
    differences *= -coefficient * power if is_attractive else coefficient
    return differences.clip(-_MAX_FORCE, _MAX_FORCE, out=differences).mean(1)


def compute_umap(points: NDArray[Any], graph: sparse.csr_matrix, seed: int) -> Floats:
    """Return points x 2 coordinates. All points move at once, by Adam, as in uwot's batch mode."""
    rng, point_count = np.random.default_rng(seed), len(points)
    layout = np.ascontiguousarray(_initialize_layout(points, graph))
    layout += rng.normal(0, 0.01, layout.shape)
    neighbors = _sample_neighbors(graph, rng)
    epoch_count = _SMALL_EPOCHS if point_count <= _MAX_SMALL_SIZE else _LARGE_EPOCHS
    force, mean, square = np.zeros((3, *layout.shape), np.float32)
    stride = _NEIGHBOR_SLOTS // _NEIGHBORS_PER_EPOCH
    for epoch in range(epoch_count):
        # Windows over a shuffled copy are random negatives that need no gather.
        order = np.resize(rng.permutation(point_count), point_count + _NEGATIVES_PER_EPOCH - 1)
        negatives = np.lib.stride_tricks.sliding_window_view(layout.take(order, 1), point_count, 1)
        for start in range(0, point_count, _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            own = layout[:, None, chunk]
            partners = layout.take(neighbors[epoch % stride :: stride, chunk], axis=1)
            # An edge moves both of its ends, and a negative sample only one.
            force[:, chunk] = 2 * _compute_force(own - partners, is_attractive=True)
            force[:, chunk] += _NEGATIVE_RATE * _compute_force(
                own - negatives[..., chunk], is_attractive=False
            )
        mean += 0.5 * (force - mean)
        square += max(0.1, 1 / (epoch + 1)) * (np.square(force) - square)
        layout += (1 - epoch / epoch_count) * mean / (np.sqrt(square) + 1e-7)
    return layout.T.copy()
