import numpy as np
import pytest
from anndata import AnnData
from helpers import to_dense_frame
from mudata import MuData

import totalvi as tv


@pytest.fixture
def mito_gene():
    """The name of the mitochondrial gene. A test overrides it by parametrization."""
    return "MT-CO1"


@pytest.fixture
def low_quality_mdata(mito_gene):
    """Cells 0 to 3 are empty, dying, unstained and an antibody aggregate; 4 has no proteins."""
    mdata = tv.datasets.simulate(300, 200, 16)
    rna, protein = (to_dense_frame(mdata[name]).astype(float) for name in ("rna", "prot"))
    rna[mito_gene], rna["MT2A"] = (rna.sum(axis=1) * 0.04).round(), rna.sum(axis=1)
    rna.iloc[0, 3:] = 0
    rna.iloc[1, -2] = 3 * rna.iloc[1].sum()
    protein.iloc[2], protein.iloc[3], protein.iloc[4] = 0, 300 * protein.iloc[3], np.nan
    return MuData({"rna": AnnData(rna, obs=mdata["rna"].obs), "prot": AnnData(protein[::-1])})
