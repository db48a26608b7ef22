"""Configuration shared by the tests and the doctests."""

import matplotlib.pyplot as plt
import numba
import pytest
import torch

import totalvi as tv

plt.switch_backend("Agg")


@pytest.fixture(autouse=True, scope="session")
def _limit_threads():
    """Use one thread per worker to avoid CPU contention; the models are too small to use more."""
    numba.set_num_threads(1)  # First, since starting its threads resets PyTorch's thread count.
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def _doctest_globals():
    mdata = tv.datasets.simulate(300, 60, 8, cell_types=3)
    model = tv.tl.fit(mdata, batch_key="batch", enable_progress_bar=False)
    return {"tv": tv, "mdata": mdata, "model": model}


@pytest.fixture(autouse=True)
def _prepare_test_environment(request, doctest_namespace, tmp_path, monkeypatch):
    """Define the doctests' globals that docs/api.md lists, and close all figures after a test."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(request.getfixturevalue("_doctest_globals"))
        monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
