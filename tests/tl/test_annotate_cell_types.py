import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import fit_model
from mudata import MuData

import totalvi as tv

T_GENES, MONOCYTE_GENES = "CD3D CD3E TRAC", "LYZ FCN1 CST3"
MARKERS = {
    "CD4 T": ("CD3 CD4", T_GENES),
    "CD8 T": ("CD3 CD8a", f"{T_GENES} CD8A"),
    "NK": ("CD56 CD16", "NKG7 GNLY KLRF1"),
    "B": ("CD19", "CD79A MS4A1"),
    "CD14 monocyte": ("CD14", MONOCYTE_GENES),
    "probable doublets": ("CD3 CD14", f"{T_GENES} {MONOCYTE_GENES}"),
    "unknown": ("EPCAM", "KRT8 KRT18"),
}


@pytest.fixture(scope="module")
def blood_model():
    """A fit of types with textbook markers. The CD20 antibody has failed."""
    rng = np.random.default_rng(0)
    truth = pd.Series(np.repeat(list(MARKERS), [80, 220, 100, 80, 80, 40, 40]))
    truth.index, modalities = "cell" + truth.index.astype(str), {}
    for index, (name, low, high) in enumerate([("prot", 4, 150), ("rna", 0.02, 4)]):
        design = pd.Series({key: pair[index] for key, pair in MARKERS.items()}).str.get_dummies(" ")
        means = low + high * design.loc[truth].set_axis(truth.index)
        means[["CD20"] if name == "prot" else [f"GENE{number}" for number in range(20)]] = 4
        modalities[name] = AnnData(means.apply(rng.poisson))
    modalities["rna"].obs["truth"] = truth
    modalities["rna"].obs["merged"] = truth.replace("NK", "CD8 T")
    return fit_model(MuData(modalities), {}, None)


def test_groups_get_the_supported_level_doublets_and_unknown(blood_model):
    table = tv.tl.annotate_cell_types(blood_model, groupby="truth").set_index("group")
    assert table["cell_type"].to_dict() == {name: name for name in MARKERS}
    assert table.loc["CD8 T", "proteins"].split()[0] == "CD3+"
    assert "CD20" not in table.loc["B", "proteins"] + table.loc["B", "conflicts"]
    mdata = blood_model.adata
    assert mdata.obs["annotation"].tolist() == mdata["rna"].obs["truth"].tolist()


def test_other_lineage_in_a_group_gets_its_own_name(blood_model):
    mdata, options = blood_model.adata, {"groupby": "merged", "key_added": "names"}
    table = tv.tl.annotate_cell_types(blood_model, **options).set_index("group")
    assert mdata.obs["names"].tolist() == mdata["rna"].obs["truth"].tolist()
    assert table.loc["CD8 T", "exceptions"].endswith("100 NK")
    tv.tl.annotate_cell_types(blood_model, **options, subdivide=False)
    assert "NK" not in set(mdata.obs["names"])


def test_marker_table_can_be_extended_and_is_validated(blood_model):
    row = {"cell_type": "epithelial", "proteins": "EPCAM+", "genes": "KRT8+ KRT18+"}
    markers, options = (
        pd.concat([tv.tl.get_marker_table(), pd.DataFrame([row])]),
        {"groupby": "truth", "inplace": False},
    )
    table = tv.tl.annotate_cell_types(blood_model, markers=markers, **options)
    assert table.set_index("group")["cell_type"]["unknown"] == "epithelial"
    cycle = pd.DataFrame({"cell_type": ["a", "b"], "parent": ["b", "a"]})
    with pytest.raises(ValueError, match="its own ancestor"):
        tv.tl.annotate_cell_types(blood_model, markers=cycle, **options)


def test_public_pbmc_doublet_cluster_is_flagged(public_directory):
    mdata = tv.io.read(public_directory / "formats" / "cellranger6_pbmc1k.h5")
    tv.pp.filter_cells(mdata)
    tv.pp.select_genes(mdata, n_top_genes=500)
    model = tv.tl.fit(mdata, enable_progress_bar=False)
    tv.tl.cluster(mdata)
    table = tv.tl.annotate_cell_types(model)
    assert {"T", "B", "NK", "monocyte"} <= set(table["lineage"])
    doublets = table[table["cell_type"] == "probable doublets"]
    assert any({"CD3+", "CD14+"} <= set(evidence.split()) for evidence in doublets["proteins"])
    assert doublets["n_cells"].sum() < 0.15 * table["n_cells"].sum()
