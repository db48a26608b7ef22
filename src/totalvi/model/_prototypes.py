"""A summary of a reference's cell states, against which a query's cells are scored for novelty.

A prototype is the mean of at least ten similar cells, so the summary has no cell's counts or name.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse
from sklearn.cluster import KMeans
from torch import Tensor

from totalvi._utils.neighbors import find_nearest_neighbors
from totalvi._utils.warning_filters import suppress_warnings
from totalvi.data import CellData
from totalvi.model.background._sample import select_common_batches
from totalvi.model.posterior._sampler import Posterior
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.module import TotalVIModule

type Array = NDArray[np.float32]

_MIN_CELLS, _MAX_CELLS = 200, 8_000
_CELLS_PER_PROTOTYPE, _MIN_PROTOTYPE_SIZE, _NEIGHBOR_COUNT = 40, 10, 30
_COVARIANCE_SHRINKAGE = 0.3
# A cell is novel above a multiple of the query's lower quartile, clipped to limits in z-scores.
_PROTEIN_RATIO, _PROTEIN_LIMITS = 2.8, (5.0, 12.0)
_PANEL_RATIO, _PANEL_SPREAD, _PANEL_LIMITS = 1.55, 3.0, (1.6, 4.0)
_MIN_LOG_CHANGE = np.float32(np.log(2))  # A smaller change, however precise, is no new type.
_LATENT_RATIO, _LATENT_LIMITS = 2.5, (2.5, 5.0)


class Prototypes(NamedTuple):
    """Prototypes x features in whitened units, and the matrices that whiten the features."""

    protein_centers: Array
    protein_whitening: Array
    latent_centers: Array
    latent_whitening: Array


def _compute_features(
    module: TotalVIModule, cells: CellData, rows: NDArray[np.intp]
) -> list[Array]:
    """Return log(1 + count) moved to the reference's batches, its expectation there, and δ."""
    dimensions = module.dimensions
    panels = module.panels[: [*dimensions.previous_level_counts, dimensions.level_counts][0][0]]
    batches = select_common_batches(np.ones(len(panels)), panels)

    def decode_samples(samples: PosteriorSamples) -> list[Tensor]:
        common = samples.average_protein(batches, lambda protein: protein.mixture.mean.log1p())
        residual = samples.cells.protein.log1p() - samples.decode_protein(None).mixture.mean.log1p()
        common, delta = common.nan_to_num(), samples.encoded.latent.mean.expand_as(samples.z)
        observed = common + residual.where(samples.get_measured_mask(), 0)
        return [observed, common, delta - delta.mean(-1, keepdim=True)]

    return Posterior(module, cells, rows).compute_mean(decode_samples, 2, widest_head="protein")


def _average_neighbors(latent: Array, features: list[Array]) -> list[Array]:
    """Average each of `features` over the nearest cells, which removes the sampling noise."""
    neighbor_count = max(1, min(_NEIGHBOR_COUNT, len(latent) // 10))
    neighbors = find_nearest_neighbors(latent, latent, neighbor_count)[1]
    indptr = np.arange(0, neighbors.size + 1, neighbor_count)
    weights = np.full(neighbors.size, 1 / neighbor_count, np.float32)
    averaging = sparse.csr_array((weights, neighbors.ravel(), indptr), (len(latent),) * 2)
    return [averaging @ values for values in features]


def _compute_residuals(values: Array, centers: Array) -> Array:
    return values - centers[find_nearest_neighbors(centers, values, 1)[1][:, 0]]


def build_prototypes(module: TotalVIModule, cells: CellData) -> Prototypes | None:
    """Summarize the reference's `cells`, or return `None` if they are too few."""
    rows = cells.sorted_rows
    rows = rows[(cells.arrays.level_codes[rows] < module.dimensions.level_counts).all(1)]
    if len(rows) < _MIN_CELLS:
        return None
    rows = np.random.default_rng(0).permutation(rows)[:_MAX_CELLS]
    observed, expected, latent = _compute_features(module, cells, rows)
    noise = (observed - expected).std(0) + np.float32(0.02)
    with suppress_warnings("Number of distinct clusters"):
        kmeans = KMeans(len(rows) // _CELLS_PER_PROTOTYPE, n_init=1, max_iter=15, random_state=0)
        codes = kmeans.fit_predict(np.hstack([expected / noise / 3, latent]))
    features, arrays = [observed / noise, latent], []
    smoothed_features = _average_neighbors(latent, features)
    for values, smoothed, scale in zip(
        features, smoothed_features, [noise, np.ones(1, np.float32)], strict=True
    ):
        groups = pd.DataFrame(values).groupby(codes)
        centers = groups.mean()[groups.size() >= _MIN_PROTOTYPE_SIZE].to_numpy()
        covariance = np.atleast_2d(np.cov(_compute_residuals(smoothed, centers).T))
        variances, axes = np.linalg.eigh(covariance)
        # Symmetric whitening, after which each column still describes mainly one feature.
        whitening = (
            axes / np.sqrt(variances + _COVARIANCE_SHRINKAGE * variances.mean() + 1e-8) @ axes.T
        )
        arrays += [centers @ whitening, (whitening / scale).T]
    return Prototypes._make(array.astype(np.float32) for array in arrays)


def _scale_distance(distance: Array, ratio: float, limits: tuple[float, float]) -> Array:
    scaled: Array = distance / np.clip(ratio * np.quantile(distance, 0.25), *limits)
    return scaled


def score_novelty(module: TotalVIModule, cells: CellData, prototypes: Prototypes) -> Array:
    """Return each cell's distance from the nearest prototype; above 1, its type is unknown."""
    observed, _, latent = _compute_features(module, cells, cells.select())
    protein, latent = _average_neighbors(latent, [observed, latent])
    protein, latent = protein @ prototypes.protein_whitening, latent @ prototypes.latent_whitening
    # A frequent new type biases the query's batch effect; the median residual measures that bias.
    protein -= np.median(_compute_residuals(protein, prototypes.protein_centers), axis=0)
    residuals = _compute_residuals(protein, prototypes.protein_centers)
    log_change = np.abs(residuals @ np.linalg.inv(prototypes.protein_whitening)).max(1)
    panel_distance, latent_distance = (
        np.sqrt(np.square(values).mean(1))
        for values in (residuals, _compute_residuals(latent, prototypes.latent_centers))
    )
    # A mean over fewer proteins varies more between cells.
    panel_ratio = _PANEL_RATIO + _PANEL_SPREAD / residuals.shape[1] ** 0.5
    # A new type differs much in one protein, or moderately in many.
    protein_score = np.maximum(
        _scale_distance(np.abs(residuals).max(1), _PROTEIN_RATIO, _PROTEIN_LIMITS),
        _scale_distance(panel_distance, panel_ratio, _PANEL_LIMITS),
    )
    return np.maximum(
        np.minimum(protein_score, log_change / _MIN_LOG_CHANGE),
        _scale_distance(latent_distance, _LATENT_RATIO, _LATENT_LIMITS),
    )
