"""The threshold between negative and positive cells, for each protein and batch."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._antibodies.protein_index import ProteinIndex
from totalvi._utils.names import check_choice, format_label

type ManualThresholds = Mapping[str, float | Mapping[str, float]]


def _find_threshold(values: NDArray[np.floating], probability: NDArray[np.floating]) -> float:
    """Return the cut of `values` that disagrees least with ``probability > 0.5``."""
    is_known = ~np.isnan(values + probability)
    if not is_known.any():
        return math.nan
    levels, codes = np.unique(values[is_known], return_inverse=True)
    # Moving the cut above a level makes errors of its positive cells, and corrects the negative.
    changes = np.bincount(codes, np.where(probability[is_known] > 0.5, 1, -1))
    level_count = int(np.append(0, changes.cumsum()).argmin())
    if level_count in (0, len(levels)):
        return math.inf if level_count else -math.inf
    return float(levels[level_count - 1 : level_count + 1].mean(dtype=float))


def estimate_thresholds(
    values: pd.DataFrame, foreground: pd.DataFrame, batches: pd.Series
) -> pd.DataFrame:
    """Return batches x proteins: the cut of `values` that best reproduces the foreground calls.

    It is infinite where all cells are on one side, and NaN where none was measured.
    """
    groups = pd.RangeIndex(len(values)).groupby(batches.to_numpy())
    columns = {name: (values[name].to_numpy(), foreground[name].to_numpy()) for name in foreground}
    return pd.DataFrame(
        {
            name: [_find_threshold(levels[rows], probability[rows]) for rows in groups.values()]
            for name, (levels, probability) in columns.items()
        },
        index=pd.Index(list(groups), dtype=str),
    )


def tabulate_manual_thresholds(
    thresholds: ManualThresholds | None, proteins: ProteinIndex, batches: pd.Series
) -> pd.DataFrame:
    """Return the argument `thresholds` as batches x proteins, with NaN where it has none."""
    table = pd.DataFrame(index=pd.Index(batches.dropna().unique(), dtype=str))
    for query, entry in (thresholds or {}).items():
        name = proteins.get_name(query)
        table[name] = math.nan
        by_batch = entry if isinstance(entry, Mapping) else dict.fromkeys(table.index, entry)
        for batch, value in by_batch.items():
            check_choice(format_label(batch), table.index, description="batch in `thresholds`")
            if not isinstance(value, Real) or math.isnan(value):
                raise ValueError(f"`thresholds[{query!r}]` must hold numbers, got {value!r}.")
            table.loc[format_label(batch), name] = float(value)
    return table


def expand_to_cells(thresholds: pd.DataFrame, batches: pd.Series) -> pd.DataFrame:
    """Return cells x proteins: the thresholds of each cell's batch."""
    return thresholds.reindex(batches.to_numpy(object)).set_axis(batches.index)
