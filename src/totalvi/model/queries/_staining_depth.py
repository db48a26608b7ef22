"""The relative staining depth of batches, estimated from the proteins that they share.

For the same cells, the log count of protein t in batch b is a_t + d_b + Normal(0, σ), and the depth
d_b has a normal prior. Batches that share no protein, even transitively, keep the prior.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from totalvi.module import TotalVIModule

# Two unrelated experiments differ in depth with a standard deviation of 1.2 in the logarithm.
_DEPTH_PRIOR_VARIANCE = 1.2**2 / 2
_RESIDUAL_PRIOR_VARIANCE, _RESIDUAL_PRIOR_COUNT = 0.3**2, 4
_LATENT_SAMPLE_COUNT = 64


class StainingDepth(NamedTuple):
    """The posterior of d_b - d_s, as cells' batches b x source batches s."""

    log_ratio: Tensor
    variance: Tensor
    residual_variance: float
    """σ²"""


def _decode_log_means(module: TotalVIModule) -> np.ndarray:
    """Return batches x proteins: the mean log expected count of fixed draws from the prior of z."""
    generator = torch.Generator().manual_seed(0)
    z = torch.randn(_LATENT_SAMPLE_COUNT, 1, module.config.n_latent, generator=generator).to(
        module.device
    )
    z = z.softmax(-1) if module.config.latent_distribution == "ln" else z
    dimensions = module.dimensions
    means = []
    for chunk in torch.arange(dimensions.n_batches, device=z.device).split(_LATENT_SAMPLE_COUNT):
        codes = chunk.new_zeros(len(chunk), len(dimensions.level_counts) - 1)
        conditioning = module.build_conditioning(
            chunk, codes, z.new_zeros(len(chunk), dimensions.n_continuous)
        )
        mixture = module.decode_protein(z.expand(-1, len(chunk), -1), conditioning).mixture
        means.append(mixture.mean.log().mean(0))
    return torch.cat(means).cpu().double().numpy()


def estimate_staining_depth(module: TotalVIModule) -> StainingDepth:
    """Estimate the depths from the decoder alone, so that they are independent of the cells."""
    panels = module.panels.cpu().numpy().astype(float)
    log_means, source_count = np.where(panels, _decode_log_means(module), 0), panels.sum(0).clip(1)

    def center_by_protein(table: np.ndarray) -> np.ndarray:
        """Subtract each protein's mean over its batches, which integrates a_t out."""
        return (table - (table * panels).sum(0) / source_count) * panels

    information = np.diag(panels.sum(1)) - (panels / source_count) @ panels.T
    degrees_of_freedom = (source_count - 1).sum() - np.linalg.matrix_rank(
        information, hermitian=True
    )
    residual_variance = _RESIDUAL_PRIOR_VARIANCE
    for _ in range(2):
        precision = information / residual_variance + np.eye(len(panels)) / _DEPTH_PRIOR_VARIANCE
        covariance = np.linalg.inv(precision)
        depth = covariance @ center_by_protein(log_means).sum(1) / residual_variance
        sum_of_squares = (center_by_protein(log_means - depth[:, None]) ** 2).sum()
        residual_variance = (sum_of_squares + _RESIDUAL_PRIOR_COUNT * _RESIDUAL_PRIOR_VARIANCE) / (
            degrees_of_freedom + _RESIDUAL_PRIOR_COUNT
        )
    variance = (covariance.diagonal() + covariance.diagonal()[:, None] - 2 * covariance).clip(0)
    # Without a shared protein, a value stays on the scale of its source.
    log_ratio = np.where(variance < _DEPTH_PRIOR_VARIANCE, depth[:, None] - depth, 0)
    tensors = torch.from_numpy(np.stack([log_ratio, variance])).float().to(module.device)
    return StainingDepth(tensors[0], tensors[1], float(residual_variance))
