"""Assembly and rendering of the HTML report."""

import hashlib
import os
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData

from totalvi import tl
from totalvi._report import _checks as checks
from totalvi._report._antibodies import build_antibodies_section
from totalvi._report._cell_types import (
    BATCH,
    CELL_TYPE,
    GROUP,
    SAMPLE,
    are_numbered,
    build_cell_types_section,
    build_markers_section,
)
from totalvi._report._elements import Section, encode_base64
from totalvi._report._explorer import build_explorer_section
from totalvi._report._protein_sample import sample_proteins
from totalvi._report._study import build_abundance_section, build_conditions_section
from totalvi._utils.files import check_not_input, write_atomically
from totalvi._utils.input_paths import find_input_paths
from totalvi._utils.names import get_indices
from totalvi.data import keys
from totalvi.data.dataset import read_groups
from totalvi.data.setup import find_sample_key, has_column
from totalvi.model import TOTALVI, DataArgument, DataContext
from totalvi.tl._annotate_cell_types import describe_groups
from totalvi.tl._common.context import create_context
from totalvi.tl._common.de_table import validate_de_table

_PREDICTIVE_CHECK_CELLS, _PREDICTIVE_CHECK_SAMPLES = 500, 4


def _build_plot_data(model: TOTALVI, context: DataContext, groupby: str | None) -> AnnData:
    """Return an AnnData with the latent, the UMAP, and each cell's group, sample and batch."""
    container, cell_data = context.container, context.cells
    cells = AnnData(obs=pd.DataFrame(index=cell_data.names))
    cells.obsm[keys.LATENT] = np.asarray(model.get_latent_representation(context))
    group_key = groupby or keys.CLUSTER
    has_groups = groupby is not None or has_column(container, group_key)
    groups = read_groups(container, group_key, cell_data.names) if has_groups else None
    has_umap = keys.UMAP in container.obsm
    if not (has_umap and has_groups):
        tl.cluster(cells, key_added=GROUP)
    if has_umap:
        rows = get_indices(
            cell_data.names, container.obs_names, error_prefix="Cells were renamed since the fit"
        )
        cells.obsm[keys.UMAP] = np.asarray(container.obsm[keys.UMAP])[rows]
    if has_groups:
        cells.obs[GROUP] = groups
    batches = pd.Categorical.from_codes(
        cell_data.arrays.batch_index, pd.Index(model.schema.batches)
    ).remove_unused_categories()
    sample_key = context.sample_key or find_sample_key(container)
    cells.obs[SAMPLE] = (
        read_groups(container, sample_key, cell_data.names) if sample_key else batches
    )
    cells.obs[BATCH] = batches
    return cells


def _render_page(title: str, sections: list[Section]) -> str:
    """Return the HTML. Its security policy runs only the two scripts, and allows no request.

    Plotly's WebGL renderer compiles its draw commands, which requires ``unsafe-eval``.
    """
    scripts = [
        (files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
        (files(__package__) / "page.js").read_text("utf-8"),
    ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    return environment.get_template("page.html").render(
        title=title,
        sections=sections,
        scripts=scripts,
        script_hashes=[encode_base64(hashlib.sha256(text.encode()).digest()) for text in scripts],
        version=version("totalvi"),
    )


def report(
    model: TOTALVI,
    mdata: DataArgument = None,
    path: str | os.PathLike[str] | None = None,
    *,
    groupby: str | None = None,
    de: pd.DataFrame | None = None,
    antibodies: pd.DataFrame | None = None,
    cell_types: pd.DataFrame | None = None,
    cell_type_key: str = keys.CELL_TYPE,
    conditions: pd.DataFrame | None = None,
    abundance: pd.DataFrame | None = None,
    title: str = "CITE-seq report",
    overwrite: bool = False,
) -> str:
    """Create a self-contained HTML report, which loads nothing.

    It opens with the cell types and what needs attention. Then come an interactive UMAP, markers,
    each antibody's verdict and plots, and checks of the fit. It holds the UMAP position, groups and
    denoised proteins of up to 20,000 cells, without their barcodes. `mdata` is not modified.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The data. By default the object that `model` was created with. Its ``obsm["X_umap"]`` is
        plotted, if present.
    path
        The output file, if any.
    groupby
        The column of `obs` with the groups. By default ``"leiden"``, or else new clusters.
        Numbered groups are named by :func:`~totalvi.tl.annotate_cell_types`.
    de, antibodies, cell_types
        The tables of :meth:`~totalvi.TOTALVI.differential_expression`,
        :func:`~totalvi.tl.antibody_qc` and :func:`~totalvi.tl.annotate_cell_types`, if already
        computed for those groups.
    cell_type_key
        The column of `obs` that was written with `cell_types`.
    conditions, abundance
        Tables of :func:`~totalvi.tl.compare_conditions` and
        :func:`~totalvi.tl.differential_abundance` to include.
    title
        The heading.
    overwrite
        Whether to replace an existing file at `path`.

    Returns
    -------
    The HTML of the report.

    Examples
    --------
    >>> html = report(model, mdata, "report.html", groupby="cell_type")
    """
    context = create_context(model, mdata, "report")
    container = context.container
    output_path = None if path is None else Path(path).expanduser()
    if output_path is not None:
        check_not_input(output_path, find_input_paths(model.adata, container))
    if output_path is not None and (
        output_path.is_dir() or (output_path.exists() and not overwrite)
    ):
        raise FileExistsError(
            f"{output_path} already exists. Choose another `path`, or pass `overwrite=True`."
        )
    cells = _build_plot_data(model, context, groupby)
    groups, group_key = cells.obs[GROUP], groupby or keys.CLUSTER
    if de is not None:
        de = validate_de_table(context, de, group_key)
    elif groups.nunique() > 1:
        de = model.differential_expression(context, groups)
    if antibodies is None and context.cells.arrays.measured.any():
        antibodies = tl.antibody_qc(model, context, depths=(), inplace=False)
    predictive_table = tl.predictive_check(
        model,
        context,
        indices=cells.obs_names,
        n_samples=_PREDICTIVE_CHECK_SAMPLES,
        max_cells=_PREDICTIVE_CHECK_CELLS,
        per_feature=True,
    )
    if cell_types is None:
        cell_types, names = describe_groups(model, context, groups, antibodies=antibodies)
    elif set(cell_types["group"]) != set(groups.cat.categories):
        raise ValueError(f"`cell_types` must have a row for each group of obs[{group_key!r}].")
    else:
        names = pd.Series(read_groups(container, cell_type_key, cells.obs_names), cells.obs_names)
    cells.obs.insert(0, CELL_TYPE, names if are_numbered(groups.cat.categories) else groups)
    sample = sample_proteins(model, context, cells)
    with plt.ioff(), plt.style.context("default"):
        sections = [
            build_cell_types_section(cells, cell_types),
            build_explorer_section(sample, cells.n_obs),
            build_markers_section(model, de, cell_types),
            *([] if abundance is None else [build_abundance_section(abundance)]),
            *([] if conditions is None else [build_conditions_section(conditions)]),
            *([] if antibodies is None else [build_antibodies_section(antibodies, sample)]),
            checks.build_filtering_section(model, container, cells.n_obs),
            checks.build_batch_mixing_section(cells, BATCH),
            checks.build_convergence_section(model),
            checks.build_predictive_check_section(predictive_table),
        ]
    html = _render_page(title, sections)
    if output_path is not None:
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(html, encoding="utf-8", newline="\n")
    return html
