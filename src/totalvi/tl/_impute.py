"""Protein levels for cells that did not measure them."""

from typing import Any, Literal

from totalvi.data import keys
from totalvi.model import TOTALVI, DataArgument, Imputation
from totalvi.tl._common.context import create_context, find_removed_proteins
from totalvi.tl._common.writers import check_output_keys, write_protein_tables


def impute(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    include_background: bool = True,
    interval: float | None = 0.9,
    average: Literal["log", "counts"] = "log",
    transform_batch: Any = None,
    key_added: str = keys.IMPUTED,
    inplace: bool = True,
) -> Imputation | None:
    """Write the expected count of every protein in every cell, measured or not.

    The results are written to the layers of the protein modality, which gains unmeasured rows and
    columns for the cells and proteins that it lacked:

    - ``"imputed"``: the expected counts.
    - ``"imputed_mask"``: true where the protein was not measured.
    - ``"imputed_lower"`` and ``"imputed_upper"``: the interval for those entries, else NaN.

    Its `var` gets :attr:`~totalvi.TOTALVI.imputation_quality` as ``"imputed_r"``,
    ``"imputed_r_from_rna"`` and ``"imputed_n_cells"``. An AnnData gets the tables in `obsm`, and
    the quality in ``uns["imputed_quality"]``.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells to impute. Defaults to the model's data.
    include_background, interval, average, transform_batch
        As in :meth:`~totalvi.TOTALVI.get_imputed_proteins`.
    key_added
        The key to use instead of ``"imputed"``.
    inplace
        If false, return the tables and write nothing.

    Returns
    -------
    `None`, or with `inplace=False` the imputed counts and their intervals.

    Examples
    --------
    >>> import totalvi as tv
    >>> cite = tv.datasets.simulate(200, 50, 8)
    >>> mdata = tv.io.concat({"cite": cite[:120], "rna_only": cite["rna"][120:]})
    >>> model = tv.tl.fit(mdata, batch_key="batch", max_epochs=3, enable_progress_bar=False)
    >>> tv.tl.impute(model, mdata)
    >>> int(mdata["prot"].layers["imputed_mask"].all(axis=1).sum())
    80
    """
    context = create_context(model, mdata, "impute")
    container = context.container
    result = model.get_imputed_proteins(
        context,
        include_background=include_background,
        interval=interval,
        average=average,
        transform_batch=transform_batch,
    )
    if not inplace:
        return result

    setup = context.setup
    bounds = {f"{key_added}_lower": result.lower, f"{key_added}_upper": result.upper}
    tables = {key_added: result.values, f"{key_added}_mask": result.mask} | bounds
    check_output_keys(setup, list(tables))
    removed_proteins = find_removed_proteins(context)
    tables = {key: table.drop(columns=removed_proteins) for key, table in tables.items()}
    if tables[key_added].columns.empty:
        raise ValueError(
            "All proteins have been removed from `mdata` since the fit. Use `inplace=False`."
        )
    write_protein_tables(container, setup, tables, pad=True)
    quality = model.imputation_quality
    if setup.rna_modality is None:
        container.uns[f"{key_added}_quality"] = quality.copy()
    else:
        var = container.mod[setup.protein_key].var
        for name, column in quality.items():
            var[f"{key_added}_{name}"] = column.reindex(var.index)
    return None
