"""Classification of protein foreground: the AUC, and the Gaussian mixture baseline."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.mixture import GaussianMixture

from totalvi._utils.names import get_indices
from totalvi.metrics._inputs import align_rows, to_data_frame


def foreground_auc(foreground: Any, positive: Any) -> pd.Series | float:
    """Return the area under the ROC curve of a foreground probability (Methods 4.8).

    `foreground` and `positive` have one value per cell, or are cells x proteins, which returns a
    Series. `positive` is True where a cell has the protein, False where it lacks it, and NaN where
    that is unknown. Named cells and proteins are aligned by name, and `positive` may have a subset
    of them. The result is NaN for a protein without both positive and negative cells.

    Parameters
    ----------
    foreground
        The probabilities, or any score.
    positive
        The true classes.

    Returns
    -------
    The area, from 0 to 1, or one for each protein.

    Examples
    --------
    >>> foreground_auc([0.9, 0.4, 0.6, 0.1], [True, True, False, False])
    0.75
    """
    if np.ndim(foreground) == np.ndim(positive) == 1:
        columns = (pd.Series(values).rename(0).to_frame() for values in (foreground, positive))
        return float(pd.Series(foreground_auc(*columns)).iloc[0])
    scores, labels = to_data_frame(foreground, "foreground"), to_data_frame(positive, "positive")
    if isinstance(foreground, pd.DataFrame) and isinstance(positive, pd.DataFrame):
        column_indices = get_indices(
            labels.columns, scores.columns, error_prefix="`foreground` lacks proteins"
        )
        scores = scores.iloc[:, column_indices]
    elif scores.shape[1] != labels.shape[1]:
        raise ValueError(
            f"`foreground` has shape {scores.shape}, but `positive` has {labels.shape}."
        )
    scores = align_rows(labels.index, scores, "foreground")
    is_valid_label = labels.isna() | labels.isin([0, 1, False, True])
    if not is_valid_label.all(axis=None):
        invalid_labels = labels.to_numpy()[~is_valid_label.to_numpy(bool)]
        raise ValueError(
            f"`positive` must contain only True, False or NaN, got {invalid_labels[0]}. Pass a "
            "mask such as `cell_type == 'B'` as the second argument."
        )

    def compute_auc(score: Any, label: Any) -> float:
        is_valid = ~np.isnan(score + label)
        return (
            roc_auc_score(label[is_valid], score[is_valid])
            if len(set(label[is_valid])) == 2
            else np.nan
        )

    tables = (table.to_numpy(np.float64, na_value=np.nan).T for table in (scores, labels))
    names = (labels if isinstance(positive, pd.DataFrame) else scores).columns
    return pd.Series(list(map(compute_auc, *tables)), names, name="foreground_auc")


def mixture_cutoff(counts: Any) -> float:
    """Return the count above which a protein is foreground by the paper's baseline (Methods 4.8).

    A two-component Gaussian mixture is fitted to log(1 + `counts`). The cutoff is where the
    component with the higher mean becomes the more probable. NaN counts are excluded. The result is
    NaN if `counts` is constant.

    Parameters
    ----------
    counts
        One protein's count in each cell.

    Returns
    -------
    The cutoff, in counts.

    Examples
    --------
    >>> 4 < mixture_cutoff([1, 2, 3, 4, 200, 300, 400]) < 200
    True
    """
    log_counts = np.log1p(pd.Series(counts, dtype=float).dropna().to_numpy())[:, None]
    if len(np.unique(log_counts)) < 2:
        return np.nan
    mixture = GaussianMixture(2, random_state=0).fit(log_counts)
    grid = np.linspace(mixture.means_.min(), log_counts.max(), 1_000)
    is_foreground = mixture.predict(grid[:, None]) == mixture.means_.argmax()
    return float(np.expm1(grid[is_foreground.argmax()])) if is_foreground.any() else np.nan
