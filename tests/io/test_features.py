import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from files import assert_counts_equal, make_count_table, write_h5, write_mtx_directory

import totalvi as tv

NAMES = ["ACTB", "LYZ", "CD3", "CD4", "Reagent1", "Reagent2"]
TYPES = ["Gene Expression"] * 2 + ["Antibody Capture"] * 4
COUNTS = make_count_table().iloc[:, :6].set_axis(NAMES, axis=1)
PROTEIN = COUNTS.iloc[:, 2:]


def test_isotype_tag_becomes_boolean(tmp_path):
    tags = ["", "", "FALSE", "", "TRUE", "FALSE"]
    mdata = tv.io.read(write_h5(tmp_path / "a.h5", COUNTS, TYPES, isotype_control=tags))
    assert mdata["prot"].var["isotype_control"].tolist() == [False, False, True, False]
    assert mdata["rna"].var["isotype_control"].tolist() == [False, False]


def test_read_detects_hashtags_and_isotypes_by_tag_name_or_id(tmp_path):
    table = COUNTS.rename(columns={"CD4": "Hashtag3"}).assign(Reagent3=1)
    ids = [*NAMES[:5], "Human_HTO_2", "IgG1_control"]
    tags = ["", "", "", "", "True", "", ""]
    mdata = tv.io.read(write_h5(tmp_path / "a.h5", table, TYPES + TYPES[-1:], id=ids, hashtag=tags))
    assert_counts_equal(mdata["hto"], table.iloc[:, 3:6])
    assert mdata["hto"].var["hashtag"].tolist() == [True] * 3
    assert mdata["prot"].var["isotype_control"].to_dict() == {"CD3": False, "Reagent3": True}
    assert mdata["prot"].var["gene_ids"].tolist() == ["CD3", "IgG1_control"]


def test_tag_with_other_values_marks_no_control(tmp_path):
    tags = ["", "", "IgG1", "IgG2a", "IgG1", "IgG1"]
    var = tv.io.read(write_h5(tmp_path / "a.h5", COUNTS, TYPES, isotype_control=tags))["prot"].var
    assert not var["isotype_control"].any()
    assert var["isotype_control_label"].tolist() == tags[2:]


@pytest.mark.parametrize("file_format", ["h5", "mex"])
def test_read_replaces_or_rejects_normalized_antibodies(file_format, tmp_path):
    normalized = COUNTS * [1, 1, 500, 500, 500, 500]
    path = tmp_path / "filtered_feature_bc_matrix"
    if file_format == "h5":
        tags = ["FALSE"] * 2 + ["TRUE"] * 4
        path = write_h5(path.with_suffix(".h5"), normalized, TYPES, normalized=tags)
    else:
        write_mtx_directory(path, normalized, TYPES)
        (tmp_path / "isotype_normalization_factors.csv").touch()
    with pytest.raises(ValueError, match=r"normalization.*raw matrix"):
        tv.io.read(path)
    raw = write_h5(tmp_path / "raw_feature_bc_matrix.h5", COUNTS[::-1], TYPES)
    assert_counts_equal(tv.io.read(tmp_path)["prot"], PROTEIN)
    assert_counts_equal(tv.io.read(path, protein=raw)["prot"], PROTEIN)


@pytest.mark.parametrize(("types", "gene_count"), [(TYPES, 2), (["mRNA", "lncRNA"] * 3, 6)])
def test_type_column_is_used_unless_it_has_biotypes(types, gene_count, tmp_path):
    table = COUNTS.rename(columns={"CD3": "VIM"})
    var = pd.DataFrame({"ID": NAMES, "Type": types}, table.columns)
    AnnData(table.to_numpy(), table[[]], var).write(tmp_path / "a.h5ad")
    assert_counts_equal(tv.io.read(tmp_path / "a.h5ad")["rna"], table.iloc[:, :gene_count])


def test_placeholder_feature_types_are_ignored(tmp_path):
    table = COUNTS.iloc[:, :3].rename(columns={"CD3": "CD3_TotalSeqB"})
    mdata = tv.io.read(write_h5(tmp_path / "a.h5", table, ["NA"] * 3))
    assert_counts_equal(mdata["rna"], table.iloc[:, :2])
    assert_counts_equal(mdata["prot"], table.iloc[:, 2:])


@pytest.mark.parametrize("has_x", [True, False])
def test_protein_files_keep_their_layers(has_x, tmp_path):
    rna = write_h5(tmp_path / "rna.h5", COUNTS.iloc[:, :2], TYPES[:2])
    counts = PROTEIN.iloc[::-1, :2]
    values = np.log1p(counts.to_numpy()) if has_x else None
    var = pd.DataFrame(index=counts.columns)
    AnnData(values, counts[[]], var, layers={"counts": counts.to_numpy()}).write(
        tmp_path / "a.h5ad"
    )
    protein = tv.io.read(rna, protein=tmp_path / "a.h5ad")["prot"]
    assert_counts_equal(protein, PROTEIN.iloc[:, :2], "counts")
    PROTEIN.iloc[:, 2:].to_csv(tmp_path / "b.csv")
    protein = tv.io.read(rna, protein=[tmp_path / "a.h5ad", tmp_path / "b.csv"])["prot"]
    assert_counts_equal(protein, PROTEIN, "counts")


def test_read_rejects_untranslated_whitelist(tmp_path):
    rna = write_h5(tmp_path / "rna.h5", COUNTS.iloc[:, :2], TYPES[:2])
    protein = PROTEIN.copy()
    protein.iloc[:2] = 0
    directory = write_mtx_directory(tmp_path / "adt", protein.assign(unmapped=5), None)
    assert_counts_equal(tv.io.read(rna, protein=directory)["prot"], protein)
    protein.iloc[:10] = 0
    write_mtx_directory(directory, protein.assign(unmapped=5), None)
    with pytest.raises(ValueError, match=r"Most cells have no antibody count.*translation"):
        tv.io.read(rna, protein=directory)
