"""Excel workbooks with one table of counts."""

import zipfile
from pathlib import Path

import pandas as pd

from totalvi._utils.limits import check_memory
from totalvi._utils.names import format_names
from totalvi._utils.warning_filters import suppress_warnings
from totalvi.io.formats._table import Table, parse_table


def _is_mostly_numeric(sheet: pd.DataFrame) -> bool:
    values = sheet.to_numpy().ravel()
    return bool(pd.notna(pd.to_numeric(values[values != ""], errors="coerce")).mean() > 0.5)


def read_workbook(path: Path) -> Table:
    """Read the only sheet of counts by the rules for text tables."""
    with zipfile.ZipFile(path) as archive:
        xml_size = sum(member.file_size for member in archive.infolist())
    check_memory(xml_size, location="The workbook", hint="Save the sheet as CSV.")
    with suppress_warnings("Workbook contains no default style|.* extension is not supported"):
        sheets = pd.read_excel(
            path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    names = [name for name, sheet in sheets.items() if not sheet.empty]
    if len(names) > 1:
        names = [name for name in names if _is_mostly_numeric(sheets[name])] or names
    if len(names) != 1:
        raise ValueError(
            f"The workbook must have one sheet of counts, got {format_names(names)}. Save each "
            "table of counts in a separate file."
        )
    sheet = sheets[names[0]]
    sheet = sheet.loc[:, (sheet != "").any()]
    return parse_table([sheet.to_csv(header=False, index=False, lineterminator="\n")])
