import numpy as np
import torch
from scipy import special

from totalvi.module._special import digamma


def test_digamma_matches_scipy():
    x = np.geomspace(1, 1e7, 500)
    np.testing.assert_allclose(digamma(torch.tensor(x)), special.digamma(x), atol=3e-6, rtol=0)
