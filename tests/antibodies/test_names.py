import pytest

from totalvi._antibodies.names import parse_antibody


@pytest.mark.parametrize(
    ("names", "role"),
    [
        (
            "IgG1 IgG2a IgG1Kiso IsoIgG1 IgG2a.Rat.k IgG1_Rat_k Rag-IgG2c mIgG2b ArmHamsterIgGiso "
            "TotalSeq-C-091-CTCCTACCTAAACTG "
            "Isotype_HTK888 MOPC-21 C0090 Rat_IgM_kappa IgG_ctrl Neg_control_2 AB_Mouse_IgG1_K_Iso",
            "isotype_control",
        ),
        (
            "HashMaxA Human_HTO_1 mHTO3 HTOA hash_2 CMO301 B0251_TotalSeqB TotalSeq-C0310 Sample1 "
            "tag1-GTCAACTCTTTAGCG WT-ACCCACCAGTAAGACC Control_HTO_4",
            "hashtag",
        ),
        (
            "IgG IgG_Fc IgM IgG3 Mouse_IgM Hu.IgG1 anti-IgG2a CD3_mouse_IgG1 CD45_control CHTOP "
            "Healthy_ctrl Positive_control TAG-72 LMO2 B2M CD298 KLRG1_A0250 CD4_A0251 TIGIT",
            None,
        ),
    ],
)
def test_parse_antibody_infers_role_from_name(names, role):
    for name in names.split():
        antibody = parse_antibody(name)
        expected = (role == "isotype_control", role == "hashtag")
        assert (antibody.isotype_control, antibody.hashtag) == expected, name


def test_parse_antibody_distinguishes_synonyms_from_clones():
    assert parse_antibody("CD274_B7-H1_PD-L1").clone == ""
    assert parse_antibody("CD279_PD-1_EH12.2H7").clone == "EH12-2H7"
