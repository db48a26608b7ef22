"""The data of the report's interactive UMAP."""

import numpy as np

from totalvi._report._elements import Section, encode_base64
from totalvi._report._protein_sample import MISSING_LEVEL, ProteinSample
from totalvi.data import keys
from totalvi.pl._palette import assign_colors


def build_explorer_section(sample: ProteinSample, cell_count: int) -> Section:
    """Encode the coordinates, the groups and the protein levels for `page.js`."""
    cells = sample.cells
    columns = [column for _, column in cells.obs.items()]
    groupings = [
        {
            "name": column.name,
            "labels": list(column.cat.categories),
            "colors": list(assign_colors(column.cat.categories, None).values()),
            "codes": column.cat.codes.tolist(),
        }
        for index, column in enumerate(columns)
        if not index or (column.nunique() > 1 and not any(map(column.equals, columns[:index])))
    ]
    explorer = {
        "coordinates": np.round(cells.obsm[keys.UMAP][:, :2].astype(float), 2).T.tolist(),
        "groupings": groupings,
        "proteins": list(sample.counts.columns),
        "levels": encode_base64(sample.levels.T.tobytes()),
        "maxLogLevels": sample.max_log_levels.tolist(),
        "missingLevel": MISSING_LEVEL,
    }
    shown = "all" if cells.n_obs == cell_count else f"a random {cells.n_obs:,} of the"
    return Section(
        "UMAP",
        f"Color {shown} {cell_count:,} cells by a group, a sample or a protein.",
        "Each point is a cell, near cells with similar RNA and protein expression. The distances "
        "between clusters, and their areas, carry little information. Drag to zoom.",
        explorer=explorer,
    )
