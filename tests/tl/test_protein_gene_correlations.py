import pandas as pd
from helpers import fit_model, make_mudata

import totalvi as tv


def test_isoforms_are_not_paired_with_their_gene(mdata):
    mdata["rna"].var_names = ["PTPRC", *mdata["rna"].var_names[1:]]
    mdata["prot"].var = pd.DataFrame(index=["CD45", "CD45RA", "CD45RO_TotalSeqB", *"vwxyz"])
    model = fit_model(make_mudata(mdata["rna"], mdata["prot"]), max_epochs=1)
    for _ in range(2):  # Before and after var["gene"] exists.
        table = tv.tl.protein_gene_correlations(model)
        assert table.dropna()["gene"].to_dict() == {"CD45": "PTPRC"}
        tv.pp.annotate_antibodies(model.adata)


def test_denoised_correlation_exceeds_raw_correlation(case_control_model):
    table = tv.tl.protein_gene_correlations(case_control_model, correlation_type="pearson")
    assert table["gene"].tolist() == case_control_model.adata["prot"].var["gene"].tolist()
    paired = table.dropna()
    assert len(paired) == 14
    assert paired["correlation"].mean() > paired["raw_correlation"].mean() > 0.3
