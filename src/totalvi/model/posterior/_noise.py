"""Seeded noise that does not depend on the order of the cells or on the chunk size."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.random.bit_generator import ISeedSequence
from numpy.typing import NDArray
from torch import Tensor

_PROJECTION_ITERATIONS = 50


@lru_cache(maxsize=8)
def generate_shared_noise(n_draws: int, n_dimensions: int, seed: int) -> Tensor:
    """Return draws x dimensions of quasi-random noise that all cells share, for posterior means.

    The draws are antithetic pairs, so every odd moment is exactly zero, and each variance is
    exactly one. Covariances are minimized, and are zero with at least `n_dimensions` pairs.
    """
    sobol = torch.quasirandom.SobolEngine(n_dimensions, scramble=True, seed=seed)
    uniform = sobol.draw(-(-n_draws // 2), dtype=torch.float64)
    points = torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6))
    for _ in range(1 if len(points) >= n_dimensions else _PROJECTION_ITERATIONS):
        left_vectors, _singular_values, right_vectors = torch.linalg.svd(
            points, full_matrices=False
        )
        points = left_vectors @ right_vectors
        points /= points.square().mean(0).sqrt()
    return torch.cat([points, -points]).float()


def compute_stream_states(names: pd.Index, seed: int) -> NDArray[np.uint64]:
    """Return each cell's initial generator state, from `seed`, its name and its duplicate index."""
    keys = pd.util.hash_array(names.to_numpy(object))
    keys += pd.Series(keys).groupby(keys).cumcount().to_numpy(np.uint64)
    words = keys[:, None] + np.random.SeedSequence(seed).generate_state(4, np.uint64)
    return pd.util.hash_array(words.ravel(), categorize=False).reshape(words.shape)


@dataclass
class _HashedSeedSequence(ISeedSequence):
    """An already hashed seed state. NumPy's own hashing is slower than sampling a cell's noise."""

    state: NDArray[np.uint64]

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> NDArray[Any]:
        return self.state.view(dtype)[:n_words]


def create_generators(states: NDArray[np.uint64]) -> list[np.random.Generator]:
    """Return a random generator for each row of :func:`compute_stream_states`."""
    return [np.random.Generator(np.random.PCG64(_HashedSeedSequence(state))) for state in states]  # type: ignore[arg-type]
