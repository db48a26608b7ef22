import pandas as pd
import pytest

from totalvi._utils.hdf5 import write_hdf5
from totalvi.cli._metadata import join_metadata
from totalvi.io._sample_sheet import check_numeric_column, read_sample_sheet

SHEETS = [
    "name,status,age\ns1,ill,61.5\ns2,healthy,40\n",
    "\ufeffMy study;;\r\n;;\r\nname;status;age\r\n s1 ;ill;61,5\r\ns2;healthy;40\r\n;;\r\n",
    "status\tage\ns1\till\t61.5\ns2\thealthy\t40\n",
    '"","name","status","age"\n"1","s1","ill",61.5\n"2","s2","healthy",NA\n',
]


def read_sheet(tmp_path, text):
    (tmp_path / "sheet.csv").write_text(text, encoding="utf-8")
    return read_sample_sheet(tmp_path / "sheet.csv", ["status"])


@pytest.mark.parametrize("text", SHEETS)
def test_sheet_is_joined_by_input_name(mdata, tmp_path, text):
    join_metadata(mdata, "s1", read_sheet(tmp_path, text))
    assert mdata.obs[["status", "age"]].drop_duplicates().to_numpy().tolist() == [["ill", 61.5]]


def test_sheet_is_joined_by_a_column_of_samples(mdata, tmp_path):
    mdata.obs["sample"] = ["s2", "s1"] * 120
    join_metadata(mdata, "pool", read_sheet(tmp_path, SHEETS[0]))
    assert mdata.obs["status"].tolist() == ["healthy", "ill"] * 120
    mdata.obs["sample"] = ["s2", "s3"] * 120
    with pytest.raises(ValueError, match="no row for the sample 's3'"):
        join_metadata(mdata[:, :].copy(), "pool", read_sheet(tmp_path, "id,x\ns1,a\ns2,b\n"))


def test_sheet_is_joined_by_barcode(mdata, tmp_path):
    expected = mdata["rna"].obs["cell_type"].astype(str).rename("status")
    join_metadata(mdata, "s1", read_sheet(tmp_path, expected[:9:-1].to_csv()))
    assert mdata.obs["status"][10:].tolist() == expected[10:].tolist()
    assert mdata.obs["status"][:10].isna().all()


def test_ambiguous_values_raise(tmp_path):
    with pytest.raises(ValueError, match="'ill', 'Ill'"):
        read_sheet(tmp_path, "name,status\ns1,ill\ns2,Ill\n")
    with pytest.raises(ValueError, match="also 'about 60'"):
        check_numeric_column(pd.Series(["1", "2", "3", "about 60"]))


def test_missing_sample_fails_before_the_fit(mdata, tmp_path, run_command, capsys, monkeypatch):
    monkeypatch.delattr("totalvi.tl.fit")
    write_hdf5(tmp_path / "s3.h5mu", mdata)
    read_sheet(tmp_path, SHEETS[0])
    assert run_command(
        tmp_path / "s3.h5mu", "--metadata", tmp_path / "sheet.csv", "--out", tmp_path / "out"
    )
    assert "no row for the sample 's3'" in capsys.readouterr().err
