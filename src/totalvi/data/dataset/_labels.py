"""Cell type labels, of which some may be missing."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.names import format_label, format_names
from totalvi.data.setup import Container, SetupConfig, has_column, read_obs_column

_PLACEHOLDER_LABEL = re.compile(
    r"(?:unknown|(?:un|not)(?:assigned|labell?ed|annotated|classified|determined|defined|identified)"
    r"|no(?:label|ne)|missing|nan?|null)(?:cells?|(?:cell)?type)?\d*"
)
_MAX_LABEL_COUNT = 2_000


def drop_unlabeled(labels: pd.Series, unlabeled_categories: Sequence[str] | None) -> pd.Series:
    """Return `labels` as text, without NaN and `unlabeled_categories`, by default placeholders."""
    labels = labels.dropna().map(format_label)
    if unlabeled_categories is None:
        unlabeled_categories = [
            label
            for label in labels.unique()
            if _PLACEHOLDER_LABEL.fullmatch(re.sub(r"[\W_]", "", label.casefold()))
            or label.strip() in ("", "?")
        ]
    return labels[~labels.isin(unlabeled_categories)]


def read_label_index(
    container: Container, setup: SetupConfig, cells: pd.Index, classes: list[str] | None
) -> tuple[list[str], NDArray[np.int64]]:
    """Return the classes, and each cell's index among them or -1. `None` derives the classes."""
    key = setup.labels_key
    if key is None or (classes is not None and not has_column(container, key)):
        return classes or [], np.full(len(cells), -1)
    column = read_obs_column(container, key, cells, allow_missing=True)
    labels = drop_unlabeled(column, setup.unlabeled_categories or None)
    if classes is None:
        classes = sorted(labels.unique())
        if len(classes) == 1 or len(classes) > min(_MAX_LABEL_COUNT, max(2, len(cells) / 2)):
            raise ValueError(
                f"`labels_key` must name a column of at least 2 cell types, but obs[{key!r}] has "
                f"{len(classes):,} labels for {len(cells):,} cells: {format_names(classes, 3)}."
            )
    return classes, pd.Index(classes, dtype=object).get_indexer(labels.reindex(cells))
