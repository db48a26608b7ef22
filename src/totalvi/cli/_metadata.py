"""Joining the table of `--metadata` to the cells of one input."""

import logging
from collections.abc import Iterator

import pandas as pd
from mudata import MuData

from totalvi._utils.names import format_names
from totalvi.cli._batches import get_primary_modality, read_text_column, write_column
from totalvi.data import keys
from totalvi.data.setup import has_column
from totalvi.io._sample_sheet import convert_numbers

logger = logging.getLogger(__name__)

_MIN_BARCODE_FRACTION = 0.5


def _iterate_sample_columns(mdata: MuData, sheet: pd.DataFrame) -> Iterator[pd.Series]:
    """Yield the columns of `obs` that may name the samples of `sheet`."""
    for key in dict.fromkeys([keys.SAMPLE, keys.HASHTAG, *sheet.columns, keys.BATCH]):
        if has_column(mdata, key):
            yield read_text_column(mdata, key).rename(key)


def _match_barcodes(barcodes: pd.Index, input_name: str, sheet: pd.DataFrame) -> pd.Series | None:
    """Return each cell's row of `sheet` or -1, if a column has most of the barcodes."""
    for spelling in (barcodes, barcodes.str.replace(r"-1$", "", regex=True)):
        for names in (spelling + f"-{input_name}", f"{input_name}_" + spelling, spelling):
            for _, column in sheet.items():
                if names.isin(column).mean() >= _MIN_BARCODE_FRACTION:
                    return _look_up(pd.Series(names, barcodes), column)
    return None


def _look_up(names: pd.Series, column: pd.Series) -> pd.Series:
    column = column[column.isin(names.dropna())]
    if not column.is_unique:
        raise ValueError(
            f"--metadata has several rows for {format_names(column[column.duplicated()])} "
            f"in the column {column.name!r}. Keep one row for each."
        )
    return names.map(pd.Series(column.index, column)).fillna(-1).astype(int)


def _match_rows(mdata: MuData, input_name: str, sheet: pd.DataFrame) -> pd.Series:
    """Return each cell's row of `sheet`, or -1 for a cell that is in no sample or is not listed."""
    has_input_name = (sheet == input_name).any(axis=1)
    sheet = sheet[has_input_name] if has_input_name.any() else sheet
    barcodes = get_primary_modality(mdata).obs_names
    if (rows := _match_barcodes(barcodes, input_name, sheet)) is not None:
        return rows
    candidates = [
        (names, column, names.drop_duplicates().isin(column.dropna()).sum())
        for names in _iterate_sample_columns(mdata, sheet)
        for _, column in sheet.items()
    ]
    no_match = pd.Series(), pd.Series(), 0
    names, column, match_count = max(candidates, key=lambda entry: entry[2], default=no_match)
    if has_input_name.sum() == 1:
        return pd.Series(sheet.index[0], barcodes)
    if has_input_name.any() and (not match_count or names.nunique() == 1):
        raise ValueError(
            f"--metadata has {len(sheet)} different rows for {input_name!r}, and no column that "
            "matches its barcodes, samples or hashtags. Keep one row for each sample."
        )
    missing = [input_name]
    if match_count:
        missing = names[~names.isin([*column, keys.NO_SAMPLE]) & names.notna()].unique().tolist()
    if missing:
        raise ValueError(
            f"--metadata has no row for the sample {format_names(missing)}; its first column has "
            f"{format_names(sheet.iloc[:, 0])}. Add the row, or rename the inputs with --names."
        )
    return _look_up(names, column)


def join_metadata(mdata: MuData, input_name: str, sheet: pd.DataFrame) -> None:
    """Write the columns of `sheet` to `obs`. A different existing column gets a suffix."""
    rows = _match_rows(mdata, input_name, sheet)
    if unmatched_count := int((rows < 0).sum()):
        logger.warning("%d cells of %r have no row in --metadata.", unmatched_count, input_name)
    for key, column in sheet.items():
        if has_column(mdata, key):
            original = read_text_column(mdata, key)
            if (original == column.reindex(rows).to_numpy())[rows >= 0].all():
                continue
            if key == keys.SAMPLE and original.nunique() > column[rows[rows >= 0]].nunique():
                continue  # The sheet names the input, and `obs` its libraries.
            write_column(mdata, f"{key}_in_file", original)
        write_column(mdata, key, convert_numbers(column).reindex(rows).set_axis(rows.index))
