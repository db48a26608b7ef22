import csv

import numpy as np
import pandas as pd
import pytest
from files import assert_counts_equal, make_barcodes, make_count_table

import totalvi as tv

RNA = make_count_table().iloc[:, :4]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
def test_read_accepts_line_longer_than_csv_field_limit(quoting, tmp_path):
    table = pd.DataFrame(np.arange(14_000).reshape(-1, 2), make_barcodes(7_000), ["ACTB", "LYZ"])
    table.T.to_csv(tmp_path / "rna.csv", quoting=quoting)
    assert_counts_equal(tv.io.read(tmp_path / "rna.csv")["rna"], table)


@pytest.mark.parametrize("transposed", [False, True])
def test_read_drops_metadata_from_features(transposed, tmp_path, caplog):
    metadata = {"nUMI": 9, "batch": 1, "Total counts": 9, "__no_feature": 4, "percent.mt": 0.5}
    metadata |= {"orig.ident": "pbmc", "seurat_clusters": 2}
    table = RNA.assign(**metadata)
    (table.T if transposed else table).to_csv(tmp_path / "rna.csv")
    assert_counts_equal(tv.io.read(tmp_path / "rna.csv")["rna"], RNA)
    assert all(repr(name) in caplog.text for name in metadata)


def test_quoted_row_names_may_contain_the_delimiter(tmp_path):
    table = RNA.rename(columns={"LYZ": 'LYZ, "long"'})
    table.T.to_csv(tmp_path / "rna.csv")
    assert_counts_equal(tv.io.read(tmp_path / "rna.csv")["rna"], table)


def test_read_warns_about_genes_converted_to_dates(tmp_path, caplog):
    RNA.assign(**{"1-Mar": 1, "MARCH2": 1}).T.to_csv(tmp_path / "rna.csv")
    assert tv.io.read(tmp_path / "rna.csv")["rna"].n_vars == 6
    assert "to dates: '1-Mar'." in caplog.text
