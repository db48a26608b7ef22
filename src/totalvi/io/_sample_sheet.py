"""A user's table of samples or cells."""

import unicodedata
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd

from totalvi._utils.names import format_names
from totalvi.io.formats._text import iterate_text_chunks

_MISSING_VALUES = [
    "",
    "NA",
    "N/A",
    "n/a",
    "NaN",
    "nan",
    "#N/A",
    "#DIV/0!",
    "#VALUE!",
    "#REF!",
    "NULL",
]
_MAX_BYTES = 2**30


def _clean_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").split())


def _read_fields(path: Path) -> pd.DataFrame:
    """Return every field of the first sheet, or of a delimited file, as text."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 GB. Pass a table of samples or cells.")
    if path.suffix.lower() == ".xlsx":
        return pd.read_excel(path, header=None, dtype=str, na_filter=False, engine="openpyxl")
    text = "".join(iterate_text_chunks(path))
    lines = pd.Series(text.splitlines() or [""])
    delimiter = max("\t;,|", key=lambda character: lines.str.contains(character, regex=False).sum())
    width = max(line.count(delimiter) for line in lines) + 1
    options = {"sep": delimiter, "names": range(width), "dtype": str, "skipinitialspace": True}
    return pd.read_csv(StringIO(text), na_filter=False, **options)


def read_sample_sheet(path: Path, required_columns: list[str]) -> pd.DataFrame:
    """Return the table as text or NaN, without title rows, empty rows and repeated rows."""
    fields = _read_fields(path).fillna("").map(_clean_text)
    fields = fields.loc[(fields != "").any(axis=1), (fields != "").any()]
    widths = (fields != "").sum(axis=1).to_numpy()
    if len(fields) < 2 or widths.max() < 2:
        raise ValueError(
            f"{path} must have a header and at least two columns, separated by commas, semicolons "
            "or tabs: the sample names or barcodes, and their metadata."
        )
    # Titles and footnotes have one field. R omits the header of the row names.
    fields = fields[widths >= min(2, widths.max() - 1)]
    has_required = fields.head(100).isin(required_columns).any(axis=1)
    start = (
        has_required.argmax()
        if has_required.any()
        else (fields != "").sum(axis=1).ge(widths.max() - 1).argmax()
    )
    header, table = fields.iloc[start].tolist(), fields.iloc[start + 1 :]
    table = table[(table != header).any(axis=1) & ((table != "").sum(axis=1) > 1)]
    if header[-1] == "" and header[0] != "" and (table.iloc[:, -1] != "").all():
        header = ["", *header[:-1]]
    names = pd.Index([name or f"column {index + 1}" for index, name in enumerate(header)])
    if not names.is_unique:
        raise ValueError(f"{path} repeats the columns {format_names(names[names.duplicated()])}.")
    table = table.set_axis(names, axis=1).mask(table.isin(_MISSING_VALUES).to_numpy())
    for name in names.intersection(required_columns):
        spellings = table[name].dropna().drop_duplicates()
        if len(
            variants := spellings[spellings.str.casefold().str.rstrip(".").duplicated(keep=False)]
        ):
            raise ValueError(
                f"The column {name!r} of {path} has values that differ only in case or a period: "
                f"{format_names(variants)}. Spell them alike."
            )
    return table.drop_duplicates().reset_index(drop=True)


def _parse_numbers(column: pd.Series) -> pd.Series:
    """Parse numbers, with a decimal comma unless it could separate thousands."""
    text = column.str.replace(r"^([-+]?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", regex=True)
    return pd.to_numeric(text, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)


def convert_numbers(column: pd.Series) -> pd.Series:
    """Return `column` as numbers if all its values are, except identifiers such as "007"."""
    numbers = _parse_numbers(column)
    is_numeric = numbers.count() == column.count() and not column.str.match(r"0\d").any()
    return numbers if is_numeric else column


def check_numeric_column(column: pd.Series) -> None:
    """Raise if a few values are text among numbers, which would make the column categorical."""
    values = column.dropna().drop_duplicates()
    is_text = _parse_numbers(values).isna()
    if is_text.any() and (~is_text).sum() > 2 * is_text.sum():
        raise ValueError(
            f"The column {column.name!r} of the metadata has numbers, and also "
            f"{format_names(values[is_text])}. Correct those values, or leave them empty."
        )
