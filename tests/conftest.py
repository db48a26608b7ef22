import os
from pathlib import Path

import mudata
import numpy as np
import pytest
from helpers import copy_with_value, fit_model, make_mudata
from hypothesis import settings

import totalvi as tv

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def _simulated_mdata():
    return tv.datasets.simulate(240, 60, 8, cell_types=4)


@pytest.fixture
def mdata(_simulated_mdata):
    """A small data set that the test may modify."""
    return make_mudata(_simulated_mdata["rna"], _simulated_mdata["prot"])


@pytest.fixture(scope="session")
def model(_simulated_mdata):
    """A model of `mdata`, fitted with the defaults. Tests must not modify it."""
    return fit_model(
        make_mudata(_simulated_mdata["rna"], _simulated_mdata["prot"]), max_epochs=None
    )


@pytest.fixture(scope="session")
def experiment():
    """A data set large enough for a fit to recover the ground truth. Tests must not modify it."""
    return tv.datasets.simulate(1_200, 150, 12, cell_types=5, n_batches=3, seed=2)


@pytest.fixture(scope="session")
def public_directory():
    if "TOTALVI_DATA" not in os.environ:
        pytest.skip("TOTALVI_DATA is not set")
    return Path(os.environ["TOTALVI_DATA"])


@pytest.fixture(scope="session")
def read_public_data(public_directory):
    return lambda name: mudata.read_h5mu(public_directory / name)


@pytest.fixture(scope="session")
def case_control_model():
    """A model of cases and controls; 1,000 donors leave only the simulated effects between them.

    The last 200 cells have no proteins, and form batch "rna_only". Tests must not modify it.
    """
    mdata = tv.datasets.simulate(
        1_300, 120, 16, cell_types=[5, 2, 2], n_donors=1_000, effect_fraction=0.15, seed=3
    )
    obs = mdata["rna"].obs
    obs["batch"] = obs["batch"].astype(str).mask(np.arange(1_300) >= 1_100, "rna_only")
    return fit_model(
        copy_with_value(mdata, "prot", slice(1_100, None), slice(None), np.nan), None, None
    )
