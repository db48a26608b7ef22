"""CSV output that is safe from spreadsheet formula injection."""

from pathlib import Path
from typing import Any

import pandas as pd

from totalvi._utils.files import write_atomically

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def _escape_formula(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def write_csv(table: pd.DataFrame, path: Path, *, index: bool = False) -> None:
    """Write `table` to `path`, with an apostrophe before text that starts like a formula."""
    table = table.rename(index=_escape_formula, columns=_escape_formula)
    for key in table.select_dtypes(exclude=["number", "bool"]):
        table[key] = table[key].astype(object).map(_escape_formula)
    with write_atomically(path) as temporary_path:
        table.to_csv(temporary_path, index=index, lineterminator="\r\n")
