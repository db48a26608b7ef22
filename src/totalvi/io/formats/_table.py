"""Text tables of counts, parsed chunk by chunk into a sparse matrix."""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.limits import check_memory, check_size
from totalvi._utils.names import format_names
from totalvi.io.formats._table_header import (
    METADATA_NAME,
    MISSING_VALUES,
    Line,
    TableLayout,
    find_table_layout,
    parse_numbers,
    split_fields,
)
from totalvi.io.formats._text import MEMORY_HINT

logger = logging.getLogger(__name__)

_MAX_HEADER_LINES = 60
_MAX_HEADER_CHUNKS = 3
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,'\s]\d{3})+")


class Table(NamedTuple):
    """The numbers and their labels, in the orientation of the file."""

    values: sparse.csr_array
    rows: pd.Index
    columns: pd.Index
    corner: str


def _convert_to_sparse(values: NDArray[Any]) -> sparse.csr_array:
    """Convert `values` to CSR with a flat mask, which is several times faster than SciPy."""
    flat_indices = np.flatnonzero(values != 0)
    rows, columns = np.divmod(flat_indices.astype(np.int32), values.shape[1])
    return sparse.csr_array((values[rows, columns], (rows, columns)), values.shape)


def _is_count(values: NDArray[Any]) -> NDArray[np.bool_]:
    return np.isfinite(values) & (values >= 0) & (values == np.rint(values))


def _parse_with_pandas(
    lines: list[Line], layout: TableLayout, metadata_columns: list[int]
) -> sparse.csr_array:
    """Parse missing values and decimal commas, or raise an error that locates an invalid field."""
    column_count = len(layout.columns)
    fields = np.empty((len(lines), column_count), object)
    for index, (number, text) in enumerate(lines):
        row = split_fields(text, layout.delimiter)[layout.label_count :]
        if len(row) < column_count or any(row[column_count:]):
            raise ValueError(
                f"Line {number} has {len(row):,} values, but the header names "
                f"{column_count:,}. The file is truncated, or that line is not a table row."
            )
        fields[index] = row[:column_count]
    fields[:, metadata_columns] = "0"
    codes, unique_fields = pd.factorize(fields.ravel())
    texts, values = pd.Index(unique_fields), parse_numbers(unique_fields)
    is_missing = texts.str.casefold().isin(MISSING_VALUES)
    is_grouped = texts.str.fullmatch(_GROUPED_THOUSANDS)
    if len(invalid_codes := np.flatnonzero(is_grouped | ~(is_missing | _is_count(values)))):
        code = invalid_codes[0]
        row_index, column_index = divmod(int(np.argmax(codes == code)), column_count)
        if is_grouped[code]:
            cause = "may have a thousands separator. Save the counts as plain digits"
        elif np.isnan(values[code]):
            cause = "is not a number. Only the header and the first column may contain text"
        else:
            cause = "is not a count. Export the raw counts, as integers"
        raise ValueError(
            f"Line {lines[row_index][0]}, column {layout.columns[column_index]!r}: "
            f"{texts[code]!r} {cause}."
        )
    return _convert_to_sparse(values[codes].reshape(fields.shape))


def _has_ambiguous_thousands(text: str, layout: TableLayout) -> bool:
    """Return whether a line has "12.000" among plain digits, which NumPy would read as 12."""
    return ".000" in text and any(
        map(str.isdigit, split_fields(text, layout.delimiter)[layout.label_count :])
    )


def _parse_counts(
    lines: list[Line], layout: TableLayout, metadata_columns: list[int]
) -> sparse.csr_array:
    """Parse plain numbers with `np.loadtxt`, which unlike `pd.read_csv` has no cost per column."""
    has_points = any(text.find(".", text.find(layout.delimiter)) >= 0 for _, text in lines)
    if has_points and any(_has_ambiguous_thousands(text, layout) for _, text in lines):
        return _parse_with_pandas(lines, layout, metadata_columns)
    label_count = layout.label_count
    text_columns = [*range(label_count), *(label_count + index for index in metadata_columns)]
    try:
        values = np.loadtxt(
            [text.removesuffix(layout.padding) for _, text in lines],
            np.float64 if has_points else np.int32,
            delimiter=layout.delimiter,
            quotechar='"',
            comments=None,
            converters=dict.fromkeys(text_columns, lambda _: 0),
            ndmin=2,
        )[:, label_count:]
    except ValueError:
        return _parse_with_pandas(lines, layout, metadata_columns)
    if values.shape == (len(lines), len(layout.columns)):
        matrix = _convert_to_sparse(values)
        if _is_count(matrix.data).all():
            return matrix
    return _parse_with_pandas(lines, layout, metadata_columns)


def _get_row_name(text: str, layout: TableLayout) -> str:
    """Return the last label of a line, without splitting its counts."""
    delimiter, count = layout.delimiter, layout.label_count
    labels = text.split(delimiter, count)[:count]
    if delimiter == " " or '"' in "".join(labels):
        match = re.match(rf'(?: *(?:"[^"]*")*[^{delimiter}]*{delimiter}?){{{count}}}', text)
        labels = split_fields(match[0], delimiter) if match else []
    return "".join(labels[count - 1 : count]).strip()


def _iterate_line_chunks(chunks: Iterable[str]) -> Iterator[list[Line]]:
    """Split chunks of text into numbered lines, and drop the blank ones."""
    first_number = 1
    for chunk in chunks:
        lines = enumerate(chunk.split("\n"), first_number)
        yield [(number, text.rstrip(" ")) for number, text in lines if text.lstrip(' \t,;"')]
        first_number += chunk.count("\n")


def parse_table(chunks: Iterable[str]) -> Table:
    """Parse a table with a header and row names from `chunks` of complete lines."""
    line_chunks = _iterate_line_chunks(chunks)
    head: list[Line] = []
    for _ in range(_MAX_HEADER_CHUNKS):
        if len(head) < _MAX_HEADER_LINES:
            head += next(line_chunks, [])
    layout = find_table_layout(head[:_MAX_HEADER_LINES])
    columns = pd.Index(layout.columns)
    is_metadata = columns.str.fullmatch(METADATA_NAME)
    metadata_columns, metadata_names = np.flatnonzero(is_metadata).tolist(), [*columns[is_metadata]]

    row_names, matrices, entry_count = [], [], 0
    for lines in chain([head[layout.header_index + 1 :]], line_chunks):
        count_lines = []
        for number, text in lines:
            if text.startswith("# "):
                continue
            if METADATA_NAME.fullmatch(name := _get_row_name(text, layout)):
                metadata_names.append(name)
            else:
                row_names.append(name)
                count_lines.append((number, text))
        if count_lines:
            matrices.append(_parse_counts(count_lines, layout, metadata_columns).astype(np.float32))
            entry_count += matrices[-1].nnz
            check_size(entry_count, "stored counts", location="The table")
            check_memory(4 * entry_count, location="Reading the table", hint=MEMORY_HINT)
    if not matrices:
        raise ValueError("The table has a header but no counts.")
    if metadata_names:
        logger.info(
            "Dropped totals and metadata, which are not features: %s.",
            format_names(metadata_names, 20),
        )
    rows, matrix = pd.Index(row_names), sparse.vstack(matrices, format="csr")
    blank_counts = np.bincount(matrix.indices[np.isnan(matrix.data)], minlength=len(columns))
    is_kept = ~is_metadata & ((columns != "") | (blank_counts < len(rows)))
    if "" in rows or "" in columns[is_kept]:
        raise ValueError("A row or a column has no name. Name it, or remove it.")
    return Table(
        matrix if is_kept.all() else matrix[:, is_kept], rows, columns[is_kept], layout.corner
    )
