"""Finding the delimiter, the header and the label columns of a text table."""

import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

MISSING_VALUES = {"", "na", "nan", "n/a", "#n/a", "null"}
METADATA_NAME = re.compile(
    # Totals, and the counters of HTSeq and STAR.
    r"(grand |row ?|col(umn)? ?)?(totals?|sums?)([ _.]?(adt|rna|counts?|umis?|reads))*"
    r"|__\w+|N_(unmapped|multimapping|noFeature|ambiguous)"
    # Cell metadata of Seurat and scanpy.
    r"|n(count|feature)_.*|n[_.]?(umi|gene|read)s?|(log1p_)?(n_genes|n_counts|total_counts).*"
    r"|(percent|pct)[ _.].*|(orig\.)?ident|.*_snn_res\..*|(s|g2m)[_.]score|phase|doublet.score"
    r"|(seurat_)?clusters?|leiden|louvain|(umap|tsne)[_.]?\d|pc_\d+|hash\.id|cell.?type"
    r"|(batch|sample|donor|patient|library|lane|condition|replicate)(.?(id|name))?"
    # Gene annotations.
    r"|entrez.*|gene.?(id|length|biotype)|(?-i:[Ll]ength|[Ss]tart|Stop|End|Chr|Strand)",
    re.IGNORECASE,
)
_SAMPLED_FIELD_COUNT = 50

Line = tuple[int, str]
"""A line's number in the file, and its text."""


class TableLayout(NamedTuple):
    """The structure of a table's lines."""

    delimiter: str
    header_index: int
    columns: list[str]
    corner: str
    label_count: int
    """Fields before the counts. The last is the name; an earlier one is an ID or a row number."""
    padding: str
    """The delimiters at the end of each line."""


def split_fields(line: str, delimiter: str) -> list[str]:
    """Split a line into fields, without quotes and surrounding spaces."""
    fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [field.strip() for field in fields]


def parse_numbers(fields: Sequence[str]) -> NDArray[np.float64]:
    """Parse fields with a decimal point or comma. Any other field is NaN."""
    texts = np.array([field.replace(",", ".") for field in fields], object)
    return pd.to_numeric(texts, errors="coerce").astype(np.float64)


def _strip_trailing_blanks(fields: list[str]) -> list[str]:
    return fields[: max((index + 1 for index, field in enumerate(fields) if field), default=0)]


def _has_counts(row: list[str], header: list[str]) -> bool:
    """Return whether at least half of the values outside metadata columns are numbers."""
    names = [""] * (len(row) - len(header)) + header
    pairs = zip(row[1 : _SAMPLED_FIELD_COUNT + 1], names[1:], strict=False)
    fields = [(field, name) for field, name in pairs if field.casefold() not in MISSING_VALUES]
    values = [field for field, name in fields if not METADATA_NAME.fullmatch(name)]
    values = values or [field for field, _ in fields]
    return bool(values) and bool(np.isfinite(parse_numbers(values)).mean() >= 0.5)


def _infer_layout(delimiter: str, lines: list[Line]) -> TableLayout | None:
    """Infer the layout. The header is the last line before the counts, after titles or comments."""
    rows = (split_fields(text, delimiter) for _, text in lines)
    header = next(rows)
    for index, row in enumerate(rows):
        names, field_count = _strip_trailing_blanks(header), len(_strip_trailing_blanks(row))
        is_blank = (
            len(names) + 1 >= len(row) > 2 and {*map(str.casefold, row[1:])} <= MISSING_VALUES
        )
        # A title, and a note below it, padded to the width of a spreadsheet.
        is_note = len(names) == 1 and field_count == 2 and len(row) > 2
        matches_header = field_count - 1 <= len(names) and len(header) <= len(row)
        if is_note or not matches_header or not (is_blank or _has_counts(row, header)):
            header = row
            continue
        padding = len(header) - len(names)
        if len(row) - padding > len(names):  # R writes no corner cell.
            names = ["", *names]
        has_id = (
            len(names) > 2
            and re.fullmatch(r"[01]|ENS[A-Z]*G[\d.]+", row[0])
            and row[1].casefold() not in MISSING_VALUES
            and np.isnan(parse_numbers(row[1:2])[0])
            and (names[1].casefold().startswith("gene") or not METADATA_NAME.fullmatch(names[1]))
        )
        label_count = 2 if has_id else 1
        corner, *columns = names[label_count - 1 :]
        return TableLayout(delimiter, index, columns, corner, label_count, delimiter * padding)
    return None


def _check_header(layout: TableLayout, lines: list[Line]) -> None:
    columns = layout.columns
    if len(set(columns)) < len(columns) and np.isfinite(parse_numbers(columns)).all():
        raise ValueError("The table has no header. Add a first line with the column names.")
    for number, text in lines[: layout.header_index]:
        name_count = sum(map(bool, split_fields(text, layout.delimiter)))
        if 2 < len(columns) <= name_count <= len(columns) + 1 and text[0] != "#":
            raise ValueError(
                f"Lines {number} and {lines[layout.header_index][0]} could both be the header. "
                "Keep only the line with the column names."
            )


def find_table_layout(lines: list[Line]) -> TableLayout:
    """Select the delimiter that gives the most columns in the first `lines` of a table."""
    for delimiters in ("\t,;", " ") if len(lines) > 1 else ():
        layouts = []
        for delimiter in delimiters:
            # With the wrong delimiter, a long line is one field above csv's size limit.
            with suppress(csv.Error):
                layouts.append(_infer_layout(delimiter, lines))
        if layout := max(filter(None, layouts), key=lambda item: len(item.columns), default=None):
            _check_header(layout, lines)
            return layout
    raise ValueError(
        "The file is not a table of counts: no header is followed by a numeric row of equal "
        "length. Save it with tabs, commas or semicolons, a header, and row names in the first "
        "column."
    )
