"""Validation that a matrix holds raw counts."""

import numpy as np
import pytest
from anndata import AnnData
from helpers import copy_with_value

import totalvi as tv


@pytest.mark.parametrize("modality", ["rna", "prot"])
@pytest.mark.parametrize(
    ("value", "description"),
    [
        (0.5, "normalized"),
        (3.00000001, "non-integer"),
        (-1, "negative"),
        (np.inf, "infinite"),
        (2**32 - 1, "above"),
    ],
)
def test_invalid_last_entry_raises_with_location(mdata, modality, value, description):
    feature = mdata[modality].var_names[-1]
    with pytest.raises(
        ValueError, match=rf"mdata\['{modality}'\].X .*{description}.*'cell240'.*'{feature}'"
    ):
        tv.TOTALVI.setup_mudata(copy_with_value(mdata, modality, -1, -1, value))


def test_nan_in_rna_raises(mdata):
    with pytest.raises(ValueError, match=r"NaN for cell 'cell4', feature 'gene6'. Remove"):
        tv.TOTALVI.setup_mudata(copy_with_value(mdata, "rna", 3, 5, np.nan))


@pytest.mark.parametrize(
    ("modality", "argument"), [("rna", "rna_layer"), ("prot", "protein_layer")]
)
def test_normalized_values_error_names_count_layer(mdata, modality, argument):
    adata = mdata[modality]
    adata.layers["scaled"], adata.layers["umis"] = adata.X / 7, adata.X.copy()
    mdata.mod[modality] = AnnData(
        adata.X / 3,
        obs=adata.obs,
        var=adata.var,
        layers={key: adata.layers[key] for key in ("scaled", "umis")},
    )
    with pytest.raises(ValueError, match=f"`{argument}='umis'`"):
        tv.TOTALVI.setup_mudata(mdata)
    tv.TOTALVI.setup_mudata(mdata, **{argument: "umis"})


@pytest.mark.filterwarnings("ignore")
def test_seurat_export_without_counts_raises(read_public_data):
    with pytest.raises(ValueError, match="must hold raw counts"):
        tv.TOTALVI.setup_mudata(read_public_data("formats/normalised_only.h5mu"))


def test_invalid_value_in_unmodeled_gene_raises(mdata):
    mdata["rna"].var["selected"] = np.arange(60) > 0
    with pytest.raises(ValueError, match="negative"):
        tv.TOTALVI.setup_mudata(copy_with_value(mdata, "rna", 0, 0, -1), gene_mask_key="selected")
