"""The features, batches and covariates that a model was fitted on."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data.keys import PROTEIN_SUFFIX


@dataclass(frozen=True)
class Schema:
    """The feature names and covariate levels of a model, in the model's order."""

    genes: list[str]
    proteins: list[str]
    levels: list[list[str]]
    """The batches, then the categories of each categorical covariate."""
    continuous_scaling: list[list[float]]
    """The mean and standard deviation of each continuous covariate, without its outliers."""
    zero_filled: list[list[int]]
    """The (batch, protein) pairs whose zeros are treated as unmeasured."""
    absent_genes: list[list[int]]
    """For each batch, the genes that it did not measure. Only a query has any."""
    absent_proteins: list[list[int]]
    """For each batch, the proteins that it did not measure."""
    required_proteins: list[list[int]]
    """For each batch, the proteins that were never missing from the encoder's input in training."""
    renamed_batches: dict[str, dict[str, str]] = field(default_factory=dict)
    """After mapping: for the reference and each query, keyed by the digest of its counts, the
    model's name for each batch that has a different name in the object."""
    labels: list[str] = field(default_factory=list)
    """The classes of the classifier, if there is one."""
    has_missing_rna: bool = False
    """Whether an encoder was trained on cells without RNA."""

    @property
    def batches(self) -> list[str]:
        """The names of the batches."""
        return self.levels[0]

    @property
    def available(self) -> NDArray[np.bool_]:
        """A batches x (genes, then proteins) mask of the measured features."""
        genes = convert_indices_to_mask(self.absent_genes, len(self.genes))
        return ~np.hstack(
            [genes, convert_indices_to_mask(self.absent_proteins, len(self.proteins))]
        )

    @property
    def features(self) -> pd.DataFrame:
        """The name and modality of each gene, then protein. Proteins' labels have a suffix."""
        return pd.DataFrame(
            {
                "feature": self.genes + self.proteins,
                "modality": ["rna"] * len(self.genes) + ["protein"] * len(self.proteins),
            },
            index=self.genes + [name + PROTEIN_SUFFIX for name in self.proteins],
        )


def convert_indices_to_mask(columns: list[list[int]], width: int) -> NDArray[np.bool_]:
    """Convert each batch's indices in `columns` to a boolean mask of batches x `width`."""
    mask = np.zeros((len(columns), width), bool)
    for row, indices in zip(mask, columns, strict=True):
        row[indices] = True
    return mask


def convert_mask_to_indices(mask: NDArray[np.bool_]) -> list[list[int]]:
    """Return the true columns of each row: the inverse of :func:`convert_indices_to_mask`."""
    return [np.flatnonzero(row).tolist() for row in mask]


def compute_panels(
    measured: NDArray[np.bool_], batch_index: NDArray[np.int64], n_batches: int
) -> NDArray[np.bool_]:
    """Return batches x proteins: whether any cell of the batch has a measurement."""
    return np.stack([measured[batch_index == code].any(0) for code in range(n_batches)])


def select_covering_batches(
    sizes: NDArray[np.number], available: NDArray[np.bool_], max_count: int
) -> list[int]:
    """Return up to `max_count` of the largest batches, plus any needed to cover all features."""
    selected_batches: list[int] = []
    for batch in np.argsort(-sizes, kind="stable").tolist():
        adds_features = (available[batch] & ~available[selected_batches].any(0)).any()
        if adds_features or (sizes[batch] and len(selected_batches) < max_count):
            selected_batches.append(batch)
    return sorted(selected_batches)
