import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import convert_to_anndata, subset_mudata
from hypothesis import given
from hypothesis import strategies as st

import totalvi as tv
from totalvi.pp import annotate_antibodies


@pytest.mark.parametrize(
    ("name", "species", "target", "gene"),
    [
        ("CD3_TotalSeqB", "human", "CD3", "CD3E"),
        ("ADT_CD3_A0001", "mouse", "CD3", "Cd3e"),
        ("CD3:UCHT1|CD3E|AHS0231|pAbO", None, "CD3", "CD3E"),
        ("CD25:PC61|Il2ra|AMM2012|pAbO", None, "CD25", "Il2ra"),
        ("ADT_CD274(B7-H1_PD-L1)_A0190", "mouse", "CD274", "Cd274"),
        ("ADT_CD45R-B220_A0103", "mouse", "CD45R", "Ptprc"),
        ("ADT_I-A-I-E_A0117", None, "I-A/I-E", "H2-Ab1"),
        ("Hu.CD4_RPA.T4", "human", "CD4", "CD4"),
        ("pd1", "human", "CD279", "PDCD1"),
        ("CD278 _PROT", "human", "CD278", "ICOS"),
        ("CD20_ACGCGGAA", "human", "CD20", "MS4A1"),
        ("CD45-RA", "human", "CD45RA", "PTPRC"),
        ("TCR γ/δ", "human", "TCRgd", "TRDC"),
        ("CD137 Ligand", "human", "CD137L", "TNFSF9"),
        ("GITR Ligand", "human", "GITRL", "TNFSF18"),
        ("CD6 Ligand", "human", "CD6 Ligand", ""),
        ("TCRb-V5", "human", "TCRb-V5", ""),
        ("Hu.TCR.AB", "human", "TCRab", "TRAC"),
        ("CD45-2", "human", "CD45", "PTPRC"),
        ("CD45.2", "mouse", "CD45.2", "Ptprc"),
        ("IgG", "human", "IgG", "IGHG1"),
        ("CD11a_CD18", "human", "CD11a/CD18", "ITGAL"),
        ("CD4_CD8", "human", "CD4_CD8", ""),
        ("CD19 CAR", "human", "CD19 CAR", ""),
        ("CD57_Recombinant", None, "CD57", "B3GAT1"),
        ("anti-human-mouse_CD49f", None, "CD49f", "ITGA6"),
        ("HuMsRt.CD278", None, "CD278", "ICOS"),
        ("Ms.CD20", None, "CD20", "Ms4a1"),
        ("Gr-1", None, "Gr-1", "Ly6g"),
        ("Ly.6G.Ly.6C..Gr.1..TAGTGTATGGACACG", None, "Gr-1", "Ly6g"),
        ("X4.1BB", None, "CD137", "TNFRSF9"),
        ("A0034_hCD3", None, "CD3", "CD3E"),
        ("CD197CCR7", None, "CD197", "CCR7"),
        ("TotalSeq™-C0007 anti-human CD274 (B7-H1, PD-L1) Antibody", None, "CD274", "CD274"),
        ("CD11c.B.LY6.ITGAX.AHS0056.pAbO", None, "CD11c", "ITGAX"),
        ("TCR-V-A-24-J-A-18--iNKT cell", None, "TCR-Va24-Ja18", "TRAV10"),
        ("AnnexinV_PROT", "human", "AnnexinV", ""),
    ],
)
def test_annotate_antibodies_parses_target_and_gene(name, species, target, gene):
    row = annotate_antibodies([name], species=species).loc[name]
    assert row[["target", "gene", "isotype_control", "hashtag"]].tolist() == [target, gene, 0, 0]


def test_annotate_antibodies_flags_controls_and_hashtags():
    controls = ["IgG1_control_TotalSeqC", "Mouse IgG2bkIsotype_PROT", "Rat_IgG1_TCACGGTA", "Blank"]
    hashtags = ["HTO_1", "Hashtag2_TotalSeqB", "SampleTag01_hs|stAbO"]
    table = annotate_antibodies([*controls, *hashtags, "IgM", "anti-mouse IgG1", "Ms.IgG1", "ICOS"])
    assert table.index[table["isotype_control"]].tolist() == controls
    assert table.index[table["hashtag"]].tolist() == hashtags


@pytest.mark.parametrize("other_name", ["IgG3", "Mouse IgG1 isotype"])
def test_bare_subclass_is_a_target_if_the_panel_implies_it(other_name):
    row = annotate_antibodies(["IgG1", other_name]).loc["IgG1"]
    assert (row["isotype_control"], row["gene"]) == (False, "IGHG1")


def make_proteins(names, **columns):
    return anndata.AnnData(np.ones((2, len(names))), var=pd.DataFrame(columns, index=names))


def test_feature_ids_identify_controls_and_hashtags():
    ids = ["Human_HTO_1", "IgG1_control_TotalC", "IgG1Kiso", "IgG2a"]
    names = ["Human_1", "IgG1_TotalC", "IgG1Kiso", "anti-mouse IgG2a"]
    table = annotate_antibodies(make_proteins(names, gene_ids=ids))
    assert table["hashtag"].tolist() == [True, False, False, False]
    assert table["isotype_control"].tolist() == [False, True, True, False]


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_annotate_antibodies_parses_cell_ranger_string_flags(dtype):
    flags = pd.array(["FALSE", "TRUE", "", "", "False"], dtype)
    names = ["CD3", "custom", "CD4", "Rat_IgG2a", "IgG2b"]
    proteins = make_proteins(names, isotype_control=flags)
    annotate_antibodies(proteins)
    assert proteins.var["isotype_control"].tolist() == [False, True, False, True, False]
    with pytest.raises(ValueError, match=r"var\['isotype_control'\].*got 'IgG1'"):
        annotate_antibodies(make_proteins(["CD3"], isotype_control=["IgG1"]))


@pytest.mark.parametrize(
    "template",
    ["hg19_{}", "GRCh38-2020-A___{}", "GRCh38-{}", "{}|NM_0123.4|Reference_end", "ENSG0001_{}"],
)
def test_genes_with_affixes_are_matched_and_selected(mdata, template, monkeypatch):
    monkeypatch.setattr("totalvi.pp._select_genes._select_variable_genes", lambda *_: [])
    sample = make_sample(mdata, range(240), ["CD20", "KLRG1_MAFA", "CD112", "CD45RA"])
    expected = [template.format(gene) for gene in ["MS4A1", "KLRG1", "PVRL2", "PTPRC"]]
    decoys = ["mm10_Ms4a1", template.format("MAFA")]
    sample["rna"].var_names = [*decoys, *expected, *sample["rna"].var_names[6:]]
    assert tv.pp.select_genes(sample, 1, inplace=False)[expected].all()
    assert annotate_antibodies(sample)["gene"].tolist() == expected


def test_ensembl_names_are_matched_by_their_symbol_column(mdata):
    sample = make_sample(mdata, range(9), ["CD20"])
    sample["rna"].var["gene_symbols"] = ["MS4A1", *[None] * 59]
    assert annotate_antibodies(sample)["gene"].tolist() == ["gene1"]


def test_reactivity_selects_the_genome():
    genes = ["hg19_CD4", "mm10_Cd4"]
    assert annotate_antibodies(["Hu.CD4", "Ms.CD4"], genes=genes)["gene"].tolist() == genes


def make_sample(mdata, rows, names):
    sample = subset_mudata(mdata, rows, proteins=slice(len(names)))
    sample["prot"].var = pd.DataFrame(index=names)
    return sample


def test_samples_are_joined_across_vendors_but_not_across_clones(mdata, tmp_path):
    samples = [
        make_sample(mdata, range(80), ["CD3_TotalSeqB", "CD4_TotalSeqB", "PD-1_TotalSeqB"]),
        convert_to_anndata(
            make_sample(mdata, range(80, 160), ["ADT_CD3_A0001", "CD4:SK3", "CD279"])
        ),
        make_sample(mdata, range(160, 240), ["CD3:UCHT1|CD3E|x|pAbO", "CD4:RPA-T4", "PD1"]),
    ]
    separate_samples = [sample.copy() for sample in samples[1:]]
    annotate_antibodies(samples, rename=True)
    joined = tv.io.concat(samples)["prot"].to_df()
    assert joined.count().to_dict() == {
        **{"CD3": 240, "CD279": 240},
        **{"CD4": 80, "CD4:SK3": 80, "CD4:RPA-T4": 80},
    }
    assert joined["CD279"].tolist() == mdata["prot"].X[:, 2].tolist()
    samples[0].write(tmp_path / "sample.h5mu")
    reloaded_table = annotate_antibodies(mudata.read_h5mu(tmp_path / "sample.h5mu"))
    assert reloaded_table["original_name"]["CD3"] == "CD3_TotalSeqB"

    for sample in separate_samples:
        annotate_antibodies(sample, rename=True)
    with pytest.raises(ValueError, match="'CD4', so these are different antibodies"):
        tv.io.concat(separate_samples)


def test_annotate_antibodies_uses_rna_gene_names_and_keeps_existing_values(mdata):
    sample = make_sample(mdata, range(9), ["CD20", "I-A/I-E", "Gzmb", "Mouse_IgG1"])
    sample["rna"].var_names = ["Ms4a1", "H2.Ab1", "Gzmb", *sample["rna"].var_names[3:]]
    sample["prot"].var["isotype_control"] = False
    annotate_antibodies(sample)
    assert sample["prot"].var["gene"].tolist() == ["Ms4a1", "H2.Ab1", "Gzmb", ""]
    assert not sample["prot"].var["isotype_control"].any()
    assert annotate_antibodies(sample, overwrite=True)["isotype_control"].sum() == 1


NAME_TOKENS = [
    "CD3",
    "CD8",
    "a",
    "_",
    "-",
    ":",
    "|",
    "(",
    ")",
    ".1",
    "ADT",
    "A0001",
    "IgG1",
    "ctrl",
    " ",
]


@given(
    st.sets(st.lists(st.sampled_from(NAME_TOKENS), min_size=1).map("".join), min_size=1, max_size=6)
)
def test_annotate_antibodies_assigns_unique_names_within_sample(names):
    assert annotate_antibodies(sorted(names))["antibody"].is_unique
