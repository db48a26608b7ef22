"""Name lookup and validation, with errors that suggest the closest match."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def format_label(label: object) -> str:
    """Convert `label` to a string, so that 1, 1.0 and "1" are equal."""
    if isinstance(label, float | np.floating) and float(label).is_integer():
        return str(int(label))
    return str(label)


def to_name_list(names: Any) -> list[str]:
    """Return a list of names from one name, several, or `None`."""
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [format_label(names)]
    return [format_label(name) for name in names]


def format_names(names: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `names`, quoted, and the number omitted."""
    name_list = list(names)
    quoted_names = ", ".join(repr(str(name)) for name in name_list[:max_count]) or "none"
    return quoted_names + (
        f" and {len(name_list) - max_count:,} more" if len(name_list) > max_count else ""
    )


def format_suggestion(name: str, valid_names: Iterable[object]) -> str:
    """Return a sentence with the closest match to `name`, or with `valid_names` if it has none."""
    names_by_casefold = {str(option).casefold(): str(option) for option in valid_names}
    casefolded_name = name.casefold()
    # Prefix matches precede edit distance: "CD4" matches "CD4_TotalSeqB", not "CD14".
    prefix_matches = [
        option
        for option in names_by_casefold
        if option.startswith(casefolded_name)
        and not option[len(casefolded_name) : len(casefolded_name) + 1].isalnum()
    ]
    matches = sorted(prefix_matches, key=len) or difflib.get_close_matches(
        casefolded_name, names_by_casefold, n=1
    )
    if matches:
        return f"Did you mean {names_by_casefold[matches[0]]!r}?"
    return f"Available: {format_names(names_by_casefold.values(), 12)}."


def check_choice(name: str, valid_names: Iterable[object], *, description: str) -> None:
    """Raise a `ValueError` if `name` is not in `valid_names`."""
    options = [option for option in valid_names if option is not None]
    if name not in options:
        raise ValueError(
            f"Unknown {description}: {name!r}. {format_suggestion(str(name), options)}"
        )


def get_indices(
    requested_names: Iterable[str], valid_names: Iterable[str], *, error_prefix: str, hint: str = ""
) -> NDArray[np.intp]:
    """Return the index of each of `requested_names` in `valid_names`. Raise if any is missing."""
    names, index = pd.Index(requested_names), pd.Index(valid_names)
    indices = index.get_indexer(names)
    missing = names[indices < 0]
    if len(missing):
        suggestion = format_suggestion(missing[0], index)
        raise ValueError(f"{error_prefix}: {format_names(missing)}. {suggestion} {hint}".strip())
    return indices


def to_unique_index(names: Iterable[object], *, location: str, hint: str) -> pd.Index:
    """Return `names` as an index of strings. Raise a `ValueError` on duplicates."""
    index = pd.Index(names).astype(str)
    if not index.is_unique:
        duplicates = index[index.duplicated()].unique()
        raise ValueError(f"Duplicate names in {location}: {format_names(duplicates)}. {hint}")
    return index
