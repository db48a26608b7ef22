"""Detection of proteins that a batch did not measure, but that were filled with zeros."""

import logging

import numpy as np
from numpy.typing import NDArray

from totalvi._utils.names import format_names
from totalvi.data.dataset._cells import CellArrays
from totalvi.data.dataset._schema import Schema

logger = logging.getLogger(__name__)

# With this expected number of non-zero counts, the probability of observing none is about 2e-9.
MIN_EXPECTED_NONZERO_COUNT = 20


def find_zero_filled(
    cells: CellArrays, reference_rates: NDArray[np.float64] | None = None
) -> list[list[int]]:
    """Return the (batch, protein) pairs that are all zero although non-zero counts are expected.

    The expected detection rate is the protein's lowest non-zero rate in any batch, or its entry in
    `reference_rates` if that is lower. A batch without any count is tested across all proteins.
    """
    batch_index = cells.batch_index
    batches = np.unique(batch_index)
    if len(batches) == 1 and reference_rates is None:
        return []
    n_measured, n_detected = (
        np.stack([np.count_nonzero(values[batch_index == code], axis=0) for code in batches])
        for values in (cells.measured, cells.protein)
    )
    rates = np.where(n_detected > 0, n_detected / n_measured.clip(1), np.inf).min(0)
    if reference_rates is not None:
        rates = np.minimum(rates, reference_rates)
    expected_nonzero_count = n_measured * np.where(np.isfinite(rates), rates, 0)
    is_empty_batch = ~n_detected.any(1) & (
        expected_nonzero_count.sum(1) >= MIN_EXPECTED_NONZERO_COUNT
    )
    is_implausible = (expected_nonzero_count >= MIN_EXPECTED_NONZERO_COUNT) | (
        is_empty_batch[:, None] & (n_measured > 0)
    )
    pairs = np.argwhere((n_detected == 0) & is_implausible)
    return [[int(batches[row]), int(protein)] for row, protein in pairs]


def log_zero_filled(schema: Schema, pairs: list[list[int]]) -> None:
    """Log the (batch, protein) `pairs` whose zeros are treated as unmeasured."""
    if pairs:
        logger.warning(
            "Treating proteins that are zero in a whole batch as unmeasured: %s. If the zeros "
            "are counts, pass `override_missing_proteins=True` or a `protein_mask_key`.",
            format_names(
                f"{schema.proteins[column]} in {schema.batches[batch]}" for batch, column in pairs
            ),
        )
