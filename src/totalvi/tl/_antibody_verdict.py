"""Classification of one antibody in one batch, from its row of the QC table."""

from typing import Any

_MIN_CELLS = 50
MIN_POPULATION_SIZE = 10
_MIN_RARE_POPULATION_SIZE = 3
_MIN_BRIGHTNESS, _GOOD_BRIGHTNESS = 3.0, 6.0
_MIN_DIM_FRACTION = 0.15
_MIN_GENE_CORRELATION, _MIN_GENE_DETECTION = 0.25, 0.3


def get_verdict(row: Any) -> tuple[str, str]:
    """Return the verdict and its reason.

    Besides the public columns, `row` has ``control``, ``rare_cell_count`` (very bright cells that
    z predicts too), ``contradicts_gene`` and ``gene_detection`` (the fraction of cells).
    """
    if row.control:
        return "control", "declared an isotype control"
    if row.n_cells < _MIN_CELLS:
        return "cannot tell", f"fewer than {_MIN_CELLS} cells"
    # An undetermined background is assumed to be low, so low brightness implies "weak".
    if row.background_undetermined and row.brightness >= _GOOD_BRIGHTNESS:
        return "cannot tell", "no negative cells; empty droplets would tell signal from ambient"
    if row.brightness >= _GOOD_BRIGHTNESS or row.rare_cell_count >= MIN_POPULATION_SIZE:
        if row.contradicts_gene:
            return "weak", "negatively correlated with its gene, so binding may be nonspecific"
        if row.brightness < _MIN_BRIGHTNESS and row.gene_detection > _MIN_GENE_DETECTION:
            return "weak", "few cells are positive, although many express its gene"
        is_ubiquitous = (1 - row.positive_share) * row.n_cells < MIN_POPULATION_SIZE
        return "good", "on every cell" if is_ubiquitous else ""
    if row.brightness >= _MIN_BRIGHTNESS or row.positive_share >= _MIN_DIM_FRACTION:
        return "weak", "positive cells are close to the background"
    if row.gene_correlation > _MIN_GENE_CORRELATION:
        return "weak", "it follows its gene, but no cells are clear of the background"
    if row.rare_cell_count >= _MIN_RARE_POPULATION_SIZE:
        return "cannot tell", f"fewer than {MIN_POPULATION_SIZE} positive cells"
    return "background only", "no positive cells: it failed, or these cells lack its target"
