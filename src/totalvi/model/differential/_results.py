"""The results of a differential test, and the notes on each row."""

from enum import IntFlag, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]


class DifferentialResults(NamedTuple):
    """Comparisons x features. Each field is a column of the table."""

    bayes_factor: Floats
    lfc_median: Floats
    lfc_lower: Floats
    lfc_upper: Floats
    lfc_mean: Floats
    lfc_std: Floats
    scale1: Floats
    scale2: Floats
    n_cells1: Floats
    n_cells2: Floats


class Note(IntFlag):
    """A condition that makes a row less reliable. ``note`` shows the names in lowercase."""

    NOT_MEASURED = auto()
    NO_COUNTS = auto()
    IMPUTED = auto()
    DIFFERENT_BATCHES = auto()
    FEW_CELLS = auto()
    BACKGROUND_KEPT = auto()
    NO_REPLICATES = auto()


def has_note(flags: NDArray[np.int64], note: Note) -> NDArray[np.bool_]:
    """Return whether each element of `flags` includes `note`."""
    return np.bitwise_and(flags, note.value).astype(bool)


def format_notes(flags: NDArray[np.int64]) -> NDArray[np.object_]:
    """Return the text of the column ``note`` for each element of `flags`."""
    texts = [
        "; ".join(str(note.name).lower().replace("_", " ") for note in Note(value))
        for value in range(2 ** len(Note))
    ]
    return np.array(texts, object)[flags]
