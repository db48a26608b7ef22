import datetime

import pandas as pd
import pytest
from files import assert_counts_equal, make_count_table

import totalvi as tv

RNA = make_count_table().iloc[:, :4]


def test_read_workbook_finds_offset_table_and_ignores_notes_sheet(tmp_path, caplog):
    table = RNA.rename(columns={"LYZ": datetime.datetime(2024, 3, 1)})
    with pd.ExcelWriter(tmp_path / "rna.xlsx") as writer:
        pd.DataFrame({"Notes": ["Run 7"]}).to_excel(writer, sheet_name="notes", index=False)
        table.T.to_excel(writer, sheet_name="counts", startrow=2, startcol=1)
    assert_counts_equal(tv.io.read(tmp_path / "rna.xlsx")["rna"], table.rename(columns=str))
    assert "to dates: '2024-03-01" in caplog.text


def test_read_workbook_rejects_two_count_sheets(tmp_path):
    with pd.ExcelWriter(tmp_path / "rna.xlsx") as writer:
        for name in ("day0", "day7"):
            RNA.to_excel(writer, sheet_name=name)
    with pytest.raises(ValueError, match="one sheet of counts, got 'day0', 'day7'"):
        tv.io.read(tmp_path / "rna.xlsx")
