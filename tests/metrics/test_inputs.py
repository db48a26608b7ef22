import numpy as np
import pandas as pd
import pytest

from totalvi import metrics


def test_latent_mixing_aligns_batch_by_name():
    latent = pd.DataFrame(np.arange(12.0), index=list("abcdefghijkl"))
    batch = pd.Series(list("xxxxxxyyyyyy"), index=latent.index)
    shuffled = batch.sample(frac=1, random_state=0)
    assert metrics.latent_mixing(latent, shuffled, n_neighbors=3) == metrics.latent_mixing(
        latent.to_numpy(), batch, n_neighbors=3
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.latent_mixing(np.eye(4), list("aabb")), r"in \[1, 3\]"),
        (lambda: metrics.latent_mixing(np.eye(4), list("aab")), "3 rows for 4 cells"),
        (lambda: metrics.measurement_mixing(np.eye(4), list("aaaa")), "two or more"),
        (lambda: metrics.measurement_mixing(np.eye(3), ["a", "b", None]), "missing"),
        (lambda: metrics.imputation_correlation(-np.eye(4), np.eye(4)), "Pass counts"),
        (lambda: metrics.imputation_correlation(np.eye(3), np.eye(4)), "shape"),
        (lambda: metrics.feature_retention(*[np.eye(2)] * 2, [1, 2], separate={}), "lacks batches"),
    ],
)
def test_metrics_reject_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
