"""Migrations of a saved model's header and arrays, each to the next format version, in place."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from totalvi.module import migrate_format3_weights

type Header = dict[str, Any]
type Arrays = dict[str, NDArray[Any]]


def _migrate_from_format1(header: Header, arrays: Arrays) -> None:
    """Add the keys of reference mapping, and store the panels by batch."""
    schema, panels = header["schema"], arrays["weights.panels"]
    required_proteins = np.flatnonzero(schema.pop("always_measured")).tolist()
    schema |= {
        "needed_proteins": [required_proteins] * len(panels),
        "absent_genes": [[]] * len(panels),
        "absent_proteins": [np.flatnonzero(~panel).tolist() for panel in panels],
        "renamed_batches": {},
    }
    header["settings"]["hides_proteins"] = False
    header["shape"]["earlier_levels"] = []
    header["layout"]["protein_mask_key"] = None
    header |= {"imputation_quality": {}, "earlier_layouts": [], "counts_digest": None}


def _migrate_from_format2(header: Header, _arrays: Arrays) -> None:
    """Add the keys of the shared background."""
    header["settings"]["shares_background"] = False
    for setup in (header["layout"], *header["earlier_layouts"]):
        setup.update(isotype_controls=[], ambient={}, background_prior={})


def _migrate_from_format3(header: Header, arrays: Arrays) -> None:
    """Migrate the weights. Some files lack `n_layers_decoder`."""
    header["settings"].setdefault("n_layers_decoder", 1)
    for setup in (header["layout"], *header["earlier_layouts"]):
        setup.update(
            sample_key=None, labels_key=None, unlabeled_categories=[], keep_protein_only=False
        )
    header["schema"].update(labels=[], has_missing_rna=False)
    header["shape"]["n_labels"] = 0
    migrate_format3_weights(arrays)


MIGRATIONS: dict[int, Callable[[Header, Arrays], None]] = {
    1: _migrate_from_format1,
    2: _migrate_from_format2,
    3: _migrate_from_format3,
}
"""Keyed by source format version."""
