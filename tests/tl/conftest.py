import pytest
from helpers import make_mudata


@pytest.fixture
def planted_mdata(case_control_model):
    return make_mudata(case_control_model.adata["rna"], case_control_model.adata["prot"])


@pytest.fixture
def query(mdata):
    """The same cells as two new batches."""
    renamed = make_mudata(mdata["rna"], mdata["prot"])
    renamed["rna"].obs["batch"] = "new" + renamed["rna"].obs["batch"].astype(str)
    return make_mudata(renamed["rna"], renamed["prot"])
